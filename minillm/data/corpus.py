"""A corpus: a collection of documents that can be read repeatedly, in pieces that fit in memory."""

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
from minillm.data.files import BLOCK, FASTA, MAX_ROW_SIZE, Fields, ReadOptions, format_of, holds_rows
from minillm.data.rows import python_rows
from minillm.data.splits import SCORED, Found, choose_labels, find_scored, labels_of
from minillm.errors import UsageError, as_strings, require
from minillm.system.disk import Paths, as_paths

SHORT = 100  # documents are short if they average at most this many characters, as names, sums and molecules do
BPE_SAMPLE = 5 * 10**6  # the number of characters that a BPE tokenizer is trained on
# No token crosses from a word into the space after it, so splitting the text there does not change its tokens. For
# our tokenizers, the same holds for other whitespace. That is only a fallback, because Llama 3 has a token for ".\n".
_UP_TO_LAST_SPACE = re.compile(r".*\S(?= )", re.DOTALL)
_UP_TO_LAST_BREAK = re.compile(r".*\S(?=[ \n\t])", re.DOTALL)


class Piece(NamedTuple):
    text: str
    first: bool  # whether this is the first piece of its document
    document: Document  # a prompt-completion example or a chat is always a single piece
    last: bool = True

    @property
    def size(self) -> int:
        return len(self.text) + len(self.document.prompt or "")

    def encoded(self) -> bytes:
        """Return the bytes to hash. Boundaries are marked with bytes that never occur in UTF-8."""
        prompt = json.dumps(self.document.turns) if self.document.turns else self.document.prompt
        return b"\xff" * self.first + (b"" if prompt is None else prompt.encode() + b"\xfe") + self.text.encode()


@dataclass(frozen=True)
class CorpusStats:
    characters: int
    documents: dict[str, int]  # the number of documents in each source
    has_loss_mask: bool  # true for prompt-completion examples and chats
    chats: bool
    are_samples: bool  # whether every document is a row or a line of plain text, with its own start and end
    splits: dict[str, set[str | None]]  # the labels in the `split` field of each source's rows
    has_spaces: bool
    prompt_ends: set[str]  # the last characters of the prompts
    digest: str  # a hash of the text and document boundaries; file names, encodings and line endings do not affect it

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
    """A set of documents to train on or to evaluate. Create one with `from_files`, `from_rows` or `from_texts`.

    All other attributes are private. A "source" is a file or a folder, under the name that the user gave.
    """

    def __init__(self, name: str, sources: dict[str, Documents], files: Iterable[Path] = ()):
        self.name, self.files = name, list(files)
        self.rows = sources  # includes the rows that have no text
        self.sources: dict[str, Documents] = {name: partial(_with_text, rows) for name, rows in sources.items()}
        self.origin: tuple[tuple[str, ...], ReadOptions] | None = None  # lets `train` read other splits of the files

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
        """Create a corpus from text files, files of rows, folders of such files, or `wikitext-2:SPLIT`.

        If the data has splits, training and evaluation each read the appropriate split.
        """
        paths, reading = as_paths(data), ReadOptions(text_field, prompt_field, encoding, lines)
        require(paths, "The list of files is empty. If it came from a glob pattern, check the pattern.")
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
        """Create an in-memory corpus from dictionaries, which are read like the rows of a file.

        Each dictionary holds a text, a prompt-completion example or a chat.
        """
        reading = ReadOptions(text_field, prompt_field)
        listed = python_rows(rows, Path("rows"), wanted_fields(reading))
        return cls("the rows", {"the rows": row_documents(lambda: listed, reading)})

    @classmethod
    def from_texts(cls, texts: str | Iterable[str], name: str = "the text") -> "Corpus":
        """Create an in-memory corpus with one document per string. The strings are not modified.

        If there are several strings, each is treated as a separate example, like a row of a file.
        """
        listed = as_strings(texts)
        fields: dict | None = {} if len(listed) > 1 else None
        return cls(name, {name: lambda: (Document([text], name, fields) for text in listed)})

    @classmethod
    def embedded(cls) -> "Corpus":
        """Create a corpus from Python's help topics, without the repeated paragraphs (a fifth of the total)."""
        from pydoc_data.topics import topics

        paragraphs = dict.fromkeys(part.strip("\n") for topic in topics.values() for part in topic.split("\n\n"))
        return cls.from_texts(["\n\n".join(filter(None, paragraphs))], "Python's help topics")

    @cached_property
    def stats(self) -> CorpusStats:
        """Statistics from one pass over the text. The pass also finds errors in the files before slower work begins."""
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
                    raise UsageError(f"The data mixes different kinds of documents: {found}. Use only one kind.")
                for piece in cut(document):
                    digest.update(piece.encoded())
                    characters += piece.size
                    has_spaces = has_spaces or " " in piece.text + (document.prompt or "")
                if document.prompt is not None:
                    ends.add(unicodedata.normalize("NFC", document.prompt[-4:])[-1:])
        require(characters, f"{self.name} is empty. Use data that contains text.")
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
        """Yield the pieces of all documents, and raise an error if the text has changed since `stats` was computed.

        Runs and cached tokens are identified by the hash in `stats`, so they must be built from exactly that text.
        """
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
        """Return the rows to evaluate. If a source's rows have a `split` field, use its first split in `order`."""
        sources = dict(self.rows)
        for name, own in self.stats.splits.items():
            if labels := choose_labels(name, own, order):
                sources[name] = partial(_of_splits, sources[name], [*labels])
            elif own - (tests := labels_of("test", own, pooled=True)):
                require(not tests, f"{name} has no validation split. Pass the validation rows with --val-data.")
        return self if sources == self.rows else Corpus(self.name, sources, self.files)

    def sample(self) -> Iterator[str]:
        """Yield about BPE_SAMPLE characters for training a tokenizer, taking the same fraction of every piece."""
        fraction, deficit = min(1, BPE_SAMPLE / self.stats.characters), 0.0
        for piece in self.pieces():
            for text in filter(None, [piece.document.prompt, piece.text]):
                deficit += fraction * len(text)
                if deficit >= min(len(text), 1000):  # short rows are either taken whole or skipped
                    yield (taken := text[: math.ceil(deficit)])
                    deficit -= len(taken)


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
    require(has_lines or not reading.lines, "--lines applies to text files, not to files of rows. Remove it.")


def _readable(found: Found, reading: ReadOptions) -> Found:
    """Return the files that contain documents. A file that is reached by several names or links is listed once."""
    readable: Found = {}
    visited = set()
    for source, files in found.items():
        for file in with_documents(files, reading):
            inode, device = file.stat()[1:3] if file.exists() else (0, 0)
            if (inode or file, device) not in visited:
                visited.add((inode or file, device))
                readable.setdefault(source, []).append(file)
    return readable


def cut(document: Document) -> Iterator[Piece]:
    """Split a document into pieces of about BLOCK characters."""
    if document.prompt is not None:
        yield Piece("".join(document.blocks), True, document)
        return
    buffer, first = "", True
    for block in document.blocks:
        for begin in range(0, len(block), BLOCK):
            searched = max(0, len(buffer) - 1)
            buffer += block[begin : begin + BLOCK]
            if len(buffer) < BLOCK:
                continue
            if found := _UP_TO_LAST_SPACE.match(buffer, searched) or _UP_TO_LAST_BREAK.match(buffer, searched):
                yield Piece(buffer[: found.end()], first, document, last=False)
                buffer, first = buffer[found.end() :], False
            if len(buffer) > MAX_ROW_SIZE:
                cause = f"{document.source} has more than {MAX_ROW_SIZE:,} characters without a word break."
                raise UsageError(f"{cause} Add line breaks.")
    yield Piece(buffer, first, document)
