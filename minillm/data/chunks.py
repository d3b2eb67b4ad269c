"""Content-defined chunking: splitting data into chunks that are identified by a hash of their content.

A chunk (`Unit` in the code) is either a whole example or a few lines of a longer text. Chunk boundaries depend only on
nearby lines, so the validation split does not change when files are reordered or extended.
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

MAX_ROW_CHUNK = 4096  # in characters; a longer example is split into chunks, like continuous text
MIN_CHUNK, MAX_CHUNK = 64, 1024  # a chunk may end after MIN_CHUNK characters, and must end after MAX_CHUNK
BLANK = 0  # the hash of a blank chunk, which never counts as a duplicate of another chunk
# Matches one line. If the line is too long, it matches one sentence, or else one word.
_LINE = re.compile(r".{0,500}+(?:\n+|\Z)|[^.\n]{0,500}+\.|\s*\S{0,100}")
# A prompt with this many different answers is a label or an instruction, so its examples are split by answer.
MANY_ANSWERS = 8
Unit = tuple[int, int, bool]  # the size in characters, the hash, and whether the chunk is a whole example


class Units(NamedTuple):
    """The chunks of one source, in order."""

    sizes: np.ndarray
    digests: np.ndarray  # 64-bit hashes; if an example has a prompt, the upper 32 bits depend only on the prompt
    is_row: np.ndarray
    firsts: np.ndarray  # the index of each document's first chunk
    keys: np.ndarray  # chunks with the same key are either all in training or all in validation
    openings: np.ndarray | None = None  # for each example, the hash of its turns up to the first distinctive answer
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
        """The arrays of hashes that identify chunks. Two chunks are duplicates if they match in any array."""
        return [self.digests] if self.openings is None else [self.digests, self.openings]

    @property
    def recorded_keys(self) -> list[np.ndarray]:
        return [self.keys] if self.openings is None else [self.keys, _keys(self.openings)]

    @property
    def prompt_keys(self) -> np.ndarray:
        return _keys(self.digests)


def _keys(digests: np.ndarray) -> np.ndarray:
    """Return the upper 32 bits of each hash, without copying the array."""
    return digests.astype("<u8", copy=False).view("<u4")[1::2]


def _prefixes(example: Document) -> Iterator[int]:
    """Yield the hash of the prompt, then of the prompt and its answer, and so on for each further turn of a chat."""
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
    """Return the `keys`, `openings` and `has_many_answers` fields of `Units`, for examples with prompts.

    An example's key is the hash of its shortest prefix that few other examples share, which is usually its prompt. A
    chat that is a prefix of another chat is not counted separately, so examples made from one chat share a key.
    """
    lengths = np.diff(ends, prepend=0)
    starts, whole = ends - lengths, prefixes[ends - 1]
    counts_once = np.zeros(len(ends), bool)
    counts_once[np.unique(whole, return_index=True)[1]] = True
    counts_once &= ~among(whole, distinct(np.delete(prefixes, ends - 1)))
    values, counts = np.unique(prefixes[counts_once.repeat(lengths)], return_counts=True)
    has_many_answers = bool(among(prefixes[starts], values[counts >= MANY_ANSWERS]).mean() > 0.5)
    # If the prompts are labels, even a rare label must not have all of its examples held out together.
    is_common = among(prefixes, values[counts >= (2 if has_many_answers else MANY_ANSWERS)])
    depth = np.add.reduceat(is_common, starts, dtype=int)
    keys, openings = (prefixes[starts + depth.clip(least, lengths - 1)] for least in (0, 1))
    return [_keys(keys), openings, has_many_answers]


def chunk_corpus(corpus: Corpus) -> dict[str, Units]:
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
    """Yield the chunks of a document. Text between two end-of-text markers is treated as one example."""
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
        # Keep back the last chunks, which may continue in the next block. Together, they are too long to be mistaken
        # for a whole example.
        if len(rest) > BLOCK:
            units = _cut(rest, is_row)[: -2 * MAX_ROW_CHUNK // MIN_CHUNK]
            yield from units
            rest = rest[sum(size for size, *_ in units) :]
    yield from _cut(rest, is_row)


def _cut(text: str, is_row: bool) -> list[Unit]:
    """Split text into chunks, ending a chunk after a line whose checksum is below a threshold.

    A short example is a single chunk. Otherwise, a chunk's hash ignores blank lines, indentation and repeated lines.
    """
    if is_row and len(text) <= MAX_ROW_CHUNK:
        return [(len(text), _digest(text), True)]
    units, lines, size, filled, is_complete = [], set[str](), 0, 0, False
    for line in _LINE.findall(text):
        if bare := line.strip():
            if is_complete:
                units.append((size, _digest("\n".join(sorted(lines))), False))
                lines, size, filled = set(), 0, 0
            lines.add(bare)
            filled += len(bare)
            is_complete = filled >= MAX_CHUNK or (filled >= MIN_CHUNK and zlib.crc32(bare.encode()) % 128 < len(bare))
        size += len(line)
    return [*units, (size, _digest("\n".join(sorted(lines))), False)]


def only(documents: Documents, sizes: np.ndarray, firsts: np.ndarray, kept: np.ndarray) -> Documents:
    """Return the documents with only the parts for which `kept` is true.

    `sizes` holds the length of each part, and `firsts` holds the index of each document's first part.
    """
    has_any, has_all = (join.reduceat(kept, firsts) for join in (np.logical_or, np.logical_and))
    bounds = np.append(firsts, [len(kept)])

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
    spans = np.append([0], sizes.cumsum(dtype=int))[changes].reshape(-1, 2)  # the start and end of each kept span
    for block in blocks:
        inside = spans[(spans[:, 0] < len(block)) & (spans[:, 1] > 0)].clip(0)
        yield "".join(block[begin:end] for begin, end in inside)
        spans = spans - len(block)
