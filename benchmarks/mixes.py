"""Other ways to mix the trunk's layers, which the study from scratch tries in DepthMix's place."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from minillm.model.config import ModelConfig
from minillm.model.future import DepthMix
from minillm.model.layers import Linear, standardize


class PerChannel(DepthMix):
    """A softmax over depth for each channel, from the token's weights plus a learned score per layer and channel."""

    def __call__(self, states: list) -> tuple[Array, Array]:
        stack = standardize(jnp.stack(states, axis=-2))
        weights = jax.nn.softmax(self.query(stack[..., -1, :])[..., None] + 4 * self.gain[...], axis=-2)
        return (weights * stack).sum(-2), weights.mean(-1)


class Unnormalised(DepthMix):
    """Mixes the states as they are, and normalises afterwards."""

    def __call__(self, states: list) -> tuple[Array, Array]:
        weights = jax.nn.softmax(self.query(standardize(states[-1])))
        return standardize((weights[..., None] * self.gain[...] * jnp.stack(states, axis=-2)).sum(-2)), weights


class Increments(DepthMix):
    """Mixes what each layer added, instead of the running sums, which are much alike."""

    def __call__(self, states: list) -> tuple[Array, Array]:
        stack = standardize(jnp.diff(jnp.stack(states, axis=-2), axis=-2, prepend=0.0))
        weights = jax.nn.softmax(self.query(standardize(states[-1])))
        return (weights[..., None] * self.gain[...] * stack).sum(-2), weights


class Projected(nnx.Module):
    """No attention: one matrix over all the states side by side. It has more parameters than the others."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs):
        self.c_mix = Linear((config.layers + 1) * config.width, config.width, config.dtype, rngs)

    def __call__(self, states: list) -> tuple[Array, Array]:
        stack = standardize(jnp.stack(states, axis=-2))
        return standardize(self.c_mix(stack.reshape(*stack.shape[:2], -1))), jnp.full(stack.shape[:3], 1 / len(states))


MIXES = {"per channel": PerChannel, "unnormalised": Unnormalised, "increments": Increments, "projected": Projected}
