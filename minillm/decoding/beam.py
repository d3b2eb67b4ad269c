"""Beam search in one compiled loop, by the same rules as transformers.

A prompt's beams share one row of the KV cache, as a tree: each step adds a place for each beam, and a beam sees the
prompt and its own ancestors. So choosing among beams reorders a mask, and no key or value is ever copied.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from minillm.decoding.loop import DecodeState, Rules, repeat_while, without_cache
from minillm.model.gpt import GPT
from minillm.model.layers import KVCache, Mask
from minillm.model.rearranged import TreeCache, lengthen, untranspose


def _feed(model: GPT, live: "Hypotheses", caches: list[KVCache], tree: Mask) -> tuple[Array, list[KVCache]]:
    """The logits after each hypothesis' last token."""
    if not caches:
        history = live.tokens.reshape(-1, live.tokens.shape[2])
        return model.logits(without_cache(model, history, 0, live.length.reshape(-1, 1) - 1).features), []
    last = jnp.take_along_axis(live.tokens, live.length[..., None] - 1, axis=2, mode="clip")[..., 0]
    activations, caches = model.forward(last, live.length - 1, [TreeCache(c.k, c.v, tree) for c in caches])
    return model.logits(activations.features), [KVCache(c.k, c.v) for c in caches]


class Hypotheses(NamedTuple):
    """Each prompt's, best first."""

    tokens: Int[Array, "batch width time"]
    logprobs: Float[Array, "batch width time"]
    length: Int[Array, "batch width"]
    score: Float[Array, "batch width"]  # -inf marks an empty place

    def take(self, index: Int[Array, "batch kept"]) -> "Hypotheses":
        return Hypotheses(*(x[jnp.arange(len(x))[:, None], index] for x in self))


class Search(NamedTuple):
    live: Hypotheses
    finished: Hypotheses
    done: Bool[Array, "batch"]
    new_tokens: Array
    ancestors: Bool[Array, "batch width cache_places"]  # of each live hypothesis
    caches: list[KVCache]


@functools.partial(jax.jit, static_argnames=("width", "room"))
def beam_search(
    model: GPT, rules: Rules, state: DecodeState, width: int, room: int, length_penalty: Array, limit: Array
) -> DecodeState:
    """Extend each row of `state` by its best hypothesis of at most `limit[row]` tokens, which is at most `room`."""
    batch, time = state.tokens.shape
    caches = lengthen(state.caches, (width - 1) * room)
    cache_places = jnp.arange(caches[0].k.shape[2] if caches else 0)
    past_prompt = cache_places - (state.length[:, None, None] - 1)
    candidates = (1 + len(rules.ends)) * width  # so that enough go on even if every hypothesis also ends here

    def step(search: Search) -> Search:
        live, new_tokens = search.live, search.new_tokens + 1
        history, length = live.tokens.reshape(-1, time), live.length.ravel()
        tree = search.ancestors | (past_prompt == search.new_tokens * width + jnp.arange(width)[:, None])
        logits, caches = _feed(untranspose(model), live, search.caches, tree)
        logprobs = jax.nn.log_softmax(logits.reshape(batch * width, -1))
        totals = live.score.reshape(-1, 1) + rules.penalize(logprobs, history, length)

        score, index = jax.lax.top_k(totals.reshape(batch, -1), candidates)
        parent, token = jnp.divmod(index, totals.shape[1])
        parent_row = jnp.arange(batch)[:, None] * width + parent
        grown = live.take(parent)
        place = jnp.arange(time) == grown.length[..., None]
        grown = Hypotheses(
            jnp.where(place, token[..., None], grown.tokens),
            jnp.where(place, logprobs[parent_row, token][..., None], grown.logprobs),
            grown.length + 1,
            score,
        )

        ends, scale = rules.is_end(token), new_tokens**length_penalty
        finishes = (ends | (new_tokens == limit[:, None])) & (jnp.arange(candidates) < width) & ~search.done[:, None]
        newly = grown._replace(score=jnp.where(finishes, score / scale, -jnp.inf))
        finished = jax.tree.map(lambda old, new: jnp.concatenate([old, new], axis=1), search.finished, newly)
        finished = finished.take(jax.lax.top_k(finished.score, width)[1])

        live_score, kept = jax.lax.top_k(jnp.where(ends, -jnp.inf, score), width)
        hopeless = live_score[:, 0] / scale <= finished.score[:, -1]
        return Search(
            grown.take(kept)._replace(score=live_score),
            finished,
            search.done | hopeless | (new_tokens == limit),
            new_tokens,
            jnp.take_along_axis(tree, jnp.take_along_axis(parent, kept, axis=1)[..., None], axis=1),
            caches,
        )

    shaped = (jnp.repeat(x[:, None], width, axis=1) for x in (state.tokens, state.logprobs, state.length))
    empty = Hypotheses(*shaped, jnp.full((batch, width), -jnp.inf, jnp.float32))  # type: ignore[call-arg]
    first = empty._replace(score=empty.score.at[:, 0].set(0))  # all rows begin alike, so only one is live
    search = Search(first, empty, state.ended, jnp.int32(0), jnp.repeat(past_prompt < 0, width, axis=1), caches)
    search = repeat_while(lambda now: ~now.done.all(), step, search)
    tokens, logprobs, length, score = (x[:, 0] for x in search.finished)
    logprobs = jnp.where(jnp.isfinite(score)[:, None], logprobs, jnp.nan)  # so that a broken model is noticed
    return state._replace(tokens=tokens, logprobs=logprobs, length=jnp.maximum(length, state.length + 1), caches=[])
