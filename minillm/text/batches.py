"""Training batches: a function of a seed and the step alone, so that resuming needs no state."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count, pairwise

import numpy as np

from minillm.errors import require
from minillm.system.devices import padded
from minillm.text.store import TokenStore


@dataclass(frozen=True)
class Batches:
    store: TokenStore
    context: int
    size: int
    seed: int
    weights: Sequence[float] | None = None  # each source's share of the sequences; without them, all are one text

    @functools.cached_property
    def texts(self) -> list[range]:
        """Where each lies in the store: its pairs, or else its tokens."""
        store = self.store
        counts = list(store.sources.values())
        bounds = np.cumsum([0, *counts]) if self.weights else np.array([0, sum(counts)])
        if store.has_loss_mask:
            return [range(*ends) for ends in pairwise(bounds)]
        texts = [range(*ends) for ends in pairwise(np.append(store.extents[:, 0], len(store))[bounds])]
        for name, text, weight in zip(store.sources, texts, self.weights or [], strict=False):
            few = f"{name} has {len(text)} tokens to train on, and the context is {self.context}."
            require(len(text) > self.context or not weight, f"{few} Give more text, or lower --context.")
        return texts

    @property
    def per_epoch(self) -> int:
        """Sequences in one pass over the data."""
        return sum(map(self._sequences_in, self.texts))

    def _sequences_in(self, text: range) -> int:
        return max(1, len(text) if self.store.has_loss_mask else len(text) // self.context - 1)

    def _drawn(self, steps: int) -> list[int]:
        """How many sequences each text has given after so many steps. Each takes its share of what is left."""
        left, drawn, weights = steps * self.size, [], self.weights or [1]
        for number, weight in enumerate(weights):
            drawn.append(round(left * weight / sum(weights[number:])) if weight else 0)
            left -= drawn[-1]
        return drawn

    def epochs_of_sources(self, steps: int) -> dict[str, float]:
        epochs = [drawn / self._sequences_in(text) for drawn, text in zip(self._drawn(steps), self.texts, strict=True)]
        return {name: epochs[number if self.weights else 0] for number, name in enumerate(self.store.sources)}

    def at(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """Where each sequence begins in the store, and a weight for each of its targets: [size] and [size, time]."""
        spans = zip(self.texts, self._drawn(step), self._drawn(step + 1), strict=True)
        chosen = [self._sequence(text, number) for text, begin, end in spans for number in range(begin, end)]
        if self.store.has_loss_mask:
            return self._pairs(chosen)
        return np.array(chosen), np.ones((self.size, self.context), np.float32)

    def _sequence(self, text: range, number: int) -> int:
        """An epoch visits every sequence once, by a stride that shares no factor with their count.

        That is a shuffle that takes no memory. Text is cut into sequences anew in each epoch, from a random offset.
        """
        sequences = self._sequences_in(text)
        length = 1 if self.store.has_loss_mask else self.context
        epoch, index = divmod(number, sequences)
        offset, first, stride = _shuffle(self.seed, epoch, sequences, max(1, len(text) - sequences * length))
        return text[offset + (first + index * stride) % sequences * length]

    def _pairs(self, chosen: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """Only answers count. A pair or chat that is too long loses its first prompt's beginning, then its end."""
        begin, body, end = self.store.extents[chosen, :3].T
        begin = np.clip(end - 1 - self.context, begin, body - 1)
        time = min(self.context, padded((end - 1 - begin).max(), 32))
        targets = begin[:, None] + 1 + np.arange(time)
        return begin, (self.store.mask(begin + 1, time) & (targets < end[:, None])).astype(np.float32)


@functools.lru_cache(64)
def _shuffle(seed: int, epoch: int, windows: int, spare: int) -> tuple[int, int, int]:
    rng = np.random.default_rng([seed, epoch])
    near = round(windows * rng.uniform(0.37, 0.39))  # near the golden section, so that a batch spreads over the text
    stride = next(stride for stride in count(near) if math.gcd(stride, windows) == 1)
    return int(rng.integers(spare)), int(rng.integers(windows)), stride
