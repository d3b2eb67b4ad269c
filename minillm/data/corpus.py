"""A corpus is documents that can be read again and again, in pieces small enough to hold."""

import hashlib
import json
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from minillm.data.documents import (
    Document,
    Documents,
    check_text_files,
    file_documents,
    row_documents,
    wanted_fields,
    with_documents,
)
from minillm.data.files import BLOCK, FASTA, LONGEST_RUN, Fields, ReadOptions, format_of, holds_rows
from minillm.data.rows import python_rows
from minillm.data.splits import SCORED, Found, choose_labels, find_scored, labels_of
from minillm.errors import UsageError, as_strings, require
from minillm.system.disk import Paths, as_paths

SHORT = 100  # characters in the mean document: names, sums and molecules are short
BPE_SAMPLE = 5 * 10**6  # characters
# No token spans the place where a space begins, so pieces cut there tokenize as the whole does. Nor does one of ours
# span the start of other white space, but Llama 3 has one for ".\n".
_UP_TO_LAST_SPACE = re.compile(r".*\S(?= )", re.DOTALL)
_UP_TO_LAST_BREAK = re.compile(r".*\S(?=[ \n\t])", re.DOTALL)


class Piece(NamedTuple):
    text: str
    first: bool  # of its document
    document: Document  # a pair is always one piece
    last: bool = True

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
    documents: dict[str, int]  # of each source
    has_loss_mask: bool  # pairs and chats do
    chats: bool
    are_samples: bool  # whether all are rows or lines of text, each with a beginning and an end of its own
    splits: dict[str, set[str | None]]  # the labels in the `split` field of each source's rows
    has_spaces: bool
    prompt_ends: set[str]  # the last characters of the prompts
    digest: str  # of the text and its document boundaries, whatever the files' names, encodings and line ends

    @property
    def count(self) -> int:
        return sum(self.documents.values())

    @property
    def are_pairs(self) -> bool:
        return self.has_loss_mask and not self.chats

    @property
    def are_short(self) -> bool:
        return self.characters <= SHORT * self.count


class Corpus:
    """Documents to train on or to score. Build one with `from_files`, `from_rows` or `from_texts`.

    The rest is private. A source is a file or a folder as the user named it.
    """

    def __init__(self, name: str, sources: dict[str, Documents], files: Iterable[Path] = ()):
        self.name, self.files = name, list(files)
        self.rows = sources  # all that came in
        self.sources: dict[str, Documents] = {name: partial(_with_text, rows) for name, rows in sources.items()}
        self.origin: tuple[tuple[str, ...], ReadOptions] | None = None  # so that `train` can choose other splits

    @classmethod
    def from_files(
        cls,
        data: Paths,
        *,
        text_field: str | int | None = None,
        prompt_field: Fields = None,
        encoding: str | None = None,
        lines: bool = False,
    ) -> "Corpus":
        """Files of text or of rows, folders of them, and `wikitext-2:SPLIT`. Each job reads its own split of them."""
        paths, reading = as_paths(data), ReadOptions(text_field, prompt_field, encoding, lines)
        require(paths, "The list of files is empty. If it came from a pattern, that matches nothing.")
        corpus = cls.from_found(find_scored(paths, reading), reading)
        require_options_apply(reading, corpus.files)
        corpus.origin = paths, reading
        return corpus

    @classmethod
    def from_found(cls, found: Found, reading: ReadOptions) -> "Corpus":
        name = ", ".join(islice(found, 3)) + " and more" * (len(found) > 3)
        found = _readable(found, reading)
        sources = {source: joined([file_documents(x, reading) for x in files]) for source, files in found.items()}
        files = list(filter(Path.exists, chain(*found.values())))
        check_text_files(files, reading)
        return cls(name, sources, files)

    @classmethod
    def from_rows(
        cls, rows: Iterable[Mapping[str, Any]], *, text_field: str | int | None = None, prompt_field: Fields = None
    ) -> "Corpus":
        """Dictionaries, read as a file's rows are: texts, pairs or chats. They are held in memory."""
        reading = ReadOptions(text_field, prompt_field)
        listed = python_rows(rows, Path("rows"), wanted_fields(reading))
        return cls("the rows", {"the rows": row_documents(lambda: listed, reading)})

    @classmethod
    def from_texts(cls, texts: str | Iterable[str], name: str = "the text") -> "Corpus":
        """A document for each string, exactly as it is. Several count as rows. They are held in memory."""
        listed = as_strings(texts)
        fields: dict | None = {} if len(listed) > 1 else None
        return cls(name, {name: lambda: (Document([text], name, fields) for text in listed)})

    @classmethod
    def embedded(cls) -> "Corpus":
        """Python's own help topics. A fifth of their paragraphs are repeats, which are left out."""
        from pydoc_data.topics import topics

        paragraphs = dict.fromkeys(part.strip("\n") for topic in topics.values() for part in topic.split("\n\n"))
        return cls.from_texts(["\n\n".join(filter(None, paragraphs))], "Python's help topics")

    @cached_property
    def stats(self) -> CorpusStats:
        """One pass over the text, which also finds any mistake in the files before slower work begins."""
        digest, characters, counts, kinds = hashlib.sha256(), 0, dict.fromkeys(self.sources, 0), {}
        splits: dict[str, set[str | None]] = {name: set() for name in self.sources}
        all_rows, has_spaces, ends = True, False, set()
        for name, documents in self.sources.items():
            for document in documents():
                all_rows &= document.fields is not None
                counts[name] += 1
                splits[name].add(document.split)
                kinds[document.kind] = document.source
                if len(kinds) > 1:
                    found = ", and ".join(f"{source} is {kind}" for kind, source in sorted(kinds.items()))
                    raise UsageError(f"{found}. Give only one kind.")
                for piece in cut(document):
                    digest.update(piece.encoded())
                    characters += piece.size
                    has_spaces = has_spaces or " " in piece.text + (document.prompt or "")
                if document.prompt is not None:
                    ends.add(unicodedata.normalize("NFC", document.prompt[-4:])[-1:])
        require(characters, f"{self.name} is empty. Give data that holds text.")
        is_text = "plain text" in kinds
        return CorpusStats(
            characters,
            counts,
            not is_text,
            "a chat" in kinds,
            all_rows and is_text,
            splits,
            has_spaces,
            ends,
            digest.hexdigest(),
        )

    def documents(self) -> Iterator[Document]:
        return iter(joined(list(self.sources.values()))())

    def pieces(self) -> Iterator[Piece]:
        """Runs and cached tokens are known by the text's digest, so a pass that reads anything else must fail."""
        expected, digest = self.stats.digest, hashlib.sha256()
        for piece in chain.from_iterable(map(cut, self.documents())):
            digest.update(piece.encoded())
            yield piece
        same = digest.hexdigest() == expected
        require(same, f"The text of {self.name} changed while it was being read. Run the command again.")

    def rows_of(self, *splits: str | None) -> "Corpus":
        """Return the rows with one of these labels in their `split` field. None stands for a row without a split."""
        names = [name for name, own in self.stats.splits.items() if own.intersection(splits)]
        return Corpus(self.name, {name: partial(_of_splits, self.rows[name], splits) for name in names}, self.files)

    def scored(self, order: Sequence[str] = SCORED) -> "Corpus":
        """Of a source whose rows name their splits, the first in `order` that it has."""
        sources = dict(self.rows)
        for name, own in self.stats.splits.items():
            if labels := choose_labels(name, own, order):
                sources[name] = partial(_of_splits, sources[name], [*labels])
            elif own - (tests := labels_of("test", own, pooled=True)):
                require(not tests, f"{name} has no validation split. Give --val-data the rows to use.")
        return self if sources == self.rows else Corpus(self.name, sources, self.files)

    def sample(self) -> Iterator[str]:
        """The same share of every piece, about BPE_SAMPLE characters in all."""
        share, owed = min(1, BPE_SAMPLE / self.stats.characters), 0.0
        for piece in self.pieces():
            for text in filter(None, [piece.document.prompt, piece.text]):
                owed += share * len(text)
                if owed >= min(len(text), 1000):  # short rows are taken whole, now and then
                    yield (taken := text[: math.ceil(owed)])
                    owed -= len(taken)


def _of_splits(rows: Documents, splits: Sequence[str | None]) -> Iterator[Document]:
    return (row if row.split in splits else row._replace(blocks=()) for row in rows())


def _with_text(rows: Documents) -> Iterator[Document]:
    return (row for row in rows() if row.blocks)


def joined(parts: list[Documents]) -> Documents:
    return lambda: chain.from_iterable(part() for part in parts)


def require_options_apply(reading: ReadOptions, files: list[Path]) -> None:
    tables = [file for file in files if holds_rows(file, reading)]
    applies = tables or not (reading.text_field or reading.prompt_field)
    require(applies, "--text-field and --prompt-field apply only to tables, and to JSON, Parquet and Arrow files.")
    has_lines = len(tables) < len(files) or any(format_of(file) in FASTA for file in files) or not files
    require(has_lines or not reading.lines, "--lines applies to text files, and these hold rows already. Drop it.")


def _readable(found: Found, reading: ReadOptions) -> Found:
    """Each file once, however many names and links lead to it."""
    readable: Found = {}
    met = set()
    for source, files in found.items():
        for file in with_documents(files, reading):
            inode, device = file.stat()[1:3] if file.exists() else (0, 0)
            if (inode or file, device) not in met:
                met.add((inode or file, device))
                readable.setdefault(source, []).append(file)
    return readable


def cut(document: Document) -> Iterator[Piece]:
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
                yield Piece(held[: found.end()], first, document, last=False)
                held, first = held[found.end() :], False
            if len(held) > LONGEST_RUN:
                cause = f"{document.source} runs over {LONGEST_RUN:,} characters without a word break."
                raise UsageError(f"{cause} Add line breaks.")
    yield Piece(held, first, document)
