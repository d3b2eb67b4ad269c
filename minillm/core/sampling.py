"""How one token is chosen: the likeliest, or a draw after temperature, top-k, top-p and min-p.

Scores are [batch, vocab]. A filter removes a token by scoring it -inf, which is a probability of 0.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from minillm.core.penalties import History, Lengths, Scores
from minillm.generation.rules import Filters, Rules

Ranked = Float[Array, "batch tokens"]  # log-probabilities, the likeliest first


def choose(rules: Rules, logits: Scores, history: History, length: Lengths) -> Int[Array, "batch"]:
    """The next token of each text, whose `length` tokens so far are in `history`."""
    scores = rules.penalize(logits, history, length)
    if rules.filters is None:  # greedy
        return scores.argmax(-1)
    return jax.vmap(draw)(filtered(scores, rules.filters), rules.random_keys(length))


def filtered(scores: Scores, filters: Filters) -> Scores:
    """The log-probabilities to draw from. If not asked for, top-k and top-p are inf and min-p is 0: they keep all."""
    logprobs = with_temperature(scores, filters.temperature)
    needs_sorting = jnp.isfinite(filters.top_k) | jnp.isfinite(filters.top_p)
    logprobs = jax.lax.cond(needs_sorting, lambda: likeliest(logprobs, filters, filters.shortlists), lambda: logprobs)
    return min_p(logprobs, filters.min_p)


def with_temperature(scores: Scores, temperature: ArrayLike) -> Scores:
    """ln softmax(scores / T). The best score is made 0 first, so that a tiny T cannot overflow."""
    return jax.nn.log_softmax((scores - scores.max(-1, keepdims=True)) / temperature)


def top_k(ranked: Ranked, k: ArrayLike) -> Ranked:
    """Keep the k likeliest tokens."""
    return jnp.where(jnp.arange(ranked.shape[-1]) < k, ranked, -jnp.inf)


def top_p(ranked: Ranked, p: ArrayLike) -> Ranked:
    """Keep the fewest likeliest tokens whose mass reaches p: each one that has less than p before it."""
    probs = jnp.exp(ranked)
    mass_before = probs.cumsum(-1) - probs
    return jnp.where(mass_before < p, ranked, -jnp.inf)


def min_p(logprobs: Scores, p: ArrayLike) -> Scores:
    """Keep the tokens that are at least p times as likely as the best."""
    return jnp.where(logprobs >= logprobs.max(-1, keepdims=True) + jnp.log(p), logprobs, -jnp.inf)


def likeliest(logprobs: Scores, filters: Filters, shortlists: tuple[int, ...]) -> Scores:
    """Sort the tokens, apply top-k and then top-p, and put them back in their places.

    Sorting GPT-2's vocabulary takes half as long as the model, so a shortlist of the likeliest is tried first.
    `shortlists` are the lengths to try. There are none under --plain. Nor are there once you edit this file, which
    system/edits.py notices, since your filter may need tokens that a shortlist lacks.
    """
    batch, vocab = logprobs.shape
    count = min((vocab, *shortlists))
    ranked, tokens = jax.lax.top_k(logprobs, count)
    has_all_k = filters.top_k <= count
    ranked = jnp.where(has_all_k, jax.nn.log_softmax(top_k(ranked, filters.top_k)), ranked)  # those k now add up to 1
    ranked = top_p(ranked, filters.top_p)
    kept = jnp.full_like(logprobs, -jnp.inf).at[jnp.arange(batch)[:, None], tokens].set(ranked)
    if count == vocab:
        return kept
    # If top-p has removed the shortlist's last token, it would remove all the less likely ones too.
    is_enough = has_all_k | ((filters.top_k >= vocab) & jnp.isneginf(ranked[:, -1]).all())
    return jax.lax.cond(is_enough, lambda: kept, lambda: likeliest(logprobs, filters, shortlists[1:]))


def draw(logprobs: Float[Array, "vocab"], key: Array) -> Array:
    """A random token. Add Gumbel noise to each log-probability, and each token wins as often as its probability says.

    Noise for a whole vocabulary is slow to make, so first draw a group of 256 tokens by its mass, then a token in it.
    """
    groups = jnp.pad(logprobs, (0, -len(logprobs) % 256), constant_values=-jnp.inf).reshape(-1, 256)
    noise = jax.random.gumbel(key, (256 + len(groups),))
    group = (jax.nn.logsumexp(groups, -1) + noise[256:]).argmax()
    return 256 * group + (groups[group] + noise[:256]).argmax()
