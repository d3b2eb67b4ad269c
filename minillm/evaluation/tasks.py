"""Continuations and multiple choice, by lm-evaluation-harness's rules, so that figures stand beside published ones."""

import contextlib
import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minillm.checkpoint import Checkpoint, require_checkpoint
from minillm.data.corpus import Corpus
from minillm.data.documents import Document
from minillm.data.files import Fields, ReadOptions
from minillm.data.rows import Record, python_rows
from minillm.data.splits import SCORED, Found, choose_labels, find_few_shot_files, find_scored, label_of_row
from minillm.errors import UsageError, check_range, refuse_a_table, require
from minillm.evaluation.answers import Answer, answer_prompts
from minillm.evaluation.benchmarks import (
    LAMBADA,
    OWN,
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
from minillm.evaluation.packing import Span
from minillm.evaluation.spans import score_spans
from minillm.generation.options import MAX_BEAMS
from minillm.system.disk import Paths, as_paths
from minillm.system.progress import Progress, Reporter, log, quiet, reporting
from minillm.tokenization.symbols import nfc
from minillm.tokenization.tokenizer import Tokenizer

Examples = Paths | Iterable[Mapping[str, Any]]
Rows = Callable[[], Iterator[Record]]  # each call reads them anew
TAUGHT = "train", "validation"  # shots are rows of the first of these splits that there is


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
    correct: bool | None = None  # this and all below are empty for a shot, or a row with no text or of another split
    correct_normalized: bool | None = None  # None for a continuation, as are the last two
    logprobs: list[float] = field(default_factory=list)  # of the continuation, or of each choice
    chosen: int | None = None  # None in a tie
    answer: int | None = None
    fields: dict[str, Any] = field(default_factory=dict)  # of its row
    prediction: str | None = None  # the decoded answer to a prompt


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
    edit_distance: float | None = None  # of prompt-completion examples: the mean, in characters
    token_error_rate: float | None = None  # their total edits divided by their total reference tokens


Encode = Callable[[Tokenizer, str, str], tuple[list[int], Any]]  # a context and its continuation


def together(tokenizer: Tokenizer, context: str, continuation: str) -> tuple[list[int], list[int]]:
    """The harness's way: encode both as one text, and split where the context's own tokens would end.

    A word's token includes the space before it, so white space at the context's end moves to the continuation.
    """
    before = context.rstrip()
    return tokenizer.encode_prompt(before), tokenizer.encode(context + continuation)[len(tokenizer.encode(before)) :]


def apart(tokenizer: Tokenizer, context: str, continuation: str) -> tuple[list[int], np.ndarray]:
    """Ours, which loses nothing where the two meet inside a word."""
    before = context.rstrip()
    after = tokenizer.encode_array(context[len(before) :] + continuation, before)
    is_started = not before and tokenizer.has_start(after) and len(after) > 1
    return tokenizer.encode_prompt(before), after[1:] if is_started else after


class TooLong(UsageError):
    """An example cannot be scored within the context. In a task, it counts as wrong."""


def _span(checkpoint: Checkpoint, place: str, context: str, continuation: str, encode: Encode) -> Span:
    room = checkpoint.model.config.context
    try:
        before, after = encode(checkpoint.tokenizer, context, continuation)
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None
    has_an_end = encode is Tokenizer.encode_pair
    require(continuation or has_an_end, f"{place}: the continuation is empty, so there is nothing to score.")
    require(len(after), f"{place}: the continuation merges into the context's last token. Part them between words.")
    if (len(before) * has_an_end or 1) + len(after) > room + 1:
        raise TooLong(f"{place}: a continuation has {len(after):,} tokens, and the model's context is {room:,}.")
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
    unknown = checkpoint.tokenizer.unknown  # decoding it would not give the text
    unspelt = repeat(False) if unknown is None else (unknown in tokens[-targets:] for tokens, targets in spans())
    for (logprobs, greedy), is_unspelt in zip(scored, unspelt, strict=False):
        yield Score(float(logprobs.sum(dtype=np.float64)), len(logprobs), greedy and not is_unspelt)


def score(
    checkpoint: Checkpoint, pairs: Iterable[tuple[str, str]], *, progress: Reporter | bool = quiet
) -> list[Score]:
    """How likely each continuation is after its context. No space is added, and the two are encoded apart."""
    return score_pairs(checkpoint, pairs, apart, progress)


def score_pairs(checkpoint: Checkpoint, pairs: Iterable, encode: Encode, progress: Reporter | bool) -> list[Score]:
    require_checkpoint(checkpoint)
    refuse_a_table(pairs, 'Give zip(table["context"], table["continuation"]).')
    spans = []
    for number, texts in enumerate(pairs, 1):
        match texts:
            case str(context), str(continuation):
                spans.append(_span(checkpoint, f"Pair {number}", context, continuation, encode))
            case _:
                raise UsageError(f"Pair {number} is not two strings. Give [(context, continuation), ...].")
    with reporting(progress) as report:
        return list(_scores(checkpoint, spans.__iter__, report))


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
                return [_span(checkpoint, self.row.place, before + x, y, self.encode) for x, y in question.pairs]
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
            chosen, normalized = (_winner(np.array(result.logprobs), by) for by in (1, question.lengths))
        return replace(result, correct=chosen == answer, correct_normalized=normalized == answer, chosen=chosen)


def _winner(logprobs: np.ndarray, lengths: Any) -> int | None:
    """None in a tie. If the model cannot tell a choice from another, its length does not make it the winner."""
    values = logprobs / lengths
    best = int(values.argmax())
    is_tied = any(np.isclose(x, x[best], rtol=1e-6, atol=0).sum() > 1 for x in (logprobs, values))
    return None if is_tied else best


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


def _files(data: Examples, reading: ReadOptions, name: str, find: Callable[..., Found]) -> dict[Path, Rows]:
    """`find` chooses among a folder's splits. `name` is what messages call rows that come from no file."""
    refuse_a_table(data, 'Give a list of rows, such as table.to_dict("records").')
    given: list[Any] = [data] if isinstance(data, str | os.PathLike) else list(data)
    if not all(isinstance(item, str | os.PathLike) for item in given):
        return {Path(name): python_rows(given, Path(name), columns(reading)).__iter__}
    found = find(as_paths(given), reading)
    return {file: partial(task_rows, file, reading) for file in chain(*found.values())}


def _questions(
    rows: Rows, order: Sequence[str], reading: ReadOptions, tokenizer: Tokenizer
) -> Callable[[], Iterator[_Example]]:
    """The first row tells the layout of all. Of rows that name their splits, those of the first in `order` count."""
    first, splits = next(rows(), None), {label_of_row(row.fields) for row in rows()}
    labels = choose_labels(first.path if first else "", splits, order)
    layout = None if not first or is_pair(first, reading) else layout_of(first)
    if first and layout and layout is not OWN:
        log.info(f"{first.path} has the fields of {layout.name}, and gets that benchmark's prompt.")

    def example(row: Record) -> _Example:
        if (labels and label_of_row(row.fields) not in labels) or has_no_text(row, layout, reading):
            return _Example(row, None)
        if not layout:
            return _Example(row, pair(row, reading), Tokenizer.encode_pair)
        if layout is OWN:
            question = OWN.question(row)
            return _Example(row, question if tokenizer.separator else spaced(question, tokenizer.unspaced), apart)
        return _Example(row, layout.question(row))

    return lambda: map(example, rows())


def _shots(count: int, teachers: Iterable[_Example]) -> Callable[[_Example], _Example]:
    """Puts the first `count` teachers of its own subject before an example. One that is among them is not scored."""
    first, met = [], Counter[str]()
    for question in filter(None, (teacher.question for teacher in teachers) if count else ()):
        met[question.heading] += 1
        if met[question.heading] <= count:
            first.append(question)

    @cache
    def solved_under(heading: str) -> list[str]:
        shots = [x.solved for x in first if not heading or x.heading in (heading, "")][:count]
        few = f"There are only {len(shots)} rows{heading and f' under {heading.strip()!r}'} for --shots {count}."
        require(len(shots) == count, f"{few} Lower it, or give --shots-from more.")
        return shots

    def with_shots(example: _Example) -> _Example:
        if not example.question:
            return example
        shots = solved_under(example.question.heading)
        if example.question.solved in shots:
            return example._replace(question=None)
        return example._replace(shots="".join(shot + "\n\n" for shot in shots))

    return with_shots


class _Tally(Counter):
    """Only sums are kept, so that memory does not grow with the task."""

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
    """`data` is rows, or the files that hold them. `limit` scores only the first so many.

    Before each question stand `shots` solved ones: the first of its subject in `shots_from`, or in its own file.
    Prompt-completion examples are grouped by prompt, and answered by greedy decoding or with `beams`.
    `on_example` gets each row that is counted or, with `every_row`, every input row.
    """
    require_checkpoint(checkpoint)
    check_range("limit", limit, 1, 10**12)
    check_range("shots", shots, 0, 1000)
    check_range("beams", beams, 1, MAX_BEAMS)
    require(shots or shots_from is None, "--shots-from needs --shots N: how many of its rows to show.")
    require(prompt_field or not text_field, "--text-field names the completion of a pair. Add --prompt-field.")
    reading = ReadOptions(text_field, prompt_field, encoding)
    total, by_file, unscored = _Tally(), defaultdict[str, _Tally](_Tally), 0
    with reporting(progress) as report:
        ask = partial(_questions, reading=reading, tokenizer=checkpoint.tokenizer)
        files = [ask(rows, SCORED) for rows in _files(data, reading, "rows", find_scored).values()]
        if shots_from is None:
            taught = [_shots(shots, file()) for file in files]
        else:
            teachers = [
                ask(rows, TAUGHT) for rows in _files(shots_from, reading, "shots_from", find_few_shot_files).values()
            ]
            taught = [_shots(shots, chain(*(file() for file in teachers)))] * len(files)

        def all_examples() -> Iterator[tuple[int, _Example]]:
            """The files are read again for each pass. The number says which file an example is in."""
            return ((n, x) for n, file in enumerate(files) for x in map(taught[n], file()))

        def examples() -> Iterator[tuple[_Example, tuple, bool]]:
            """Yield each row with its file and prompt, and whether it counts. A repeated prompt does not."""
            asked, seen = 0, set()
            for number, example in all_examples():
                key = number, example.prompt and nfc(example.prompt)
                counts = bool(example.question) and (example.prompt is None or key not in seen)
                if asked == limit and key not in seen:
                    return
                yield example, key, counts
                asked += counts
                seen.update([key] * (example.prompt is not None))

        # This pass also finds any bad row before decoding begins.
        prompts, too_long = {}, 0
        for example, key, counts in examples():
            too_long += not example.spans(checkpoint) and counts
            if counts and example.prompt is not None:
                prompts[key] = example.prompt, list[str]()
        require(prompts or not beams, "--beams applies only to prompt-completion examples. Drop it.")
        for number, example in all_examples() if prompts else ():
            if example.question and (found := prompts.get((number, example.prompt and nfc(example.prompt)))):
                found[1].append(example.question.pairs[0][1])
        if prompts:
            rows = [Document([x], prompt=prompt) for prompt, references in prompts.values() for x in references]
            checkpoint._seen.warn_if_trained_on(Corpus("these prompts", {"": lambda: rows}))
        answers = dict(zip(prompts, answer_prompts(checkpoint, list(prompts.values()), beams, report), strict=True))

        scores = _scores(checkpoint, lambda: (span for x, *_ in examples() for span in x.spans(checkpoint)), report)
        for number, (example, key, counts) in enumerate(examples()):
            result = example.judge(number, list(islice(scores, len(example.spans(checkpoint)))))
            if answer := answers.get(key):
                result = replace(result, correct=answer.correct, prediction=answer.prediction)
            if counts:
                total.add(result, answer)
                by_file[str(example.row.path)].add(result, answer)
            unscored += not example.question
            if on_example and (counts or every_row):
                on_example(replace(result, fields=dict(example.row.given())))
        require(total, f"The task has no rows{' beyond its shots' if shots else ''}. Give some.")
        if too_long:
            log.warning(f"{too_long:,} examples are too long for the model's context, and count as wrong.")
        if unscored:
            log.info(f"{unscored:,} rows are not scored, since they are shots, hold no text or are of another split.")
    return replace(total.result(), files={name: x.result() for name, x in by_file.items() if len(files) > 1})
