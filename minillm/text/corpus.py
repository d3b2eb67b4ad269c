"""A corpus is documents that can be read again and again, in pieces small enough to hold."""

import hashlib
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from minillm.errors import UsageError, require
from minillm.text.files import BLOCK, LONGEST_RUN, TABLES, WIKITEXT, find_files, read_documents, read_wikitext

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
HOLD_OUT = 10**6  # characters at most, so that validation stays quick on a large corpus
BPE_SAMPLE = 5 * 10**6  # characters
# No token and no word spans the place where white space begins, so pieces cut there tokenize as the whole does.
_UP_TO_LAST_BREAK = re.compile(r".*\S(?=[ \n\t])", re.DOTALL)


class Piece(NamedTuple):
    text: str
    first: bool  # of its document


@dataclass(frozen=True)
class Survey:
    characters: int
    bytes: int
    words: int
    digest: str  # of the text and its document boundaries, whatever the files' names, encodings and line ends


class Corpus:
    """Documents to score. Build one with `from_files`; the rest is private."""

    def __init__(self, name: str, pieces: Callable[[], Iterator[Piece]], files: Iterable[Path] = ()):
        self.name, self.pieces, self.files = name, pieces, {file.resolve() for file in files}

    @classmethod
    def from_files(cls, data: Paths, *, text_field: str | None = None, encoding: str | None = None) -> "Corpus":
        """Text, JSON Lines and Parquet files, folders of them, and `wikitext-2:SPLIT`."""
        sources = [data] if isinstance(data, str | os.PathLike) else data
        return cls.from_groups([[os.fspath(source) for source in sources]], text_field, encoding)[0]

    @classmethod
    def from_groups(cls, groups: list[Sequence[str]], text_field: str | None, encoding: str | None) -> list["Corpus"]:
        """A corpus for each group of sources. `text_field` must apply to some file, in any of them."""
        codec = encoding or "utf-8"

        def corpus(sources: Sequence[str]) -> Corpus:
            name = ", ".join(sources[:3]) + (" and more" if sources[3:] else "")
            entries: list[str | Path] = []  # a text, or a file
            for source in sources:
                named = source.startswith(WIKITEXT)
                entries += [read_wikitext(source.removeprefix(WIKITEXT))] if named else find_files(source, codec)

            def pieces() -> Iterator[Piece]:
                for entry in entries:
                    if isinstance(entry, str):
                        yield from _cut([entry], name)
                    else:
                        for document in read_documents(entry, text_field or "text", codec):
                            yield from _cut(document, str(entry))

            files = [entry for entry in entries if isinstance(entry, Path)]
            suffixes.update(file.suffix.lower() for file in files)
            return cls(name, pieces, files)

        suffixes: set[str] = set()
        corpora = list(map(corpus, groups))
        require(not text_field or suffixes & set(TABLES), f"--text-field applies to {', '.join(TABLES)} files only.")
        return corpora

    @classmethod
    def from_texts(cls, texts: Iterable[str], name: str = "the text") -> "Corpus":
        documents = list(texts)
        return cls(name, lambda: (piece for text in documents for piece in _cut([text], name)))

    @classmethod
    def embedded(cls) -> "Corpus":
        """Python's own help topics. A fifth of their paragraphs are repeats, which would leak into validation."""
        from pydoc_data.topics import topics

        paragraphs = dict.fromkeys(part.strip("\n") for topic in topics.values() for part in topic.split("\n\n"))
        return cls.from_texts(["\n\n".join(filter(None, paragraphs))], "Python's help topics")

    @cached_property
    def survey(self) -> Survey:
        """One pass over the text, which also finds any mistake in the files before slower work begins."""
        digest, characters, size, words = hashlib.sha256(), 0, 0, 0
        for text, first in self.pieces():
            encoded = text.encode()
            digest.update(b"\xff" * first + encoded)  # UTF-8 never holds 0xff
            characters, size, words = characters + len(text), size + len(encoded), words + len(text.split())
        require(characters, f"{self.name} is empty. Give data that holds text.")
        return Survey(characters, size, words, digest.hexdigest())

    def split(self) -> tuple["Corpus", "Corpus"]:
        """Text to train on, and the last tenth to validate on."""
        total = self.survey.characters
        require(total >= 10, f"{self.name} has only {total} characters, shorter than any context. Give more text.")
        cut = total - min(total // 10, HOLD_OUT)
        return (
            Corpus(f"the training part of {self.name}", lambda: self._between(0, cut)),
            Corpus(f"the held-out end of {self.name}", lambda: self._between(cut, total)),
        )

    def _between(self, begin: int, end: int) -> Iterator[Piece]:
        offset = 0
        for text, first in self.pieces():
            if offset >= end:
                return
            if offset >= begin or offset + len(text) > begin:
                yield Piece(text[max(0, begin - offset) : end - offset], first or offset <= begin)
            offset += len(text)

    def sample(self) -> Iterator[str]:
        """The same share of every piece, about BPE_SAMPLE characters in all."""
        share, owed = min(1, BPE_SAMPLE / self.survey.characters), 0.0
        for text, _ in self.pieces():
            owed += share * len(text)
            if owed >= min(len(text), 1000):  # short rows are taken whole, now and then
                yield (taken := text[: math.ceil(owed)])
                owed -= len(taken)


def _cut(blocks: Iterable[str], name: str) -> Iterator[Piece]:
    """One document as pieces of about BLOCK characters."""
    held, first = "", True
    for block in blocks:
        for begin in range(0, len(block), BLOCK):
            searched = max(0, len(held) - 1)
            held += block[begin : begin + BLOCK]
            if len(held) >= BLOCK and (found := _UP_TO_LAST_BREAK.match(held, searched)):
                yield Piece(held[: found.end()], first)
                held, first = held[found.end() :], False
            if len(held) > LONGEST_RUN:
                raise UsageError(f"{name} runs over {LONGEST_RUN:,} characters without a word break. Add line breaks.")
    yield Piece(held, first)
