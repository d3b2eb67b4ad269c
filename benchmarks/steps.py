"""minillm's training step without any data or run folder, for measuring and testing."""

from dataclasses import replace
from typing import Any

import numpy as np

from minillm import ModelConfig, TrainConfig
from minillm.core.train import Batch
from minillm.system import devices, hardware
from minillm.training.plan import OwnCode, Plan
from minillm.training.presets import model_config, with_defaults


def plan_for(model: ModelConfig | None = None, own: OwnCode | None = None, **settings: Any) -> Plan:
    """Return a plan for these settings of TrainConfig. A given model replaces the one that they describe."""
    config = with_defaults(TrainConfig(**settings))
    model = model or replace(model_config(config), dtype=config.dtype or hardware.fastest_dtype(config.width))
    return Plan(replace(config, context=model.context), model, own or OwnCode(), config.steps)


def batch_of(rows: np.ndarray) -> Batch:
    return Batch(devices.place(np.int32(rows), devices.split_along(0)), np.ones_like(rows[:, 1:], np.float32))
