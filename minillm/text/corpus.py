"""A corpus is documents that can be read again and again, in pieces small enough to hold."""

import hashlib
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from minillm.errors import UsageError, require
from minillm.system.disk import Paths, as_paths
from minillm.system.progress import log
from minillm.text.documents import WIKITEXT, Document, holds_rows, read_documents, read_wikitext
from minillm.text.files import BLOCK, LONGEST_RUN, ReadOptions, garbles_utf8
from minillm.text.splits import Found, find_all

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
    """Documents to score. Build one with `from_files` or `from_texts`; the rest is private."""

    def __init__(self, name: str, pieces: Callable[[], Iterator[Piece]], files: Iterable[Path] = ()):
        self.name, self._pieces, self.files = name, pieces, list(files)

    @classmethod
    def from_files(
        cls, data: Paths, *, text_field: str | None = None, prompt_field: str | None = None, encoding: str | None = None
    ) -> "Corpus":
        """Files of text or of rows, folders of them, and `wikitext-2:SPLIT`."""
        return cls.from_groups([as_paths(data)], ReadOptions(text_field, prompt_field, encoding))[0]

    @classmethod
    def from_groups(cls, groups: Sequence[Sequence[str] | Found], reading: ReadOptions) -> list["Corpus"]:
        """A corpus for each group of sources. A field that was named must apply to some file, in any of them."""
        has_rows: dict[Path, bool] = {}

        def corpus(group: Sequence[str] | Found) -> Corpus:
            sources, entries = list(group), _find(group, reading)
            files = [entry for entry in entries if isinstance(entry, Path)]
            has_rows.update((file, holds_rows(file, reading)) for file in files if file not in has_rows)

            def pieces() -> Iterator[Piece]:
                for entry in entries:
                    for document in (
                        read_documents(entry, reading, has_rows[entry]) if isinstance(entry, Path) else [entry]
                    ):
                        yield from _cut(document)

            return cls(", ".join(sources[:3]) + (" and more" if sources[3:] else ""), pieces, files)

        corpora = list(map(corpus, groups))
        for flag, field in ("--text-field", reading.text_field), ("--prompt-field", reading.prompt_field):
            require(not field or any(has_rows.values()), f"{flag} applies to JSON, CSV, Parquet and Arrow files only.")
        return corpora

    @classmethod
    def from_texts(cls, texts: Iterable[str], name: str = "the text") -> "Corpus":
        documents = [Document([text], name) for text in texts]
        return cls(name, lambda: (piece for document in documents for piece in _cut(document)))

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
        """Text to train on, and the last tenth to validate on, or the last `most` characters if those are fewer."""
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

    def fingerprints(self) -> Iterator[bytes]:
        """A digest of each document that is not blank."""
        digest, blank = hashlib.sha256(), True
        for piece in self.pieces():
            if piece.first:
                yield from () if blank else [digest.digest()]
                digest, blank = hashlib.sha256(), True
            digest.update(piece.encoded())
            blank = blank and not piece.text.strip()
        yield from () if blank else [digest.digest()]


def _find(sources: Sequence[str] | Found, reading: ReadOptions) -> list[Path | Document]:
    """Each file once, however many names and links lead to it."""
    files_of = sources if isinstance(sources, dict) else find_all(sources, reading)
    found: list[Path | Document] = []
    for source in sources:
        found += [read_wikitext(source.removeprefix(WIKITEXT))] if source.startswith(WIKITEXT) else files_of[source]
    unique: dict[object, Path | Document] = {}
    for entry in found:
        status = entry.stat() if isinstance(entry, Path) else None
        unique.setdefault((status.st_dev, status.st_ino) if status and status.st_ino else str(entry), entry)
    if len(unique) < len(found):
        log.info(f"{len(found) - len(unique)} of the files were reached twice. Each is read once.")
    if garbled := [entry for entry in unique.values() if isinstance(entry, Path) and garbles_utf8(entry, reading)]:
        files = f"{garbled[0]}{f' and {len(garbled) - 1} more are' if garbled[1:] else ' is'}"
        log.warning(f"{files} valid UTF-8, which --encoding {reading.encoding} garbles. Save all the files as UTF-8.")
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
