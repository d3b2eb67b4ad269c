"""Training batches. Each one depends only on the seed and the step, so resuming needs no stored state."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count, pairwise
from typing import NamedTuple

import numpy as np

from minillm.data.store import TokenStore
from minillm.errors import require


class Source(NamedTuple):
    """The range of documents and tokens in the token store that belongs to one source, or to all sources."""

    name: str
    documents: range
    tokens: range


@dataclass(frozen=True, eq=False)
class Batches:
    """Windows of `context` tokens from continuous text."""

    store: TokenStore
    context: int
    size: int
    seed: int
    # Each source's fraction of the sequences; if None, the sources are concatenated.
    weights: Sequence[float] | None = None
    name: str = "the text"

    @functools.cached_property
    def extents(self) -> np.ndarray:
        return self.store.extents[:, :3]

    @functools.cached_property
    def texts(self) -> list[Source]:
        store, counts = self.store, list(self.store.sources.values())
        documents = np.cumsum([0, *counts]) if self.weights else np.array([0, sum(counts)])
        tokens = np.append(self.extents[:, 0], [len(store)])[documents]
        names = store.sources if self.weights else [self.name]
        return [
            Source(name, range(*a), range(*b))
            for name, a, b in zip(names, pairwise(documents), pairwise(tokens), strict=True)
        ]

    @property
    def per_epoch(self) -> int:
        """The number of sequences in one epoch. Sources with a weight of 0 are not counted."""
        weighted = zip(self.texts, self.weights or [1], strict=True)
        return sum(self._sequences_in(text) for text, weight in weighted if weight)

    def check_size(self) -> None:
        for text, weight in zip(self.texts, self.weights or [1], strict=True):
            few = f"{text.name} has {len(text.tokens) - 1} tokens, fewer than the context of {self.context}."
            require(len(text.tokens) > self.context or not weight, f"Not enough text: {few} Lower --context.")

    def _sequences_in(self, text: Source) -> int:
        return max(1, len(text.tokens) // self.context - 1)

    def _drawn(self, steps: int) -> list[int]:
        """Return the number of sequences that have been drawn from each source after `steps` steps.

        Each source in turn takes its weighted fraction of the remaining sequences, so the counts add up exactly.
        """
        left, drawn, weights = steps * self.size, [], self.weights or [1]
        for number, weight in enumerate(weights):
            drawn.append(round(left * weight / sum(weights[number:])) if weight else 0)
            left -= drawn[-1]
        return drawn

    def epochs_of_sources(self, steps: int) -> dict[str, float]:
        epochs = [drawn / self._sequences_in(text) for drawn, text in zip(self._drawn(steps), self.texts, strict=True)]
        return {name: epochs[number if self.weights else 0] for number, name in enumerate(self.store.sources)}

    def _sequences_at(self, step: int) -> list[tuple[Source, range]]:
        """Return the sequences of each source that make up a step's batch, numbered from the start of training."""
        ranges = map(range, self._drawn(step), self._drawn(step + 1))
        return [(text, numbers) for text, numbers in zip(self.texts, ranges, strict=True) if numbers]

    @property
    def lengths(self) -> list[int]:
        """The sequence lengths that occur. Each is compiled separately."""
        return [self.context]

    def at(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each token's index in the store, [size, time + 1], and each target's loss weight, [size, time]."""
        begins = []
        for text, numbers in self._sequences_at(step):
            begins += [self._shuffled_start(text, text.tokens, self.context, number) for number in numbers]
        return np.array(begins)[:, None] + np.arange(self.context + 1), np.ones((self.size, self.context), np.float32)

    def _shuffled_start(self, text: Source, items: range, each: int, number: int) -> int:
        """Return the first item of sequence `number` in the shuffled order. Each sequence has `each` items.

        An epoch steps through the sequences with a stride that is coprime to their count, so it visits each sequence
        exactly once without storing a permutation. Each epoch also starts at a new random offset, so the boundaries
        between sequences change.
        """
        sequences = self._sequences_in(text)
        epoch, index = divmod(number, sequences)
        offset, first, stride = _shuffle(self.seed, epoch, sequences, max(1, len(items) - sequences * each))
        return items[offset + (first + index * stride) % sequences * each]


@functools.lru_cache(64)
def _shuffle(seed: int, epoch: int, windows: int, spare: int) -> tuple[int, int, int]:
    rng = np.random.default_rng([seed, epoch])
    near = round(windows * rng.uniform(0.37, 0.39))  # near the golden section, to spread a batch over the text
    stride = next(stride for stride in count(near) if math.gcd(stride, windows) == 1)
    return int(rng.integers(spare)), int(rng.integers(windows)), stride
