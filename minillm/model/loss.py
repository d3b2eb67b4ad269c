"""The surprise at the true next token, which training minimises and evaluation reports."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from minillm.kernels import loss as fast
from minillm.kernels import twin
from minillm.model.config import ModelConfig
from minillm.model.gpt import GPT

Targets = Int[Array, "batch time"]
Losses = Float[Array, "batch time"]


def cross_entropy(logits: Float[Array, "batch time vocab"], targets: Targets) -> Losses:
    """−ln softmax(logits)[target]"""
    logprobs = jax.nn.log_softmax(logits)
    return -jnp.take_along_axis(logprobs, targets[..., None], axis=-1)[..., 0]


def _stock_logits(model: GPT) -> bool:
    return type(model).logits is GPT.logits


@twin(fast.token_losses, where=lambda model, *_: _stock_logits(model))
def token_losses(
    config: ModelConfig, model: GPT, features: Float[Array, "batch time width"], targets: Targets
) -> tuple[Losses, Bool[Array, "batch time"]]:
    """Each target's cross-entropy, and whether it was the likeliest token."""
    logits = model.logits(features)
    return cross_entropy(logits, targets), logits.argmax(-1) == targets
