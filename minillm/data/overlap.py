"""Finding training text that also occurs in held-out text, at any position and with any line wrapping.

Whitespace is removed, and every fixed-size window of the held-out text is hashed. A line of training text overlaps if
matching windows cover more than half of it, or a long span of it. Windows that are frequent in the held-out text are
treated as a template (boilerplate), and count only if the whole line is a copy. Short examples overlap only if the
whole example matches.
"""

import zlib
from array import array
from collections.abc import Iterator
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from minillm.data.chunks import BLANK, Units, among, distinct
from minillm.data.corpus import SHORT, Corpus, cut
from minillm.data.documents import Documents
from minillm.data.files import BLOCK

WINDOW = 28  # in non-whitespace characters; a Chinese, Japanese or Korean character counts as three
SHORTEST_LINE = 18  # a shorter line, such as the name of a speaker, matches only together with its neighbors
LONG_SPAN, LONG_SPAN_IN_EXAMPLE = 40, 256
SAMPLED_WINDOW = 96  # in bytes; long enough that texts with the same template rarely share one
_OFFSETS = 0, 8, 16, WINDOW - 8
_WIDTHS = np.array([0 if chr(code).isspace() else 1 if code < 0x2E80 else 3 for code in range(0x3002)], np.uint8)
_MULTIPLIERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0xD6E8FEB86659FD93], np.uint64)


class Lines(NamedTuple):
    """A batch of lines. A whole example counts as one line, and a line never crosses a chunk boundary."""

    unit: np.ndarray  # the index of each line's chunk
    sizes: np.ndarray  # in characters
    bounds: np.ndarray  # the start of each line after whitespace is removed, followed by the end of the last line
    hashes: np.ndarray  # the hash of the window that begins at each position, or 0 if it does not fit

    @classmethod
    def of(cls, text: str, units: Units, begin: int, end: int) -> "Lines":
        codes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
        ends, breaks = units.sizes[begin:end].cumsum(dtype=int), np.flatnonzero(codes == ord("\n")) + 1
        owners = ends.searchsorted(breaks)
        is_inner = ~units.is_row[begin + owners] & (breaks < ends[owners])
        bounds = np.append([0], np.insert(ends, owners[is_inner], breaks[is_inner]))
        unit = begin + np.insert(np.arange(end - begin), owners[is_inner], owners[is_inner])

        widths = _WIDTHS.take(codes, mode="clip")
        data = (codes ^ codes >> 8).astype(np.uint8).repeat(widths)
        # Read eight bytes at every offset as one integer. Four such integers cover a window.
        words = (
            np.ndarray(len(data) + WINDOW, "<u8", data.tobytes() + bytes(WINDOW + 8), strides=(1,)) * _MULTIPLIERS[0]
        )
        words ^= words >> 29
        hashes, count = np.zeros(len(data), np.uint64), max(0, len(data) - WINDOW + 1)
        for offset, multiplier in zip(_OFFSETS, _MULTIPLIERS, strict=True):
            hashes[:count] += words[offset : offset + count] * multiplier
        # The window at the start of a somewhat shorter line is cut at the line's end, so a copy of the line matches.
        sizes, bounds = np.diff(bounds), np.append([0], widths.cumsum(dtype=np.int32))[bounds]
        short = np.flatnonzero((np.diff(bounds) >= SHORTEST_LINE) & (np.diff(bounds) < WINDOW))
        hashes[bounds[short]] = (
            words[np.minimum(bounds[short, None] + _OFFSETS, bounds[short + 1, None] - 8)] @ _MULTIPLIERS
        )
        return cls(unit, sizes, bounds, hashes)

    def covered_by(self, windows: np.ndarray) -> np.ndarray:
        changes = np.zeros(self.bounds[-1] + WINDOW, np.int8)
        changes[windows] += 1
        changes[windows + WINDOW] -= 1
        return changes.cumsum(dtype=np.int8) > 0

    def coverage(self, is_covered: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the covered fraction of each line, and the length of its longest covered span."""
        edges = np.flatnonzero(np.diff(is_covered[: self.bounds[-1]], prepend=False))
        edges = distinct(edges, self.bounds)  # each span between edges is in one line, and all covered or all not
        line, length = self.bounds.searchsorted(edges[:-1], "right") - 1, np.diff(edges) * is_covered[edges[:-1]]
        longest = np.zeros(len(self.sizes), int)
        np.maximum.at(longest, line, length)
        return np.bincount(line, length, len(longest)) / np.diff(self.bounds).clip(1), longest

    def overlapping(self, matches: np.ndarray, templates: np.ndarray, is_row: np.ndarray) -> np.ndarray:
        begins, lengths = self.bounds[:-1], np.diff(self.bounds)
        whole_windows = matches[~among(matches, begins[(lengths >= SHORTEST_LINE) & (lengths < WINDOW)])]
        fraction, longest = self.coverage(self.covered_by(whole_windows) & ~self.covered_by(templates))
        result = (fraction > 0.5) | (longest >= np.where(is_row, LONG_SPAN_IN_EXAMPLE, LONG_SPAN))
        # A line is a copy if every window inside it matches. For a short line, the window at its start must match.
        windows = (lengths - WINDOW + 1).clip(1)
        is_copy = (matches.searchsorted(begins + windows) - matches.searchsorted(begins) == windows) & (lengths > 0)
        return np.where(is_row, result & (self.sizes > SHORT), result | is_copy)


def _lines(documents: Documents, units: Units) -> Iterator[Lines]:
    """Yield batches of lines. The batches depend only on the text, and not on the blocks in which it is read."""
    pieces, rest = (piece.text for document in documents() for piece in cut(document)), ""
    firsts = np.flatnonzero(np.diff(units.sizes.cumsum(dtype=int) // BLOCK, prepend=-1))
    for begin, end in pairwise([*firsts, len(units.sizes)]):
        size = int(units.sizes[begin:end].sum())
        parts, missing = [rest], size - len(rest)
        while missing > 0:
            parts.append(next(pieces))
            missing -= len(parts[-1])
        text = "".join(parts)
        rest = text[size:]
        yield Lines.of(text[:size], units, begin, end)


def sample_windows(text: Corpus) -> np.ndarray:
    """Return the sorted hashes of about one in 128 windows of the text, which is few enough to store in a checkpoint.

    Whether a window is sampled depends only on its first bytes, so a copy with other line breaks gives the same sample.
    """
    hashes = array("I")
    for piece in chain.from_iterable(map(cut, text.documents())):
        data = piece.text.encode(errors="surrogatepass").translate(None, b" \t\n")
        words = np.ndarray(max(0, len(data) - SAMPLED_WINDOW), "<u8", data, strides=(1,))
        for start in np.flatnonzero(words * _MULTIPLIERS[0] < 2**64 // 128).tolist():
            hashes.append(zlib.crc32(data[start : start + SAMPLED_WINDOW]))
    return distinct(np.asarray(hashes))


def _bit(hashes: np.ndarray) -> np.ndarray:
    return np.uint8(1) << (hashes >> 37 & 7).astype(np.uint8)


class Overlap(NamedTuple):
    """A source's chunks, split into parts wherever an overlap begins or ends."""

    sizes: np.ndarray
    unit: np.ndarray  # the index of each part's chunk
    is_shared: np.ndarray


class HeldOutIndex:
    """An index of the hashes of held-out text.

    With `whole_examples`, only whole examples are compared and windows are not, because similar examples are normal.
    """

    def __init__(self, held_out: list[Corpus], whole_examples: bool):
        self.sources = [(x, Units.of(x), corpus) for corpus in held_out for x in corpus.sources.values()]
        digests = distinct(np.zeros(0, np.uint64), *(x for _, units, _ in self.sources for x in units.identities))
        self.digests = digests[digests != BLANK]
        texts = [(x, units) for x, units, corpus in self.sources if not (whole_examples or corpus.stats.has_loss_mask)]
        # To limit memory use, keep only some of the windows of a large text. They still cover nearly all of it.
        one_in = min(8, 1 + sum(int(units.sizes.sum()) for _, units in texts) // 2**22)
        hashes = [x.hashes[(x.hashes % 997 % one_in == 0) & (x.hashes != 0)] for text in texts for x in _lines(*text)]
        self.windows, counts = np.unique(np.concatenate([np.zeros(0, np.uint64), *hashes]), return_counts=True)
        self.is_template = counts >= max(4, sum(len(units.sizes) for _, units in texts) / 100)
        # A fast prefilter with one bit for each value of a hash's top 27 bits: 24 choose the byte, and 3 the bit.
        self.may_match = np.zeros(2**24, np.uint8)
        np.bitwise_or.at(self.may_match, self.windows >> 40, _bit(self.windows))
        self.is_found = np.zeros(len(self.windows), bool)

    def find_in(self, documents: Documents, units: Units, only_found: bool = False) -> Overlap:
        is_copy = np.any([among(x, self.digests) for x in units.identities], axis=0)
        if not (len(self.windows) and len(is_copy)):
            return Overlap(units.sizes, np.arange(len(is_copy)), is_copy)
        parts = []
        for lines in _lines(documents, units):
            bits = self.may_match.take((lines.hashes >> 40).view(np.int64))
            positions = np.flatnonzero(bits != 0)
            positions = positions[bits[positions] & _bit(lines.hashes[positions]) != 0]
            index = self.windows.searchsorted(lines.hashes[positions]).clip(0, len(self.windows) - 1)
            matches = (self.windows[index] == lines.hashes[positions]) & (self.is_found[index] | (not only_found))
            self.is_found[index[matches]] = True
            templates = positions[matches & self.is_template[index]]
            is_shared = lines.overlapping(positions[matches], templates, units.is_row[lines.unit]) | is_copy[lines.unit]
            firsts = np.flatnonzero(np.diff(2 * lines.unit + is_shared, prepend=-1))
            sizes, unit = np.add.reduceat(lines.sizes, firsts), lines.unit[firsts]
            parts.append((sizes.astype(np.uint32), unit.astype(np.uint32), is_shared[firsts]))
        return Overlap(*map(np.concatenate, zip(*parts, strict=True)))


def fraction_shared(held_out: Corpus, text: Corpus, units: dict[str, Units], whole_examples: bool) -> float:
    """Return the fraction of the held-out characters that also occur in `text`, whose chunks are `units`."""
    index = HeldOutIndex([held_out], whole_examples)
    for name, documents in text.sources.items():
        index.find_in(documents, units[name])
    # Reduce the index to what `text` contains, and look up the held-out text itself.
    index.digests = index.digests[among(index.digests, distinct(*(x for y in units.values() for x in y.identities)))]
    found = [index.find_in(documents, own, only_found=True) for documents, own, _ in index.sources]
    return sum(int(x.sizes[x.is_shared].sum()) for x in found) / sum(int(x.sizes.sum()) for x in found)
