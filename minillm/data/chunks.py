"""Cutting data into units that are identified by their content: a row, or a chunk of a few lines of a longer text.

Where a chunk ends depends only on its own lines, so the split does not change when files are reordered or extended.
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
from minillm.tokenization.chat_template import is_learned
from minillm.tokenization.symbols import nfc
from minillm.tokenization.tokenizer import END_OF_TEXT

LONGEST_ROW = 4096  # characters. A longer one is cut as a text is.
MIN_CHUNK, MAX_CHUNK = 64, 1024  # characters, after which a unit may end, and must
BLANK = 0  # the digest of a unit without text, which is like no other
_LINE = re.compile(r".{0,500}+(?:\n+|\Z)|[^.\n]{0,500}+\.|\s*\S{0,100}")  # of a long line, a sentence or else a word
MANY_ANSWERS = 8  # a prompt with this many is a label or an instruction, and its answers are split instead
Unit = tuple[int, int, bool]  # its size in characters, its digest, and whether it is a whole row


class Units(NamedTuple):
    """The units of one source, in order."""

    sizes: np.ndarray
    digests: np.ndarray  # of an example with a prompt, the upper half depends only on the prompt
    is_row: np.ndarray
    firsts: np.ndarray  # the index of each document's first unit
    keys: np.ndarray  # units with the same key are on the same side of the validation split
    openings: np.ndarray | None = None  # of each example: the digest of its turns, up to the first distinctive answer
    has_many_answers: bool = False  # whether most examples share their prompt with many others

    @classmethod
    def of(cls, documents: Documents) -> "Units":
        sizes, digests, is_row, firsts = array("I"), array("Q"), array("b"), array("q")
        prefixes, ends = array("Q"), array("q")
        for document in documents():
            firsts.append(len(sizes))
            for size, digest, is_whole in _units(document):
                sizes.append(size)
                digests.append(digest)
                is_row.append(is_whole)
            if document.prompt is not None:
                prefixes.extend(_prefixes(document))
                ends.append(len(prefixes))
        grouping = _group_examples(np.asarray(prefixes), np.asarray(ends)) if ends else [_keys(np.asarray(digests))]
        return cls(np.asarray(sizes), np.asarray(digests), np.asarray(is_row, bool), np.asarray(firsts), *grouping)

    @property
    def identities(self) -> list[np.ndarray]:
        """Two units are copies if they agree in any of these."""
        return [self.digests] if self.openings is None else [self.digests, self.openings]

    @property
    def recorded_keys(self) -> list[np.ndarray]:
        return [self.keys] if self.openings is None else [self.keys, _keys(self.openings)]

    @property
    def prompt_keys(self) -> np.ndarray:
        return _keys(self.digests)


def _keys(digests: np.ndarray) -> np.ndarray:
    """The upper half of each digest, without a copy."""
    return digests.astype("<u8", copy=False).view("<u4")[1::2]


def _prefixes(example: Document) -> Iterator[int]:
    """Yield the digest of the prompt, of the prompt with its answer, and so on for each further turn of a chat."""
    parts = [example.prompt or "", "".join(example.blocks)]
    if turns := example.turns:
        first = max(
            1, next(number for number, turn in enumerate(turns) if turn["role"] == "assistant" or is_learned(turn))
        )
        parts = ["\n".join(turn["content"] for turn in turns[:first]), *(turn["content"] for turn in turns[first:])]
    text = ""
    for part in parts:
        yield (digest := _digest(text + nfc(part).strip()))
        text = f"{digest}:"


def _group_examples(prefixes: np.ndarray, ends: np.ndarray) -> list:
    """Key each example by its shortest prefix that few different examples share, which is usually its prompt.

    A chat that another one continues does not count as different, so the examples made from one chat share a key.
    """
    lengths = np.diff(ends, prepend=0)
    starts, whole = ends - lengths, prefixes[ends - 1]
    counts_once = np.zeros(len(ends), bool)
    counts_once[np.unique(whole, return_index=True)[1]] = True
    counts_once &= ~among(whole, distinct(np.delete(prefixes, ends - 1)))
    values, counts = np.unique(prefixes[counts_once.repeat(lengths)], return_counts=True)
    has_many_answers = bool(among(prefixes[starts], values[counts >= MANY_ANSWERS]).mean() > 0.5)
    # If the prompts are labels, a rare label must not be held out as a whole either.
    is_common = among(prefixes, values[counts >= (2 if has_many_answers else MANY_ANSWERS)])
    depth = np.add.reduceat(is_common, starts, dtype=int)
    keys, openings = (prefixes[starts + depth.clip(least, lengths - 1)] for least in (0, 1))
    return [_keys(keys), openings, has_many_answers]


def survey(corpus: Corpus) -> dict[str, Units]:
    return {name: Units.of(documents) for name, documents in corpus.sources.items()}


def distinct(*arrays: np.ndarray) -> np.ndarray:
    """Return the sorted distinct values. This and `among` take far less memory than `np.unique` and `np.isin`."""
    values = np.sort(np.concatenate(arrays))
    return np.delete(values, np.flatnonzero(values[1:] == values[:-1]))


def among(values: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    if not len(ordered):
        return np.zeros(len(values), bool)
    return ordered.take(ordered.searchsorted(values), mode="clip") == values


def _digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(bare.encode(), digest_size=8).digest()) if (bare := text.strip()) else BLANK


def _units(document: Document) -> Iterator[Unit]:
    """The text between two end-of-text markers counts as a row too."""
    if document.prompt is not None:
        answer = "".join(document.blocks)
        key = _digest(document.prompt) or _digest(answer)
        yield len(document.prompt) + len(answer), key >> 32 << 32 | _digest(answer) >> 32, True
        return
    rest, is_row = "", document.fields is not None
    for block in document.blocks:
        *ended, rest = (rest + block).split(END_OF_TEXT)
        for text in ended:
            is_row = True
            *units, last = _cut(text, is_row)
            yield from [*units, (last[0] + len(END_OF_TEXT), *last[1:])]
        if len(rest) > BLOCK:  # the last few may go on in the next block, and are too long to pass for a row
            units = _cut(rest, is_row)[: -2 * LONGEST_ROW // MIN_CHUNK]
            yield from units
            rest = rest[sum(size for size, *_ in units) :]
    yield from _cut(rest, is_row)


def _cut(text: str, is_row: bool) -> list[Unit]:
    """A line's checksum decides whether it ends a chunk. Blank lines, indentation and repeats change no digest."""
    if is_row and len(text) <= LONGEST_ROW:
        return [(len(text), _digest(text), True)]
    units, lines, size, filled, is_over = [], set[str](), 0, 0, False
    for line in _LINE.findall(text):
        if bare := line.strip():
            if is_over:
                units.append((size, _digest("\n".join(sorted(lines))), False))
                lines, size, filled = set(), 0, 0
            lines.add(bare)
            filled += len(bare)
            is_over = filled >= MAX_CHUNK or (filled >= MIN_CHUNK and zlib.crc32(bare.encode()) % 128 < len(bare))
        size += len(line)
    return [*units, (size, _digest("\n".join(sorted(lines))), False)]


def only(documents: Documents, sizes: np.ndarray, firsts: np.ndarray, kept: np.ndarray) -> Documents:
    """Keep some parts of the documents. `firsts` has the index of each document's first part."""
    has_any, has_all = (join.reduceat(kept, firsts) for join in (np.logical_or, np.logical_and))
    bounds = np.append(firsts, len(kept))

    def remaining() -> Iterator[Document]:
        for number, document in zip(range(len(has_any)), documents(), strict=False):
            if has_all[number]:
                yield document
            elif has_any[number]:
                own = slice(*bounds[number : number + 2])
                yield document._replace(blocks=_kept_text(document.blocks, sizes[own], kept[own]))

    return remaining


def _kept_text(blocks: Iterable[str], sizes: np.ndarray, kept: np.ndarray) -> Iterator[str]:
    changes = np.diff(kept, prepend=False, append=False)
    spans = np.append(0, sizes.cumsum(dtype=int))[changes].reshape(-1, 2)  # where each kept stretch begins and ends
    for block in blocks:
        inside = spans[(spans[:, 0] < len(block)) & (spans[:, 1] > 0)].clip(0)
        yield "".join(block[begin:end] for begin, end in inside)
        spans = spans - len(block)
