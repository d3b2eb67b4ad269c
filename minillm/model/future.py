"""The future encoder: it reads every layer of the trunk, and predicts the next token and those after it."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from minillm.model.cache import Cache
from minillm.model.config import FutureConfig, ModelConfig
from minillm.model.layers import Block, run_blocks
from minillm.model.parts import DropoutKeys, Hidden, Linear, Norm, Positions, standardize


class DepthMix(nnx.Module):
    """Attention over depth. Each token weighs its own states; nothing crosses time here."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs):
        self.query = Linear(config.width, config.layers + 1, config, rngs, std=0.0, role="readout")
        self.gain = nnx.Param(jnp.ones((config.layers + 1, config.width)), role="norm")

    def __call__(self, states: list[Array]) -> tuple[Hidden, Float[Array, "batch time depth"]]:
        states = [standardize(state) for state in states]  # their sizes differ a hundredfold in GPT-2
        weights = jax.nn.softmax(self.query(states[-1]).astype(jnp.float32))
        mix = sum(weights[..., depth, None] * self.gain[depth] * state for depth, state in enumerate(states))
        return jnp.asarray(mix), weights


class LookaheadHead(nnx.Module):
    """From the features that predict one token, and that token's embedding, makes features that predict the next."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs):
        self.c_fc = Linear(2 * config.width, 2 * config.width, config, rngs)
        self.c_proj = Linear(2 * config.width, config.width, config, rngs)

    def __call__(self, features: Array, embedding: Array, states: list[Array]) -> Array:
        both = jnp.concatenate([standardize(features), standardize(embedding)], axis=-1)
        return features + self.c_proj(jax.nn.gelu(self.c_fc(both)))


class FutureEncoder(nnx.Module):
    def __init__(self, config: ModelConfig, future: FutureConfig, rngs: nnx.Rngs):
        self.h = nnx.List([Block(config, rngs) for _ in range(future.layers)])
        self.ln_f = Norm(config)
        # It starts at zero, so attaching an encoder changes nothing.
        self.fc_out = Linear(config.width, config.width, config, rngs, std=0.0, role="readout")
        self.heads = nnx.List([LookaheadHead(config, rngs) for _ in range(future.lookahead - 1)])
        self.mix = DepthMix(config, rngs) if future.input == "all" else None
        self.remat = config.remat

    def __call__(
        self, states: list[Array], positions: Positions, caches: list[Cache] | None, keys: DropoutKeys
    ) -> tuple[Hidden, Float[Array, "batch time depth"], list[Cache]]:
        """Returns what to add to the trunk's features, the weights over depth, and the new caches."""
        if self.mix is None:
            x = standardize(states[-1])
            weights = jnp.zeros((*x.shape[:2], len(states))).at[..., -1].set(1)
        else:
            x, weights = self.mix(states)
        outputs, caches = run_blocks(self.h, x, positions, caches, keys, self.remat)
        return self.fc_out(self.ln_f(outputs[-1])), weights, caches
