"""Choosing the next token: the most likely one (greedy), or a random one after temperature, top-k, top-p and min-p.

Each filter takes log-probabilities of the shape [batch, vocab], and removes a token by setting its value to -inf.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from .penalties import Lengths, Scores, Tokens, no_repeat_ngram, repetition_penalty

STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class DecodingConfig:
    """How to choose tokens. The defaults sample from the model's unmodified distribution.

    Changing a STATIC field compiles the decoding loop again. The other fields are inputs of the compiled code.
    """

    greedy: bool = field(default=False, metadata=STATIC)  # always take the most likely token
    # These five are numbers, which become arrays inside compiled code. Each default turns its filter off.
    temperature: Any = 1.0
    top_k: Any = math.inf
    top_p: Any = 1.0
    min_p: Any = 0.0
    repetition_penalty: Any = None
    no_repeat_ngram: int = field(default=0, metadata=STATIC)  # 0 turns it off
    end_tokens: tuple[int, ...] = field(default=(), metadata=STATIC)  # end-of-sequence (EOS) tokens
    vocab_size: int | None = field(default=None, metadata=STATIC)  # never choose an id this large or larger
    seed: Any = 0
    first_index: Any = 0  # if prompts are decoded in several batches, the index of this batch's first prompt

    def is_end(self, tokens: Array) -> Array:
        return jnp.isin(tokens, jnp.array(self.end_tokens, int))


def choose_token(config: DecodingConfig, logits: Scores, tokens: Tokens, length: Lengths) -> Int[Array, "batch"]:
    """Choose the next token of each sequence. `tokens` holds the sequences so far, which the penalties need."""
    scores = apply_penalties(config, logits, tokens, length)
    if config.greedy:
        return scores.argmax(-1)

    def sample_one(logprobs: Array, index: Array, position: Array) -> Array:
        # The random key depends on the seed, the prompt's index and the position, so batching changes no sample.
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(config.seed), index), position)
        return sample(logprobs, key)

    indices = config.first_index + jnp.arange(len(length))
    return jax.vmap(sample_one)(apply_filters(config, scores), indices, length)


def apply_penalties(config: DecodingConfig, scores: Scores, tokens: Tokens, length: Lengths) -> Scores:
    scores = scores[:, : config.vocab_size]
    if config.repetition_penalty is not None:
        scores = repetition_penalty(scores, tokens, length, config.repetition_penalty)
    if config.no_repeat_ngram:
        fallback = config.end_tokens[0] if config.end_tokens else 0
        scores = no_repeat_ngram(scores, tokens, length, config.no_repeat_ngram, fallback)
    return scores


def apply_filters(config: DecodingConfig, scores: Scores) -> Scores:
    """Return the log-probabilities to sample from."""
    logprobs = with_temperature(scores, config.temperature)
    # jax.lax.cond(condition, f, g, x) is a compiled `f(x) if condition else g(x)`. It skips a filter that is not set.
    logprobs = jax.lax.cond(config.top_k < scores.shape[-1], lambda x: top_k(x, config.top_k), lambda x: x, logprobs)
    logprobs = jax.lax.cond(config.top_p < 1, lambda x: top_p(x, config.top_p), lambda x: x, logprobs)
    return min_p(logprobs, config.min_p)


def with_temperature(scores: Scores, temperature: ArrayLike) -> Scores:
    """ln softmax(scores / temperature). A temperature below 1 sharpens the distribution, and 0 is greedy."""
    scores = scores - scores.max(-1, keepdims=True)  # the best score becomes 0, so a tiny temperature cannot overflow
    return jax.nn.log_softmax(scores / jnp.maximum(temperature, 1e-30))


def top_k(logprobs: Scores, k: ArrayLike) -> Scores:
    """Keep the k most likely tokens, and rescale their probabilities to sum to 1."""

    def keep(sorted_logprobs: Array) -> Array:
        return jnp.arange(sorted_logprobs.shape[-1]) < k

    return jax.nn.log_softmax(keep_most_likely(logprobs, keep))


def top_p(logprobs: Scores, p: ArrayLike) -> Scores:
    """Nucleus sampling: keep the smallest set of most likely tokens whose total probability reaches p."""

    def keep(sorted_logprobs: Array) -> Array:
        probs = jnp.exp(sorted_logprobs)
        total_before = probs.cumsum(-1) - probs  # the total probability of the more likely tokens
        return total_before < p

    return keep_most_likely(logprobs, keep)


def min_p(logprobs: Scores, p: ArrayLike) -> Scores:
    """Keep the tokens that are at least p times as likely as the most likely token."""
    return jnp.where(logprobs >= logprobs.max(-1, keepdims=True) + jnp.log(p), logprobs, -jnp.inf)


def keep_most_likely(logprobs: Scores, keep: Callable, shortlists: tuple[int, ...] = (256, 2048, 8192)) -> Scores:
    """Sort the tokens from most to least likely, and remove those for which `keep` returns false.

    Sorting GPT-2's whole vocabulary takes half as long as running the model, so only a shortlist of the most likely
    tokens is sorted at first. If `keep` accepts the whole shortlist, a longer one is tried. This is exact as long as
    `keep` rejects every token after the first one that it rejects.
    """
    batch, vocab_size = logprobs.shape
    count = min((vocab_size, *shortlists))
    sorted_logprobs, ids = jax.lax.top_k(logprobs, count)
    kept = keep(sorted_logprobs)
    result = jnp.full_like(logprobs, -jnp.inf)
    result = result.at[jnp.arange(batch)[:, None], ids].set(jnp.where(kept, sorted_logprobs, -jnp.inf))
    if count == vocab_size:
        return result
    return jax.lax.cond(kept[..., -1].any(), lambda: keep_most_likely(logprobs, keep, shortlists[1:]), lambda: result)


def sample(logprobs: Float[Array, "vocab"], key: Array) -> Array:
    """Draw one token, like `torch.multinomial`.

    This is the Gumbel-max trick: argmax(logprobs + Gumbel noise) picks each token with exactly its probability.
    Generating noise for a whole vocabulary is slow, so the trick is used twice: first to pick a group of 256 tokens by
    their total probability, and then to pick a token within that group.
    """
    groups = jnp.pad(logprobs, (0, -len(logprobs) % 256), constant_values=-jnp.inf).reshape(-1, 256)
    noise = jax.random.gumbel(key, (256 + len(groups),))
    group = (jax.nn.logsumexp(groups, -1) + noise[256:]).argmax()
    return 256 * group + (groups[group] + noise[:256]).argmax()
