"""Training batches: a function of a seed and the step alone, so that resuming needs no state."""

import functools
import math
from dataclasses import dataclass
from itertools import count

import numpy as np

from minillm.system.devices import padded
from minillm.text.store import TokenStore


@dataclass(frozen=True)
class Batches:
    store: TokenStore
    context: int
    size: int
    seed: int

    @functools.cached_property
    def per_epoch(self) -> int:
        """Sequences in one pass over the data."""
        return len(self.store.extents) if self.store.has_loss_mask else max(1, len(self.store) // self.context - 1)

    def at(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """Where each sequence begins in the store, and a weight for each of its targets: [size] and [size, time].

        An epoch visits every sequence once, by a stride that shares no factor with their count: a shuffle that takes
        no memory. Text is cut into sequences anew in each epoch, from a random offset.
        """
        spare = 1 if self.store.has_loss_mask else len(self.store) - self.per_epoch * self.context
        offsets, chosen = [], []
        for number in range(step * self.size, (step + 1) * self.size):
            epoch, index = divmod(number, self.per_epoch)
            offset, first, stride = _shuffle(self.seed, epoch, self.per_epoch, spare)
            offsets.append(offset)
            chosen.append((first + index * stride) % self.per_epoch)
        if self.store.has_loss_mask:
            return self._pairs(chosen)
        return np.array(offsets) + np.array(chosen) * self.context, np.ones((self.size, self.context), np.float32)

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
