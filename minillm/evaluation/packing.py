"""Several spans in one row, as a forest: nothing is padded, and a beginning that spans share is there once."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from minillm.core.kernels import padded_length

ROW = 256  # tokens; in a longer one, attention costs more than fuller rows save
SHARED_ROW = 2048  # the longest that a row grows so that more spans share one beginning, such as a task's shots


class Span(NamedTuple):
    tokens: np.ndarray
    targets: int  # how many of the last tokens are scored; fewer than all


class PackedSequence(NamedTuple):
    length: int  # to pad it to
    tokens: np.ndarray
    tree: tuple[np.ndarray, np.ndarray] | None  # each token's position, and the slot after its last descendant
    picks: np.ndarray  # the slots whose predictions are scored
    targets: np.ndarray  # what each of them should predict
    spans: dict[int, slice | list[int]]  # each span's number, and which of the picks are its own


class _Forest:
    """Spans arrive in sorted order, so each shares a beginning with the last one or with none."""

    def __init__(self, length: int):
        self.length = length
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.ends: list[int] = []
        self.path: list[int] = []  # the slots of the last span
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


def _common(a: list[int], b: list[int]) -> int:
    """Of the tokens that are fed."""
    return next((i for i, (x, y) in enumerate(zip(a[:-1], b[:-1], strict=False)) if x != y), min(len(a), len(b)) - 1)


def pack(spans: list[Span]) -> list[PackedSequence]:
    """Spans that are much alike stay together as a family. Families go, largest first, in the first row with room."""
    tokens = [span.tokens.tolist() for span in spans]
    order = sorted(range(len(spans)), key=tokens.__getitem__)
    families: list[list[tuple[int, int]]] = []  # each span's number, and what it shares with the one before
    sizes: list[tuple[int, int]] = []  # each family's tokens and targets, at most
    stem = 0  # the tokens that all of the last family share
    for before, number in pairwise([-1, *order]):
        fed, targets = len(tokens[number]) - 1, spans[number].targets
        shared = _common(tokens[before], tokens[number]) if families else 0
        grown = (sizes[-1][0] + fed - shared, sizes[-1][1] + targets) if families else (0, 0)
        stem = min(stem, shared)
        room = padded_length(max(fed + fed // 4, min(3 * stem, SHARED_ROW)), ROW)  # the stem is read again in each row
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
            forests.append(forest := _Forest(padded_length(max(size), ROW)))
            unfilled.append(forest)
        for number, shared in family:
            forest.add(number, tokens[number], spans[number].targets, shared)
        if not forest.fits(2, 2):
            unfilled.remove(forest)
    return [forest.row() for forest in forests]
