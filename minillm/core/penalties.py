"""Two ways to stop a model from repeating itself. Both count the prompt as well as the generated tokens."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

Scores = Float[Array, "batch vocab"]  # logits or log-probabilities; a score of -inf rules a token out
Tokens = Int[Array, "batch time"]  # each sequence so far, followed by padding
Lengths = Int[Array, "batch"]  # the number of real tokens in each sequence


def repetition_penalty(scores: Scores, tokens: Tokens, length: Lengths, penalty: ArrayLike) -> Scores:
    """Lower the score of each token that has already occurred: divide it if positive, and multiply it if negative."""
    is_real = jnp.arange(tokens.shape[1]) < length[:, None]
    seen = _vocabulary_mask(tokens, is_real, scores.shape[1])
    return jnp.where(seen, jnp.where(scores > 0, scores / penalty, scores * penalty), scores)


def no_repeat_ngram(scores: Scores, tokens: Tokens, length: Lengths, n: int, fallback: int) -> Scores:
    """Rule out each token that would repeat an n-gram. If no token is left, allow `fallback`, usually the end token."""
    banned = _vocabulary_mask(tokens, follows_same_prefix(tokens, length, n), scores.shape[1])
    scores = jnp.where(banned, -jnp.inf, scores)
    return scores.at[:, fallback].set(jnp.where(jnp.isneginf(scores).all(-1), 0, scores[:, fallback]))


def follows_same_prefix(tokens: Tokens, length: Lengths, n: int) -> Bool[Array, "batch time"]:
    """Mark each position whose n − 1 preceding tokens equal the last n − 1 tokens of the sequence.

    For "a b c a b" and n = 3, it marks the "c": generating another "c" would repeat the 3-gram "a b c".
    """
    index = jnp.arange(tokens.shape[1])
    follows = (index >= n - 1) & (index < length[:, None])
    for back in range(1, n):
        recent = jnp.take_along_axis(tokens, length[:, None] - back, axis=1, mode="clip")  # tokens[length - back]
        follows &= jnp.roll(tokens, back, axis=1) == recent
    return follows


def _vocabulary_mask(tokens: Tokens, marked: Bool[Array, "batch time"], vocab_size: int) -> Bool[Array, "batch vocab"]:
    """Return a mask over the vocabulary that is true for the tokens at the marked positions."""
    ids = jnp.where(marked, tokens, vocab_size)  # an unmarked position gets an index past the end, which is dropped
    sequences = jnp.arange(len(tokens))[:, None]
    return jnp.zeros((len(tokens), vocab_size), bool).at[sequences, ids].set(True, mode="drop")
