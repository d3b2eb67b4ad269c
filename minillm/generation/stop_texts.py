"""Finding stop texts inside the compiled beam search, with a finite automaton that runs on the device.

The automaton's state is the longest prefix of a stop text that the output currently ends with. State 0 is the empty
prefix. One extra state, which is never left, means that a whole stop text has occurred.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Int

from minillm.errors import require
from minillm.generation.texts import TextSequence

MAX_STOP_BYTES = 1024


def stop_texts(text: TextSequence) -> Partial | None:
    """Return the `should_stop` hook of `beam_search`, or None if there are no stop texts."""
    return Partial(_has_stopped, _transitions(text.tokenizer.pieces, tuple(text.stops))) if text.stops else None


def _has_stopped(transitions: Array, tokens: Array, length: Array, num_new: Array) -> Bool[Array, "batch count"]:
    def read(index: Array, state: Array) -> Array:
        return transitions[state, jnp.take_along_axis(tokens, (length - num_new + index)[..., None], axis=-1)[..., 0]]

    return jax.lax.fori_loop(0, num_new, read, jnp.zeros(length.shape, transitions.dtype)) == len(transitions) - 1


@functools.lru_cache(4)
def _transitions(pieces: tuple[bytes, ...], stops: tuple[bytes, ...]) -> Int[np.ndarray, "states vocab"]:
    """Return the next state for each state and token."""
    require(
        sum(map(len, stops)) <= MAX_STOP_BYTES, f"With --beams, --stop is limited to {MAX_STOP_BYTES} bytes in all."
    )
    beginnings = sorted({stop[:size] for stop in stops for size in range(len(stop))}, key=len)
    by_byte = np.full((len(beginnings) + 1, 256), len(beginnings), np.int16)
    by_byte[:-1] = 0
    for state, beginning in enumerate(beginnings):
        for byte in set(b"".join(stops)):
            text = beginning + bytes([byte])
            longest = max(n for n, other in enumerate(beginnings) if text.endswith(other))
            by_byte[state, byte] = len(beginnings) if text.endswith(stops) else longest

    table = np.tile(np.arange(len(by_byte), dtype=np.int16)[:, None], len(pieces))
    for index in range(max(map(len, pieces))):
        tokens = [token for token, piece in enumerate(pieces) if len(piece) > index]
        table[:, tokens] = by_byte[table[:, tokens], [pieces[token][index] for token in tokens]]
    return table
