"""minillm's training step with no text and no run around it, for measuring and testing."""

from dataclasses import replace
from typing import Any

import numpy as np

from minillm import ModelConfig, TrainConfig
from minillm.system import devices, hardware
from minillm.training.config import model_config, with_defaults
from minillm.training.dataset import Batch
from minillm.training.make_plan import make_recipe
from minillm.training.plan import OwnCode, Plan


def plan_for(model: ModelConfig | None = None, own: OwnCode | None = None, **settings: Any) -> Plan:
    """For these settings of TrainConfig, with the given model in place of theirs."""
    config = with_defaults(TrainConfig(**settings))
    model = model or replace(model_config(config), dtype=config.dtype or hardware.fastest_dtype(config.width))
    recipe = make_recipe(config, model=model, context=model.context, own=own or OwnCode())
    return Plan(**vars(recipe), steps=config.steps)


def batch_of(rows: np.ndarray) -> Batch:
    return Batch(devices.place(np.int32(rows), devices.split_along(0)), np.ones_like(rows[:, 1:], np.float32))
