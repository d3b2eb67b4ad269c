"""The future encoder: mix every layer's hidden state, run more blocks on the mix, and add that to the final state.

An ordinary GPT predicts from its last layer alone. With h_0 a token's embedding and h_l its state after block l, of L:

    a        = softmax(query(standardize(h_L)))       each token's own weight on each layer
    mix      = Σ a_l · gain_l ⊙ standardize(h_l)
    features = ln_f(h_L) + fc_out(LN(blocks(mix)))    the LM head reads these, as it would ln_f(h_L)

Despite its name, it sees no later token. The name is from the extra prediction heads in heads.py, which guess further
ahead from its result. docs/future.md has what reading all layers was found to give: little.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from minillm.core.config import ModelConfig
from minillm.core.layers import Activations, DropoutRng, Hidden, KVCache, Linear, Positions, fold_in, norm, standardize

DepthWeights = Float[Array, "batch time depth"]


class FutureEncoder(nnx.Module):
    """It follows the trunk, which is the GPT's own blocks. `mix` is a DepthMix, and `blocks` are like the trunk's."""

    def __init__(self, config: ModelConfig, mix: nnx.Module, blocks: list, rngs: nnx.Rngs):
        self.mix = mix
        self.h = nnx.List(blocks)
        self.ln_f = norm(config)
        self.fc_out = Linear(config.width, config.width, config, rngs, zero_init=True)  # so at first it adds nothing

    def __call__(
        self, trunk: Activations, filled: list[KVCache], positions: Positions, caches: list | None, rng: DropoutRng
    ) -> tuple[Activations, list[KVCache]]:
        """`caches` has each block's KV cache, the trunk's first. `filled` has those that are already updated."""
        x, weights = self.mix(trunk.hidden_states)
        x = x.astype(trunk.hidden_states[-1].dtype)
        for index, block in enumerate(self.h):
            x, cache = block(x, positions, caches[len(filled)] if caches else None, fold_in(rng, index))
            filled = [*filled, cache]
        output = self.fc_out(self.ln_f(x))
        return replace(trunk, features=trunk.features + output, depth_weights=weights, encoder_output=output), filled


class DepthMix(nnx.Module):
    """Attention over depth, not time: each token weighs its own hidden states, and reads no other token's."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs):
        self.query = Linear(config.width, config.layers + 1, config, rngs, zero_init=True)  # at first, all weigh alike
        self.gain = nnx.Param(jnp.ones((config.layers + 1, config.width)), role="norm")

    def __call__(self, states: list[Array]) -> tuple[Hidden, DepthWeights]:
        """`states` are the embedding and each block's output."""
        states = [standardize(state) for state in states]  # their sizes differ a hundredfold in GPT-2
        weights = jax.nn.softmax(self.query(states[-1]))
        mix = sum(weights[..., depth, None] * self.gain[depth] * state for depth, state in enumerate(states))
        return jnp.asarray(mix), weights
