"""Perplexity by a sliding window, in which every target counts exactly once."""

import math
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from minillm import devices
from minillm.checkpoint import Checkpoint
from minillm.errors import RunError, check_range, require
from minillm.model.config import MAX_CONTEXT, ModelConfig
from minillm.model.gpt import GPT
from minillm.model.logprobs import target_logprobs
from minillm.progress import Progress, Reporter, log, quiet
from minillm.text.corpus import Corpus
from minillm.text.store import TokenStore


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


@dataclass(frozen=True)
class TokenScore:
    document: int
    position: int  # among the document's own tokens, from 0
    token: int
    piece: str
    logprob: float


class Window(NamedTuple):
    document: int
    position: int  # of its first new target, as in TokenScore
    begin: int  # in the store
    length: int  # tokens fed
    seen: int  # leading targets that an earlier window scored


def perplexity(
    checkpoint: Checkpoint,
    texts: str | Iterable[str] | Corpus,
    *,
    window: int | None = None,
    stride: int | None = None,
    start_token: bool = True,
    batch_size: int | None = None,
    on_token: Callable[[TokenScore], None] | None = None,
    progress: Reporter = quiet,
) -> Evaluation:
    """Score each document on its own. The window defaults to the model's context, and the stride to half of that."""
    protocol = Protocol.choose(checkpoint.model.config, window, stride, start_token, batch_size)
    corpus = texts if isinstance(texts, Corpus) else Corpus.from_texts([texts] if isinstance(texts, str) else texts)
    with tempfile.TemporaryDirectory() as folder:
        store = TokenStore(Path(folder), checkpoint.tokenizer)
        store.build(corpus, progress)
        model = jax.device_put(checkpoint.model, devices.split_along(None))
        return evaluate(model, corpus, store, protocol, progress, on_token)


@dataclass(frozen=True)
class Protocol:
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
    ) -> "Protocol":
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

    def windows(self, store: TokenStore) -> Iterator[Window]:
        for document, (begin, end) in enumerate(store.documents()):
            skip = 0 if self.start_token else 1  # the store has a start token before every document
            targets, scored, offset = end - begin - skip - 1, 0, 0
            while scored < targets:
                length = min(self.window, targets - offset)
                yield Window(document, scored + skip, begin + skip + offset, length, scored - offset)
                scored, offset = offset + length, offset + self.stride


def evaluate(
    model: GPT,
    corpus: Corpus,
    store: TokenStore,
    protocol: Protocol,
    progress: Reporter,
    on_token: Callable[[TokenScore], None] | None = None,
) -> Evaluation:
    nats, tokens = total_nats(model, store, protocol, progress, on_token=on_token)
    if not math.isfinite(nats):
        raise RunError("The model's log-probabilities are not finite numbers. Use an earlier checkpoint.")
    survey = corpus.survey

    def exp_per(count: int) -> float | None:
        return math.exp(nats / count) if nats < count * math.log(sys.float_info.max) else None

    return Evaluation(
        perplexity=exp_per(tokens),
        loss=nats / tokens,
        bits_per_byte=nats / math.log(2) / survey.bytes,
        word_perplexity=exp_per(survey.words),
        tokens=tokens,
        bytes=survey.bytes,
        words=survey.words,
        window=protocol.window,
        stride=protocol.stride,
        start_token=protocol.start_token,
    )


def total_nats(
    model: GPT,
    store: TokenStore,
    protocol: Protocol,
    progress: Reporter,
    *,
    every: int = 1,
    on_token: Callable[[TokenScore], None] | None = None,
) -> tuple[float, int]:
    """The summed loss and the number of targets, over all windows or over one in `every`."""
    count = sum(1 for _ in islice(protocol.windows(store), 0, None, every))
    require(count, "There is nothing to score: without a start token, a document needs two tokens or more.")
    windows = islice(protocol.windows(store), 0, None, every)
    nats, tokens, done = 0.0, 0, 0
    while group := list(islice(windows, 4096)):
        scored: dict[Window, np.ndarray] = {}
        for batch, shape in _batches(group, model.config, protocol, count):
            scored |= _score_batch(model, store, batch, shape)
            done += len(batch)
            progress(Progress("Scoring", done, count))
        for window in group:
            logprobs = scored[window][window.seen : window.length]
            nats, tokens = nats - logprobs.sum(dtype=np.float64), tokens + len(logprobs)
            if on_token:
                ids = store.read(np.array(window.begin + window.seen + 1), len(logprobs)).tolist()
                for position, (token, logprob) in enumerate(zip(ids, logprobs.tolist(), strict=True), window.position):
                    on_token(TokenScore(window.document, position, token, store.tokenizer.piece(token), logprob))
    return float(nats), tokens


def _batches(
    windows: list[Window], config: ModelConfig, protocol: Protocol, count: int
) -> Iterator[tuple[list[Window], tuple[int, int]]]:
    """Windows of like length go together, padded to a power of two: little is wasted and few shapes are compiled."""

    def padded(window: Window) -> int:
        return min(protocol.window, max(64, 1 << (window.length - 1).bit_length()))

    tokens_per_device = 1024 if jax.default_backend() == "cpu" else 2**24 // config.width
    most_rows = 1 << ((count - 1) // jax.device_count()).bit_length()  # a short text needs no full batch
    for length, alike in groupby(sorted(windows, key=padded), padded):
        rows = protocol.batch_size or min(most_rows, max(1, tokens_per_device // length)) * jax.device_count()
        while batch := list(islice(alike, rows)):
            yield batch, (rows, length)


def _score_batch(model: GPT, store: TokenStore, batch: list[Window], shape: tuple[int, int]) -> dict:
    rows, length = shape
    # A short window runs on into whatever follows it. Being causal, the model's earlier outputs cannot tell.
    begins = np.resize([window.begin for window in batch], rows)
    tokens = devices.load_rows(begins, length + 1, lambda own: store.read(own, length + 1))
    with devices.explain_memory("Lower eval's --batch-size or --window."):
        return dict(zip(batch, devices.to_host(score(model, tokens)), strict=False))


@jax.jit
def score(model: GPT, tokens: Int[Array, "batch time+1"]) -> Float[Array, "batch time"]:
    return target_logprobs(model, model.read(tokens[:, :-1])[0].features, tokens[:, 1:])[0]
