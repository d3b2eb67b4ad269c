"""The compiled loop for greedy decoding and sampling. decoder.py calls `prefill` for the prompts, then `run`.

The KV cache always holds every token but the last, which the next step feeds. Rows are padded on the right: padding
lands in places that are overwritten before any query can see them, so there is no pad token and no padding mask.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from minillm.decoding.filters import Filters, History, Lengths, Scores, draw, no_repeat_ngram, repetition_penalty
from minillm.model.gpt import GPT
from minillm.model.layers import Activations, KVCache
from minillm.model.rearranged import lengthen, untranspose
from minillm.system import hardware

T = TypeVar("T")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rules:
    """How tokens are chosen. Only the static fields, and whether a field is None, shape the compiled code."""

    filters: Filters | None  # None is greedy
    seed: ArrayLike
    repetition_penalty: ArrayLike | None
    no_repeat_ngram: int = field(metadata={"static": True})
    ends: tuple[int, ...] = field(metadata={"static": True})
    vocab_size: int = field(metadata={"static": True})  # the tokenizer's: a model may have padding rows beyond it

    def is_end(self, tokens: Array) -> Array:
        return jnp.isin(tokens, jnp.array(self.ends))

    def penalize(self, scores: Scores, history: History, length: Lengths) -> Scores:
        scores = scores[:, : self.vocab_size]
        if self.repetition_penalty is not None:
            scores = repetition_penalty(scores, history, length, self.repetition_penalty)
        if self.no_repeat_ngram:
            scores = no_repeat_ngram(scores, history, length, self.no_repeat_ngram)
            stuck = jnp.isneginf(scores).all(-1)  # if every token would repeat, the text ends
            scores = scores.at[:, self.ends[0]].set(jnp.where(stuck, 0, scores[:, self.ends[0]]))
        return scores

    def choose(self, logits: Scores, history: History, length: Lengths) -> Int[Array, "batch"]:
        """A draw depends on the seed, the row and the position alone, so it is the same however it was reached."""
        scores = self.penalize(logits, history, length)
        if self.filters is None:
            return scores.argmax(-1)

        def one_row(scores: Array, row: Array, position: Array) -> Array:
            rng = jax.random.fold_in(jax.random.fold_in(jax.random.key(self.seed), row), position)
            return draw(scores, rng)

        return jax.vmap(one_row)(self.filters.apply(scores), jnp.arange(len(length)), length)


class DecodeState(NamedTuple):
    tokens: History
    logprobs: Float[Array, "batch time"]  # of each new token, under the unfiltered model
    length: Lengths
    ended: Bool[Array, "batch"]
    passes: Int[Array, "batch"]  # of the model
    drafts: Int[Array, "batch drafts"]  # guesses at the next tokens, when speculating
    start: Int[Array, "batch"]  # where in `tokens` the window begins: a position is a place in `tokens` minus this
    caches: list[KVCache]  # empty for a model that cannot use any

    def active(self, until: Lengths) -> Bool[Array, "batch"]:
        return ~self.ended & (self.length < until)


@functools.partial(jax.jit, static_argnames="length")
def prefill(model: GPT, window: Int[Array, "batch time"], length: int) -> list[KVCache]:
    """KV caches of this length, which begin with the window's keys and values."""
    return lengthen(untranspose(model).forward(window)[1], length - window.shape[1])


def feed(model: GPT, state: DecodeState) -> tuple[Activations, DecodeState]:
    """Run the model on each row's last token and its drafts, if any."""
    last = state.length[:, None] - 1
    tokens = jnp.concatenate([jnp.take_along_axis(state.tokens, last, axis=1), state.drafts], axis=1)
    places = last + jnp.arange(tokens.shape[1])
    if not state.caches:
        history = state.tokens.at[jnp.arange(len(tokens))[:, None], places].set(tokens, mode="drop")
        return without_cache(model, history, state.start[:, None], places), state
    activations, caches = model.forward(tokens, places - state.start[:, None], state.caches)
    return activations, state._replace(caches=caches)


def without_cache(model: GPT, history: History, start: ArrayLike, places: Int[Array, "batch time"]) -> Activations:
    """What the model computes at `places`, from the whole window."""
    window = jnp.arange(min(model.config.context, history.shape[1]))[None] + start
    return pick(model.forward(jnp.take_along_axis(history, window, axis=1, mode="clip"))[0], places - start)


def pick(activations: Activations, times: Int[Array, "batch time"]) -> Activations:
    return jax.tree.map(lambda x: jnp.take_along_axis(x, times[..., None], axis=1, mode="clip"), activations)


def append(rules: Rules, state: DecodeState, logits: Scores, active: Bool[Array, "batch"]) -> tuple[DecodeState, Array]:
    """Choose a token for every row, and add it to those that are `active`."""
    token, everyone = rules.choose(logits, state.tokens, state.length), jnp.arange(len(active))
    place = jnp.where(active, state.length, state.tokens.shape[1])  # a write past the end is dropped
    logprob = logits[everyone, token] - jax.nn.logsumexp(logits, -1)
    return state._replace(
        tokens=state.tokens.at[everyone, place].set(token, mode="drop"),
        logprobs=state.logprobs.at[everyone, place].set(logprob, mode="drop"),
        length=state.length + active,
        ended=state.ended | (active & rules.is_end(token)),
    ), token


def one_token_step(model: GPT, rules: Rules, state: DecodeState, until: Lengths) -> DecodeState:
    activations, state = feed(model, state)
    return append(rules, state, model.logits(activations.features[:, 0]), state.active(until))[0]


def repeat_while(unfinished: Callable[[T], Array], step: Callable[[T], T], state: T) -> T:
    """`lax.while_loop`, for a `step` that leaves finished rows alone, so the condition may be tested less often."""
    if (steps := hardware.steps_between_checks()) == 1:
        return jax.lax.while_loop(unfinished, step, state)
    return jax.lax.while_loop(unfinished, lambda now: jax.lax.fori_loop(0, steps, lambda _, s: step(s), now), state)


@functools.partial(jax.jit, static_argnames="step", donate_argnames="state")
def run(step: Callable[..., DecodeState], model: GPT, rules: Rules, state: DecodeState, until: Lengths) -> DecodeState:
    """Decode until each row has ended or holds `until` tokens."""

    def advance(now: DecodeState) -> DecodeState:
        return step(untranspose(model), rules, now, until)

    return repeat_while(lambda now: now.active(until).any(), advance, state)
