"""The compiled loop for greedy decoding and sampling.

The cache always holds every token but the last, which the next step feeds. Rows are padded on the right: padding lands
in slots that are overwritten before any query can see them, so there is no pad token and no padding mask.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from minillm.decoding.filters import Filters, History, Lengths, Scores, draw, no_repeat_ngram, repetition_penalty
from minillm.model.gpt import GPT

T = TypeVar("T")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rules:
    """How tokens are chosen. Only the static fields, and whether a field is None, shape the compiled code."""

    filters: Filters | None  # None is greedy
    seed: Any
    repetition_penalty: Any
    no_repeat_ngram: int = field(metadata={"static": True})
    end_of_text: int = field(metadata={"static": True})
    vocab_size: int = field(metadata={"static": True})  # the tokenizer's: a model may have padding rows beyond it

    def penalize(self, scores: Scores, history: History, length: Lengths) -> Scores:
        scores = scores[:, : self.vocab_size]
        if self.repetition_penalty is not None:
            scores = repetition_penalty(scores, history, length, self.repetition_penalty)
        if self.no_repeat_ngram:
            scores = no_repeat_ngram(scores, history, length, self.no_repeat_ngram)
            stuck = jnp.isneginf(scores).all(-1)  # if every token would repeat, the text ends
            scores = scores.at[:, self.end_of_text].set(jnp.where(stuck, 0, scores[:, self.end_of_text]))
        return scores

    def choose(self, logits: Scores, history: History, length: Lengths) -> Int[Array, "batch"]:
        """A draw depends on the seed, the row and the position alone, so it is the same however it was reached."""
        scores = self.penalize(logits, history, length)
        if self.filters is None:
            return scores.argmax(-1)

        def one_row(scores: Array, row: Array, position: Array) -> Array:
            key = jax.random.fold_in(jax.random.fold_in(jax.random.key(self.seed), row), position)
            return draw(scores, key)

        return jax.vmap(one_row)(self.filters.apply(scores), jnp.arange(len(length)), length)


class State(NamedTuple):
    tokens: History
    logprobs: Float[Array, "batch slots"]  # of each new token, under the unfiltered model
    length: Lengths
    ended: Bool[Array, "batch"]
    passes: Int[Array, "batch"]  # of the model
    drafts: Int[Array, "batch drafts"]  # guesses at the next tokens, when speculating
    start: Int[Array, "batch"]  # the token at position 0; above 0 once the window has slid
    caches: list

    def active(self, until: Lengths) -> Bool[Array, "batch"]:
        return ~self.ended & (self.length < until)


@functools.partial(jax.jit, static_argnames="slots")
def prefill(model: GPT, window: Int[Array, "batch time"], slots: int) -> list:
    return model.read(window, caches=model.empty_caches(len(window), slots))[1]


def feed(model: GPT, state: State) -> tuple[Float[Array, "batch time width"], State]:
    """Run the model on each row's last token and its drafts, if any."""
    last = state.length[:, None] - 1
    tokens = jnp.concatenate([jnp.take_along_axis(state.tokens, last, axis=1), state.drafts], axis=1)
    activations, caches = model.read(tokens, last - state.start[:, None] + jnp.arange(tokens.shape[1]), state.caches)
    return activations.features, state._replace(caches=caches)


def append(rules: Rules, state: State, logits: Scores, rows: Bool[Array, "batch"]) -> tuple[State, Array]:
    """Choose a token for every row, and add it to `rows`."""
    token, everyone = rules.choose(logits, state.tokens, state.length), jnp.arange(len(rows))
    slot = jnp.where(rows, state.length, state.tokens.shape[1])  # a write past the end is dropped
    logprob = logits[everyone, token] - jax.nn.logsumexp(logits, -1)
    return state._replace(
        tokens=state.tokens.at[everyone, slot].set(token, mode="drop"),
        logprobs=state.logprobs.at[everyone, slot].set(logprob, mode="drop"),
        length=state.length + rows,
        ended=state.ended | (rows & (token == rules.end_of_text)),
    ), token


def plain_step(model: GPT, rules: Rules, state: State, until: Lengths) -> State:
    features, state = feed(model, state)
    return append(rules, state, model.logits(features[:, 0]), state.active(until))[0]


def repeat_while(unfinished: Callable[[T], Array], step: Callable[[T], T], state: T) -> T:
    """`lax.while_loop`, for a `step` that leaves finished rows alone.

    A GPU's host must wait for the device each time it tests the condition, but not within a loop of fixed length.
    """
    if jax.default_backend() != "gpu":
        return jax.lax.while_loop(unfinished, step, state)
    return jax.lax.while_loop(unfinished, lambda now: jax.lax.fori_loop(0, 16, lambda _, s: step(s), now), state)


@functools.partial(jax.jit, static_argnames="step", donate_argnames="state")
def run(step: Callable, model: GPT, rules: Rules, state: State, until: Lengths) -> State:
    """Decode until each row has ended or holds `until` tokens."""
    return repeat_while(lambda now: now.active(until).any(), lambda now: step(model, rules, now, until), state)
