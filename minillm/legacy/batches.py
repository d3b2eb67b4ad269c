"""Batching of examples for runs that began in checkpoint formats 1 to 5, so that they resume with the same batches."""

import functools

import numpy as np

from minillm.core.kernels import padded_length
from minillm.data.batches import Batches, Source


class PairBatches(Batches):
    """Prompt-completion examples and chats in shuffled order, padded to a power of two."""

    def check_size(self) -> None:
        """Do nothing, because any number of examples is enough."""

    def _sequences_in(self, text: Source) -> int:
        return max(1, len(text.documents))

    @functools.cached_property
    def min_length(self) -> int:
        return 32 if self.store.doubles_start else min(32, int(self.store.lengths.max()))

    def at(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        chosen = [
            self._shuffled_start(text, text.documents, 1, n)
            for text, numbers in self._sequences_at(step)
            for n in numbers
        ]
        begin, body, end = self.extents[chosen].T
        begin = np.clip(end - 1 - self.context, begin, body - 1)
        longest = (end - 1 - begin).max()
        time = min(self.context, self.min_length if longest <= self.min_length else padded_length(longest, 32))
        places = begin[:, None] + np.arange(time + 1)
        return places, (self.store.mask(begin + 1, time) & (places[:, 1:] < end[:, None])).astype(np.float32)


class PackedBatches(Batches):
    """Short lines or rows in shuffled order, packed one after another until the context is full."""

    def at(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        places = [self._samples(text, number) for text, numbers in self._sequences_at(step) for number in numbers]
        return np.array(places), np.ones((self.size, self.context), np.float32)

    def _samples(self, text: Source, number: int) -> np.ndarray:
        sequences, count = self._sequences_in(text), len(text.documents)
        epoch, index = divmod(number, sequences)
        first, order, places = index * count // sequences, _permutation(self.seed, epoch, count), list[int]()
        while len(places) <= self.context:
            begin, _, end = self.extents[text.documents[order[first % count]]].tolist()
            if not places:  # if the example is longer than the context, start at a varying offset
                begin += number % max(1, end - begin - self.context)
            # The previous example's end token also serves as this example's start token.
            elif self.store.tokenizer.start in self.store.tokenizer.ends:
                begin += 1
            places += range(begin, min(end, begin + self.context + 1))
            first += 1
        return np.array(places[: self.context + 1])


@functools.lru_cache(16)
def _permutation(seed: int, epoch: int, size: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)
