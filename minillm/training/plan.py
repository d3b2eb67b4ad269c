"""`Plan` holds the fully resolved settings of a run. make_plan.py creates it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import optax
from jaxtyping import Array

from minillm.core.config import Hyperparameters
from minillm.model import GPT, ModelConfig
from minillm.storage import native
from minillm.training.config import BUILTIN_OPTIMIZER_SETTINGS, CORE_DEFAULTS, TrainConfig, as_flags
from minillm.training.find_run import Settings

Loss = Callable[[Array, Array], Any]  # maps logits [batch, time, vocab] and targets to a loss for each target
Optimizer = Callable[[Any], optax.GradientTransformation]  # maps a learning rate to an optimizer


class OwnCode(NamedTuple):
    """The code that a user passes to `train`."""

    model: type[GPT] = GPT
    loss: Loss | None = None
    optimizer: Optimizer | None = None


@dataclass(frozen=True)
class Plan:
    """A run's resolved settings. Every field of `config` can also be read directly, as in `plan.batch_size`."""

    config: TrainConfig  # with every default filled in
    model: ModelConfig
    own: OwnCode
    steps: int = 0  # set last, because --minutes has to time a compiled step first
    identifying: Settings = field(default_factory=dict)  # with the model and the code, these identify the run
    chosen: Settings = field(default_factory=dict)  # settings that came from the data, the device or the time budget
    mean_targets: float | None = None  # the mean number of targets in a batch of lines; see `Objective.loss_fn`
    name: str = ""  # the name of the data, for a new run folder

    def __getattr__(self, name: str) -> Any:
        return getattr(self.config, name)

    @property
    def hyperparameters(self) -> Hyperparameters:
        return Hyperparameters(steps=self.steps, **{name: getattr(self, name, x) for name, x in CORE_DEFAULTS.items()})

    @property
    def settings(self) -> Settings:
        return native.model_settings(native.stored_config(self.model)) | self.identifying

    @property
    def flags(self) -> list[str]:
        """The command-line flags that reproduce the run."""
        left_out = ["out", "minutes", "pause_at", "epochs", "flops"]
        if self.own.optimizer:
            left_out += BUILTIN_OPTIMIZER_SETTINGS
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
