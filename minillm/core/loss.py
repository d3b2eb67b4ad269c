"""Cross-entropy, the loss that both training and evaluation use."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .gpt import GPT


def token_losses(
    model: GPT, features: Float[Array, "batch time width"], targets: Int[Array, "batch time"]
) -> Float[Array, "batch time"]:
    """Apply the LM head to the final hidden states, and return the loss of each target token."""

    def losses(features: Array, targets: Array) -> Array:
        return cross_entropy(model.logits(features), targets)

    return model.kernels.in_chunks(model, losses, features, targets)  # the same as losses(features, targets)


def cross_entropy(logits: Float[Array, "*shape vocab"], targets: Int[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The negative log-likelihood of each target, in nats: −ln softmax(logits)[target]."""
    return logsumexp(logits) - target_logit(logits, targets)


@jax.custom_jvp
def logsumexp(logits: Array) -> Array:
    """ln Σ exp(logits). The largest logit is subtracted first, so that exp cannot overflow."""
    largest = logits.max(-1).astype(jnp.float32)
    return jnp.log(jnp.exp(logits - largest[..., None]).sum(-1)) + largest


@jax.custom_jvp
def target_logit(logits: Array, targets: Array) -> Array:
    """logits[target], for each target."""
    return jnp.take_along_axis(logits, targets[..., None], axis=-1)[..., 0].astype(jnp.float32)


# The derivatives of these two functions are written by hand, only to save memory. The logits are the largest array in
# a training step, and automatic differentiation would store two more arrays of that size.
# `custom_jvp` (for Jacobian-vector product) is like a custom `torch.autograd.Function`. There is one rule for each
# argument, called as rule(dx, result, *arguments). It maps a small change `dx` of that argument to the change of the
# result. The gradient of logsumexp is softmax(x), and that of target_logit is one-hot. `targets` has none.
logsumexp.defjvps(lambda dx, result, x: (jnp.exp(x - result[..., None]) * dx).sum(-1))
target_logit.defjvps(lambda dx, result, x, targets: (jax.nn.one_hot(targets, x.shape[-1]) * dx).sum(-1), None)
