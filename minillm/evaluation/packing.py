"""Sequence packing: several spans are stored in one sequence, as a forest of prefix trees.

A span is a list of tokens whose last tokens are scored. Packing needs no padding between spans, and a prefix that
several spans share is stored and computed only once.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from minillm.core.kernels import padded_length

PACKED_LENGTH = 256  # the usual packed length; in longer sequences, attention costs more than tighter packing saves
MAX_SHARED_LENGTH = 2048  # a sequence can grow to this length to share a long prefix, such as few-shot examples


class Span(NamedTuple):
    tokens: np.ndarray
    targets: int  # the number of final tokens that are scored; less than len(tokens)


class PackedSequence(NamedTuple):
    length: int  # the length after padding
    tokens: np.ndarray
    tree: tuple[np.ndarray, np.ndarray] | None  # each token's position, and the slot after its last descendant
    picks: np.ndarray  # the slots whose predictions are scored
    targets: np.ndarray  # the target token for each slot in `picks`
    spans: dict[int, slice | list[int]]  # maps each span's index to its entries in `picks`


class _Forest:
    """Builds one packed sequence. Related spans are added in sorted order, so each shares a prefix with the last."""

    def __init__(self, length: int):
        self.length = length
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.ends: list[int] = []
        self.path: list[int] = []  # the slots of the most recently added span
        self.picks: dict[tuple[int, int], int] = {}
        self.spans: dict[int, slice | list[int]] = {}

    def fits(self, tokens: int, targets: int) -> bool:
        return max(len(self.tokens) + tokens, len(self.picks) + targets) <= self.length

    def add(self, number: int, tokens: list[int], targets: int, shared: int) -> None:
        fed = len(tokens) - 1
        self.path = self.path[:shared] + list(range(len(self.tokens), len(self.tokens) + fed - shared))
        self.tokens += tokens[shared:fed]
        self.positions += range(shared, fed)
        self.ends += [0] * (fed - shared)
        for slot in self.path:
            self.ends[slot] = len(self.tokens)
        scored = zip(self.path[-targets:], tokens[-targets:], strict=True)
        self.spans[number] = [self.picks.setdefault(pick, len(self.picks)) for pick in scored]

    def row(self) -> PackedSequence:
        picks, targets = np.array(list(self.picks)).T
        tree = np.array(self.positions), np.array(self.ends)
        return PackedSequence(self.length, np.array(self.tokens), tree, picks, targets, self.spans)


def _common_prefix(a: list[int], b: list[int]) -> int:
    """Return the length of the common prefix. The last token of each list is excluded, as it is only a target."""
    return next((i for i, (x, y) in enumerate(zip(a[:-1], b[:-1], strict=False)) if x != y), min(len(a), len(b)) - 1)


def pack(spans: list[Span]) -> list[PackedSequence]:
    """Pack spans into sequences.

    Spans that share a long enough prefix form a family, and stay together. The families are packed by first-fit
    decreasing: from largest to smallest, each goes into the first sequence that has room.
    """
    tokens = [span.tokens.tolist() for span in spans]
    order = sorted(range(len(spans)), key=tokens.__getitem__)
    # Each entry is a span's index, and the length of the prefix that it shares with the previous span.
    families: list[list[tuple[int, int]]] = []
    sizes: list[tuple[int, int]] = []  # upper bounds on each family's numbers of tokens and targets
    stem = 0  # the length of the prefix that all spans of the last family share
    for before, number in pairwise([-1, *order]):
        fed, targets = len(tokens[number]) - 1, spans[number].targets
        shared = _common_prefix(tokens[before], tokens[number]) if families else 0
        grown = (sizes[-1][0] + fed - shared, sizes[-1][1] + targets) if families else (0, 0)
        stem = min(stem, shared)
        # The stem is computed again in each packed sequence, so a longer stem justifies a longer sequence.
        room = padded_length(max(fed + fed // 4, min(3 * stem, MAX_SHARED_LENGTH)), PACKED_LENGTH)
        if shared >= max(1, fed // 8) and max(grown) <= room:
            families[-1].append((number, shared))
            sizes[-1] = grown
        else:
            families.append([(number, 0)])
            sizes.append((fed, targets))
            stem = fed

    forests: list[_Forest] = []
    unfilled: list[_Forest] = []
    for size, family in sorted(zip(sizes, families, strict=True), reverse=True):
        forest = next((forest for forest in unfilled if forest.fits(*size)), None)
        if forest is None:
            forests.append(forest := _Forest(padded_length(max(size), PACKED_LENGTH)))
            unfilled.append(forest)
        for number, shared in family:
            forest.add(number, tokens[number], spans[number].targets, shared)
        if not forest.fits(2, 2):
            unfilled.remove(forest)
    return [forest.row() for forest in forests]
