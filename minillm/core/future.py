"""The future encoder: mix the hidden states of all layers, run more blocks on the mix, and add that to the output.

An ordinary GPT predicts from its last layer alone. Let h_0 be a token's embedding, and h_l its hidden state after
block l, for l from 1 to L. The encoder computes:

    a        = softmax(query(standardize(h_L)))       a weight for each layer, separately for each token
    mix      = Σ a_l · gain_l ⊙ standardize(h_l)      gain_l is a learned vector, and ⊙ is the elementwise product
    features = ln_f(h_L) + fc_out(norm(blocks(mix)))  the input of the LM head, instead of ln_f(h_L) alone

Despite its name, the encoder is causal and predicts only the next token. The name comes from the look-ahead heads in
heads.py, which can use its output to predict further ahead. In our experiments it gains about as much as one more
ordinary block does.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from .config import ModelConfig
from .kv_cache import KVCache
from .layers import Activations, DropoutRng, Hidden, Linear, fold_in, make_norm, standardize
from .positions import Positions

DepthWeights = Float[Array, "batch time depth"]  # depth is the number of hidden states, layers + 1


class FutureEncoder(nnx.Module):
    """Runs after the trunk, which is the GPT's own stack of blocks. `blocks` are ordinary transformer blocks."""

    def __init__(self, config: ModelConfig, mix: nnx.Module, blocks: list, rngs: nnx.Rngs):
        self.mix = mix
        self.h = nnx.List(blocks)
        self.ln_f = make_norm(config)
        # This projection starts at zero, so adding an encoder to a trained model does not change its predictions.
        self.fc_out = Linear(config.width, config.width, config, rngs, zero_init=True)

    def __call__(
        self, trunk: Activations, new_caches: list[KVCache], positions: Positions, caches: list | None, rng: DropoutRng
    ) -> tuple[Activations, list[KVCache]]:
        """Continue `GPT.forward`. The encoder's KV caches come after the trunk's, in both `caches` and `new_caches`."""
        x, weights = self.mix(trunk.hidden_states)
        x = x.astype(trunk.hidden_states[-1].dtype)
        for index, block in enumerate(self.h):
            x, cache = block(x, positions, caches[len(new_caches)] if caches else None, fold_in(rng, index))
            new_caches = [*new_caches, cache]
        output = self.fc_out(self.ln_f(x))
        return replace(
            trunk, features=trunk.features + output, depth_weights=weights, encoder_output=output
        ), new_caches


class DepthMix(nnx.Module):
    """A weighted sum over the layers. Each token mixes its own hidden states, and reads no other token's."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs):
        # `query` gives a score to each layer. It starts at zero, so at first all the layers have the same weight.
        self.query = Linear(config.width, config.layers + 1, config, rngs, zero_init=True)
        self.gain = nnx.Param(jnp.ones((config.layers + 1, config.width)), role="norm")

    def __call__(self, states: list[Array]) -> tuple[Hidden, DepthWeights]:
        states = [standardize(state) for state in states]  # in GPT-2, their magnitudes differ by a factor of 100
        weights = jax.nn.softmax(self.query(states[-1]))
        mix = sum(weights[..., depth, None] * self.gain[depth] * state for depth, state in enumerate(states))
        return jnp.asarray(mix), weights


# The two classes below are the ablations for `input="last"`. They measure what reading all the layers is worth.


class LastLayer(nnx.Module):
    """Replaces DepthMix, and puts all the weight on the last layer."""

    def __call__(self, states: list[Array]) -> tuple[Hidden, DepthWeights]:
        weights = jnp.zeros((*states[-1].shape[:2], len(states))).at[..., -1].set(1)
        return standardize(states[-1]), weights


class RepeatedLastLayer(DepthMix):
    """Has the same parameters as DepthMix, but receives the last layer in place of every layer."""

    def __call__(self, states: list[Array]) -> tuple[Hidden, DepthWeights]:
        mix, _ = super().__call__([states[-1]] * len(states))
        return mix, LastLayer()(states)[1]
