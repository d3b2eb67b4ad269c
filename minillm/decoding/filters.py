"""Penalties and filters on a batch of scores. A removed token scores -inf."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from minillm.decoding.strategies import Sample

Scores = Float[Array, "batch vocab"]
History = Int[Array, "batch time"]  # prompt and output; only the first `length` of a row count
Lengths = Int[Array, "batch"]


def _marked(history: History, where: Bool[Array, "batch time"], vocab: int) -> Bool[Array, "batch vocab"]:
    rows = jnp.arange(len(history))[:, None]
    return jnp.zeros((len(history), vocab), bool).at[rows, jnp.where(where, history, vocab)].set(True, mode="drop")


def repetition_penalty(scores: Scores, history: History, length: Lengths, penalty: ArrayLike) -> Scores:
    """Divide a seen token's positive score, or multiply its negative one."""
    seen = _marked(history, jnp.arange(history.shape[1]) < length[:, None], scores.shape[1])
    return jnp.where(seen, jnp.where(scores > 0, scores / penalty, scores * penalty), scores)


def continuations(history: History, length: Lengths, n: int) -> Bool[Array, "batch time"]:
    """The places of the tokens that have followed the last n - 1 tokens before."""
    places = jnp.arange(history.shape[1])
    follows = (places >= n - 1) & (places < length[:, None])
    for back in range(1, n):
        recent = jnp.take_along_axis(history, length[:, None] - back, axis=1, mode="clip")
        follows &= jnp.roll(history, back, axis=1) == recent
    return follows


def no_repeat_ngram(scores: Scores, history: History, length: Lengths, n: int) -> Scores:
    return jnp.where(_marked(history, continuations(history, length, n), scores.shape[1]), -jnp.inf, scores)


def top_k(scores: Scores, k: ArrayLike) -> Scores:
    """Keep the k likeliest tokens."""
    return keep_best(scores, jnp.ones_like(scores), k)


def top_p(scores: Scores, p: ArrayLike) -> Scores:
    """Keep the fewest likeliest tokens whose mass reaches p: nucleus sampling."""
    return keep_best(scores, jax.nn.softmax(scores), p)


def keep_best(scores: Scores, weights: Scores, total: ArrayLike) -> Scores:
    """Keep the fewest best-scoring tokens whose weights reach `total`. Scores must be at most 0.

    Sorting GPT-2's vocabulary would take half as long as the model, so the cut-off is found by bisection, one bit at a
    time: read as integers, floats of one sign are in the same order as before.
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


class Filters(NamedTuple):
    """A Sample's numbers as arrays, so that other values compile nothing new."""

    temperature: np.float32
    top_k: np.float32 | None
    top_p: np.float32
    min_p: np.float32

    @classmethod
    def of(cls, sample: Sample) -> "Filters":
        k = np.float32(sample.top_k) if sample.top_k else None
        p = (sample.top_p or 1) if sample.temperature else 0  # greedy: one token, even of several that tie
        return cls(np.float32(sample.temperature), k, np.float32(p), np.float32(sample.min_p or 0))

    def apply(self, scores: Scores) -> Scores:
        scores = (scores - scores.max(-1, keepdims=True)) / jnp.maximum(self.temperature, 1e-30)
        if self.top_k is not None:
            scores = top_k(scores, self.top_k)
        # p = 1 keeps everything, even where rounding lets the sum reach 1 early.
        scores = jax.lax.cond(self.top_p < 1, lambda: top_p(scores, self.top_p), lambda: scores)
        return jnp.where(scores >= jnp.log(self.min_p), scores, -jnp.inf)  # p / p_max = exp(score)


def draw(scores: Float[Array, "vocab"], rng: Array) -> Array:
    """A sample from softmax(scores): the best score after adding Gumbel noise.

    Noise for a whole vocabulary is slow to make, so first draw a group of 256 tokens by its mass, then a token in it.
    """
    groups = jnp.pad(scores, (0, -len(scores) % 256), constant_values=-jnp.inf).reshape(-1, 256)
    noise = jax.random.gumbel(rng, (256 + len(groups),))
    group = (jax.nn.logsumexp(groups, -1) + noise[256:]).argmax()
    return 256 * group + (groups[group] + noise[:256]).argmax()
