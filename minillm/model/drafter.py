"""A future encoder that only guesses ahead. It leaves the model's own predictions alone."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from minillm.model.config import FutureConfig, ModelConfig
from minillm.model.future import DepthMix
from minillm.model.parts import Hidden, Linear, standardize

# BPE numbers its tokens from common to rare. These first few are nine in ten of GPT-2's greedy choices.
DRAFT_VOCABULARY = 4096


class DraftHead(nnx.Module):
    """From its own mix of the layers, and the last token with the features that predicted it, predicts one more."""

    def __init__(self, config: ModelConfig, future: FutureConfig, rngs: nnx.Rngs):
        self.mix = DepthMix(config, rngs)
        self.c_fc = Linear(2 * config.width, 2 * config.width, config, rngs)
        self.c_proj = Linear(2 * config.width, config.width, config, rngs)
        self.input = future.input

    def read(self, states: list[Array]) -> tuple[Hidden, Array]:
        """With input="last", a head has as many parameters, but finds the last layer in every layer's place."""
        if self.input == "all":
            return self.mix(states)
        mix, weights = self.mix([states[-1]] * len(states))
        return mix, jnp.zeros_like(weights).at[..., -1].set(1)

    def __call__(self, features: Hidden, embedding: Hidden, states: list[Array]) -> Hidden:
        context = self.read(states)[0] + standardize(features)
        return self.c_proj(jax.nn.gelu(self.c_fc(jnp.concatenate([context, standardize(embedding)], axis=-1))))


class Drafter(nnx.Module):
    def __init__(self, config: ModelConfig, future: FutureConfig, rngs: nnx.Rngs):
        self.heads = nnx.List([DraftHead(config, future, rngs) for _ in range(future.lookahead - 1)])
