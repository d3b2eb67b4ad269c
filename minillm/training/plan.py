"""What a run is: its settings, each with a value that no longer changes, and the state that its steps pass on."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import optax
from jaxtyping import Array

from minillm.checkpoint import Checkpoint
from minillm.core.config import ModelConfig
from minillm.core.gpt import GPT
from minillm.experiments.model_class import Params
from minillm.storage import native
from minillm.system import edits
from minillm.training.config import OUR_OPTIMIZERS, TrainConfig, as_flags
from minillm.training.find_run import Settings

Metrics = dict[str, Array]
Loss = Callable[[Array, Array], Any]  # from logits [batch, time, vocab] and targets, a loss for each target
Optimizer = Callable[[Any], optax.GradientTransformation]  # from a learning rate
OnValidation = Callable[[Checkpoint], Mapping[str, Any] | None]  # gives more metrics, or none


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


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """All of a run but its length, which may depend on how long a step takes. Most fields are TrainConfig's."""

    model: ModelConfig
    own: OwnCode
    context: int
    batch_size: int
    accumulate: int | None  # None leaves it to what fits
    optimizer: str
    learning_rate: float
    embedding_rate: float
    warm_up: float
    decay: float
    weight_decay: float
    clip: float
    freeze_trunk: bool
    seed: int
    shard: str
    remat: bool
    val_tokens: int
    eval_every: int | None
    save_every: int | None
    pause_at: int | None
    keep: int | str | None
    tensorboard: bool

    config: TrainConfig  # with every default filled in
    deciding: Settings  # two runs are one if these and the model's config agree
    chosen: Settings  # what was left to the text, the device or the clock, so that it is chosen once
    name: str  # of the text, for a new folder
    deadline: float  # of --minutes

    @property
    def splits_freely(self) -> bool:
        """Whether each device has all the weights, and no row can affect another. Only of our code is that known."""
        is_ours = self.own.model is GPT and not self.own.loss and edits.are_none(edits.TRAINING)
        return is_ours and self.shard == "data" and not self.model.plain


@dataclass(frozen=True, kw_only=True)
class Plan(Recipe):
    steps: int

    @property
    def settings(self) -> Settings:
        return native.model_settings(native.stored_config(self.model)) | self.deciding

    @property
    def flags(self) -> list[str]:
        """That repeat the run."""
        left_out = ["out", "minutes", "pause_at", "epochs", "flops"]
        if self.own.optimizer:
            left_out += OUR_OPTIMIZERS
        given = self.config.given() | {"steps": self.steps}
        return as_flags({name: value for name, value in given.items() if name not in left_out})

    @property
    def last_step(self) -> int:
        return self.pause_at or self.steps

    @property
    def validation_interval(self) -> int:
        return self.eval_every or min(1000, math.ceil(self.steps / 5))

    def validates_at(self, step: int) -> bool:
        return step % self.validation_interval == 0 or step == self.steps
