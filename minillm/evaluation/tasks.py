"""Evaluating tasks: continuations, multiple choice and prompt-completion examples.

Benchmarks are scored by the rules of lm-evaluation-harness, so the results are comparable with published ones.
"""

import contextlib
import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minillm.checkpoint import Checkpoint, require_checkpoint
from minillm.data.corpus import Corpus
from minillm.data.documents import Document
from minillm.data.files import Fields, ReadOptions
from minillm.data.rows import Record, python_rows
from minillm.data.splits import SCORED, Found, choose_labels, find_few_shot_files, find_scored, label_of_row
from minillm.errors import UsageError, check_range, reject_table, require
from minillm.evaluation.answers import Answer, answer_prompts
from minillm.evaluation.benchmarks import (
    CUSTOM,
    LAMBADA,
    Question,
    columns,
    has_no_text,
    is_pair,
    layout_of,
    pair,
    spaced,
    task_rows,
)
from minillm.evaluation.breakdown import exp_per
from minillm.evaluation.continuations import Encode, Score, TooLong, apart, scores_of, span_of, together
from minillm.evaluation.packing import Span
from minillm.generation.options import MAX_BEAMS
from minillm.system.disk import Paths, as_paths
from minillm.system.progress import Reporter, log, quiet, reporting
from minillm.tokenization.symbols import nfc
from minillm.tokenization.tokenizer import Tokenizer

Examples = Paths | Iterable[Mapping[str, Any]]
Rows = Callable[[], Iterator[Record]]  # each call reads the rows again
FEW_SHOT_SPLITS = "train", "validation"  # few-shot examples come from the first of these splits that exists


@dataclass(frozen=True)
class ExampleScore:
    example: int
    source: str  # file:line
    id: object  # the row's "id" field, or None
    # The results below are empty for a few-shot example, a row without text, or a row of another split.
    correct: bool | None = None
    correct_normalized: bool | None = None  # None for a continuation, as are `chosen` and `answer`
    logprobs: list[float] = field(default_factory=list)  # one for the continuation, or one for each choice
    chosen: int | None = None  # the index of the most likely choice, or None in a tie
    answer: int | None = None
    fields: dict[str, Any] = field(default_factory=dict)  # the input row's fields
    prediction: str | None = None  # the decoded answer to a prompt


@dataclass(frozen=True)
class TaskResult:
    """The result of `evaluate_task`. A metric that does not apply to the task is None."""

    examples: int
    accuracy: float
    accuracy_stderr: float | None
    accuracy_normalized: float | None  # multiple-choice accuracy, with log-probabilities divided by length
    perplexity: float | None  # over the rows that have a continuation; per example, not per token
    chance: float | None = None  # the expected accuracy of choosing at random
    files: dict[str, "TaskResult"] = field(default_factory=dict)  # each file's result, if there are several
    edit_distance: float | None = None  # the mean over prompt-completion examples, in characters
    token_error_rate: float | None = None  # their total token edits, divided by their total reference tokens


class _Example(NamedTuple):
    row: Record
    question: Question | None  # None for a row that is not scored
    encode: Encode = together
    shots: str = ""

    @property
    def prompt(self) -> str | None:
        """The whole prompt of a prompt-completion example."""
        is_pair = self.question and self.encode is Tokenizer.encode_pair
        return self.shots + self.question.pairs[0][0] if is_pair and self.question else None

    def spans(self, checkpoint: Checkpoint) -> list[Span]:
        """Return the sequences to score. There are none if the row is not scored, or is too long."""
        with contextlib.suppress(TooLong):
            if question := self.question:
                before = question.heading + self.shots
                return [span_of(checkpoint, self.row.place, before + x, y, self.encode) for x, y in question.pairs]
        return []

    def judge(self, number: int, scores: list[Score]) -> ExampleScore:
        row, question = self.row, self.question
        result = ExampleScore(number, f"{row.path}:{row.number}", row.fields.get("id"))
        if not (question and scores):
            return replace(result, correct=False if question else None, answer=question and question.answer)
        result = replace(result, logprobs=[score.logprob for score in scores], answer=(answer := question.answer))
        if answer is None:
            return replace(result, correct=scores[0].greedy)
        with np.errstate(divide="ignore"):  # a benchmark's choice may be empty
            chosen, normalized = (_best_choice(np.array(result.logprobs), by) for by in (1, question.lengths))
        return replace(result, correct=chosen == answer, correct_normalized=normalized == answer, chosen=chosen)


def _best_choice(logprobs: np.ndarray, lengths: Any) -> int | None:
    """Return the index of the best choice by logprob / length, or None in a tie.

    Equal log-probabilities are a tie too, so that length alone cannot decide between choices that the model scores the
    same.
    """
    values = logprobs / lengths
    best = int(values.argmax())
    is_tied = any(np.isclose(x, x[best], rtol=1e-6, atol=0).sum() > 1 for x in (logprobs, values))
    return None if is_tied else best


def is_task_file(source: str, reading: ReadOptions, *, or_text: bool = False) -> bool:
    """Return whether `source` is a task file, or a folder that has only task files.

    Prompt-completion examples and rows with a `text` field count as tasks only if `or_text` is set.
    """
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
        return False  # any error is reported when the file is read as text
    if "text" in row.fields:
        return or_text and layout is LAMBADA
    return layout is not CUSTOM or "continuation" in row.fields or "choices" in row.fields


def _files(data: Examples, reading: ReadOptions, name: str, find: Callable[..., Found]) -> dict[Path, Rows]:
    """Return a function for each file that reads its rows.

    `find` selects among the splits in a folder. For rows that are passed as Python objects, `name` takes the place of
    the file name in messages.
    """
    reject_table(data, 'Pass a list of rows, such as table.to_dict("records").')
    given: list[Any] = [data] if isinstance(data, str | os.PathLike) else list(data)
    if not all(isinstance(item, str | os.PathLike) for item in given):
        return {Path(name): python_rows(given, Path(name), columns(reading)).__iter__}
    found = find(as_paths(given), reading)
    return {file: partial(task_rows, file, reading) for file in chain(*found.values())}


def _questions(
    rows: Rows, order: Sequence[str], reading: ReadOptions, tokenizer: Tokenizer
) -> Callable[[], Iterator[_Example]]:
    """Return a function that yields an example for each row. The first row determines the layout of all the rows.

    If the rows are labeled with splits, only the first split in `order` that is present is used.
    """
    first, splits = next(rows(), None), {label_of_row(row.fields) for row in rows()}
    labels = choose_labels(first.path if first else "", splits, order)
    layout = None if not first or is_pair(first, reading) else layout_of(first)
    if first and layout and layout is not CUSTOM:
        log.info(f"{first.path} has the fields of {layout.name}, so that benchmark's prompt is used.")

    def example(row: Record) -> _Example:
        if (labels and label_of_row(row.fields) not in labels) or has_no_text(row, layout, reading):
            return _Example(row, None)
        if not layout:
            return _Example(row, pair(row, reading), Tokenizer.encode_pair)
        if layout is CUSTOM:
            question = CUSTOM.question(row)
            return _Example(row, question if tokenizer.separator else spaced(question, tokenizer.unspaced), apart)
        return _Example(row, layout.question(row))

    return lambda: map(example, rows())


def _shots(count: int, candidates: Iterable[_Example]) -> Callable[[_Example], _Example]:
    """Return a function that puts `count` few-shot examples before a question.

    They are the first of `candidates` that have the question's subject. A question that is one of its own few-shot
    examples is not scored.
    """
    first, met = [], Counter[str]()
    for question in filter(None, (x.question for x in candidates) if count else ()):
        met[question.heading] += 1
        if met[question.heading] <= count:
            first.append(question)

    @cache
    def shots_for(heading: str) -> list[str]:
        shots = [x.solved for x in first if not heading or x.heading in (heading, "")][:count]
        few = f"There are only {len(shots)} rows{heading and f' under {heading.strip()!r}'} for --shots {count}."
        require(len(shots) == count, f"{few} Lower it, or pass more rows with --shots-from.")
        return shots

    def with_shots(example: _Example) -> _Example:
        if not example.question:
            return example
        shots = shots_for(example.question.heading)
        if example.question.solved in shots:
            return example._replace(question=None)
        return example._replace(shots="".join(shot + "\n\n" for shot in shots))

    return with_shots


class _Tally(Counter):
    """Accumulates the results of a task. Only sums are stored, so that memory does not grow with the task."""

    def add(self, result: ExampleScore, answer: Answer | None) -> None:
        sums: dict[str, Any] = {"count": 1, "right": bool(result.correct)}
        if result.answer is not None:
            sums |= {"with_choices": 1, "normalized": bool(result.correct_normalized)}
            sums |= {"chance": 1 / (len(result.logprobs) or math.inf)}
        elif result.logprobs:
            sums |= {"continuations": 1, "nats": -result.logprobs[0]}
        if answer:
            sums |= {"answers": 1, "characters": answer.character_edits}
            sums |= {"edits": answer.token_edits, "tokens": answer.reference_tokens}
        self.update(sums)

    def result(self) -> TaskResult:
        def ratio(total: str, count: str) -> float | None:
            return self[total] / self[count] if self[count] else None

        count, accuracy = self["count"], self["right"] / self["count"]
        return TaskResult(
            examples=count,
            accuracy=accuracy,
            accuracy_stderr=math.sqrt(accuracy * (1 - accuracy) / (count - 1)) if count > 1 else None,
            accuracy_normalized=ratio("normalized", "with_choices"),
            perplexity=exp_per(self["nats"], self["continuations"]),
            chance=ratio("chance", "count") if self["with_choices"] else None,
            edit_distance=ratio("characters", "answers"),
            token_error_rate=ratio("edits", "tokens"),
        )


def evaluate_task(
    checkpoint: Checkpoint,
    data: Examples,
    *,
    limit: int | None = None,
    shots: int = 0,
    shots_from: Examples | None = None,
    text_field: str | int | None = None,
    prompt_field: Fields = None,
    encoding: str | None = None,
    beams: int | None = None,
    on_example: Callable[[ExampleScore], object] | None = None,
    every_row: bool = False,
    progress: Reporter | bool = quiet,
) -> TaskResult:
    """Evaluate a model on a task. `data` is a list of rows, or the paths of task files.

    `limit` scores only that many examples, from the start. `shots` puts that many solved examples before each question.
    They are the first rows with the same subject in `shots_from`, or else in the question's own file.

    Prompt-completion examples are grouped by prompt. They are answered by greedy decoding, or by beam search if `beams`
    is set.

    `on_example` is called with the result of each example that is counted. With `every_row`, it is called for every
    input row.
    """
    require_checkpoint(checkpoint)
    check_range("limit", limit, 1, 10**12)
    check_range("shots", shots, 0, 1000)
    check_range("beams", beams, 1, MAX_BEAMS)
    require(shots or shots_from is None, "--shots-from needs --shots N, the number of few-shot examples.")
    require(prompt_field or not text_field, "In a task, --text-field names the completion. Add --prompt-field.")
    reading = ReadOptions(text_field, prompt_field, encoding)
    total, by_file, unscored = _Tally(), defaultdict[str, _Tally](_Tally), 0
    with reporting(progress) as report:
        ask = partial(_questions, reading=reading, tokenizer=checkpoint.tokenizer)
        files = [ask(rows, SCORED) for rows in _files(data, reading, "rows", find_scored).values()]
        if shots_from is None:
            add_shots = [_shots(shots, file()) for file in files]
        else:
            candidates = [
                ask(rows, FEW_SHOT_SPLITS)
                for rows in _files(shots_from, reading, "shots_from", find_few_shot_files).values()
            ]
            add_shots = [_shots(shots, chain(*(file() for file in candidates)))] * len(files)

        def all_examples() -> Iterator[tuple[int, _Example]]:
            """Yield each example with the index of its file. The files are read again on each call."""
            return ((n, x) for n, file in enumerate(files) for x in map(add_shots[n], file()))

        def examples() -> Iterator[tuple[_Example, tuple, bool]]:
            """Yield each example, its file index and prompt, and whether it counts. A repeated prompt counts once."""
            asked, seen = 0, set()
            for number, example in all_examples():
                key = number, example.prompt and nfc(example.prompt)
                counts = bool(example.question) and (example.prompt is None or key not in seen)
                if asked == limit and key not in seen:
                    return
                yield example, key, counts
                asked += counts
                seen.update([key] * (example.prompt is not None))

        # This pass also finds any invalid row before decoding begins.
        prompts, lengths, too_long = {}, Counter[int](), 0
        for example, key, counts in examples():
            spans = example.spans(checkpoint)
            lengths.update(len(span.tokens) for span in spans)
            too_long += counts and not spans
            if counts and example.prompt is not None:
                prompts[key] = example.prompt, list[str]()
        require(prompts or not beams, "--beams applies only to prompt-completion examples. Remove it.")
        for number, example in all_examples() if prompts else ():
            if example.question and (found := prompts.get((number, example.prompt and nfc(example.prompt)))):
                found[1].append(example.question.pairs[0][1])
        if prompts:
            rows = [Document([x], prompt=prompt) for prompt, references in prompts.values() for x in references]
            checkpoint._seen.warn_if_trained_on(Corpus("these prompts", {"": lambda: rows}))
        answers = dict(zip(prompts, answer_prompts(checkpoint, list(prompts.values()), beams, report), strict=True))

        # Scoring runs ahead of this loop. Only the spans are buffered, because a row may have other, large fields.
        ahead, behind = tee(example.spans(checkpoint) for example, *_ in examples())
        scores = scores_of(checkpoint, chain.from_iterable(ahead), lengths, report)
        for number, ((example, key, counts), spans) in enumerate(zip(examples(), behind, strict=True)):
            result = example.judge(number, list(islice(scores, len(spans))))
            if answer := answers.get(key):
                result = replace(result, correct=answer.correct, prediction=answer.prediction)
            if counts:
                total.add(result, answer)
                by_file[str(example.row.path)].add(result, answer)
            unscored += not example.question
            if on_example and (counts or every_row):
                on_example(replace(result, fields=dict(example.row.given())))
        require(total, f"The task has no rows{' besides its few-shot examples' if shots else ''}. Add some.")
        if too_long:
            log.warning(f"{too_long:,} examples are too long for the model's context, and count as wrong.")
        if unscored:
            log.info(f"{unscored:,} rows are not scored: they are few-shot examples, empty, or in another split.")
    return replace(total.result(), files={name: x.result() for name, x in by_file.items() if len(files) > 1})
