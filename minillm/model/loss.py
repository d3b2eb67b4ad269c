"""The surprise at the true next token, which training minimises and evaluation reports."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from minillm.model.config import ModelConfig
from minillm.system import hardware

Targets = Int[Array, "batch time"]
Losses = Float[Array, "batch time"]
MOST_KEPT = 2**27  # of logits in chunks. Past that, the backward pass computes each chunk again.


def cross_entropy(logits: Float[Array, "batch time vocab"], targets: Targets) -> Losses:
    """−ln softmax(logits)[target], which is ln Σ exp(logits) − the target's logit."""
    return logsumexp(logits) - pick(logits, targets)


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
    size = targets.size * config.vocab_size * config.lookahead / jax.device_count()
    if config.plain or size <= hardware.logits_at_once():
        return score((hidden, targets))
    count = next((n for n in range(2, time) if size <= n * hardware.logits_at_once() and time % n == 0), time)
    chunks = jax.tree.map(lambda x: x.reshape(batch, count, -1, *x.shape[2:]).swapaxes(0, 1), (hidden, targets))
    scored = jax.lax.map(jax.checkpoint(score) if size > MOST_KEPT else score, chunks)
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(batch, time), scored)


# The logits are the largest array of a training step. JAX's own gradients of these two would each store one more like
# it, in float32. These are recomputed from the logits instead.


@jax.custom_jvp
def logsumexp(x: Array) -> Array:
    largest = x.max(-1).astype(jnp.float32)
    return jnp.log(jnp.exp(x - largest[..., None]).sum(-1)) + largest


@jax.custom_jvp
def pick(x: Array, index: Array) -> Array:
    return jnp.take_along_axis(x, index[..., None], axis=-1)[..., 0].astype(jnp.float32)


logsumexp.defjvps(lambda dx, result, x: (jnp.exp(x - result[..., None]) * dx).sum(-1))  # its gradient is the softmax
pick.defjvps(lambda dx, _, x, index: (jax.nn.one_hot(index, x.shape[-1]) * dx).sum(-1), None)
