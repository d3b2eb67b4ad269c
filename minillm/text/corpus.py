"""A corpus is documents that can be read again and again, in pieces small enough to hold."""

import hashlib
import json
import math
import os
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minillm.errors import UsageError, require
from minillm.system.disk import Paths, as_paths
from minillm.system.progress import log
from minillm.text.documents import Document, Documents, file_documents, row_documents, wanted_fields, with_documents
from minillm.text.files import BLOCK, LONGEST_RUN, ReadOptions, holds_rows
from minillm.text.rows import listed_rows
from minillm.text.splits import Found, find_scored

HOLD_OUT = 10**6  # characters at most, so that validation stays quick on a large corpus
BPE_SAMPLE = 5 * 10**6  # characters
# No token spans the place where a space begins, so pieces cut there tokenize as the whole does. Nor does one of ours
# span the start of other white space, but Llama 3 has one for ".\n".
_UP_TO_LAST_SPACE = re.compile(r".*\S(?= )", re.DOTALL)
_UP_TO_LAST_BREAK = re.compile(r".*\S(?=[ \n\t])", re.DOTALL)


class Piece(NamedTuple):
    text: str
    first: bool  # of its document
    document: Document  # a pair is always one piece

    @property
    def size(self) -> int:
        return len(self.text) + len(self.document.prompt or "")

    def encoded(self) -> bytes:
        """For digests. UTF-8 never holds the bytes that mark the boundaries."""
        prompt = json.dumps(self.document.turns) if self.document.turns else self.document.prompt
        return b"\xff" * self.first + (b"" if prompt is None else prompt.encode() + b"\xfe") + self.text.encode()


@dataclass(frozen=True)
class CorpusStats:
    characters: int
    documents: int
    has_loss_mask: bool  # pairs and chats do
    chats: bool
    digest: str  # of the text and its document boundaries, whatever the files' names, encodings and line ends


class Corpus:
    """Documents to score. Build one with `from_files`, `from_rows` or `from_texts`; the rest is private."""

    def __init__(self, name: str, pieces: Callable[[], Iterator[Piece]], files: Iterable[Path] = ()):
        self.name, self._pieces, self.files = name, pieces, list(files)

    @classmethod
    def from_files(
        cls, data: Paths, *, text_field: str | None = None, prompt_field: str | None = None, encoding: str | None = None
    ) -> "Corpus":
        """Files of text or of rows, folders of them, and `wikitext-2:SPLIT`. Of splits, only the held-out one."""
        return cls.from_groups([as_paths(data)], ReadOptions(text_field, prompt_field, encoding))[0]

    @classmethod
    def from_groups(cls, groups: Sequence[Sequence[str] | Found], reading: ReadOptions) -> list["Corpus"]:
        """A corpus for each group of sources. A field that was named must apply to some file, in any of them."""
        corpora = []
        for group in groups:
            found = group if isinstance(group, dict) else find_scored(group, reading)
            name = ", ".join(islice(found, 3)) + " and more" * (len(found) > 3)
            files = _readable(found, reading)
            corpora.append(cls._of(name, [file_documents(file, reading) for file in files], filter(Path.exists, files)))
        applies = any(holds_rows(file) for corpus in corpora for file in corpus.files)
        named = reading.text_field or reading.prompt_field
        require(applies or not named, "--text-field and --prompt-field apply to JSON, CSV, Parquet and Arrow only.")
        return corpora

    @classmethod
    def from_rows(
        cls, rows: Iterable[Mapping[str, Any]], *, text_field: str | None = None, prompt_field: str | None = None
    ) -> "Corpus":
        """Dictionaries, read as a file's rows are: texts, pairs or chats. They are held in memory."""
        reading = ReadOptions(text_field, prompt_field)
        listed = list(listed_rows(rows, Path("rows"), wanted_fields(reading)))
        return cls._of("the rows", [row_documents(lambda: listed, reading)])

    @classmethod
    def from_texts(cls, texts: str | Iterable[str], name: str = "the text") -> "Corpus":
        """A document for each string, exactly as it is. They are held in memory."""
        listed = [texts] if isinstance(texts, str) else list(texts)
        require(all(isinstance(text, str) for text in listed), "Give strings. For dictionaries, use from_rows.")
        return cls._of(name, [lambda: (Document([text], name) for text in listed)])

    @classmethod
    def _of(cls, name: str, parts: list[Documents], files: Iterable[Path] = ()) -> "Corpus":
        return cls(name, lambda: (piece for part in parts for document in part() for piece in _cut(document)), files)

    @classmethod
    def embedded(cls) -> "Corpus":
        """Python's own help topics. A fifth of their paragraphs are repeats, which would leak into validation."""
        from pydoc_data.topics import topics

        paragraphs = dict.fromkeys(part.strip("\n") for topic in topics.values() for part in topic.split("\n\n"))
        return cls.from_texts(["\n\n".join(filter(None, paragraphs))], "Python's help topics")

    @cached_property
    def stats(self) -> CorpusStats:
        """One pass over the text, which also finds any mistake in the files before slower work begins."""
        digest, characters, documents, kinds = hashlib.sha256(), 0, 0, {}
        for piece in self._pieces():
            digest.update(piece.encoded())
            characters, documents = characters + piece.size, documents + piece.first
            kinds[piece.document.kind] = piece.document.source
            if len(kinds) > 1:
                found = ", and ".join(f"{source} is {kind}" for kind, source in sorted(kinds.items()))
                raise UsageError(f"{found}. Give only one kind.")
        require(characters, f"{self.name} is empty. Give data that holds text.")
        return CorpusStats(characters, documents, "plain text" not in kinds, "a chat" in kinds, digest.hexdigest())

    def pieces(self) -> Iterator[Piece]:
        """Runs and cached tokens are known by the text's digest, so a pass that reads anything else must fail."""
        expected, digest = self.stats.digest, hashlib.sha256()
        for piece in self._pieces():
            digest.update(piece.encoded())
            yield piece
        same = digest.hexdigest() == expected
        require(same, f"The text of {self.name} changed while it was being read. Run the command again.")

    def split(self, most: int | None = None) -> tuple["Corpus", "Corpus"]:
        """Text to train on, and the last tenth to validate on, or the last `most` characters if those are fewer.

        If a document would stand on both sides, every repeat in the corpus is dropped first.
        """
        training, held_out = self._split(most)
        digests = self.fingerprints()
        # One document may lie across the cut, and then counts on both sides.
        trained, first_held = training.stats.documents, len(digests) - held_out.stats.documents
        if set(digests[trained:]).isdisjoint(digests[:trained]) and digests.index(digests[first_held]) == first_held:
            return training, held_out
        firsts = set(np.unique(digests, return_index=True)[1])
        dropped = f"Dropped {len(digests) - len(firsts):,} of {len(digests):,} documents as repeats"
        log.info(f"{dropped}, so that none is both trained on and held out. With --val-data, all are kept.")
        return self.only(firsts)._split(most)

    def only(self, numbers: Container[int]) -> "Corpus":
        """The documents with these numbers."""

        def pieces() -> Iterator[Piece]:
            number = -1
            for piece in self._pieces():
                number += piece.first
                if number in numbers:
                    yield piece

        return Corpus(self.name, pieces, self.files)

    def _split(self, most: int | None) -> tuple["Corpus", "Corpus"]:
        total, count, most = self.stats.characters, self.stats.documents, most or HOLD_OUT
        if self.stats.has_loss_mask:
            require(count >= 2, f"{self.name} has one pair, and one must be held out. Give more, or --val-data.")
            total, part = count, lambda begin, end: islice(self._pieces(), begin, end)
            cut = count - max(1, min(count // 10, count * most // self.stats.characters))
        else:
            require(total >= 10, f"{self.name} has only {total} characters, shorter than any context. Give more text.")
            cut, part = total - min(total // 10, most), self._between  # type: ignore[assignment]
        return (
            Corpus(f"the training part of {self.name}", lambda: part(0, cut), self.files),
            Corpus(f"the held-out end of {self.name}", lambda: part(cut, total), self.files),
        )

    def _between(self, begin: int, end: int) -> Iterator[Piece]:
        offset = 0
        for text, first, document in self._pieces():
            if offset >= end:
                return
            if offset >= begin or offset + len(text) > begin:
                yield Piece(text[max(0, begin - offset) : end - offset], first or offset <= begin, document)
            offset += len(text)

    def sample(self) -> Iterator[str]:
        """The same share of every piece, about BPE_SAMPLE characters in all."""
        share, owed = min(1, BPE_SAMPLE / self.stats.characters), 0.0
        for piece in self.pieces():
            for text in filter(None, [piece.document.prompt, piece.text]):
                owed += share * len(text)
                if owed >= min(len(text), 1000):  # short rows are taken whole, now and then
                    yield (taken := text[: math.ceil(owed)])
                    owed -= len(taken)

    def fingerprints(self) -> list[bytes]:
        """A digest of each document. A blank one is like no other."""
        digests = []
        for piece in self.pieces():
            if piece.first:
                digests.append(b"" if piece.text.strip() else os.urandom(16))
            digests[-1] = hashlib.sha256(digests[-1] + piece.encoded()).digest()
        return digests


def _readable(found: Found, reading: ReadOptions) -> list[Path]:
    """Each file once, however many names and links lead to it."""
    unique: dict[object, Path] = {}
    for files in found.values():
        for file in with_documents(files, reading):
            inode, device = file.stat()[1:3] if file.exists() else (0, 0)
            unique.setdefault((inode or file, device), file)
    return list(unique.values())


def _cut(document: Document) -> Iterator[Piece]:
    """One document as pieces of about BLOCK characters."""
    if document.prompt is not None:
        yield Piece("".join(document.blocks), True, document)
        return
    held, first = "", True
    for block in document.blocks:
        for begin in range(0, len(block), BLOCK):
            searched = max(0, len(held) - 1)
            held += block[begin : begin + BLOCK]
            if len(held) < BLOCK:
                continue
            if found := _UP_TO_LAST_SPACE.match(held, searched) or _UP_TO_LAST_BREAK.match(held, searched):
                yield Piece(held[: found.end()], first, document)
                held, first = held[found.end() :], False
            if len(held) > LONGEST_RUN:
                cause = f"{document.source} runs over {LONGEST_RUN:,} characters without a word break."
                raise UsageError(f"{cause} Add line breaks.")
    yield Piece(held, first, document)
