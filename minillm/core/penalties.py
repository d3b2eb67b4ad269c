"""Two ways to keep a text from repeating itself. A removed token scores -inf."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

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


def no_repeat_ngram(scores: Scores, history: History, length: Lengths, n: int, end: int) -> Scores:
    """Remove the tokens that would repeat n in a row. If that leaves none, the text ends."""
    scores = jnp.where(_marked(history, continuations(history, length, n), scores.shape[1]), -jnp.inf, scores)
    return scores.at[:, end].set(jnp.where(jnp.isneginf(scores).all(-1), 0, scores[:, end]))
