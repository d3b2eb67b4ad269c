"""Training batches: a function of a seed and the step alone, so that resuming needs no state."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count, pairwise
from typing import NamedTuple

import numpy as np

from minillm.core.kernels import padded_length
from minillm.data.store import TokenStore
from minillm.errors import require


class Source(NamedTuple):
    """Where a source, or all of them, lies in the store."""

    documents: range
    tokens: range


@dataclass(frozen=True)
class Batches:
    store: TokenStore
    context: int
    size: int
    seed: int
    weights: Sequence[float] | None = None  # each source's share of the sequences; without them, all are one text
    least_time: int = 32  # that a batch of pairs is padded to

    @functools.cached_property
    def extents(self) -> np.ndarray:
        return self.store.extents[:, :3]

    @functools.cached_property
    def texts(self) -> list[Source]:
        store, counts = self.store, list(self.store.sources.values())
        documents = np.cumsum([0, *counts]) if self.weights else np.array([0, sum(counts)])
        tokens = np.append(self.extents[:, 0], len(store))[documents]
        texts = [Source(range(*a), range(*b)) for a, b in zip(pairwise(documents), pairwise(tokens), strict=True)]
        for name, text, weight in zip(store.sources, texts, self.weights or [], strict=False):
            few = f"{name} has {len(text.tokens)} tokens to train on, and the context is {self.context}."
            is_enough = store.has_loss_mask or len(text.tokens) > self.context
            require(is_enough or not weight, f"{few} Give more text, or lower --context.")
        return texts

    @property
    def per_epoch(self) -> int:
        """Sequences in one pass over the data that is trained on."""
        weighted = zip(self.texts, self.weights or [1], strict=True)
        return sum(self._sequences_in(text) for text, weight in weighted if weight)

    def _sequences_in(self, text: Source) -> int:
        return max(1, len(text.documents) if self.store.has_loss_mask else len(text.tokens) // self.context - 1)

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
        """Each token's place in the store, and a weight for each target: [size, time + 1] and [size, time]."""
        spans = zip(self.texts, self._drawn(step), self._drawn(step + 1), strict=True)
        drawn = [(text, number) for text, begin, end in spans for number in range(begin, end)]
        if self.store.has_loss_mask:
            return self._pairs([self._visited(text, text.documents, 1, number) for text, number in drawn])
        if self.store.has_short_samples:
            places = np.array([self._samples(text, number) for text, number in drawn])
        else:
            begins = [self._visited(text, text.tokens, self.context, number) for text, number in drawn]
            places = np.array(begins)[:, None] + np.arange(self.context + 1)
        return places, np.ones((self.size, self.context), np.float32)

    def _visited(self, text: Source, items: range, each: int, number: int) -> int:
        """An epoch visits every sequence of `each` items once, by a stride that shares no factor with their count.

        That is a shuffle that takes no memory. Text is cut into sequences anew in each epoch, from a random offset.
        """
        sequences = self._sequences_in(text)
        epoch, index = divmod(number, sequences)
        offset, first, stride = _shuffle(self.seed, epoch, sequences, max(1, len(items) - sequences * each))
        return items[offset + (first + index * stride) % sequences * each]

    def _samples(self, text: Source, number: int) -> np.ndarray:
        """One after another from a start token, as a prompt is. They are shuffled, so none tells of the next."""
        sequences, count = self._sequences_in(text), len(text.documents)
        epoch, index = divmod(number, sequences)
        first, order, places = index * count // sequences, _permutation(self.seed, epoch, count), list[int]()
        while len(places) <= self.context:
            begin, _, end = self.extents[text.documents[order[first % count]]].tolist()
            if not places:  # a sample that is longer than the context is entered anywhere
                begin += number % max(1, end - begin - self.context)
            elif self.store.tokenizer.start in self.store.tokenizer.ends:  # the last one's end is this one's start
                begin += 1
            places += range(begin, min(end, begin + self.context + 1))
            first += 1
        return np.array(places[: self.context + 1])

    def _pairs(self, chosen: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """Only answers count. A pair or chat that is too long loses its first prompt's beginning, then its end."""
        begin, body, end = self.extents[chosen].T
        begin = np.clip(end - 1 - self.context, begin, body - 1)
        longest = (end - 1 - begin).max()
        time = min(self.context, self.least_time if longest <= self.least_time else padded_length(longest, 32))
        places = begin[:, None] + np.arange(time + 1)
        return places, (self.store.mask(begin + 1, time) & (places[:, 1:] < end[:, None])).astype(np.float32)


@functools.lru_cache(16)
def _permutation(seed: int, epoch: int, size: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)


@functools.lru_cache(64)
def _shuffle(seed: int, epoch: int, windows: int, spare: int) -> tuple[int, int, int]:
    rng = np.random.default_rng([seed, epoch])
    near = round(windows * rng.uniform(0.37, 0.39))  # near the golden section, so that a batch spreads over the text
    stride = next(stride for stride in count(near) if math.gcd(stride, windows) == 1)
    return int(rng.integers(spare)), int(rng.integers(windows)), stride
