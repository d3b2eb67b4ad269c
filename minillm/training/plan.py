"""What a run is: its settings, each with a value that no longer changes, and the state that its steps pass on."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

import optax
from jaxtyping import Array

from minillm.model.config import ModelConfig
from minillm.model.gpt import GPT
from minillm.model.weights import Params
from minillm.runs.resuming import Settings
from minillm.storage import native

Metrics = dict[str, Array]
Loss = Callable[[Array, Array], Any]  # from logits [batch, time, vocab] and targets, a loss for each target
Optimizer = Callable[[Any], optax.GradientTransformation]  # from a learning rate


class TrainState(NamedTuple):
    params: Params
    frozen: Params
    opt_state: Any
    step: Any  # how many have been taken


class OwnCode(NamedTuple):
    """What a user gave `train` beside its settings."""

    model: type[GPT] = GPT
    loss: Loss | None = None
    optimizer: Optimizer | None = None


def incidental() -> Any:
    return field(compare=False)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A field that TrainConfig has too is filled from there. Two runs are one if all but the incidental ones agree."""

    model: ModelConfig
    model_class: str | None  # the names of a user's code
    loss: str | None
    optimizer: str
    init: str | None  # digests of the weights and the texts, so that the files may move
    data: str
    val_data: str
    weights: list[float] | None = field(hash=False)  # each source's share
    tokenizer: str | None
    context: int
    steps: int
    batch_size: int
    learning_rate: float
    warm_up: float
    decay: float
    weight_decay: float
    clip: float
    freeze_trunk: bool
    seed: int
    dtype: str
    val_tokens: int

    own: OwnCode = incidental()
    out: Path | None = incidental()
    name: str = incidental()  # of the text, for a new folder
    accumulate: int = incidental()  # 0 until the compiler has said what fits
    shard: str = incidental()
    remat: bool = incidental()
    eval_every: int | None = incidental()
    save_every: int | None = incidental()
    pause_at: int | None = incidental()
    keep: int | str | None = incidental()
    tensorboard: bool = incidental()
    chosen: Settings = incidental()  # what was left to the text, the device or the clock, so that it is chosen once
    flags: list[str] = incidental()  # that repeat the run

    @property
    def deciding(self) -> Settings:
        """What a checkpoint stores beside the model's config."""
        return {f.name: getattr(self, f.name) for f in fields(self) if f.compare and f.name != "model"}

    @property
    def settings(self) -> Settings:
        return native.model_settings(native.stored_config(self.model)) | self.deciding

    @property
    def last_step(self) -> int:
        return self.pause_at or self.steps

    @property
    def validation_interval(self) -> int:
        return self.eval_every or min(1000, math.ceil(self.steps / 5))

    def validates_at(self, step: int) -> bool:
        return step % self.validation_interval == 0 or step == self.steps
