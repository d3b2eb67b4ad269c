"""Helpers for building minillm's training step without a dataset or a run folder, for benchmarks and tests."""

from dataclasses import replace
from typing import Any

import numpy as np

from minillm import ModelConfig, TrainConfig
from minillm.core.train import Batch
from minillm.system import devices, hardware
from minillm.training.plan import OwnCode, Plan
from minillm.training.presets import model_config, with_defaults


def plan_for(model: ModelConfig | None = None, own: OwnCode | None = None, **settings: Any) -> Plan:
    """Return a Plan for the given TrainConfig settings. If `model` is given, it overrides the model settings."""
    config = with_defaults(TrainConfig(**settings))
    model = model or replace(model_config(config), dtype=config.dtype or hardware.fastest_dtype(config.width))
    return Plan(replace(config, context=model.context), model, own or OwnCode(), config.steps)


def batch_of(rows: np.ndarray) -> Batch:
    return Batch(devices.place(np.int32(rows), devices.split_along(0)), np.ones_like(rows[:, 1:], np.float32))
