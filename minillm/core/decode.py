"""What the compiled loop carries, and its bookkeeping: padding, the sliding window, and a model that takes no cache.

Rows are padded on the right. Padding lands in places that are overwritten before any query can see them, so there is
no pad token and no padding mask.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from minillm.core.gpt import GPT
from minillm.core.layers import Activations, KVCache
from minillm.core.penalties import History, Lengths, Scores
from minillm.errors import NotFinite
from minillm.fast.weight_layout import works_from_a_cache
from minillm.generation.rules import Rules
from minillm.generation.texts import Text
from minillm.system import hardware
from minillm.system.devices import padded
from minillm.system.progress import log

T = TypeVar("T")


def window_start(length: int, context: int) -> int:
    """The first token that the model sees when it extends `length` tokens.

    Each slide reads the window anew, so it moves a quarter of the context at a time. It depends on the length alone,
    so a row's result does not depend on its batch.
    """
    hop = max(1, context // 4)
    return -(-max(0, length - context) // hop) * hop


class State(NamedTuple):
    tokens: History
    logprobs: Float[Array, "batch time"]  # of each new token, under the unfiltered model
    length: Lengths
    until: Lengths  # a row goes on while it is shorter than this, which its end sets to 0
    passes: Int[Array, "batch"]  # of the model, when speculating
    drafts: Int[Array, "batch drafts"]  # guesses at the next tokens, when speculating
    start: Int[Array, "batch"]  # where in `tokens` the window begins: a position is a place in `tokens` minus this
    caches: list[KVCache]  # empty for a model that cannot use any

    @classmethod
    def of(cls, texts: list[Text], context: int, drafts: int = 0) -> "State":
        """With empty caches."""
        tokens = np.zeros((len(texts), _columns(texts)), np.int32)
        for row, text in zip(tokens, texts, strict=True):
            row[: text.length] = text.ids + text.tokens
        length, start = np.array([(text.length, window_start(text.length, context)) for text in texts], np.int32).T
        guesses = np.zeros((len(texts), drafts), np.int32)
        arrays = tokens, np.zeros(tokens.shape, np.float32), length, length, 0 * length, guesses, start
        return cls._make([*jax.device_put([np.copy(x) for x in arrays]), []])  # copies, as the loop writes in place

    @property
    def active(self) -> Bool[Array, "batch"]:
        return self.length < self.until

    def window(self, context: int) -> np.ndarray:
        """The tokens that the model is to see now, padded to one of a few lengths."""
        tokens, length, start = map(np.asarray, (self.tokens, self.length, self.start))
        places = start[:, None] + np.arange(min(context, padded((length - start).max(), 32)))
        return np.take_along_axis(tokens, np.minimum(places, tokens.shape[1] - 1), axis=1)

    def is_outgrown(self, texts: list[Text], context: int) -> bool:
        """Whether some text has reached the end of its window, or of its row."""
        ends = zip(texts, self._ends(context), strict=True)
        return any(text.length >= end and not text.finish for text, end in ends)

    def _ends(self, context: int) -> np.ndarray:
        return np.minimum(np.asarray(self.start) + context + 1, self.tokens.shape[1])

    def going_on(self, texts: list[Text], context: int, passes: int) -> "State":
        """For about so many more passes of the model, unless a limit comes first."""
        tokens = passes * (1 + self.drafts.shape[1])
        wanted = [0 if text.finish else min(text.length + tokens, len(text.ids) + text.limit) for text in texts]
        until = np.minimum(wanted, self._ends(context)).astype(np.int32)
        return self._replace(until=jax.device_put(until), passes=jax.device_put(0 * until))

    def feed(self, model: GPT) -> tuple[Activations, "State"]:
        """Run the model on each row's last token, and on its drafts if it has any."""
        last = self.length[:, None] - 1
        tokens = jnp.concatenate([jnp.take_along_axis(self.tokens, last, axis=1), self.drafts], axis=1)
        places = last + jnp.arange(tokens.shape[1])
        if not self.caches:
            history = self.tokens.at[jnp.arange(len(tokens))[:, None], places].set(tokens, mode="drop")
            return without_cache(model, history, self.start[:, None], places), self
        activations, caches = model.forward(tokens, places - self.start[:, None], self.caches)
        return activations, self._replace(caches=caches)

    def append(self, rules: Rules, token: Array, logits: Scores, active: Bool[Array, "batch"]) -> "State":
        rows = jnp.arange(len(token))
        place = jnp.where(active, self.length, self.tokens.shape[1])  # a write past the end is dropped
        logprob = logits[rows, token] - jax.nn.logsumexp(logits, -1)
        return self._replace(
            tokens=self.tokens.at[rows, place].set(token, mode="drop"),
            logprobs=self.logprobs.at[rows, place].set(logprob, mode="drop"),
            length=self.length + active,
            until=jnp.where(active & rules.is_end(token), 0, self.until),
        )

    def hand_over(self, texts: list[Text]) -> None:
        """Add the new tokens to the texts."""
        rows = map(np.array, (self.tokens, self.logprobs, self.length, self.passes))
        for text, tokens, logprobs, end, passes in zip(texts, *rows, strict=True):
            if not text.finish:
                new = slice(text.length, end)
                if np.isnan(logprobs[new]).any():
                    raise NotFinite
                text.passes += int(passes)
                for token, logprob in zip(tokens[new].tolist(), logprobs[new].tolist(), strict=True):
                    text.add(token, logprob)


def _columns(texts: list[Text]) -> int:
    """Every step reads a KV cache as long as a row. So a text with little room gets more by doubling."""
    room = max(min(text.limit, max(text.room, 2 * len(text.tokens))) for text in texts)
    return padded(max(len(text.ids) for text in texts), 32) + padded(room, 32)


def can_cache(model: GPT, texts: list[Text], tree: bool = False) -> bool:
    if not (works := works_from_a_cache(model, padded(max(text.length + text.limit for text in texts), 64), tree)):
        log.warning("This model gives other results from a KV cache, so each step reads the whole window.")
    return works


def without_cache(model: GPT, history: History, start: ArrayLike, places: Int[Array, "batch time"]) -> Activations:
    """What the model computes at `places`, from the whole window."""
    window = jnp.arange(min(model.config.context, history.shape[1]))[None] + start
    return at_times(model.forward(jnp.take_along_axis(history, window, axis=1, mode="clip"))[0], places - start)


def at_times(activations: Activations, times: Int[Array, "batch time"]) -> Activations:
    return jax.tree.map(lambda x: jnp.take_along_axis(x, times[..., None], axis=1, mode="clip"), activations)


def repeat_while(unfinished: Callable[[T], Array], step: Callable[[T], T], state: T) -> T:
    """`lax.while_loop`, for a `step` that leaves finished rows alone, so the condition may be tested less often."""
    if (steps := hardware.steps_between_checks()) == 1:
        return jax.lax.while_loop(unfinished, step, state)
    return jax.lax.while_loop(unfinished, lambda now: jax.lax.fori_loop(0, steps, lambda _, s: step(s), now), state)
