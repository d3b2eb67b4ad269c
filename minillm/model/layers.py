"""The transformer block. Attributes carry GPT-2's names, so its weights load as they are."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from minillm.model.attention import Attention, residual_std
from minillm.model.cache import Cache
from minillm.model.config import ModelConfig
from minillm.model.parts import DropoutKeys, Hidden, Linear, Norm, Positions, dropout, subkeys


class MLP(nnx.Module):
    """GPT-2 bends each unit with GELU. Llama makes two sets of units, and one gates the other."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs):
        self.gated = config.block == "llama"
        self.c_fc = Linear(config.width, (2 if self.gated else 1) * config.inner_width, config, rngs)
        self.c_proj = Linear(config.inner_width, config.width, config, rngs, residual_std(config))

    def __call__(self, x: Hidden) -> Hidden:
        if self.gated:
            gate, units = jnp.split(self.c_fc(x), 2, axis=-1)
            return self.c_proj(jax.nn.silu(gate) * units)
        return self.c_proj(jax.nn.gelu(self.c_fc(x), approximate=True))


class Block(nnx.Module):
    """Serves training, scoring, prefill, decoding and the future encoder alike."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs):
        self.ln_1 = Norm(config)
        self.attn = Attention(config, rngs)
        self.ln_2 = Norm(config)
        self.mlp = MLP(config, rngs)
        self.config = config

    def __call__(self, x: Hidden, positions: Positions, cache: Cache | None, keys: DropoutKeys) -> tuple[Hidden, Cache]:
        attended, cache = self.attn(self.ln_1(x), positions, cache, subkeys(keys, 0))
        x = x + dropout(attended, self.config.dropout, subkeys(keys, 1))
        x = x + dropout(self.mlp(self.ln_2(x)), self.config.dropout, subkeys(keys, 2))
        return x, cache


def run_blocks(
    blocks: Iterable[Block], x: Hidden, positions: Positions, caches: list[Cache] | None, keys: DropoutKeys, remat: bool
) -> tuple[list[Array], list[Cache]]:
    """Returns x followed by every block's output, and the blocks' new caches."""
    states, new_caches = [x], []
    for index, block in enumerate(blocks):
        call = jax.checkpoint(block) if remat else block
        x, cache = call(x, positions, caches[index] if caches else None, subkeys(keys, index))
        states.append(x)
        new_caches.append(cache)
    return states, new_caches
