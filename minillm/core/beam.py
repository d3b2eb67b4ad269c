"""Beam search, by transformers' rules: grow every hypothesis, retire those that end, and keep the best of the rest.

A hypothesis is a text that may yet win. Each prompt has `width` live ones (the beam's width, not the model's), scored
by their total log-probability. That falls with every token, so a finished one is ranked by
total / new tokens^length_penalty. The whole search is one compiled loop.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from minillm.core.decode import State, repeat_while
from minillm.core.gpt import GPT
from minillm.generation.options import Beam
from minillm.generation.rules import Rules
from minillm.generation.texts import StopTexts, Text
from minillm.generation.tree import Tree
from minillm.system.devices import padded


class Hypotheses(NamedTuple):
    """Each prompt's, best first. Arrays have fixed shapes, so a score of -inf marks a place that holds none."""

    tokens: Int[Array, "batch count time"]
    logprobs: Float[Array, "batch count time"]  # of each token
    length: Int[Array, "batch count"]
    score: Float[Array, "batch count"]

    def take(self, index: Int[Array, "batch kept"]) -> "Hypotheses":
        return Hypotheses(*(x[jnp.arange(len(x))[:, None], index] for x in self))


class Search(NamedTuple):
    live: Hypotheses
    finished: Hypotheses
    done: Bool[Array, "batch"]
    new_tokens: Array
    tree: Tree  # the live hypotheses' KV cache, in which a beginning that they share is stored once


def beam_search(model: GPT, rules: Rules, state: State, texts: list[Text], beam: Beam) -> State:
    """Extend each row of `state` by its best finished hypothesis."""
    limit, length_penalty = np.array([text.limit for text in texts], np.int32), np.float32(beam.length_penalty)
    room = padded(limit.max(), 32)  # new tokens that the cache holds; it is rounded up, so that few sizes are compiled
    return search(model, rules, state, limit, length_penalty, beam.width, room, StopTexts.of(texts[0]))


@functools.partial(jax.jit, static_argnames=("width", "room", "stops"))
def search(
    model: GPT, rules: Rules, state: State, limit: Array, length_penalty: Array, width: int, room: int, stops: StopTexts
) -> State:
    def step(now: Search) -> Search:
        new_tokens = now.new_tokens + 1
        logits, tree = now.tree.feed(model, now.live.tokens, now.live.length)  # the model, on each one's last token
        grown, parents, token = grow(rules, now.live, jax.nn.log_softmax(logits))

        # A hypothesis that ends, or reaches the limit, is finished if it is among the `width` best candidates.
        ends = rules.is_end(token) | stops.found(grown.tokens, grown.length, new_tokens)
        is_last = new_tokens == limit
        retires = (ends | is_last[:, None]) & (jnp.arange(token.shape[1]) < width) & ~now.done[:, None]
        final_score = grown.score / new_tokens**length_penalty
        finished = retire(now.finished, grown._replace(score=jnp.where(retires, final_score, -jnp.inf)))

        score, kept = jax.lax.top_k(jnp.where(ends, -jnp.inf, grown.score), width)
        live = grown.take(kept)._replace(score=score)
        # Stop once the best live hypothesis, if it ended here, would not beat the worst of `width` finished ones.
        is_hopeless = score[:, 0] / new_tokens**length_penalty <= finished.score[:, -1]
        tree = tree.follow(jnp.take_along_axis(parents, kept, axis=1))  # each inherits its parent's part of the cache
        return Search(live, finished, now.done | is_hopeless | is_last, new_tokens, tree)

    tokens, logprobs, length = (jnp.repeat(x[:, None], width, 1) for x in (state.tokens, state.logprobs, state.length))
    none = Hypotheses(tokens, logprobs, length, jnp.full(length.shape, -jnp.inf, jnp.float32))
    prompt = none._replace(score=none.score.at[:, 0].set(0))  # at first, the one live hypothesis is the prompt
    first = Search(prompt, none, limit == 0, jnp.int32(0), Tree.of(state, width, room))
    finished = repeat_while(lambda now: ~now.done.all(), step, first).finished

    tokens, logprobs, length, score = (x[:, 0] for x in finished)
    # Only a model whose logits are NaN finishes none. It gets one token of NaN, which the host reports.
    logprobs = jnp.where(jnp.isfinite(score)[:, None], logprobs, jnp.nan)
    return state._replace(tokens=tokens, logprobs=logprobs, length=jnp.maximum(length, state.length + 1), caches=[])


def grow(rules: Rules, live: Hypotheses, logprobs: Float[Array, "hypotheses vocab"]) -> tuple[Hypotheses, Array, Array]:
    """The best ways to add one token to a live hypothesis, with the parent and the new token of each."""
    batch, width, time = live.tokens.shape
    totals = live.score.reshape(-1, 1) + rules.penalize(logprobs, live.tokens.reshape(-1, time), live.length.ravel())
    count = (1 + len(rules.ends)) * width  # so that `width` go on, even if every parent also takes each end token
    score, index = jax.lax.top_k(totals.reshape(batch, -1), count)
    parents, token = jnp.divmod(index, totals.shape[1])
    logprob = logprobs.reshape(batch, width, -1)[jnp.arange(batch)[:, None], parents, token]

    grown = live.take(parents)
    is_new = jnp.arange(time) == grown.length[..., None]
    tokens = jnp.where(is_new, token[..., None], grown.tokens)
    logprobs = jnp.where(is_new, logprob[..., None], grown.logprobs)
    return Hypotheses(tokens, logprobs, grown.length + 1, score), parents, token


def retire(finished: Hypotheses, newly: Hypotheses) -> Hypotheses:
    """The best of both, as many as were kept before."""
    both = jax.tree.map(lambda old, new: jnp.concatenate([old, new], axis=1), finished, newly)
    return both.take(jax.lax.top_k(both.score, finished.score.shape[1])[1])
