"""A text as units that are known by their content: rows, and a few lines of a longer text at a time.

Where a unit ends depends on its own lines alone, so a copy of a text is cut at the same places, wherever it stands.
"""

import hashlib
import re
import zlib
from array import array
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from minillm.data.corpus import Corpus
from minillm.data.documents import Document, Documents
from minillm.data.files import BLOCK
from minillm.tokenization.tokenizer import END_OF_TEXT

LONGEST_ROW = 4096  # characters. A longer one is cut as a text is.
MIN_CHUNK, MAX_CHUNK = 64, 1024  # characters, after which a unit may end, and must
BLANK = 0  # the digest of a unit without text, which is like no other
_LINE = re.compile(r".{0,500}+(?:\n+|\Z)|[^.\n]{0,500}+\.|\s*\S{0,100}")  # of a long line, a sentence or else a word
Unit = tuple[int, int]  # its characters and its digest


class Units(NamedTuple):
    """Of one source, in order."""

    sizes: np.ndarray
    digests: np.ndarray
    firsts: np.ndarray  # the number of each document's first unit

    @classmethod
    def of(cls, documents: Documents) -> "Units":
        sizes, digests, firsts = array("I"), array("Q"), array("q")
        for document in documents():
            firsts.append(len(sizes))
            for size, digest in _units(document):
                sizes.append(size)
                digests.append(digest)
        return cls(np.asarray(sizes), np.asarray(digests), np.asarray(firsts))

    @property
    def keys(self) -> np.ndarray:
        """The upper half of each digest. A pair's is its prompt's, so all the answers to a question share it."""
        return self.digests.astype("<u8", copy=False).view("<u4")[1::2]


def survey(corpus: Corpus) -> dict[str, Units]:
    return {name: Units.of(documents) for name, documents in corpus.sources.items()}


def distinct(*arrays: np.ndarray) -> np.ndarray:
    """In order. This and `among` take a fraction of the memory that `np.unique` and `np.isin` do."""
    values = np.sort(np.concatenate(arrays))
    return np.delete(values, np.flatnonzero(values[1:] == values[:-1]))


def among(values: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    if not len(ordered):
        return np.zeros(len(values), bool)
    return ordered.take(ordered.searchsorted(values), mode="clip") == values


def _digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(bare.encode(), digest_size=8).digest()) if (bare := text.strip()) else BLANK


def _units(document: Document) -> Iterator[Unit]:
    """What stands between two end-of-text markers is a row too."""
    if document.prompt is not None:
        answer = "".join(document.blocks)
        key = _digest(document.prompt) or _digest(answer)
        yield len(document.prompt) + len(answer), key >> 32 << 32 | _digest(answer) >> 32
        return
    rest, is_row = "", document.fields is not None
    for block in document.blocks:
        *ended, rest = (rest + block).split(END_OF_TEXT)
        for text in ended:
            is_row = True
            *units, (size, digest) = _cut(text, is_row)
            yield from [*units, (size + len(END_OF_TEXT), digest)]
        if len(rest) > BLOCK:  # the last few may go on in the next block, and are too long to pass for a row
            units = _cut(rest, is_row)[: -2 * LONGEST_ROW // MIN_CHUNK]
            yield from units
            rest = rest[sum(size for size, _ in units) :]
    yield from _cut(rest, is_row)


def _cut(text: str, is_row: bool) -> list[Unit]:
    """A line ends a unit by a lot that its checksum draws. Blank lines, indentation and repeats change no digest."""
    if is_row and len(text) <= LONGEST_ROW:
        return [(len(text), _digest(text))]
    units, lines, size, filled, is_over = [], set[str](), 0, 0, False
    for line in _LINE.findall(text):
        if bare := line.strip():
            if is_over:
                units.append((size, _digest("\n".join(sorted(lines)))))
                lines, size, filled = set(), 0, 0
            lines.add(bare)
            filled += len(bare)
            is_over = filled >= MAX_CHUNK or (filled >= MIN_CHUNK and zlib.crc32(bare.encode()) % 128 < len(bare))
        size += len(line)
    return [*units, (size, _digest("\n".join(sorted(lines))))]


def only(documents: Documents, units: Units, kept: np.ndarray) -> Documents:
    """The units that are `kept`. Those of one document stay one document."""
    has_any, has_all = (join.reduceat(kept, units.firsts) for join in (np.logical_or, np.logical_and))
    bounds = np.append(units.firsts, len(kept))

    def remaining() -> Iterator[Document]:
        for number, document in zip(range(len(has_any)), documents(), strict=False):
            if has_all[number]:
                yield document
            elif has_any[number]:
                own = slice(*bounds[number : number + 2])
                yield document._replace(blocks=_kept_text(document.blocks, units.sizes[own], kept[own]))

    return remaining


def _kept_text(blocks: Iterable[str], sizes: np.ndarray, kept: np.ndarray) -> Iterator[str]:
    changes = np.diff(kept, prepend=False, append=False)
    spans = np.append(0, sizes.cumsum(dtype=int))[changes].reshape(-1, 2)  # where each kept stretch begins and ends
    for block in blocks:
        inside = spans[(spans[:, 0] < len(block)) & (spans[:, 1] > 0)].clip(0)
        yield "".join(block[begin:end] for begin, end in inside)
        spans = spans - len(block)
