"""Cross-entropy as ln Σ exp(logits) − the target's logit, never holding a large batch's logits at once."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from minillm.kernels import Arithmetic
from minillm.kernels.products import matmul
from minillm.system import hardware


def token_losses(config: Arithmetic, model: Any, features: Array, targets: Array) -> tuple[Array, Array]:
    (batch, time), table = targets.shape, model.output_matrix
    padded = jnp.pad(table, ((0, -len(table) % hardware.vocabulary_multiple()), (0, 0))).astype(jnp.float32)
    needed = batch * time * len(padded) * config.lookahead / (hardware.logits_at_once() * jax.device_count())
    chunks = next((n for n in range(1, time) if n >= needed and time % n == 0), time)

    def score(rows: Array) -> tuple[Array, Array]:
        return _log_sum_and_best(config.dtype, len(table), rows, padded)

    rows = features.reshape(batch, chunks, -1, config.width).swapaxes(0, 1).reshape(chunks, -1, config.width)
    # With many chunks of time, the backward pass recomputes each one's logits instead of keeping them all.
    scored = jax.lax.map(jax.checkpoint(score) if chunks > 4 else score, rows.astype(jnp.float32))
    log_sum, best = (x.reshape(chunks, batch, -1).swapaxes(0, 1).reshape(batch, time) for x in scored)
    ours, theirs = (x.astype(config.dtype).astype(jnp.float32) for x in (features, table[targets]))
    return log_sum - (ours * theirs).sum(-1), best == targets


def _forward(dtype: str, vocab: int, rows: Array, table: Array) -> tuple[tuple[Array, Array], tuple[Array, ...]]:
    ids = jnp.arange(len(table))
    logits = matmul(rows, table.T, dtype)
    logits = logits if vocab == len(table) else jnp.where(ids < vocab, logits, -jnp.inf)
    largest = logits.max(-1, keepdims=True)
    odds = jnp.exp(logits - largest)
    total = odds.sum(-1, keepdims=True)
    best = jnp.where(logits == largest, ids, vocab).min(-1)  # a CPU takes several times as long over argmax
    return ((jnp.log(total) + largest)[:, 0], best), (rows, table, odds, total)


def _backward(dtype: str, vocab: int, kept: tuple[Array, ...], grads: tuple[Array, Array]) -> tuple[Array, Array]:
    """The logits' gradient is softmax · grad. Scaling the small factors instead saves every further pass over them."""
    rows, table, odds, total = kept
    scale = grads[0][:, None] / total
    columns = jax.lax.optimization_barrier((scale * rows).T)  # or XLA would transpose the large factor
    return scale * matmul(odds, table, dtype), matmul(columns, odds, dtype).T


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _log_sum_and_best(dtype: str, vocab: int, rows: Array, table: Array) -> tuple[Array, Array]:
    return _forward(dtype, vocab, rows, table)[0]


_log_sum_and_best.defvjp(_forward, _backward)
