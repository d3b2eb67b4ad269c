"""Other ways to mix the trunk's layers, which the study from scratch tries in DepthMix's place."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from minillm.model.future import DepthMix, FutureEncoder

from minillm.model.config import FutureConfig, ModelConfig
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
        self.c_mix = Linear((config.layers + 1) * config.width, config.width, config, rngs)

    def __call__(self, states: list) -> tuple[Array, Array]:
        stack = standardize(jnp.stack(states, axis=-2))
        return standardize(self.c_mix(stack.reshape(*stack.shape[:2], -1))), jnp.full(stack.shape[:3], 1 / len(states))


class Separate(FutureEncoder):
    """A one-block encoder whose queries, keys and values each have a mix of their own. It keeps no cache."""

    def __init__(self, config: ModelConfig, future: FutureConfig, rngs: nnx.Rngs):
        super().__init__(config, future, rngs)
        self.qkv = nnx.List([DepthMix(config, rngs) for _ in "qkv"])

    def __call__(self, states: list, positions: Array, caches: list | None, keys: Array | None) -> tuple:
        assert self.mix is not None
        [block], (x, weights) = self.h, self.mix(states)
        thirds = (jnp.split(block.attn.c_attn(block.ln_1(mix(states)[0])), 3, -1)[i] for i, mix in enumerate(self.qkv))
        attention: Any = nnx.clone(block.attn)
        attention.c_attn = nnx.static(lambda _: jnp.concatenate(list(thirds), -1))
        x = x + attention(x, positions, None, keys)[0]
        return self.fc_out(self.ln_f(x + block.mlp(block.ln_2(x)))), weights, []


MIX, ENCODER = "minillm.model.future.DepthMix", "minillm.model.gpt.FutureEncoder"
MIXES: dict[str, tuple[str, type]] = {  # what each replaces
    "A mix per channel": (MIX, PerChannel),
    "Normalised after mixing": (MIX, Unnormalised),
    "Mixing each layer's increment": (MIX, Increments),
    "One matrix over all states": (MIX, Projected),
    "Separate mixes for queries, keys and values": (ENCODER, Separate),
}
