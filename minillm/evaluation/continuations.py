"""Scoring continuations: the log-probability of a text, given the context before it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import tee
from typing import Any

import numpy as np

from minillm.checkpoint import Checkpoint, require_checkpoint
from minillm.errors import UsageError, reject_table, require
from minillm.evaluation.packing import Span
from minillm.evaluation.spans import score_spans
from minillm.system.progress import Progress, Reporter, log, quiet, reporting
from minillm.tokenization.tokenizer import Tokenizer


@dataclass(frozen=True)
class Score:
    logprob: float  # the total over the continuation's tokens
    tokens: int
    greedy: bool  # whether greedy decoding would produce the whole continuation


Encode = Callable[[Tokenizer, str, str], tuple[list[int], Any]]  # encodes a context and its continuation


def together(tokenizer: Tokenizer, context: str, continuation: str) -> tuple[list[int], list[int]]:
    """Encode the context and continuation as one text, and split the tokens, as lm-evaluation-harness does.

    The split comes after as many tokens as the context has when it is encoded alone. A word's token includes the space
    before it, so whitespace at the end of the context moves to the continuation.
    """
    before = context.rstrip()
    return tokenizer.encode_prompt(before), tokenizer.encode(context + continuation)[len(tokenizer.encode(before)) :]


def apart(tokenizer: Tokenizer, context: str, continuation: str) -> tuple[list[int], np.ndarray]:
    """Encode the context and continuation separately, so that no text is lost when they meet inside a word."""
    before = context.rstrip()
    after = tokenizer.encode_array(context[len(before) :] + continuation, before)
    is_started = not before and tokenizer.has_start(after) and len(after) > 1
    return tokenizer.encode_prompt(before), after[1:] if is_started else after


class TooLong(UsageError):
    """An example cannot be scored within the context. In a task, it counts as wrong."""


def span_of(checkpoint: Checkpoint, place: str, context: str, continuation: str, encode: Encode) -> Span:
    room = checkpoint.model.config.context
    try:
        before, after = encode(checkpoint.tokenizer, context, continuation)
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None
    has_end_token = encode is Tokenizer.encode_pair
    require(continuation or has_end_token, f"{place}: the continuation is empty, so there is nothing to score.")
    require(len(after), f"{place}: the continuation merges into the context's last token. Split between words.")
    if (len(before) * has_end_token or 1) + len(after) > room + 1:
        raise TooLong(f"{place}: a continuation has {len(after):,} tokens, and the model's context is {room:,}.")
    return Span(np.array([*before, *after])[-room - 1 :], len(after))


def scores_of(
    checkpoint: Checkpoint, spans: Iterable[Span], lengths: Counter[int], progress: Reporter
) -> Iterator[Score]:
    """Score the spans, in order. `lengths` counts the spans of each length, since they may not all fit in memory."""
    context, total, (spans, again) = checkpoint.model.config.context, lengths.total(), tee(spans)
    if full := lengths[context + 1]:
        log.info(f"{full:,} of {total:,} texts fill the context of {context:,} tokens. Any earlier text is truncated.")
    scored = score_spans(
        checkpoint.model, spans, context, lambda n: progress(Progress("Scoring", n, total)), share=True, judge=True
    )
    for (logprobs, greedy), (tokens, targets) in zip(scored, again, strict=True):
        is_known = checkpoint.tokenizer.unknown not in tokens[-targets:].tolist()  # an unknown token is never correct
        yield Score(float(logprobs.sum(dtype=np.float64)), len(logprobs), greedy and is_known)


def score(
    checkpoint: Checkpoint, pairs: Iterable[tuple[str, str]], *, progress: Reporter | bool = quiet
) -> list[Score]:
    """Return the log-probability of each continuation, given its context.

    The two strings are encoded separately, and no space is inserted between them.
    """
    return score_pairs(checkpoint, pairs, apart, progress)


def score_pairs(checkpoint: Checkpoint, pairs: Iterable, encode: Encode, progress: Reporter | bool) -> list[Score]:
    require_checkpoint(checkpoint)
    reject_table(pairs, 'Pass zip(table["context"], table["continuation"]).')
    spans = []
    for number, texts in enumerate(pairs, 1):
        match texts:
            case str(context), str(continuation):
                spans.append(span_of(checkpoint, f"Pair {number}", context, continuation, encode))
            case _:
                raise UsageError(f"Pair {number} is not two strings. Pass [(context, continuation), ...].")
    with reporting(progress) as report:
        return list(scores_of(checkpoint, spans, Counter(len(span.tokens) for span in spans), report))
