"""Continuations and multiple choice, by lm-evaluation-harness's rules, so that figures stand beside published ones."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minillm.errors import UsageError, check_range, require
from minillm.evaluation.benchmarks import LAMBADA, OWN, Question, layout_of, task_rows
from minillm.evaluation.perplexity import exp_per
from minillm.evaluation.spans import Span, score_spans
from minillm.storage.checkpoint import Checkpoint, require_checkpoint
from minillm.system.disk import Paths, Place
from minillm.system.progress import Progress, Reporter, log, quiet, reporting
from minillm.text.files import ReadOptions, find_files, format_of
from minillm.text.rows import ALWAYS_ROWS, MAYBE_ROWS, Record

LISTED = Path("rows")  # what messages call rows that come from no file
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
    chance: float | None = None  # the accuracy of guessing among the choices
    files: dict[str, "TaskResult"] = field(default_factory=dict)  # if there are several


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
    if not before or (tokenizer.starts_prompts and before[0] != tokenizer.start):
        before = [tokenizer.start, *before]
    return Span(np.array(before + after)[-room - 1 :], len(after))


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
    row: Record
    question: Question
    shots: str

    def spans(self, checkpoint: Checkpoint) -> Iterator[Span]:
        for context, continuation in self.question.pairs:
            yield _span(checkpoint, self.row.place, self.question.heading + self.shots + context, continuation)

    def judge(self, number: int, scores: Sequence[Score]) -> ExampleScore:
        logprobs, answer = [score.logprob for score in scores], self.question.answer
        origin = number, f"{self.row.path}:{self.row.number}", self.row.fields.get("id")
        if answer is None:
            return ExampleScore(*origin, scores[0].greedy, None, logprobs, None, None)
        with np.errstate(divide="ignore"):  # a benchmark's choice may be empty
            chosen, normalized = (int(np.argmax(np.divide(logprobs, by))) for by in (1, self.question.lengths))
        return ExampleScore(*origin, chosen == answer, normalized == answer, logprobs, chosen, answer)


class _Source:
    """A file or a list of rows, which can be read again and again. Its first row tells its layout."""

    def __init__(self, path: Path, rows: Callable[[], Iterator[Record]]):
        self.path, self.rows = path, rows
        first = next(rows(), None)
        self.layout = layout_of(first) if first else OWN
        if self.layout is not OWN:
            log.info(f"Reading {path} as {self.layout.name}, with lm-evaluation-harness's prompt.")

    def solved(self, count: int) -> str:
        """The first rows with their right continuations, and a blank line after each."""
        questions = list(map(self.layout.question, islice(self.rows(), count)))
        require(len(questions) == count, f"{self.path} has only {len(questions)} rows for --shots {count}. Lower it.")
        return "".join("".join(question.pairs[question.answer or 0]) + "\n\n" for question in questions)


def is_task_file(source: str, reading: ReadOptions, *, lambada: bool = False) -> bool:
    """Whether a file, or every file of a folder, is a task. Rows with a `text` are text, unless `lambada` is set."""
    path = Path(source).expanduser()
    if source and path.is_dir() and os.access(path, os.R_OK):
        entries = [entry for entry in path.iterdir() if not entry.name.startswith(".")]
        return bool(entries) and all(is_task_file(str(entry), reading, lambada=lambada) for entry in entries)
    if not path.is_file() or format_of(path) not in ALWAYS_ROWS + MAYBE_ROWS or reading.text_field:
        return False
    try:
        layout = layout_of(row := next(task_rows(path, reading)))
    except (UsageError, StopIteration):
        return False  # reading it as text will explain
    if "text" in row.fields:
        return lambada and layout is LAMBADA
    return layout is not OWN or bool({"continuation", "choices"} & set(row.fields))


def task_files(sources: Iterable[str], reading: ReadOptions) -> list[Path]:
    files = [file for source in sources for file in find_files(source, reading)]
    for file in files:
        is_rows = format_of(file) in ALWAYS_ROWS + MAYBE_ROWS
        require(is_rows, f"{file} is not a file of rows. A task is JSON Lines, CSV or Parquet.")
    return list({file.resolve(): file for file in files}.values())


def _sources(data: Examples, reading: ReadOptions) -> list[_Source]:
    given: list[Any] = [data] if isinstance(data, str | os.PathLike) else list(data)
    if all(isinstance(item, str | os.PathLike) for item in given):
        return [_Source(file, partial(task_rows, file, reading)) for file in task_files(map(os.fspath, given), reading)]
    rows = [Record(LISTED, n, "row", dict(x) if isinstance(x, Mapping) else x) for n, x in enumerate(given, 1)]
    return [_Source(LISTED, rows.__iter__)]


def _examples(sources: list[_Source], shots: int, teacher: _Source | None) -> Iterator[_Example]:
    for source in sources:
        solved = (teacher or source).solved(shots)
        itself = teacher is None or (source.path != LISTED and teacher.path.resolve() == source.path.resolve())
        for row in islice(source.rows(), shots if itself else 0, None):
            yield _Example(row, source.layout.question(row), solved)


def _summary(results: list[ExampleScore]) -> TaskResult:
    count, chosen = len(results), [result for result in results if result.answer is not None]
    accuracy = sum(result.correct for result in results) / count
    return TaskResult(
        examples=count,
        accuracy=accuracy,
        accuracy_stderr=math.sqrt(accuracy * (1 - accuracy) / (count - 1)) if count > 1 else None,
        accuracy_normalized=sum(bool(x.correct_normalized) for x in chosen) / len(chosen) if chosen else None,
        perplexity=exp_per(-sum(x.logprobs[0] for x in results if x.answer is None), count - len(chosen)),
        chance=sum(1 / len(x.logprobs) for x in chosen) / count if chosen else None,
    )


def evaluate_task(
    checkpoint: Checkpoint,
    data: Examples,
    *,
    limit: int | None = None,
    shots: int = 0,
    shots_from: Place | Iterable[Mapping[str, Any]] | None = None,
    encoding: str | None = None,
    on_example: Callable[[ExampleScore], object] | None = None,
    progress: Reporter | bool = quiet,
) -> TaskResult:
    """`data` is rows, or the files that hold them. `limit` scores only the first so many.

    Before each question stand `shots` solved ones: the first of `shots_from`, or else of its own file.
    """
    require_checkpoint(checkpoint)
    check_range("limit", limit, 1, 10**12)
    check_range("shots", shots, 0, 1000)
    require(shots or shots_from is None, "--shots-from needs --shots N: how many of its rows to show.")
    reading = ReadOptions(encoding=encoding)
    by_file: dict[str, list[ExampleScore]] = {}
    with reporting(progress) as report:
        sources = _sources(data, reading)
        teachers = [] if shots_from is None else _sources(shots_from, reading)
        require(shots_from is None or len(teachers) == 1, "--shots-from takes one file of rows.")

        def examples() -> Iterator[_Example]:
            return islice(_examples(sources, shots, teachers[0] if teachers else None), limit)

        scores = _scores(checkpoint, lambda: (span for x in examples() for span in x.spans(checkpoint)), report)
        for number, example in enumerate(examples()):
            result = example.judge(number, list(islice(scores, len(example.question.pairs))))
            by_file.setdefault(str(example.row.path), []).append(result)
            if on_example:
                on_example(result)
        require(by_file, f"The task has no rows{' beyond its shots' if shots else ''}. Give some.")
        if unscored := [str(source.path) for source in sources if str(source.path) not in by_file]:
            log.info(f"No row was scored in {', '.join(unscored)}.{' --limit counts over all files.' if limit else ''}")
    total = _summary([result for results in by_file.values() for result in results])
    return replace(total, files={name: _summary(x) for name, x in by_file.items()}) if sources[1:] else total
