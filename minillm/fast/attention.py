"""Causal attention without storing all the scores at once: cuDNN's flash attention, or one chunk of queries at a time.

`Attention.formula` may have been edited, so a fast version is used only after a numerical check shows that the two
agree.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from minillm.core.layers import DropoutRng, fold_in
from minillm.experiments.aux_loss import records_aux_loss
from minillm.experiments.check_cache import cached_check, trace_check
from minillm.system import hardware
from minillm.system.progress import log

Kernel = Callable[..., Array]  # a function of q, k, v and the dropout keys
QUERY_CHUNK = 256  # the number of queries in a chunk
_warn_once = functools.cache(log.warning)


def fast_attention(attention: Any, reference: Kernel, q: Array, k: Array, v: Array, rng: DropoutRng) -> Kernel:
    """Return the fastest kernel that computes the same as `reference`, the module's formula with a causal mask."""
    *_, time, head_dim = q.shape

    def can_replace(fast: Kernel, name: str) -> bool:
        if records_aux_loss(attention, reference, q, k, v, rng):
            cause = "records an auxiliary loss"
        elif _agree(fast, reference, q, k):
            return True
        else:
            cause = f"could not be verified against {name}"
        _warn_once(f"This model's attention {cause}, so it runs unoptimized, which takes more time and memory.")
        return False

    has_cudnn = rng is None and hardware.has_flash_attention(attention.config.dtype, head_dim, time)
    if has_cudnn and can_replace(functools.partial(_library_attention, "xla", jnp.float32), "flash attention"):
        return functools.partial(_library_attention, "cudnn", jnp.bfloat16)
    spans = functools.partial(_in_spans, attention.formula)
    return spans if time > QUERY_CHUNK and can_replace(spans, "chunked attention") else reference


def _library_attention(implementation: Any, dtype: Any, q: Array, k: Array, v: Array, _: None) -> Array:
    q, k, v = (x.astype(dtype).swapaxes(1, 2) for x in (q, k, v))
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=implementation).swapaxes(1, 2)


def _in_spans(formula: Callable[..., Array], q: Array, k: Array, v: Array, rng: DropoutRng) -> Array:
    batch, heads, time, _ = q.shape

    def span(q: Array, k: Array, v: Array, begin: Array | int) -> Array:
        mask = jnp.arange(k.shape[2]) <= begin + jnp.arange(q.shape[2])[None, :, None]
        return formula(q, k, v, mask, fold_in(rng, begin))

    if time <= 8 * QUERY_CHUNK and rng is None:
        # Each chunk gets only the keys up to its end, which skips most of the scores that the mask would remove.
        size = max(QUERY_CHUNK, time // 4)
        ends = range(size, time + size, size)
        return jnp.concatenate([span(q[:, :, e - size : e], k[:, :, :e], v[:, :, :e], e - size) for e in ends], axis=2)

    # In this loop, only one chunk's scores exist at a time. The backward pass recomputes them.
    q = jnp.pad(q, ((0, 0), (0, 0), (0, -time % QUERY_CHUNK), (0, 0)))
    at = jax.checkpoint(lambda begin: span(jax.lax.dynamic_slice_in_dim(q, begin, QUERY_CHUNK, axis=2), k, v, begin))
    spans = jax.lax.map(at, jnp.arange(0, time, QUERY_CHUNK))
    return jnp.moveaxis(spans, 0, 2).reshape(batch, heads, -1, spans.shape[-1])[:, :, :time]


def _agree(fast: Kernel, reference: Kernel, q: Array, k: Array) -> bool:
    """Compare two kernels on random inputs. This runs while the surrounding program is being traced."""

    @jax.jit
    def check(*qkv: Array) -> Array:
        expected = reference(*qkv, None)
        error = jnp.linalg.norm(fast(*qkv, None) - expected, axis=-1)
        return (error <= 0.01 * jnp.linalg.norm(expected, axis=-1)).all()

    def run(program: Any) -> bool:
        random = np.random.default_rng(0)
        qkv = [np.round(8 * random.standard_normal(x.shape, "f")) / 8 for x in shapes]  # exact in bfloat16
        # Scale the queries, so that the attention weights range from nearly uniform to sharply peaked.
        qkv[0] *= np.float32(2.0 ** (np.arange(time)[:, None] % 8 - 2) * q.shape[3] ** 0.5)
        return bool(program(*qkv))

    time = min(q.shape[2], 8 * QUERY_CHUNK)
    shapes = [jax.ShapeDtypeStruct((1, x.shape[1], time, x.shape[3]), "float32") for x in (q, k, k)]
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):  # leave any enclosing shard_map
        traced = trace_check(check, *shapes)
        if any(isinstance(x, jax.core.Tracer) for x in traced.jaxpr.consts) or len(traced.jaxpr.in_avals) > 3:
            return False  # the formula reads weights, which have no values during tracing
        with jax.core.eval_context():
            return cached_check(traced, run)
