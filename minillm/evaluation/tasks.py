"""Continuations and multiple choice, by lm-evaluation-harness's rules, so that figures stand beside published ones."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minillm.errors import UsageError, check_range, require
from minillm.evaluation.benchmarks import LAMBADA, OWN, Question, columns, is_pair, layout_of, pair, spaced, task_rows
from minillm.evaluation.perplexity import exp_per
from minillm.evaluation.spans import Span, score_spans
from minillm.storage.checkpoint import Checkpoint, require_checkpoint
from minillm.system.disk import Paths, as_paths
from minillm.system.progress import Progress, Reporter, log, quiet, reporting
from minillm.text.files import ReadOptions
from minillm.text.rows import Record, listed_rows
from minillm.text.splits import SCORED, find_scored, split_of_row
from minillm.text.tokenizer import Tokenizer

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


Encode = Callable[[Tokenizer, str, str], tuple[list[int], Any]]  # a context and its continuation


def _together(tokenizer: Tokenizer, context: str, continuation: str) -> tuple[list[int], list[int]]:
    """A word's token includes the space before it, so white space at the context's end moves to the continuation."""
    before = tokenizer.encode(context.rstrip())
    after = tokenizer.encode(context + continuation)[len(before) :]
    if not before or (tokenizer.starts_prompts and before[0] != tokenizer.start):
        before = [tokenizer.start, *before]
    return before, after


def _span(checkpoint: Checkpoint, place: str, context: str, continuation: str, encode: Encode = _together) -> Span:
    room = checkpoint.model.config.context
    try:
        before, after = encode(checkpoint.tokenizer, context, continuation)
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None
    require(continuation or len(after), f"{place}: the continuation is empty, so there is nothing to score.")
    require(len(after), f"{place}: the continuation merges into the context's last token. Part them between words.")
    require(
        len(after) <= room, f"{place}: a continuation has {len(after):,} tokens, and the model's context is {room:,}."
    )
    return Span(np.array([*before, *after])[-room - 1 :], len(after))


def _scores(checkpoint: Checkpoint, spans: Callable[[], Iterator[Span]], progress: Reporter) -> Iterator[Score]:
    context, total, full = checkpoint.model.config.context, 0, 0
    for span in spans():  # a first pass, so that a bad row is refused before any scoring
        total, full = total + 1, full + (len(span.tokens) > context)
    if full:
        log.info(f"{full:,} of {total:,} texts fill the context of {context:,} tokens, and lose what came before.")
    scored = score_spans(
        checkpoint.model, spans(), context, lambda n: progress(Progress("Scoring", n, total)), share=True, judge=True
    )
    return (Score(float(logprobs.sum(dtype=np.float64)), len(logprobs), greedy) for logprobs, greedy in scored)


def score(
    checkpoint: Checkpoint, pairs: Iterable[tuple[str, str]], *, progress: Reporter | bool = quiet
) -> list[Score]:
    """How likely each continuation is after its context. No space is added between them."""
    require_checkpoint(checkpoint)
    spans = []
    for number, texts in enumerate(pairs, 1):
        match texts:
            case str(), str():
                spans.append(_span(checkpoint, f"Pair {number}", *texts))
            case _:
                raise UsageError(f"Pair {number} is not two strings. Give [(context, continuation), ...].")
    with reporting(progress) as report:
        return list(_scores(checkpoint, spans.__iter__, report))


class _Example(NamedTuple):
    row: Record
    question: Question
    shots: Sequence["_Example"] = ()

    def spans(self, checkpoint: Checkpoint) -> Iterator[Span]:
        solved = "".join("".join(shot.pairs[shot.answer or 0]) + "\n\n" for _, shot, _ in self.shots)
        for context, continuation in self.question.pairs:
            encode = Tokenizer.encode_pair if self.question.is_pair else _together
            yield _span(checkpoint, self.row.place, self.question.heading + solved + context, continuation, encode)

    def judge(self, number: int, scores: Sequence[Score]) -> ExampleScore:
        logprobs, answer = [score.logprob for score in scores], self.question.answer
        origin = number, f"{self.row.path}:{self.row.number}", self.row.fields.get("id")
        if answer is None:
            return ExampleScore(*origin, scores[0].greedy, None, logprobs, None, None)
        with np.errstate(divide="ignore"):  # a benchmark's choice may be empty
            chosen, normalized = (int(np.argmax(np.divide(logprobs, by))) for by in (1, self.question.lengths))
        return ExampleScore(*origin, chosen == answer, normalized == answer, logprobs, chosen, answer)


def is_task_file(source: str, reading: ReadOptions, *, or_text: bool = False) -> bool:
    """Whether a file, or every file of a folder, is a task. Pairs and rows with a `text` are only if `or_text`."""
    path = Path(source).expanduser()
    if source and path.is_dir():
        entries = [entry for entry in path.glob("*") if not entry.name.startswith((".", "README", "LICENSE"))]
        return bool(entries) and all(is_task_file(str(entry), reading, or_text=or_text) for entry in entries)
    if not path.is_file() or reading.text_field:
        return False
    try:
        if is_pair(row := next(task_rows(path, reading)), ReadOptions()):
            return or_text
        layout = layout_of(row)
    except (UsageError, StopIteration):
        return False  # reading it as text will explain
    if "text" in row.fields:
        return or_text and layout is LAMBADA
    return layout is not OWN or "continuation" in row.fields or "choices" in row.fields


def _read(data: Examples, reading: ReadOptions, name: str) -> dict[Path, list[Record]]:
    """Each file's rows. `name` is what messages call rows that come from no file."""
    given: list[Any] = [data] if isinstance(data, str | os.PathLike) else list(data)
    if not all(isinstance(item, str | os.PathLike) for item in given):
        return {Path(name): list(listed_rows(given, Path(name), columns(reading)))}
    return {file: list(task_rows(file, reading)) for file in chain(*find_scored(as_paths(given), reading).values())}


def _of_one_split(rows: list[Record], order: Sequence[str]) -> list[Record]:
    """Of rows that name their splits, the first in `order` that there is."""
    for split in order:
        if 0 < len(chosen := [row for row in rows if split_of_row(row.fields) == split]) < len(rows):
            log.info(f"Using the rows of {rows[0].path} whose split is {split}.")
        if chosen:
            return chosen
    return rows


def _questions(rows: list[Record], reading: ReadOptions, tokenizer: Tokenizer) -> list[_Example]:
    """The first row tells the layout of all."""
    if not rows or is_pair(rows[0], reading):
        return [_Example(row, pair(row, reading)) for row in rows]
    if (layout := layout_of(rows[0])) is OWN:
        return [_Example(row, spaced(OWN.question(row), tokenizer.unspaced)) for row in rows]
    log.info(f"{rows[0].path} has the fields of {layout.name}, and gets that benchmark's prompt.")
    return [_Example(row, layout.question(row)) for row in rows]


def _with_shots(examples: list[_Example], count: int, teachers: list[_Example]) -> Iterator[_Example]:
    """Each after the first `count` rows of its own subject among the `teachers`. Such a row is not scored."""

    @cache
    def shots_under(heading: str) -> list[_Example]:
        shots = list(islice((x for x in teachers if not heading or x.question.heading in (heading, "")), count))
        few = f"There are only {len(shots)} rows{heading and f' under {heading.strip()!r}'} for --shots {count}."
        require(len(shots) == count, f"{few} Lower it, or give --shots-from more.")
        return shots

    for row, question, _ in examples:
        shots = shots_under(question.heading)
        if not any(shot.row.number == row.number and shot.row.path.resolve() == row.path.resolve() for shot in shots):
            yield _Example(row, question, shots)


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
    shots_from: Examples | None = None,
    text_field: str | None = None,
    prompt_field: str | None = None,
    encoding: str | None = None,
    on_example: Callable[[ExampleScore], object] | None = None,
    progress: Reporter | bool = quiet,
) -> TaskResult:
    """`data` is rows, or the files that hold them. `limit` scores only the first so many.

    Before each question stand `shots` solved ones: the first of its subject in `shots_from`, or in its own file.
    """
    require_checkpoint(checkpoint)
    check_range("limit", limit, 1, 10**12)
    check_range("shots", shots, 0, 1000)
    require(shots or shots_from is None, "--shots-from needs --shots N: how many of its rows to show.")
    require(prompt_field or not text_field, "--text-field names the completion of a pair. Add --prompt-field.")
    reading = ReadOptions(text_field, prompt_field, encoding)
    by_file: dict[str, list[ExampleScore]] = {}
    with reporting(progress) as report:
        files = {file: _of_one_split(rows, SCORED) for file, rows in _read(data, reading, "rows").items()}
        ask = partial(_questions, reading=reading, tokenizer=checkpoint.tokenizer)
        teaching = [] if shots_from is None else _read(shots_from, reading, "shots_from").values()
        teachers = [example for rows in teaching for example in ask(rows)]
        asked = (_with_shots(own, shots, teachers if teaching else own) for own in map(ask, files.values()))
        examples = list(islice(chain.from_iterable(asked), limit))
        scores = _scores(checkpoint, lambda: (span for x in examples for span in x.spans(checkpoint)), report)
        for number, example in enumerate(examples):
            result = example.judge(number, list(islice(scores, len(example.question.pairs))))
            by_file.setdefault(str(example.row.path), []).append(result)
            if on_example:
                on_example(result)
        require(by_file, f"The task has no rows{' beyond its shots' if shots else ''}. Give some.")
    total = _summary([result for results in by_file.values() for result in results])
    return replace(total, files={name: _summary(x) for name, x in by_file.items()}) if len(files) > 1 else total
