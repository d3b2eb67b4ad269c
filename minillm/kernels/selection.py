"""Choosing among GPT-2's 50,257 tokens. Sorting them takes half as long as the model."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike


def top_k(_: object, scores: Array, k: ArrayLike) -> Array:
    return _keep_best(scores, jnp.ones_like(scores), k)


def top_p(_: object, scores: Array, p: ArrayLike) -> Array:
    return _keep_best(scores, jax.nn.softmax(scores), p)


def _keep_best(scores: Array, weights: Array, total: ArrayLike) -> Array:
    """Keep the fewest best-scoring tokens whose weights reach `total`. Scores must be at most 0.

    The cut-off is found one bit at a time: read as integers, floats of one sign are in the same order as before.
    """
    cost = jax.lax.bitcast_convert_type(jnp.abs(scores), jnp.int32)  # 0 for the best

    def weight_below(limit: Array) -> Array:
        return jnp.where(cost < limit, weights, 0).sum(-1, keepdims=True)

    def try_bit(index: Array, limit: Array) -> Array:
        higher = limit | (1 << (30 - index))
        return jnp.where(weight_below(higher) < total, higher, limit)

    limit = jax.lax.fori_loop(0, 31, try_bit, jnp.zeros_like(cost[:, :1]))
    tied = cost == limit  # of tokens that tie at the cut-off, take as many as are needed, lowest id first
    ahead = jnp.cumsum(tied, axis=-1) - 1
    needed = (ahead == 0) | (weight_below(limit) + ahead * weights < total)
    return jnp.where((cost < limit) | (tied & needed), scores, -jnp.inf)
