"""Perplexity by a sliding window, in which every target counts exactly once."""

import math
import sys
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from minillm.errors import check_range, require
from minillm.evaluation import noise
from minillm.evaluation.spans import Scored, Span, score_spans
from minillm.model.config import MAX_CONTEXT, ModelConfig
from minillm.model.gpt import GPT
from minillm.storage.checkpoint import Checkpoint, require_checkpoint
from minillm.system import devices
from minillm.system.progress import Progress, Reporter, log, quiet, reporting
from minillm.text.corpus import Corpus
from minillm.text.store import DocumentIndex, TokenStore


@dataclass(frozen=True)
class Evaluation:
    """Every figure comes from one total of log-probabilities. One too large for a float is None."""

    perplexity: float | None
    loss: float  # nats per token
    bits_per_byte: float
    word_perplexity: float | None
    tokens: int  # targets scored
    bytes: int
    words: int
    window: int
    stride: int
    start_token: bool
    loss_stderr: float | None = None  # None for one short document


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


def perplexity(
    checkpoint: Checkpoint,
    texts: str | Iterable[str] | Corpus,
    *,
    window: int | None = None,
    stride: int | None = None,
    start_token: bool = True,
    batch_size: int | None = None,
    on_token: Callable[[TokenScore], object] | None = None,
    on_document: Callable[[DocumentScore], object] | None = None,
    progress: Reporter | bool = quiet,
) -> Evaluation:
    """Score each document on its own. The window defaults to the model's context, and the stride to half of that."""
    require_checkpoint(checkpoint)
    protocol = SlidingWindow.choose(checkpoint.model.config, window, stride, start_token, batch_size)
    corpus = texts if isinstance(texts, Corpus) else Corpus.from_texts([texts] if isinstance(texts, str) else texts)
    require(start_token or not corpus.stats.has_loss_mask, "A pair never gets a start token. Drop --no-start-token.")
    with reporting(progress) as report, TokenStore.temporary(corpus, checkpoint.tokenizer, report) as store:
        return evaluate(checkpoint.model, corpus, store, protocol, report, on_token, on_document)[0]


class Window(NamedTuple):
    begin: int  # in the store
    end: int
    targets: int  # its last tokens, which no earlier window scored


@dataclass(frozen=True)
class SlidingWindow:
    window: int
    stride: int
    start_token: bool
    batch_size: int | None

    @classmethod
    def choose(
        cls,
        config: ModelConfig,
        window: int | None = None,
        stride: int | None = None,
        start_token: bool = True,
        batch_size: int | None = None,
    ) -> "SlidingWindow":
        check_range("window", window, 1, MAX_CONTEXT)
        check_range("stride", stride, 1, MAX_CONTEXT)
        check_range("batch_size", batch_size, 1, 2**16)
        window = window or config.context
        stride = stride or max(1, window // 2)
        require(stride <= window, f"--stride {stride} would skip text. Keep it at or below the window, {window}.")
        if batch_size:
            devices.check_divides(batch_size, f"--batch-size {batch_size}")
        if window > config.context:
            excess = f"--window {window} exceeds the context of {config.context} that the model was trained on"
            require(config.positions != "learned", f"{excess}, and learned positions end there. Lower it.")
            log.warning(f"{excess}; expect worse figures.")
        return cls(window, stride, start_token, batch_size)

    def windows(self, document: DocumentIndex) -> Iterator[Window]:
        begin = document.begin if self.start_token else document.body
        scored = max(document.body, begin + 1)  # up to here
        while scored < document.end:
            end = min(begin + self.window + 1, document.end)
            if end > scored:  # a long prompt fills whole windows
                yield Window(begin, end, end - scored)
            scored, begin = max(scored, end), begin + self.stride

    def score(self, model: GPT, store: TokenStore, progress: Reporter, every: int = 1) -> Iterator[Scored]:
        """All the store's windows in order, or one in `every`. Of a chat, only the answers' targets are given."""

        def windows() -> Iterator[Window]:
            return islice(
                (window for document in store.documents() for window in self.windows(document)), 0, None, every
            )

        def spans() -> Iterator[Span]:
            remaining = windows()
            while group := list(islice(remaining, 64)):
                rows = store.tokens(np.array([window.begin for window in group]), max(w.end - w.begin for w in group))
                yield from (Span(row[: w.end - w.begin], w.targets) for row, w in zip(rows, group, strict=True))

        total = sum(1 for _ in windows())
        require(total, "There is nothing to score: without a start token, a document needs two tokens or more.")
        scored = score_spans(
            model,
            spans(),
            self.window,
            lambda done: progress(Progress("Scoring", done, total)),
            batch_size=self.batch_size,
        )
        masks = (store.mask(window.end - window.targets, window.targets) for window in windows())
        return (x._replace(logprobs=x.logprobs[mask]) for x, mask in zip(scored, masks, strict=True))


def exp_per(nats: float, units: int) -> float | None:
    return math.exp(nats / units) if nats < units * math.log(sys.float_info.max) else None


def evaluate(
    model: GPT,
    corpus: Corpus,
    store: TokenStore,
    protocol: SlidingWindow,
    progress: Reporter,
    on_token: Callable[[TokenScore], object] | None = None,
    on_document: Callable[[DocumentScore], object] | None = None,
) -> tuple[Evaluation, np.ndarray]:
    """The figures, and the nats, targets and bytes of each independent unit of the text, as three rows."""
    tokenizer, (size, words) = store.tokenizer, store.extents[:, 3:].sum(0).tolist()
    require(size, f"{corpus.name} holds nothing but markers or empty completions. Give data that holds text.")
    piece_bytes = np.array(list(map(len, tokenizer.pieces)))
    piece_bytes[list(tokenizer.markers.values())] = 0
    scored, origins = protocol.score(model, store, progress), (p.document for p in corpus.pieces() if p.first)
    units = array("d")
    for number, document in enumerate(store.documents()):
        blocks, offset = noise.blocks_in(document.bytes, size), 0
        nats, targets = np.zeros(blocks), np.zeros(blocks)
        for window in protocol.windows(document):
            logprobs, first = next(scored).logprobs, window.end - window.targets
            counted = np.flatnonzero(store.mask(first, window.targets))
            if not len(counted):
                continue
            ids = store.tokens(first, window.targets)[counted] if on_token or blocks > 1 else np.zeros_like(counted)
            ends = offset + piece_bytes[ids].cumsum()
            block, offset = np.minimum(ends * blocks // max(1, document.bytes), blocks - 1), ends[-1]
            nats -= np.bincount(block, logprobs, blocks)
            targets += np.bincount(block, minlength=blocks)
            if on_token:
                positions = (first - document.body + counted).tolist()
                for position, token, logprob in zip(positions, ids.tolist(), logprobs.tolist(), strict=True):
                    on_token(TokenScore(number, position, token, tokenizer.piece(token), logprob))
        units.extend(np.column_stack([nats, targets, np.full(blocks, document.bytes / blocks)]).ravel())
        if on_document:
            origin, total, tokens = next(origins), float(nats.sum()), int(targets.sum())
            bits = total / math.log(2) / document.bytes if document.bytes else None
            figures = total / tokens if tokens else None, exp_per(total, tokens), bits
            on_document(DocumentScore(number, origin.source, origin.id, tokens, document.bytes, *figures))

    table = np.array(units).reshape(-1, 3).T
    total, tokens = float(table[0].sum()), int(table[1].sum())
    return Evaluation(
        perplexity=exp_per(total, tokens),
        loss=total / tokens,
        bits_per_byte=total / math.log(2) / size,
        word_perplexity=exp_per(total, words),
        tokens=tokens,
        bytes=size,
        words=words,
        window=protocol.window,
        stride=protocol.stride,
        start_token=protocol.start_token,
        loss_stderr=noise.stderr_of_ratio(table[0], table[1]),
    ), table
