"""Beam search in one compiled loop, by the same rules as transformers."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from minillm.decoding.loop import Rules, State, feed, repeat_while
from minillm.model.gpt import GPT


class Hypotheses(NamedTuple):
    """Each prompt's, best first."""

    tokens: Int[Array, "batch width slots"]
    logprobs: Float[Array, "batch width slots"]
    length: Int[Array, "batch width"]
    score: Float[Array, "batch width"]  # -inf marks an empty place

    def take(self, index: Int[Array, "batch kept"]) -> "Hypotheses":
        return Hypotheses(*(x[jnp.arange(len(x))[:, None], index] for x in self))


class Search(NamedTuple):
    live: Hypotheses
    finished: Hypotheses
    done: Bool[Array, "batch"]
    new_tokens: Array
    caches: list  # a row for each live hypothesis


@functools.partial(jax.jit, static_argnames="width")
def beam_search(model: GPT, rules: Rules, state: State, width: int, length_penalty: Array, limit: Array) -> State:
    """Extend each row of `state` by its best hypothesis of at most `limit[row]` tokens."""
    batch, slots = state.tokens.shape
    rows = jax.tree.map(lambda x: jnp.repeat(x, width, axis=0), state)  # the prompt was read only once

    def step(search: Search) -> Search:
        live, new_tokens = search.live, search.new_tokens + 1
        history, length = live.tokens.reshape(-1, slots), live.length.ravel()
        features, fed = feed(model, rows._replace(tokens=history, length=length, caches=search.caches))
        logprobs = jax.nn.log_softmax(model.logits(features[:, 0]))
        totals = live.score.reshape(-1, 1) + rules.penalize(logprobs, history, length)

        # Twice the width, so that enough go on even if every hypothesis also ends here.
        score, index = jax.lax.top_k(totals.reshape(batch, -1), 2 * width)
        parent, token = jnp.divmod(index, totals.shape[1])
        parent_row = jnp.arange(batch)[:, None] * width + parent
        grown = live.take(parent)
        slot = jnp.arange(slots) == grown.length[..., None]
        grown = Hypotheses(
            jnp.where(slot, token[..., None], grown.tokens),
            jnp.where(slot, logprobs[parent_row, token][..., None], grown.logprobs),
            grown.length + 1,
            score,
        )

        ends, scale = token == rules.end_of_text, new_tokens**length_penalty
        finishes = (ends | (new_tokens == limit[:, None])) & (jnp.arange(2 * width) < width) & ~search.done[:, None]
        newly = grown._replace(score=jnp.where(finishes, score / scale, -jnp.inf))
        finished = jax.tree.map(lambda old, new: jnp.concatenate([old, new], axis=1), search.finished, newly)
        finished = finished.take(jax.lax.top_k(finished.score, width)[1])

        live_score, kept = jax.lax.top_k(jnp.where(ends, -jnp.inf, score), width)
        hopeless = live_score[:, 0] / scale <= finished.score[:, -1]
        order = jnp.take_along_axis(parent_row, kept, axis=1).ravel()
        return Search(
            grown.take(kept)._replace(score=live_score),
            finished,
            search.done | hopeless | (new_tokens == limit),
            new_tokens,
            jax.tree.map(lambda cache: cache[order], fed.caches),
        )

    shaped = (x.reshape(batch, width, *x.shape[1:]) for x in (rows.tokens, rows.logprobs, rows.length))
    empty = Hypotheses(*shaped, jnp.full((batch, width), -jnp.inf, jnp.float32))  # type: ignore[call-arg]
    first = empty._replace(score=empty.score.at[:, 0].set(0))  # all rows begin alike, so only one is live
    search = repeat_while(
        lambda now: ~now.done.all(), step, Search(first, empty, state.ended, jnp.int32(0), rows.caches)
    )
    tokens, logprobs, length, score = (x[:, 0] for x in search.finished)
    logprobs = jnp.where(jnp.isfinite(score)[:, None], logprobs, jnp.nan)  # so that a broken model is noticed
    return state._replace(tokens=tokens, logprobs=logprobs, length=jnp.maximum(length, state.length + 1), caches=[])
