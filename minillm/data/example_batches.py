"""Batches with one example per sequence. Examples of similar length are batched together to reduce padding."""

import functools
import math

import numpy as np

from minillm.data.batches import Batches, Source

MAX_SHAPES, MAX_PADDING = 8, 0.13
FILLER = -1  # a sequence with no targets; it fills up a batch, so that an epoch has each example exactly once


class ExampleBatches(Batches):
    @functools.cached_property
    def spans(self) -> dict[Source, tuple[np.ndarray, np.ndarray]]:
        """For each source, the start index and the number of input tokens of every sequence."""
        spans = {}
        for text in self.texts:
            begin, body, end = self.extents[text.documents.start : text.documents.stop].T
            if self.store.has_loss_mask:  # truncate a long example: first the start of its prompt, then its end
                begin = np.clip(end - 1 - self.context, begin, body - 1)
            else:  # split a long example into several sequences
                counts = -(-(end - 1 - begin) // self.context)
                part = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
                begin, end = begin.repeat(counts) + part * self.context, end.repeat(counts)
            spans[text] = begin, np.minimum(end - 1 - begin, self.context)
        return spans

    @functools.cached_property
    def lengths(self) -> list[int]:  # type: ignore[override]
        """The fewest padded lengths that keep padding under MAX_PADDING, chosen by dynamic programming."""
        real = np.concatenate([sizes for _, sizes in self.spans.values()])
        sizes, counts = np.unique(
            np.minimum(np.where(real > 64, -(-real // 8) * 8, real), self.context), return_counts=True
        )
        ends = list(zip(sizes.tolist(), counts.cumsum().tolist(), strict=True))
        # best[i] is the cheapest (padded token count, lengths) that covers all sequences up to sizes[i].
        best = [(size * end, [size]) for size, end in ends]
        while (
            len(best[-1][1]) < min(MAX_SHAPES, len(real) / self.size / 4)
            and real.sum() < (1 - MAX_PADDING) * best[-1][0]
        ):
            best = [
                min(
                    (cost + size * (end - done), [*used, size])
                    for (cost, used), (_, done) in zip(best[:n], ends, strict=False)
                )
                for n, (size, end) in enumerate(ends, 1)
            ]
        return sorted(set(best[-1][1]))

    @property
    def mean_targets(self) -> float:
        """The mean number of input tokens in a batch, without padding."""
        return self.size * float(np.concatenate([sizes for _, sizes in self.spans.values()]).mean())

    def check_size(self) -> None:
        """Do nothing, because any number of examples is enough."""

    def _sequences_in(self, text: Source) -> int:
        count = len(self.spans[text][0])
        return max(1, count) if self.weights else math.ceil(count / self.size) * self.size

    @functools.lru_cache(16)  # noqa: B019
    def _order(self, text: Source, epoch: int) -> np.ndarray:
        """Shuffle the examples, group them by padded length, cut them into batches, and shuffle the batches."""
        rng, (_, sizes) = np.random.default_rng([self.seed, epoch]), self.spans[text]
        shuffled, order = rng.permutation(len(sizes)), np.full(self._sequences_in(text), FILLER)
        grouped = shuffled[np.searchsorted(self.lengths, sizes[shuffled]).argsort(kind="stable")]
        order[np.arange(len(sizes)) * len(order) // len(sizes)] = grouped
        whole = len(order) // self.size * self.size
        order[:whole] = rng.permutation(order[:whole].reshape(-1, self.size)).ravel()
        return order

    def at(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        parts = []
        for text, numbers in self._sequences_at(step):
            epochs, indices = np.divmod(np.arange(numbers.start, numbers.stop), self._sequences_in(text))
            chosen = np.concatenate([self._order(text, epoch)[indices[epochs == epoch]] for epoch in np.unique(epochs)])
            parts.append([self.spans[text][0][chosen], self.spans[text][1][chosen] * (chosen != FILLER)])
        begin, size = np.hstack(parts)
        time = self.lengths[np.searchsorted(self.lengths, size.max())]
        weights = self.store.mask(begin + 1, time) & (np.arange(time) < size[:, None])
        return begin[:, None] + np.arange(time + 1), weights.astype(np.float32)
