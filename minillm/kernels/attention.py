"""Attention that skips what the mask would remove, never copies shared keys, and holds few scores at once."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array

from minillm.kernels import Arithmetic
from minillm.kernels.products import matmul
from minillm.system import devices, hardware

SPAN = 256  # queries


def attention(config: Arithmetic, q: Array, k: Array, v: Array, visible: Array | None, dropout_keys: None) -> Array:
    time, size = q.shape[2:]
    if visible is not None:
        return _masked(config, q, k, v, visible)
    if hardware.can_fuse_attention(config.dtype, size, time):
        return _fused(q, k, v)
    return _in_spans(config, q, k, v) if time <= 8 * SPAN else _in_a_loop(config, q, k, v)


def _masked(config: Arithmetic, q: Array, k: Array, v: Array, visible: Array) -> Array:
    """The heads that share keys become more rows of one product."""
    batch, heads, _, size = q.shape
    shared = k.shape[1]
    scores = matmul(q.reshape(batch, shared, -1, size) / math.sqrt(size), k.mT, config.dtype)
    visible = jnp.tile(visible, (1, heads // shared, 1))
    weights = jax.nn.softmax(jnp.where(visible[:, None], scores, -jnp.inf))
    return matmul(weights, v, config.dtype).reshape(q.shape)


def _in_spans(config: Arithmetic, q: Array, k: Array, v: Array) -> Array:
    """Each span of queries gets only the keys up to its end."""
    time = q.shape[2]
    span, index, parts = max(SPAN, time // 4), jnp.arange(time), []
    for begin in range(0, time, span):
        now, past = slice(begin, begin + span), slice(begin + span)
        parts.append(_masked(config, q[:, :, now], k[:, :, past], v[:, :, past], index[past] <= index[None, now, None]))
    return jnp.concatenate(parts, axis=2)


def _in_a_loop(config: Arithmetic, q: Array, k: Array, v: Array) -> Array:
    """A long text's scores would not fit in memory, so only one span's exist at a time, in the backward pass too."""
    batch, heads, time, size = q.shape
    q = jnp.pad(q, ((0, 0), (0, 0), (0, -time % SPAN), (0, 0)))

    @jax.checkpoint
    def span(begin: Array) -> Array:
        visible = jnp.arange(time) <= begin + jnp.arange(SPAN)[None, :, None]
        return _masked(config, jax.lax.dynamic_slice_in_dim(q, begin, SPAN, axis=2), k, v, visible)

    spans = jax.lax.map(span, jnp.arange(0, time, SPAN))
    return jnp.moveaxis(spans, 0, 2).reshape(batch, heads, -1, size)[:, :, :time]


def _fused(q: Array, k: Array, v: Array) -> Array:
    """cuDNN's kernel never stores the scores. Left to itself, it would follow sharded weights and gather every row."""
    split = devices.splits_rows(q)

    def own_rows(x: Array) -> Array:
        return jax.lax.with_sharding_constraint(x, devices.split_along(0)) if split else x

    q, k, v = (own_rows(x.swapaxes(1, 2).astype(jnp.bfloat16)) for x in (q, k, v))
    return own_rows(jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")).swapaxes(1, 2)
