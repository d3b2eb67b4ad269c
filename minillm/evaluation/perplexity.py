"""Perplexity of a corpus: the windows of core/perplexity.py, scored in batches and reported in several units."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from minillm.checkpoint import Checkpoint, require_checkpoint
from minillm.core.perplexity import Window, windows
from minillm.data.corpus import Corpus
from minillm.data.store import TokenStore
from minillm.errors import check_range, require
from minillm.evaluation.breakdown import Breakdown, OnDocument, OnToken, SourceScore, exp_per
from minillm.evaluation.packing import Span
from minillm.evaluation.spans import score_spans
from minillm.evaluation.words import OnWord
from minillm.limits import MAX_CONTEXT
from minillm.model import GPT, ModelConfig
from minillm.system import devices
from minillm.system.progress import Progress, Reporter, log, quiet, reporting


def evaluate(
    model: GPT, store: TokenStore, sliding: "SlidingWindow", breakdown: Breakdown, progress: Reporter
) -> "Evaluation":
    """Score all the documents in `store`. `breakdown` supplies the byte and word counts, and collects the details."""
    nats, tokens = 0.0, 0
    for places, logprobs in target_logprobs(model, store, sliding, progress):
        nats -= float(logprobs.sum(dtype=np.float64))
        tokens += len(logprobs)
        breakdown.add(places, logprobs)
    breakdown.finish()

    is_lossless = not breakdown.all_unknown  # an unknown token has a much lower loss than the text it replaces
    return Evaluation(
        perplexity=exp_per(nats, tokens),  # exp(nats / tokens)
        loss=nats / tokens,
        bits_per_byte=nats / math.log(2) / breakdown.bytes if is_lossless else None,
        word_perplexity=exp_per(nats, breakdown.words) if is_lossless and breakdown.has_words else None,
        tokens=tokens,
        bytes=breakdown.bytes,
        words=breakdown.words,
        window=sliding.window,
        stride=sliding.stride,
        start_token=sliding.start_token,
        end_token=store.ends,
        loss_stderr=breakdown.standard_error(),
        sources=breakdown.sources(),
    )


def store_windows(store: TokenStore, sliding: "SlidingWindow") -> Iterator[Window]:
    """Yield the windows of every document, as indices into the store."""
    for document in store.documents():
        begin = document.begin if sliding.start_token else document.body
        yield from windows(begin, document.body, document.end, sliding.window, sliding.stride)


def target_logprobs(
    model: GPT,
    store: TokenStore,
    sliding: "SlidingWindow",
    progress: Reporter = quiet,
    every: int = 1,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the store indices and log-probabilities of each window's targets. With `every=n`, use every nth window."""

    def chosen() -> Iterator[Window]:
        return islice(store_windows(store, sliding), 0, None, every)

    total = sum(1 for _ in chosen())
    require(total, "There is nothing to score: without a start token, a document needs at least two tokens.")
    spans = (Span(store.span(begin, end), targets) for begin, end, targets in chosen())
    scores = score_spans(
        model,
        spans,
        sliding.window,
        lambda n: progress(Progress("Scoring", n, total)),
        batch_size=sliding.batch_size,
    )
    for window, score in zip(chosen(), scores, strict=True):
        first = window.end - window.num_targets
        # The loss mask keeps all of a plain text, but only the answers of a chat or a prompt-completion example.
        counted = np.flatnonzero(store.mask(first, window.num_targets))
        if len(counted):
            yield first + counted, score.logprobs[counted]


def perplexity(
    checkpoint: Checkpoint,
    texts: str | Iterable[str] | Corpus,
    *,
    window: int | None = None,
    stride: int | None = None,
    start_token: bool = True,
    end_token: bool | None = None,
    batch_size: int | None = None,
    on_token: OnToken = None,
    on_word: OnWord = None,
    on_document: OnDocument = None,
    progress: Reporter | bool = quiet,
) -> "Evaluation":
    """Compute the perplexity of `texts`, scoring each document separately with a sliding window.

    `window` defaults to the model's context length, and `stride` to half the window. With `end_token=True`, the end
    token of each document is scored too. This is the default for a model that was trained on rows or lines.
    """
    require_checkpoint(checkpoint)
    sliding = SlidingWindow.choose(checkpoint.model.config, window, stride, start_token, batch_size)
    corpus = texts.scored() if isinstance(texts, Corpus) else Corpus.from_texts(texts)
    require(start_token or not corpus.stats.has_loss_mask, "--no-start-token is only for plain text. Remove it.")
    require(
        end_token is not False or not corpus.stats.has_loss_mask, "--no-end-token is only for plain text. Remove it."
    )
    require(not (on_word and corpus.stats.chats), "--per-word does not support chats. Use --per-token.")
    checkpoint._seen.warn_if_trained_on(corpus)
    tokenizer, ends = checkpoint.tokenizer, checkpoint.tokenizer.samples if end_token is None else end_token
    with reporting(progress) as report, TokenStore.temporary(corpus, tokenizer, report, ends, not start_token) as store:
        breakdown = Breakdown(corpus, store, on_token, on_word, on_document)
        return evaluate(checkpoint.model, store, sliding, breakdown, report)


@dataclass(frozen=True)
class SlidingWindow:
    window: int  # the number of tokens that the model sees at once
    stride: int  # the number of tokens between the starts of consecutive windows
    start_token: bool  # whether to put a start token before each document, so that its first token is scored too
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
            require(config.positions != "learned", f"{excess}, and learned positions cannot go beyond it. Lower it.")
            log.warning(f"{excess}. Expect a higher loss.")
        return cls(window, stride, start_token, batch_size)


@dataclass(frozen=True)
class Evaluation:
    """The result of `perplexity`. All metrics come from the same total log-probability, and are None on overflow."""

    perplexity: float | None
    loss: float  # nats per token
    bits_per_byte: float | None  # None if the text has unknown tokens
    word_perplexity: float | None  # None if the text has unknown tokens, or is not split into words by whitespace
    tokens: int  # the number of tokens that were scored
    bytes: int
    words: int
    window: int
    stride: int
    start_token: bool
    loss_stderr: float | None = None  # the standard error of the loss; None for a single short document
    end_token: bool = False
    sources: list[SourceScore] = field(default_factory=list, hash=False)  # empty unless there are several sources

    @classmethod
    def from_json(cls, stored: dict) -> "Evaluation":
        return replace(cls(**stored), sources=[SourceScore(**source) for source in stored.get("sources", [])])
