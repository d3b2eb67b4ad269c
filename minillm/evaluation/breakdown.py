"""What a total of log-probabilities is made of: each token, each document, and the blocks of its standard error."""

import math
import sys
from array import array
from bisect import bisect
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from minillm.errors import require
from minillm.evaluation import noise
from minillm.text.corpus import Corpus
from minillm.text.store import DocumentIndex, TokenStore

LONGEST_WORD = 50  # bytes, in the mean


@dataclass(frozen=True)
class TokenScore:
    document: int
    position: int  # among the document's own tokens, from 0
    token: int
    piece: str
    logprob: float


@dataclass(frozen=True)
class DocumentScore:
    """A figure of an empty document is None."""

    document: int
    source: str  # file:line
    id: object  # the row's own, or None
    tokens: int
    bytes: int
    loss: float | None
    perplexity: float | None
    bits_per_byte: float | None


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
    return math.exp(nats / units) if nats < units * math.log(sys.float_info.max) else None


def _per(total: float, units: float) -> float | None:
    return total / units if units else None


class Breakdown:
    """It is given the store's targets in order."""

    nats: np.ndarray  # of each block of the current document
    targets: np.ndarray
    offset: int  # in that document, in bytes

    def __init__(self, corpus: Corpus, store: TokenStore, on_token: OnToken = None, on_document: OnDocument = None):
        self.store, self.on_token, self.on_document = store, on_token, on_document
        self.origins = (piece.document for piece in corpus.pieces() if piece.first)
        self.piece_bytes = np.array(list(map(len, store.tokenizer.pieces)))
        self.piece_bytes[list(store.tokenizer.markers.values())] = 0
        self.bytes, self.words = store.extents[:, 3:].sum(0).tolist()  # of what is scored
        require(self.bytes, f"{corpus.name} holds nothing but markers or empty completions. Give some text.")
        # Names, molecules and Chinese have no words: white space hardly parts them.
        self.has_words = len(store.extents) < self.words and self.bytes < LONGEST_WORD * self.words
        self.documents = store.documents()
        self.finished = array("d")
        self.number = -1
        self.source_ends = list(accumulate(store.sources.values()))  # in documents
        self.by_source = np.zeros((len(store.sources), 3))  # nats, targets and bytes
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
        if self.on_token:
            positions = (places - self.document.body).tolist()
            for position, token, logprob in zip(positions, ids.tolist(), logprobs.tolist(), strict=True):
                self.on_token(TokenScore(self.number, position, token, self.store.tokenizer.piece(token), logprob))

    def standard_error(self) -> float | None:
        """Of the loss, once all has been added. `units` then has each block's nats, targets and bytes as three rows."""
        self._finish()
        for document in self.documents:
            self._begin(document)
            self._finish()
        self.units = np.array(self.finished).reshape(-1, 3).T
        return noise.stderr_of_ratio(self.units[0], self.units[1])

    def sources(self) -> list[SourceScore]:
        """If there are several, once `standard_error` has finished the last."""
        scores = []
        for name, (nats, tokens, size) in zip(self.store.sources, self.by_source.tolist(), strict=True):
            scores.append(SourceScore(name, int(tokens), int(size), _per(nats, tokens), _per(nats / math.log(2), size)))
        return scores if len(scores) > 1 else []

    def _begin(self, document: DocumentIndex) -> None:
        self.document = document
        self.number += 1
        self.offset = 0
        self.nats, self.targets = np.zeros((2, noise.blocks_in(document.bytes, self.bytes)))

    def _finish(self) -> None:
        size, blocks = self.document.bytes, len(self.nats)
        self.finished.extend(np.column_stack([self.nats, self.targets, np.full(blocks, size / blocks)]).ravel())
        nats, tokens = float(self.nats.sum()), int(self.targets.sum())
        self.by_source[bisect(self.source_ends, self.number)] += nats, tokens, size
        if self.on_document:
            origin = next(self.origins)
            figures = _per(nats, tokens), exp_per(nats, tokens), _per(nats / math.log(2), size)
            id = (origin.fields or {}).get("id")
            self.on_document(DocumentScore(self.number, origin.source, id, tokens, size, *figures))
