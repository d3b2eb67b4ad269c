"""Continuations and multiple choice, by lm-evaluation-harness's rules, so that figures stand beside published ones."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minillm.errors import UsageError, check_range, require
from minillm.evaluation.perplexity import exp_per
from minillm.evaluation.spans import Span, score_spans
from minillm.storage.checkpoint import Checkpoint, require_checkpoint
from minillm.system.disk import Paths
from minillm.system.progress import Progress, Reporter, log, quiet, reporting
from minillm.text.files import Reading, find_files, format_of
from minillm.text.rows import ALWAYS_ROWS, MAYBE_ROWS, Row, read_rows, text_of

FIELDS = "context", "continuation", "choices", "answer"
Examples = Paths | Iterable[Mapping[str, Any]]


@dataclass(frozen=True)
class Score:
    logprob: float  # of the whole continuation
    tokens: int
    greedy: bool  # whether greedy decoding would give all of them


@dataclass(frozen=True)
class ExampleScore:
    example: int
    source: str  # file:line
    id: object  # the row's own, or None
    correct: bool
    correct_normalized: bool | None  # None for a continuation, as are the last two
    logprobs: list[float]  # of the continuation, or of each choice
    chosen: int | None
    answer: int | None


@dataclass(frozen=True)
class TaskResult:
    """A figure that does not apply is None."""

    examples: int
    accuracy: float
    accuracy_stderr: float | None
    accuracy_normalized: float | None  # of the rows with choices
    perplexity: float | None  # of the rows with a continuation, per example


def _span(checkpoint: Checkpoint, place: str, context: str, continuation: str) -> Span:
    """A word's token includes the space before it, so white space at the context's end moves to the continuation."""
    tokenizer, room = checkpoint.tokenizer, checkpoint.model.config.context
    require(continuation, f"{place}: the continuation is empty, so there is nothing to score.")
    try:
        before = tokenizer.encode(context.rstrip())
        after = tokenizer.encode(context + continuation)[len(before) :]
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None
    require(after, f"{place}: the continuation merges into the context's last token. Part them between words.")
    require(
        len(after) <= room, f"{place}: a continuation has {len(after):,} tokens, and the model's context is {room:,}."
    )
    return Span(np.array((before or [tokenizer.start]) + after)[-room - 1 :], len(after))


def _scores(checkpoint: Checkpoint, spans: Callable[[], Iterator[Span]], progress: Reporter) -> Iterator[Score]:
    context, total, full = checkpoint.model.config.context, 0, 0
    for span in spans():  # a first pass, so that a bad row is refused before any scoring
        total, full = total + 1, full + (len(span.tokens) > context)
    if full:
        log.info(f"{full:,} of {total:,} texts fill the context of {context:,} tokens, and lose what came before.")
    scored = score_spans(
        checkpoint.model, spans(), context, lambda n: progress(Progress("Scoring", n, total)), share=True
    )
    return (Score(float(logprobs.sum(dtype=np.float64)), len(logprobs), greedy) for logprobs, greedy in scored)


def score(
    checkpoint: Checkpoint, pairs: Iterable[tuple[str, str]], *, progress: Reporter | bool = quiet
) -> list[Score]:
    """How likely each continuation is after its context. No space is added between them."""
    require_checkpoint(checkpoint)
    spans = []
    for number, pair in enumerate(pairs, 1):
        valid = isinstance(pair, tuple | list) and len(pair) == 2 and all(isinstance(part, str) for part in pair)
        require(valid, f"Pair {number} is not two strings. Give [(context, continuation), ...].")
        spans.append(_span(checkpoint, f"Pair {number}", *pair))
    with reporting(progress) as report:
        return list(_scores(checkpoint, spans.__iter__, report))


class _Example(NamedTuple):
    row: Row
    context: str
    endings: list[str]
    answer: int | None

    @classmethod
    def of(cls, row: Row) -> "_Example":
        context, fields = text_of(row, "context"), row.fields
        kinds = [name for name in ("continuation", "choices") if fields.get(name) is not None]
        require(len(kinds) == 1, f'{row.place}: a row needs either "continuation", or "choices" and "answer".')
        if kinds == ["continuation"]:
            return cls(row, context, [text_of(row, "continuation")], None)
        choices, answer = fields["choices"], fields.get("answer")
        require(
            isinstance(choices, list | tuple) and choices[1:], f'{row.place}: "choices" must list two texts or more.'
        )
        valid = isinstance(answer, int | np.integer) and not isinstance(answer, bool) and 0 <= answer < len(choices)
        require(valid, f'{row.place}: "answer" must be a number from 0 to {len(choices) - 1}, not {answer!r}.')
        return cls(
            row, context, [text_of(row._replace(fields={"choices": x}), "choices") for x in choices], int(answer)
        )

    def spans(self, checkpoint: Checkpoint) -> Iterator[Span]:
        for ending in self.endings:
            joined = not self.context or not ending or self.context[-1].isspace() or ending[0].isspace()
            yield _span(checkpoint, self.row.place, self.context, ending if joined else " " + ending)

    def judge(self, number: int, scores: Sequence[Score]) -> ExampleScore:
        logprobs = [score.logprob for score in scores]
        origin = number, f"{self.row.path}:{self.row.number}", self.row.fields.get("id")
        if self.answer is None:
            return ExampleScore(*origin, scores[0].greedy, None, logprobs, None, None)
        chosen, normalized = (int(np.argmax(np.divide(logprobs, by))) for by in (1, list(map(len, self.endings))))
        return ExampleScore(*origin, chosen == self.answer, normalized == self.answer, logprobs, chosen, self.answer)


def is_task_file(source: str, reading: Reading) -> bool:
    path = Path(source).expanduser()
    if not path.is_file() or format_of(path) not in ALWAYS_ROWS + MAYBE_ROWS or reading.text_field:
        return False
    try:
        fields = next(read_rows(path, reading, FIELDS)).fields
    except (UsageError, StopIteration):
        return False  # reading it as text will explain
    names = set(fields) if isinstance(fields, dict) else set()
    return "context" in names and "text" not in names and bool(names & {"continuation", "choices"})


def task_files(sources: Iterable[str], reading: Reading) -> list[Path]:
    files = [file for source in sources for file in find_files(source, reading)]
    for file in files:
        require(format_of(file) in ALWAYS_ROWS + MAYBE_ROWS, f"{file} is not a file of rows. A task is JSON Lines.")
    return list({file.resolve(): file for file in files}.values())


def evaluate_task(
    checkpoint: Checkpoint,
    data: Examples,
    *,
    limit: int | None = None,
    encoding: str | None = None,
    on_example: Callable[[ExampleScore], object] | None = None,
    progress: Reporter | bool = quiet,
) -> TaskResult:
    """`data` is rows, or the files that hold them. `limit` keeps only the first so many."""
    require_checkpoint(checkpoint)
    check_range("limit", limit, 1, 10**12)
    given: list[Any] = [data] if isinstance(data, str | os.PathLike) else list(data)
    named, reading = all(isinstance(item, str | os.PathLike) for item in given), Reading(encoding=encoding)
    files = task_files(map(os.fspath, given), reading) if named else []

    def examples() -> Iterator[_Example]:
        rows = (row for file in files for row in read_rows(file, reading, FIELDS))
        listed = (Row(Path("rows"), n, "row", dict(x) if isinstance(x, Mapping) else x) for n, x in enumerate(given, 1))
        return map(_Example.of, islice(rows if named else listed, limit))

    count = right = choices = right_normalized = 0
    nats = 0.0
    with reporting(progress) as report:
        scores = _scores(checkpoint, lambda: (span for x in examples() for span in x.spans(checkpoint)), report)
        for example in examples():
            result = example.judge(count, list(islice(scores, len(example.endings))))
            count, right = count + 1, right + result.correct
            if result.correct_normalized is None:
                nats -= result.logprobs[0]
            else:
                choices, right_normalized = choices + 1, right_normalized + result.correct_normalized
            if on_example:
                on_example(result)
    require(count, "The task has no rows. Give some.")
    accuracy = right / count
    return TaskResult(
        examples=count,
        accuracy=accuracy,
        accuracy_stderr=math.sqrt(accuracy * (1 - accuracy) / (count - 1)) if count > 1 else None,
        accuracy_normalized=right_normalized / choices if choices else None,
        perplexity=exp_per(nats, count - choices),
    )
