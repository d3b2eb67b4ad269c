"""What a total of log-probabilities is made of: each token, word and document, and the blocks of its standard error."""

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

LONGEST_WORD = 50  # bytes, in the mean


@dataclass(frozen=True)
class TokenScore:
    document: int
    position: int  # among the document's own tokens, from 0
    token: int
    piece: str
    logprob: float
    fields: dict[str, Any] = field(default_factory=dict, hash=False)  # of its row, but for the text


@dataclass(frozen=True)
class DocumentScore:
    """Of a row that came in. If it has no text, or is of another split, its figures are None."""

    document: int
    source: str  # file:line
    id: object  # the row's own, or None
    tokens: int
    bytes: int
    loss: float | None
    perplexity: float | None
    bits_per_byte: float | None
    logprob: float | None  # of all its tokens, in nats
    fields: dict[str, Any] = field(default_factory=dict, hash=False)  # of its row


@dataclass(frozen=True)
class SourceScore:
    """A figure of a source with nothing to score is None."""

    source: str
    tokens: int
    bytes: int
    loss: float | None
    bits_per_byte: float | None


OnToken = Callable[[TokenScore], object] | None
OnDocument = Callable[[DocumentScore], object] | None


def exp_per(nats: float, units: int) -> float | None:
    """exp(nats / units), or None if that is too large for a float."""
    return to_perplexity(nats, units) if nats < units * math.log(sys.float_info.max) else None


def _per(total: float, units: float) -> float | None:
    return total / units if units else None


class Breakdown:
    """It is given the store's targets in order."""

    nats: np.ndarray  # of each block of the current document
    targets: np.ndarray
    offset: int  # in that document, in bytes
    unknown: int  # its tokens that stand for what the tokenizer cannot spell
    word_scores: Words | None
    row_number: int  # unlike `number`, it counts the rows that have no text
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
        self.bytes, self.words = store.extents[:, 3:5].sum(0).tolist()  # of what is scored
        require(self.bytes, f"{corpus.name} holds nothing but markers or empty completions. Give some text.")
        # Names, molecules and Chinese have no words: white space hardly parts them.
        self.has_words = len(store.extents) < self.words and self.bytes < LONGEST_WORD * self.words
        self.documents = store.documents()
        self.finished = array("d")
        self.number = -1
        self.source_ends = list(accumulate(store.sources.values()))  # in documents
        self.by_source = np.zeros((len(store.sources), 4))  # nats, targets, bytes and unknown tokens
        self._begin(next(self.documents))

    def add(self, places: np.ndarray, logprobs: np.ndarray) -> None:
        """The log-probabilities of the targets at these places of the store, which lie in one document."""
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
        """Once all has been added. `units` then has each block's nats, targets and bytes as three rows."""
        self._finish()
        for document in self.documents:
            self._begin(document)
            self._finish()
        self._next_row()  # those at the end may have no text
        self.units = np.frombuffer(self.finished).reshape(-1, 3).T
        self.all_unknown = int(self.by_source[:, 3].sum())
        if self.all_unknown:
            log.warning(
                f"The tokenizer cannot spell {self.all_unknown:,} of the tokens. One unknown token is far easier to "
                "predict than the text that it hides, so perplexity is flattered, and there is no figure per byte."
            )

    def standard_error(self) -> float | None:
        """Of the loss."""
        return noise.stderr_of_ratio(self.units[0], self.units[1])

    def sources(self) -> list[SourceScore]:
        """If there are several."""
        scores = []
        for name, (nats, tokens, size, unknown) in zip(self.store.sources, self.by_source.tolist(), strict=True):
            bits = None if unknown else _per(nats / math.log(2), size)
            scores.append(SourceScore(name, int(tokens), int(size), _per(nats, tokens), bits))
        return scores if len(scores) > 1 else []

    def _next_row(self) -> tuple[int, Document]:
        """With a text. Those that have none are reported on the way."""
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
