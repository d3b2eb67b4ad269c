"""Generating tokens, in two phases.

1. Prefill runs the model once on the whole prompt, to fill the KV caches.
2. Each step then runs the model on the last token only, and appends the token that it chooses.

The steps run inside one compiled loop, so Python is not involved between tokens. The loop works on a `State`, which
holds a batch of sequences as arrays of fixed shapes on the device. Whenever the loop pauses, the new tokens are copied
to ordinary Python lists, in one `Sequence` for each prompt.

Shorter sequences are padded on the right. A token attends only to earlier positions, and each padding slot is
overwritten before any token can attend to it. So there is no need for a pad token or a padding mask.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .errors import NotFinite, require
from .gpt import GPT
from .kernels import padded_length
from .kv_cache import KVCache, add_slots
from .layers import Activations, check_token_ids
from .penalties import Lengths, Scores, Tokens
from .sampling import DecodingConfig, choose_token


class Sequence:
    """One prompt, and the tokens that have been generated for it. A subclass can also stop at a given text."""

    def __init__(self, prompt: list[int], max_new_tokens: int):
        require(len(prompt) and max_new_tokens >= 0, "Give at least one prompt token, and 0 or more new tokens.")
        self.prompt, self.max_new_tokens = list(prompt), max_new_tokens
        # The number of new tokens that prefill makes room for. A subclass may start lower, to keep the cache small.
        self.capacity = max_new_tokens
        self.tokens: list[int] = []  # the generated tokens, without an end token
        self.logprob = 0.0  # their total log-probability, with that of the end token
        self.finish = None if max_new_tokens else "length"  # why it has finished: "end" (an end token) or "length"

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.tokens)

    def append(self, token: int, logprob: float, is_end: bool) -> None:
        self.logprob += logprob
        if is_end:
            self.finish = "end"
            return
        self.tokens.append(token)
        if len(self.tokens) == self.max_new_tokens:
            self.finish = "length"


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class State:
    """The variables of the compiled loop."""

    tokens: Tokens  # each prompt, followed by its generated tokens and then padding
    logprobs: Float[Array, "batch time"]  # the log-probability of each generated token, before penalties and filters
    length: Lengths
    max_length: Lengths  # a sequence is extended while it is shorter than this; an end token sets it to 0
    start: Int[Array, "batch"]  # the index of the first token in the context window; see `window_start`
    caches: list[KVCache]

    @property
    def active(self) -> Bool[Array, "batch"]:
        return self.length < self.max_length

    @property
    def last_token(self) -> Int[Array, "batch 1"]:
        return jnp.take_along_axis(self.tokens, self.length[:, None] - 1, axis=1)

    def feed(self, model: GPT, tokens: Tokens) -> tuple[Activations, Self]:
        """Run the model on `tokens`, and add them to the KV caches.

        `tokens[:, 0]` is each sequence's last token. Only speculative decoding puts more tokens after it.
        """
        positions = (self.length - 1 - self.start)[:, None] + jnp.arange(tokens.shape[1])
        activations, caches = model.forward(tokens, positions, self.caches)
        return activations, replace(self, caches=caches)

    def append(self, config: DecodingConfig, token: Array, logits: Scores, active: Bool[Array, "batch"]) -> Self:
        """Append a token to each active sequence, and leave the others unchanged."""
        rows = jnp.arange(len(token))
        column = jnp.where(active, self.length, self.tokens.shape[1])  # a write past the end is dropped
        logprob = logits[rows, token] - jax.nn.logsumexp(logits, -1)
        return replace(
            self,
            tokens=self.tokens.at[rows, column].set(token, mode="drop"),
            logprobs=self.logprobs.at[rows, column].set(logprob, mode="drop"),
            length=self.length + active,
            max_length=jnp.where(active & config.is_end(token), 0, self.max_length),
        )


def generate(model: GPT, prompts: list[list[int]], max_new_tokens: int, config: DecodingConfig) -> list[list[int]]:
    """Continue each prompt until an end token or `max_new_tokens`, and return the new tokens."""
    require(config.top_k > 0 and config.top_p > 0 and config.min_p <= 1, "These filters would remove every token.")
    sequences = [Sequence(prompt, max_new_tokens) for prompt in prompts]
    for _ in decode(model, sequences, config, run_steps, pause_every=max_new_tokens):
        pass
    return [sequence.tokens for sequence in sequences]


def decode(model: GPT, sequences: list, config: DecodingConfig, run: Callable, pause_every: int) -> Iterator[None]:
    """Extend the sequences until all have finished. `run` is `run_steps`, or a variant such as speculative decoding.

    It yields after at most `pause_every` tokens, so that the caller can print the text as it is generated.
    """
    state, limits = None, np.zeros(len(sequences))
    while not all(sequence.finish for sequence in sequences):
        # Prefill at the start, and again whenever a sequence has reached its limit, so that its window must slide.
        if state is None or any(x.length >= limit and not x.finish for x, limit in zip(sequences, limits, strict=True)):
            state = prefill(model, sequences)
            # A sequence can grow until its window is full, or until `state.tokens` has no columns left.
            # The + 1 is the newest token, which has not been fed to the model yet.
            limits = np.minimum(np.array(state.start) + model.config.context + 1, state.tokens.shape[1])

        # Set the length at which each sequence pauses. A length of 0 keeps a finished sequence inactive.
        pauses = [0 if x.finish else min(x.length + pause_every, len(x.prompt) + x.max_new_tokens) for x in sequences]
        state = replace(state, max_length=jax.device_put(np.minimum(pauses, limits).astype(np.int32)))
        state = run(model, config, state)
        copy_to_host(state, sequences, config)
        yield


def step(model: GPT, config: DecodingConfig, state: State) -> State:
    """Generate one token for each active sequence."""
    activations, state = state.feed(model, state.last_token)
    logits = model.logits(activations.features[:, 0])
    token = choose_token(config, logits, state.tokens, state.length)
    return state.append(config, token, logits, state.active)


@partial(jax.jit, donate_argnames="state")  # donating lets the compiled code reuse the memory of the old state
def run_steps(model: GPT, config: DecodingConfig, state: State, custom_step: Callable | None = None) -> State:
    """The compiled loop: repeat `step` while any sequence is active.

    A `custom_step` replaces `step`. To pass a function into compiled code, wrap it in `jax.tree_util.Partial`.
    """
    body = partial(custom_step or step, model, config)
    return model.kernels.while_loop(lambda state: state.active.any(), body, state)


def prefill(model: GPT, sequences: list) -> State:
    """Put the sequences into arrays, and fill the KV caches.

    Prefill computes no logits, so that the first new token is generated like all the others. The first step feeds the
    prompt's last token again, and simply overwrites that token's slot in the cache.
    """
    context = model.config.context
    longest_prompt, capacity = max(len(x.prompt) for x in sequences), max(x.capacity for x in sequences)
    columns = padded_length(longest_prompt, 32) + padded_length(capacity, 32)
    tokens = np.array([np.pad(x.prompt + x.tokens, (0, columns - x.length)) for x in sequences], np.int32)
    length = np.array([x.length for x in sequences], np.int32)
    start = np.array([window_start(x.length, context) for x in sequences], np.int32)

    # The model reads tokens[start:length] of each sequence, padded to a common size.
    size = min(context, columns, padded_length((length - start).max(), 32))
    window = np.take_along_axis(tokens, np.minimum(start[:, None] + np.arange(size), columns - 1), axis=1)
    caches = fill_caches(model, check_token_ids(window, model.config.vocab_size), min(context, columns))
    logprobs, max_length = np.zeros(tokens.shape, np.float32), np.zeros_like(length)
    return jax.device_put(State(tokens, logprobs, length, max_length, start, caches))  # type: ignore[arg-type]


@partial(jax.jit, static_argnames="slots")
def fill_caches(model: GPT, tokens: Tokens, slots: int) -> list[KVCache]:
    """Compute the keys and values of `tokens`, in caches that have `slots` slots in total."""
    _, caches = model.forward(tokens)
    return add_slots(caches, slots - tokens.shape[1])


def window_start(length: int, context: int) -> int:
    """Return the index of the first token that the model sees, when it continues a sequence of this length.

    Once a sequence is longer than the context, its oldest tokens are dropped, as in nanoGPT. The cached keys and
    values were computed from those tokens, so the caches must be filled again. To do that rarely, the window jumps a
    quarter of the context at once.
    """
    jump = max(1, context // 4)
    excess = max(0, length - context)
    return (excess + jump - 1) // jump * jump  # the excess, rounded up to whole jumps


def copy_to_host(state: Any, sequences: list, config: DecodingConfig) -> None:
    """Append the tokens that the compiled loop has generated to their sequences."""
    arrays = map(np.array, (state.tokens, state.logprobs, state.length))
    for sequence, tokens, logprobs, length in zip(sequences, *arrays, strict=True):
        new = slice(sequence.length, length)
        for token, logprob in zip(tokens[new].tolist(), logprobs[new].tolist(), strict=True):
            if sequence.finish:
                break
            if np.isnan(logprob):  # compiled code cannot raise errors, and would go on choosing token 0
                raise NotFinite
            sequence.append(token, logprob, token in config.end_tokens)
