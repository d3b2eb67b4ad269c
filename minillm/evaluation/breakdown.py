"""Breaking a total log-probability down by token, word, document and source, and into blocks for the standard error."""

import math
import sys
from array import array
from bisect import bisect
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np

from minillm.core.perplexity import to_perplexity
from minillm.data.corpus import Corpus, joined
from minillm.data.documents import Document
from minillm.data.store import DocumentIndex, TokenStore
from minillm.errors import require
from minillm.evaluation import noise
from minillm.evaluation.words import OnWord, Words, words_of
from minillm.system.progress import log

LONGEST_WORD = 50  # if the mean word has this many bytes or more, word perplexity is not reported


@dataclass(frozen=True)
class TokenScore:
    document: int
    position: int  # the index in the document, not counting the start token
    token: int
    piece: str
    logprob: float
    fields: dict[str, Any] = field(default_factory=dict, hash=False)  # the input row's fields, except the text


@dataclass(frozen=True)
class DocumentScore:
    """The scores of one input row. The metrics are None if the row has no text, or belongs to another split."""

    document: int
    source: str  # file:line
    id: object  # the row's "id" field, or None
    tokens: int
    bytes: int
    loss: float | None
    perplexity: float | None
    bits_per_byte: float | None
    logprob: float | None  # the total over the document's tokens, in nats
    fields: dict[str, Any] = field(default_factory=dict, hash=False)  # the input row's fields


@dataclass(frozen=True)
class SourceScore:
    """The scores of one data source. The metrics are None if the source has nothing to score."""

    source: str
    tokens: int
    bytes: int
    loss: float | None
    bits_per_byte: float | None


OnToken = Callable[[TokenScore], object] | None
OnDocument = Callable[[DocumentScore], object] | None


def exp_per(nats: float, units: int) -> float | None:
    """Return exp(nats / units), or None if `units` is 0 or the result is too large for a float."""
    return to_perplexity(nats, units) if nats < units * math.log(sys.float_info.max) else None


def _per(total: float, units: float) -> float | None:
    return total / units if units else None


class Breakdown:
    """Accumulates the log-probabilities of a store's target tokens, which must be added in order."""

    nats: np.ndarray  # the negative log-likelihood of each block of the current document
    targets: np.ndarray
    offset: int  # the position in the current document, in bytes
    unknown: int  # the number of unknown tokens in the current document
    word_scores: Words | None
    row_number: int  # the index of the input row; unlike `number`, it also counts rows that have no text
    fields: dict[str, Any]

    def __init__(
        self,
        corpus: Corpus,
        store: TokenStore,
        on_token: OnToken = None,
        on_word: OnWord = None,
        on_document: OnDocument = None,
    ):
        self.store, self.on_token, self.on_word, self.on_document = store, on_token, on_word, on_document
        self.rows = enumerate(joined(list(corpus.rows.values()))() if on_token or on_word or on_document else ())
        self.piece_bytes = np.array(list(map(len, store.tokenizer.pieces)))
        self.piece_bytes[list(store.tokenizer.markers.values())] = 0
        self.bytes, self.words = store.extents[:, 3:5].sum(0).tolist()  # totals over the scored text
        require(self.bytes, f"{corpus.name} has only special tokens or empty completions. Add some text.")
        # Word perplexity is meaningless for text with little whitespace, such as names, molecules or Chinese.
        self.has_words = len(store.extents) < self.words and self.bytes < LONGEST_WORD * self.words
        self.documents = store.documents()
        self.finished = array("d")
        self.number = -1
        self.source_ends = list(accumulate(store.sources.values()))  # cumulative document counts
        self.by_source = np.zeros((len(store.sources), 4))  # nats, targets, bytes and unknown tokens
        self._begin(next(self.documents))

    def add(self, places: np.ndarray, logprobs: np.ndarray) -> None:
        """Add the log-probabilities of the targets at the store indices `places`, which are all in one document."""
        while places[0] >= self.document.end:
            self._finish()
            self._begin(next(self.documents))
        blocks = len(self.nats)
        ids = self.store.span(places[0], places[-1] + 1)[places - places[0]]
        ends = self.offset + self.piece_bytes[ids].cumsum()
        self.offset = ends[-1]
        block = np.minimum(ends * blocks // max(1, self.document.bytes), blocks - 1)
        self.nats -= np.bincount(block, logprobs, blocks)
        self.targets += np.bincount(block, minlength=blocks)
        if self.store.tokenizer.unknown is not None:
            self.unknown += int((ids == self.store.tokenizer.unknown).sum())
        if self.on_token or self.word_scores:
            positions = (places - self.document.body).tolist()
            for position, token, logprob in zip(positions, ids.tolist(), logprobs.tolist(), strict=True):
                if self.on_token:
                    piece = self.store.tokenizer.piece(token)
                    self.on_token(TokenScore(self.row_number, position, token, piece, logprob, self.fields))
                if self.word_scores:
                    self.word_scores.add(position, logprob)

    def finish(self) -> None:
        """Call this after the last `add`. `units` then has three rows: each block's nats, targets and bytes."""
        self._finish()
        for document in self.documents:
            self._begin(document)
            self._finish()
        self._next_row()  # reports any rows without text at the end of the data
        self.units = np.frombuffer(self.finished).reshape(-1, 3).T
        self.all_unknown = int(self.by_source[:, 3].sum())
        if self.all_unknown:
            log.warning(
                f"The tokenizer produced {self.all_unknown:,} unknown tokens. They are easier to predict than "
                "the text that they replace, so perplexity is too optimistic, and bits per byte is not reported."
            )

    def standard_error(self) -> float | None:
        """Return the standard error of the loss."""
        return noise.stderr_of_ratio(self.units[0], self.units[1])

    def sources(self) -> list[SourceScore]:
        """Return the scores of each source, or an empty list if there is only one source."""
        scores = []
        for name, (nats, tokens, size, unknown) in zip(self.store.sources, self.by_source.tolist(), strict=True):
            bits = None if unknown else _per(nats / math.log(2), size)
            scores.append(SourceScore(name, int(tokens), int(size), _per(nats, tokens), bits))
        return scores if len(scores) > 1 else []

    def _next_row(self) -> tuple[int, Document]:
        """Return the next row that has text, and its index. Rows without text are reported as they are skipped."""
        for number, row in self.rows:
            if row.blocks:
                return number, row
            self._report(number, row, 0.0, 0, 0, 0)
        return 0, Document(())

    def _begin(self, document: DocumentIndex) -> None:
        self.document = document
        self.number += 1
        self.offset, self.unknown = 0, 0
        self.nats, self.targets = np.zeros((2, noise.blocks_in(document.bytes, self.bytes)))
        self.row_number, self.row = self._next_row()
        self.fields = self.row.own_fields(with_text=False) if self.on_token or self.on_word else {}
        self.word_scores = None
        if self.on_word:
            self.word_scores = Words(words_of(self.row, self.store), self.row_number, self.fields, self.on_word)

    def _finish(self) -> None:
        size, blocks = self.document.bytes, len(self.nats)
        self.finished.extend(np.column_stack([self.nats, self.targets, np.full(blocks, size / blocks)]).ravel())
        totals = float(self.nats.sum()), int(self.targets.sum()), size, self.unknown
        self.by_source[bisect(self.source_ends, self.number)] += totals
        if self.word_scores:
            self.word_scores.finish()
        self._report(self.row_number, self.row, *totals)

    def _report(self, number: int, row: Document, nats: float, tokens: int, size: int, unknown: int) -> None:
        if self.on_document:
            bits = None if unknown or not tokens else _per(nats / math.log(2), size)
            figures = _per(nats, tokens), exp_per(nats, tokens), bits, -nats if tokens else None
            id, fields = (row.fields or {}).get("id"), row.own_fields(with_text=True)
            self.on_document(DocumentScore(number, row.source, id, tokens, size, *figures, fields))
