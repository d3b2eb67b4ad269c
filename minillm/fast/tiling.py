"""Attention and the loss without holding all their scores at once. Each way here gives what the formula does."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from minillm.core.config import ModelConfig
from minillm.core.layers import DropoutRng, fold_in
from minillm.experiments import source
from minillm.experiments.aux_loss import sows
from minillm.system import devices, hardware
from minillm.system.progress import log

Formula = Callable[..., Array]  # of q, k, v, a mask and dropout's keys
SPAN = 256  # queries
MOST_KEPT = 2**27  # of logits in chunks. Past that, the backward pass computes each chunk again.


def causal_attention(
    module: nnx.Module, formula: Formula, config: ModelConfig, q: Array, k: Array, v: Array, rng: DropoutRng
) -> Array:
    """The `formula` of an attention `module`: by cuDNN's kernel, or a span of queries at a time, or else whole."""
    *_, time, head_dim = q.shape
    whole, spans = functools.partial(_whole, formula), functools.partial(_in_spans, formula)

    def is_exact(fast: Callable[..., Array], name: str) -> bool:
        if source.is_stock(module):
            return True
        if sows(whole, q, k, v, rng, within=module):
            _note("This model's attention adds to the loss, so it runs as written, which takes more time and memory.")
            return False
        if not (agrees := _agree(fast, whole, q, k)):
            _note(f"This model's attention differs from {name}, so it runs as written, with more time and memory.")
        return agrees

    if config.plain:
        return whole(q, k, v, rng)
    has_cudnn = rng is None and hardware.has_flash_attention(config.dtype, head_dim, time)
    if has_cudnn and is_exact(lambda q, k, v, _: _library_attention(q, k, v, "xla"), "cuDNN's"):
        q, k, v = (x.astype(jnp.bfloat16) for x in (q, k, v))
        return _library_attention(q, k, v, "cudnn")
    if time > SPAN and is_exact(spans, "itself in spans of queries, or has weights that cannot be tried"):
        return spans(q, k, v, rng)
    return whole(q, k, v, rng)


_note = functools.cache(log.warning)


def _whole(formula: Formula, q: Array, k: Array, v: Array, rng: DropoutRng) -> Array:
    return formula(q, k, v, jnp.tri(q.shape[2], dtype=bool)[None], rng)


def _library_attention(q: Array, k: Array, v: Array, implementation: Any) -> Array:
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=implementation).swapaxes(1, 2)


def _in_spans(formula: Formula, q: Array, k: Array, v: Array, rng: DropoutRng) -> Array:
    batch, heads, time, _ = q.shape

    def span(q: Array, k: Array, v: Array, begin: Array | int) -> Array:
        mask = jnp.arange(k.shape[2]) <= begin + jnp.arange(q.shape[2])[None, :, None]
        return formula(q, k, v, mask, fold_in(rng, begin))

    if time <= 8 * SPAN and rng is None:
        # Each span gets only the keys up to its end, which skips most of what the mask would remove.
        size = max(SPAN, time // 4)
        ends = range(size, time + size, size)
        return jnp.concatenate([span(q[:, :, e - size : e], k[:, :, :e], v[:, :, :e], e - size) for e in ends], axis=2)

    # In this loop only one span's scores exist at a time. The backward pass computes them again.
    q = jnp.pad(q, ((0, 0), (0, 0), (0, -time % SPAN), (0, 0)))
    at = jax.checkpoint(lambda begin: span(jax.lax.dynamic_slice_in_dim(q, begin, SPAN, axis=2), k, v, begin))
    spans = jax.lax.map(at, jnp.arange(0, time, SPAN))
    return jnp.moveaxis(spans, 0, 2).reshape(batch, heads, -1, spans.shape[-1])[:, :, :time]


def _agree(fast: Callable[..., Array], whole: Callable[..., Array], q: Array, k: Array) -> bool:
    """Tried while the program is being traced, on made-up inputs that bfloat16 holds exactly."""
    time, random = min(q.shape[2], 8 * SPAN), np.random.default_rng(0)
    qkv = [np.round(8 * random.standard_normal((1, x.shape[1], time, x.shape[3]), "f")) / 8 for x in (q, k, k)]
    qkv[0] *= np.float32(2.0 ** (np.arange(time)[:, None] % 8 - 2) * q.shape[3] ** 0.5)  # attention from even to sharp
    with jax.ensure_compile_time_eval(), jax.default_matmul_precision("highest"):
        inputs = *map(jnp.asarray, qkv), None
        written = whole(*inputs)
        if isinstance(written, jax.core.Tracer):  # it reads weights, which have no values yet
            return False
        error = jnp.linalg.norm(fast(*inputs) - written, axis=-1)
        return bool((error <= 0.01 * jnp.linalg.norm(written, axis=-1)).all())


def in_chunks(
    function: Callable[[Array, Array], Any],
    hidden: Float[Array, "batch time width"],
    targets: Int[Array, "batch time ..."],
    config: ModelConfig,
) -> Any:
    """function(hidden, targets), a chunk of time at a time if the logits that it makes would be too many."""
    batch, time, _ = hidden.shape
    size = batch * time * config.vocab_size * config.lookahead / devices.sharing()
    if config.plain or size <= hardware.logits_at_once() or sows(function, hidden, targets):
        return function(hidden, targets)
    count = next((n for n in range(2, time) if size <= n * hardware.logits_at_once() and time % n == 0), time)
    chunks = [x.reshape(batch, count, -1, *x.shape[2:]).swapaxes(0, 1) for x in (hidden, targets)]
    each = jax.checkpoint(function) if size > MOST_KEPT else function
    results = jax.lax.map(lambda chunk: each(*chunk), chunks)
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(targets.shape), results)
