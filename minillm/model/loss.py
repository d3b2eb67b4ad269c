"""The surprise at the true next token, which training minimises and evaluation reports."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from minillm.model.config import ModelConfig
from minillm.system import hardware

Targets = Int[Array, "batch time"]
Losses = Float[Array, "batch time"]


def cross_entropy(logits: Float[Array, "batch time vocab"], targets: Targets) -> Losses:
    """−ln softmax(logits)[target], which is ln Σ exp(logits) − the target's logit."""
    logits = logits.astype(jnp.float32)
    is_target = jnp.arange(logits.shape[-1]) == targets[..., None]  # the gradient of an index would be a slow scatter
    return logsumexp(logits) - jnp.where(is_target, logits, 0).sum(-1)


@jax.custom_jvp
def logsumexp(x: Array) -> Array:
    return jax.nn.logsumexp(x, axis=-1)


@logsumexp.defjvp
def _softmax_is_its_gradient(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Left to itself, JAX would store exp(logits) in float32: the largest array of a training step."""
    [x], [dx], result = primals, tangents, logsumexp(*primals)
    return result, (jnp.exp(x - result[..., None]) * dx).sum(-1)


def token_losses(
    lm_head: Callable[[Array], Array], hidden: Float[Array, "batch time width"], targets: Targets, config: ModelConfig
) -> tuple[Losses, Bool[Array, "batch time"]]:
    """Each target's cross-entropy, and whether it was the likeliest token. Many are taken a chunk of time at a time."""

    def score(chunk: tuple[Array, Array]) -> tuple[Array, Array]:
        logits, targets = lm_head(chunk[0]), chunk[1]
        is_best = logits == logits.max(-1, keepdims=True)  # a CPU takes several times as long over argmax
        best = jnp.where(is_best, jnp.arange(logits.shape[-1]), config.vocab_size).min(-1)
        return cross_entropy(logits, targets), best == targets

    batch, time = targets.shape
    needed = targets.size * config.vocab_size * config.lookahead / (hardware.logits_at_once() * jax.device_count())
    if config.plain or needed <= 1:
        return score((hidden, targets))
    count = next((n for n in range(2, time) if n >= needed and time % n == 0), time)
    chunks = jax.tree.map(lambda x: x.reshape(batch, count, -1, *x.shape[2:]).swapaxes(0, 1), (hidden, targets))
    scored = jax.lax.map(jax.checkpoint(score), chunks)  # the backward pass computes each chunk's logits again
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(batch, time), scored)
