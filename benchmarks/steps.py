"""minillm's training step with no text and no run around it, for measuring and testing."""

from dataclasses import replace
from typing import Any

import numpy as np

from minillm import Corpus, ModelConfig, TrainConfig
from minillm.system import devices
from minillm.text.hold_out import Seen
from minillm.training.data import Batch
from minillm.training.plan import OwnCode, Plan
from minillm.training.planning import draft_plan
from minillm.training.texts import Sides


def plan_for(model: ModelConfig | None = None, own: OwnCode | None = None, **settings: Any) -> Plan:
    """For these settings of TrainConfig, with the given model in place of theirs."""
    text = Corpus.from_texts(["any text"])
    plan = draft_plan(TrainConfig(**settings), own or OwnCode(), Sides(text, text, Seen()), "", None, None)
    return replace(plan, model=model, context=model.context, dtype=model.dtype) if model else plan


def batch_of(rows: np.ndarray) -> Batch:
    return Batch(devices.place(np.int32(rows), devices.split_along(0)), np.ones_like(rows[:, 1:], np.float32))
