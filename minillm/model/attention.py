"""Each token takes a weighted mean of the values at and before its own position."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from minillm.kernels import attention as fast
from minillm.kernels import twin
from minillm.model.cache import Cache, Visible
from minillm.model.config import ModelConfig
from minillm.model.parts import INIT_STD, DropoutKeys, Hidden, Linear, Positions, dropout, matmul, subkeys
from minillm.model.positions import rope


@twin(fast.attention, where=lambda q, k, v, visible, dropout_keys: dropout_keys is None)
def attention(
    config: ModelConfig,
    q: Float[Array, "batch heads time size"],
    k: Float[Array, "batch kv_heads slots size"],
    v: Float[Array, "batch kv_heads slots size"],
    visible: Visible | None,
    dropout_keys: DropoutKeys,
) -> Float[Array, "batch heads time size"]:
    """softmax(q·k / √size) v, over the slots that each query may see: by default, those up to its own."""
    _, heads, time, size = q.shape
    if visible is None:
        visible = jnp.tri(time, dtype=bool)[None]
    group = heads // k.shape[1]  # this many heads of queries share a head of keys and values
    k, v = jnp.repeat(k, group, axis=1), jnp.repeat(v, group, axis=1)
    scores = matmul(config, q / math.sqrt(size), k.mT)
    weights = jax.nn.softmax(jnp.where(visible[:, None], scores, -jnp.inf))
    return matmul(config, dropout(weights, config.dropout, dropout_keys), v)


def residual_std(config: ModelConfig) -> float:
    """Each layer adds to the residual stream twice. This scale keeps the sum's variance independent of depth."""
    return INIT_STD / math.sqrt(2 * config.layers)


class Attention(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs):
        self.c_attn = Linear(config.width, (config.heads + 2 * config.key_heads) * config.head_size, config, rngs)
        self.c_proj = Linear(config.width, config.width, config, rngs, residual_std(config))
        self.config = config

    def __call__(
        self, x: Hidden, positions: Positions, cache: Cache | None, dropout_keys: DropoutKeys
    ) -> tuple[Hidden, Cache]:
        """Without a cache the tokens see only each other, and their keys and values become a new one."""
        config, (batch, time, _) = self.config, x.shape
        qkv = jnp.split(self.c_attn(x), [config.width, config.width + config.key_heads * config.head_size], axis=-1)
        q, k, v = (part.reshape(batch, time, -1, config.head_size).swapaxes(1, 2) for part in qkv)
        if config.positions == "rope":
            q = rope(q, positions[:, None], config.rope_base)
            k = rope(k, positions[:, None], config.rope_base)
        cache, visible = (Cache(k, v), None) if cache is None else cache.update(k, v, positions)
        mixed = self.attend(q, cache.k, cache.v, visible, subkeys(dropout_keys, 0) if config.dropout else None)
        return self.c_proj(mixed.swapaxes(1, 2).reshape(x.shape)), cache

    def attend(self, q: Array, k: Array, v: Array, visible: Visible | None, dropout_keys: DropoutKeys) -> Array:
        return attention(self.config, q, k, v, visible, dropout_keys)
