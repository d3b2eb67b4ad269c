"""Causal attention without holding all its scores at once: the formula on a span of queries at a time, or cuDNN's."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

from minillm.model.config import ModelConfig
from minillm.model.layers import DropoutRng, fold_in
from minillm.system import hardware

SPAN = 256  # queries


def in_spans(attention: Callable[..., Array], q: Array, k: Array, v: Array, rng: DropoutRng) -> Array:
    batch, heads, time, _ = q.shape
    if time <= SPAN:
        return attention(q, k, v, jnp.tri(time, dtype=bool)[None], rng)

    def span(q: Array, k: Array, v: Array, begin: Array | int) -> Array:
        mask = jnp.arange(k.shape[2]) <= begin + jnp.arange(q.shape[2])[None, :, None]
        return attention(q, k, v, mask, fold_in(rng, begin))

    if time <= 8 * SPAN and rng is None:
        # Each span gets only the keys up to its end, which skips most of what the mask would remove.
        ends = range(size := max(SPAN, time // 4), time + size, size)
        return jnp.concatenate([span(q[:, :, e - size : e], k[:, :, :e], v[:, :, :e], e - size) for e in ends], axis=2)

    # In this loop only one span's scores exist at a time. The backward pass computes them again.
    q = jnp.pad(q, ((0, 0), (0, 0), (0, -time % SPAN), (0, 0)))
    at = jax.checkpoint(lambda begin: span(jax.lax.dynamic_slice_in_dim(q, begin, SPAN, axis=2), k, v, begin))
    spans = jax.lax.map(at, jnp.arange(0, time, SPAN))
    return jnp.moveaxis(spans, 0, 2).reshape(batch, heads, -1, spans.shape[-1])[:, :, :time]


def can_flash(config: ModelConfig, score_mod: Callable[..., Array], q: Array) -> bool:
    """cuDNN knows nothing of `score_mod`, so that must compute nothing."""
    batch, heads, time, size = q.shape
    if not hardware.has_flash_attention(config.dtype, size, time):
        return False
    positions = jax.ShapeDtypeStruct((1, 1, time, time), jnp.int32)
    return not jax.make_jaxpr(score_mod)(
        jax.ShapeDtypeStruct((batch, heads, time, time), "f"), positions, positions
    ).eqns


def flash_attention(q: Array, k: Array, v: Array) -> Array:
    q, k, v = (x.swapaxes(1, 2).astype(jnp.bfloat16) for x in (q, k, v))
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn").swapaxes(1, 2)
