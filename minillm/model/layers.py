"""The transformer block and its parts. Attributes carry GPT-2's names, so its weights load as they are."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, Key

from minillm.model.arithmetic import can_fuse_attention, fused_attention, matmul, matmul_turned
from minillm.model.config import ModelConfig
from minillm.model.positions import rope

Hidden = Float[Array, "batch time width"]
Positions = Int[Array, "#batch time"]
# A key per row, so a row's dropout is the same however the batch is split. None turns dropout off.
DropoutKeys = Key[Array, "batch"] | None
INIT_STD = 0.02


class Cache(NamedTuple):
    """One block's keys and values. A token's slot is its position, and it sees the slots up to its own."""

    keys: Float[Array, "batch heads slots size"]
    values: Float[Array, "batch heads slots size"]
    tree: Bool[Array, "batch time slots"] | None = None  # beams share a row, so each names the slots that it sees

    def place(self, positions: Positions) -> tuple[Positions, Bool[Array, "#batch time slots"]]:
        """The slot that each new token takes, and the slots that it sees."""
        slots = jnp.arange(self.keys.shape[2])
        if self.tree is None:
            return positions, slots <= positions[..., None]
        return (slots * self.tree).max(-1), self.tree


def subkeys(keys: DropoutKeys, index: int) -> DropoutKeys:
    return None if keys is None else jax.vmap(jax.random.fold_in, (0, None))(keys, index)


def dropout(x: Array, rate: float, keys: DropoutKeys) -> Array:
    if keys is None or rate == 0:
        return x
    keep = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - rate, x.shape[1:]))(keys)
    return jnp.where(keep, x / (1 - rate), 0)


def standardize(x: Array) -> Array:
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + 1e-5)


class LayerNorm(nnx.Module):
    def __init__(self, width: int):
        self.weight = nnx.Param(jnp.ones(width))
        self.bias = nnx.Param(jnp.zeros(width))

    def __call__(self, x: Array) -> Array:
        return standardize(x) * self.weight[...] + self.bias[...]


class Embedding(nnx.Module):
    def __init__(self, rows: int, width: int, rngs: nnx.Rngs, std: float = INIT_STD):
        self.weight = nnx.Param(std * rngs.normal((rows, width)))

    def __call__(self, ids: Int[Array, "*shape"]) -> Float[Array, "*shape width"]:
        # Padding may run past the table of positions, and must stay finite.
        return self.weight[...].at[ids].get(mode="clip").astype(jnp.float32)


class Linear(nnx.Module):
    def __init__(self, inputs: int, outputs: int, dtype: str, rngs: nnx.Rngs, std: float = INIT_STD):
        self.weight = nnx.Param(std * rngs.normal((inputs, outputs)))
        self.bias = nnx.Param(jnp.zeros(outputs))
        self.dtype, self.turned = dtype, False  # `weights.turn` stores the matrix transposed, to decode faster

    def __call__(self, x: Float[Array, "*shape inputs"]) -> Float[Array, "*shape outputs"]:
        product = matmul_turned if self.turned else matmul
        y = product(x.reshape(-1, x.shape[-1]), self.weight[...], self.dtype) + self.bias[...]
        return y.reshape(*x.shape[:-1], -1)


def residual_std(config: ModelConfig) -> float:
    """Each layer adds to the residual stream twice. This scale keeps the sum's variance independent of depth."""
    return INIT_STD / math.sqrt(2 * config.layers)


class Attention(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs):
        self.c_attn = Linear(config.width, 3 * config.width, config.dtype, rngs)
        self.c_proj = Linear(config.width, config.width, config.dtype, rngs, residual_std(config))
        self.config = config

    def __call__(
        self, x: Hidden, positions: Positions, cache: Cache | None, dropout_keys: DropoutKeys
    ) -> tuple[Hidden, Cache | None]:
        config, (batch, time, _) = self.config, x.shape
        q, k, v = (
            part.reshape(batch, time, config.heads, -1).swapaxes(1, 2)  # [batch, heads, time, size]
            for part in jnp.split(self.c_attn(x), 3, axis=-1)
        )
        if config.positions == "rope":
            q, k = rope(q, positions[:, None]), rope(k, positions[:, None])
        if cache is not None:
            own, visible = cache.place(positions)
            slots = jnp.arange(batch)[:, None, None], jnp.arange(config.heads)[:, None], own[:, None]
            k = cache.keys.at[slots].set(k, mode="drop")
            v = cache.values.at[slots].set(v, mode="drop")
            mixed, cache = self.attend(q, k, v, visible, dropout_keys), Cache(k, v)
        elif can_fuse_attention(config) and (dropout_keys is None or config.dropout == 0):
            mixed = fused_attention(q, k, v)
        else:  # queries go in spans, each with only the keys up to its end: the rest would all be masked
            span, index, parts = max(256, time // 4), jnp.arange(time), []
            for begin in range(0, time, span):
                now, past = slice(begin, begin + span), slice(begin + span)
                visible = index[past] <= index[None, now, None]
                span_dropout = subkeys(dropout_keys, begin)
                parts.append(self.attend(q[:, :, now], k[:, :, past], v[:, :, past], visible, span_dropout))
            mixed = jnp.concatenate(parts, axis=2)
        return self.c_proj(mixed.swapaxes(1, 2).reshape(x.shape)), cache

    def attend(
        self, q: Array, k: Array, v: Array, visible: Bool[Array, "#batch time slots"], dropout_keys: DropoutKeys
    ) -> Array:
        """softmax(q·k / √size) v, over the keys that each query may see."""
        scores = matmul(q / math.sqrt(q.shape[-1]), k.mT, self.config.dtype)
        weights = jax.nn.softmax(jnp.where(visible[:, None], scores, -jnp.inf))
        return matmul(dropout(weights, self.config.dropout, dropout_keys), v, self.config.dtype)


class MLP(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs):
        self.c_fc = Linear(config.width, 4 * config.width, config.dtype, rngs)
        self.c_proj = Linear(4 * config.width, config.width, config.dtype, rngs, residual_std(config))

    def __call__(self, x: Hidden) -> Hidden:
        return self.c_proj(jax.nn.gelu(self.c_fc(x), approximate=True))


class Block(nnx.Module):
    """Serves training, scoring, prefill, decoding and the future encoder alike."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs):
        self.ln_1 = LayerNorm(config.width)
        self.attn = Attention(config, rngs)
        self.ln_2 = LayerNorm(config.width)
        self.mlp = MLP(config, rngs)
        self.config = config

    def __call__(
        self, x: Hidden, positions: Positions, cache: Cache | None, keys: DropoutKeys
    ) -> tuple[Hidden, Cache | None]:
        attended, cache = self.attn(self.ln_1(x), positions, cache, subkeys(keys, 0))
        x = x + dropout(attended, self.config.dropout, subkeys(keys, 1))
        x = x + dropout(self.mlp(self.ln_2(x)), self.config.dropout, subkeys(keys, 2))
        return x, cache


def run_blocks(
    blocks: Iterable[Block], x: Hidden, positions: Positions, caches: list | None, keys: DropoutKeys
) -> tuple[list, list]:
    """Returns x followed by every block's output, and the blocks' new caches."""
    states, new_caches = [x], []
    for index, block in enumerate(blocks):
        call = jax.checkpoint(Block.__call__) if block.config.remat else Block.__call__
        x, cache = call(block, x, positions, caches[index] if caches else None, subkeys(keys, index))
        states.append(x)
        new_caches.append(cache)
    return states, new_caches
