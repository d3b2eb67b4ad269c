"""The public `GPT` and `ModelConfig`. They are small subclasses of the core's classes, where the model is defined."""

import re
from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from minillm.core import config, gpt
from minillm.core.layers import Activations, check_token_ids
from minillm.errors import UsageError, check_range, flag, require
from minillm.experiments import inspection
from minillm.fast.kernels import FastKernels
from minillm.limits import MODEL_LIMITS


@dataclass(frozen=True, kw_only=True)
class ModelConfig(config.ModelConfig):
    """The core's config, with fast kernels, limits on the values, and error messages that name command-line flags."""

    plain: bool = False  # turn off the optional fast paths; it is not saved in checkpoints

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, list):  # a config must be hashable
                object.__setattr__(self, name, tuple(value))
            require(value is not None or getattr(ModelConfig, name) is None, f"A model's {name} must be set.")
            if name in MODEL_LIMITS:
                check_range(name, value, *MODEL_LIMITS[name])
        if self.future:
            check_range("future_layers", self.future.layers, *MODEL_LIMITS["future_layers"])
            check_range("lookahead", self.lookahead, *MODEL_LIMITS["lookahead"])
        try:
            super().__post_init__()
        except UsageError as error:
            raise UsageError(re.sub(r"`(\w+)`", lambda name: flag(name[1]), str(error))) from None

    @property
    def kernels(self) -> FastKernels:
        return FastKernels(self, self.plain)


class GPT(gpt.GPT):
    """The core's GPT, with two methods for inspecting its internals."""

    config: ModelConfig

    def inspect(self, tokens: Int[ArrayLike, "batch time"], *, attention: bool = True) -> Activations:
        """Return every hidden state and, if `attention` is true, the attention weights of each layer."""
        return inspection.inspect(self, check_token_ids(tokens, self.config.vocab_size), attention)

    def lens(self, hidden_state: Float[Array, "*shape width"]) -> Float[Array, "*shape vocab"]:
        """Return the logits that the model would give if `hidden_state` were its last block's output (logit lens)."""
        return self.logits(self.ln_f(hidden_state.astype(jnp.float32)))
