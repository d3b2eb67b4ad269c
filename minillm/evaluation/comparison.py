"""Comparing several models: their settings, their ranking, and whether the differences are larger than the noise."""

import functools
import math
import os
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from minillm.data.corpus import Corpus
from minillm.data.files import Fields, ReadOptions
from minillm.data.store import TokenStore
from minillm.errors import flag, require
from minillm.evaluation.breakdown import Breakdown
from minillm.evaluation.noise import Difference, Estimate, difference
from minillm.evaluation.parameter_count import count_parameters
from minillm.evaluation.perplexity import Evaluation, SlidingWindow, evaluate
from minillm.evaluation.tasks import ExampleScore, TaskResult, evaluate_task, is_task_file
from minillm.experiments.model_class import require_model_class
from minillm.experiments.same_code import ACROSS_VERSIONS, same_code, version_changes
from minillm.legacy import migrate
from minillm.model import GPT
from minillm.storage import loading, native, runs
from minillm.system.disk import Paths, Place, as_paths
from minillm.system.progress import Reporter, log, quiet, reporting

NOISES = {"text": "data variance only", "seeds": "seed variance only"}
NOISES["both"] = "both data and seed variance"


@dataclass(frozen=True)
class Entry:
    model: str
    settings: dict[str, Any]  # only the settings in which the models differ
    parameters: int
    step: int
    tokens_trained: int | None
    flops: float | None  # the training compute, up to `step`
    result: Evaluation | None
    task: TaskResult | None = None
    difference: Difference | None = None  # relative to the best model, if both were scored on the same data


@dataclass(frozen=True)
class Group:
    """Runs that differ only in their seed."""

    models: list[str]
    mean: float  # the mean of the ranking metric
    spread: float | None  # the standard deviation of the ranking metric
    difference: Difference | None  # relative to the best group


@dataclass(frozen=True)
class Comparison:
    models: list[Entry]  # best first
    ranked_by: str | None  # the ranking metric: the name of a field of `Entry.result` or `Entry.task`
    reason: str
    groups: list[Group] = field(default_factory=list)  # best first; empty unless some runs differ only in their seed


@dataclass
class _Measured:
    entry: Entry
    tokenizer: object
    units: np.ndarray | None  # the nats, targets and bytes of each block of the text; see `Breakdown.finish`
    correct: np.ndarray | None  # whether each example of the task was answered correctly
    training: dict[str, Any]  # the "training" section of the checkpoint's header
    samples: bool  # whether the run's validation scored the end token of each document
    steps_taken: int  # the run's latest step; `entry.step` may be an earlier step with a better loss

    def figure(self, name: str) -> Estimate:
        seed = self.entry.settings.get("seed")
        if name == "accuracy":
            assert self.correct is not None
            return Estimate(float(self.correct.mean()), np.array([self.correct, np.ones(len(self.correct))]), seed)
        value = getattr(self.entry.result, name)
        if self.units is None:
            return Estimate(value, None, seed)
        nats, tokens, size = self.units
        return Estimate(value, np.array([nats, tokens] if name == "loss" else [nats / math.log(2), size]), seed)


def compare(
    models: Sequence[Place],
    data: Corpus | Paths | None = None,
    *,
    checkpoints: bool = False,
    model: type[GPT] | Sequence[type[GPT]] = GPT,
    limit: int | None = None,
    shots: int | None = None,
    shots_from: Place | None = None,
    text_field: str | int | None = None,
    prompt_field: Fields = None,
    encoding: str | None = None,
    lines: bool = False,
    plain: bool = False,
    allow_changed_code: bool = False,
    progress: Reporter | bool = quiet,
) -> Comparison:
    """Compare models on the same text or task files. Without `data`, compare finished runs' final validation results.

    With `checkpoints=True`, every saved checkpoint of each run is scored. `model` is a custom model class, or a list
    with one class for each model.
    """
    options: dict[str, Any] = dict(limit=limit, shots=shots, shots_from=shots_from)
    task_options = {name: value for name, value in options.items() if value is not None}
    opening = dict(plain=plain, allow_changed_code=allow_changed_code)
    reading = ReadOptions(text_field, prompt_field, encoding, lines)
    for option, is_set in vars(reading).items():
        require(not is_set or (data and not isinstance(data, Corpus)), f"{flag(option)} needs files in --data.")
    listed = isinstance(models, str | os.PathLike) or all(isinstance(x, str | os.PathLike) for x in list(models)[:1])
    require(listed, "compare takes folders or Hugging Face model names. Write a Checkpoint to a folder with save().")
    names = as_paths(models)
    require(names, "Give at least one model to compare.")
    classes = list(model) if isinstance(model, Sequence) else [model] * len(names)
    require(
        len(classes) == len(names), f"model= lists {len(classes)} classes for {len(names)} models. Give one for each."
    )
    for each in classes:
        require_model_class(each)
    corpus, tasks = (data, []) if isinstance(data, Corpus) else _text_and_tasks(data, reading, bool(task_options))
    corpus = corpus and corpus.scored()
    require(corpus or tasks or not checkpoints, "--checkpoints needs --data to evaluate the checkpoints on.")
    for option, is_set in opening.items():
        require(corpus or tasks or not is_set, f"{flag(option)} needs --data: without it, no model is run.")
    for option in task_options:
        require(tasks, f"{flag(option)} applies to tasks, but --data has no task file.")
    with reporting(progress) as report:
        task = functools.partial(evaluate_task, data=tasks, encoding=encoding, progress=report, **task_options)
        # All models are scored the same way. End tokens count only if every model was trained on rows or lines.
        ends = bool(corpus) and all(loading.tokenizer_of(name).samples for name in names)
        rows = [
            _measure(source, each, opening, corpus, ends, task if tasks else None, report)
            for name, each in zip(names, classes, strict=True)
            for source in (_kept_checkpoints(name) if checkpoints else [name])
        ]
    _label_code_variants(rows)

    scored = all(row.entry.result for row in rows)
    if not (corpus or tasks) and not (scored and len(set(map(_validation_setup, rows))) == 1):
        cause = "the runs were validated differently" if scored else "only a finished run has a validation result"
        reason = f"Not ranked: {cause}. Add --data, to score all the models on the same text."
        return Comparison(_with_differing_settings([row.entry for row in rows]), None, reason)
    ranked_by, reason = "loss", "Ranked by loss (the same order as perplexity): the models share a tokenizer."
    if not scored:
        ranked_by, reason = "accuracy", "Ranked by accuracy."
    elif len({row.tokenizer for row in rows}) > 1:
        ranked_by = "bits_per_byte"
        reason = "Ranked by bits per byte: perplexity is per token, and the models have different tokenizers."
        if lossy_models := [row.entry.model for row in rows if getattr(row.entry.result, ranked_by) is None]:
            cause = f"the tokenizers differ, and the text has unknown tokens for {lossy_models[0]}"
            if not tasks:
                entries = _with_differing_settings([row.entry for row in rows])
                return Comparison(entries, None, f"Not ranked: {cause}. Use a task, or other text.")
            ranked_by, reason = "accuracy", f"Ranked by accuracy: {cause}."
    return _ranked(rows, ranked_by, reason)


def _validation_setup(row: _Measured) -> object:
    return row.entry.settings["val_data"], row.samples


def _text_and_tasks(data: Paths | None, reading: ReadOptions, wants_a_task: bool) -> tuple[Corpus | None, list[str]]:
    files = as_paths(() if data is None else data)
    require(files or data is None, "data= names no file. If you used a glob pattern, it matched nothing.")
    tasks = [file for file in files if is_task_file(file, reading)]
    if wants_a_task and not tasks:  # LAMBADA and prompt-completion files are otherwise read as text
        tasks = [file for file in files if is_task_file(file, reading, or_text=True)]
    texts = [file for file in files if file not in tasks]
    for name in "prompt_field", "lines":
        require(texts or not getattr(reading, name), f"{flag(name)} applies only to text in compare, not to tasks.")
    return Corpus.from_files(texts, **vars(reading)) if texts else None, tasks


def _kept_checkpoints(name: str) -> list[str]:
    steps = runs.saved_steps(Path(name).expanduser())
    return [str(runs.step_folder(Path(name), step)) for step in reversed(steps)] or [name]


def _measure(
    name: str,
    model_class: type[GPT],
    opening: dict,
    corpus: Corpus | None,
    ends: bool,
    run_task: Callable | None,
    progress: Reporter,
) -> _Measured:
    path = Path(name).expanduser()
    stored = {} if corpus or run_task else runs.read_result(path)
    folder = runs.step_folder(path, stored["step"]) if stored else loading.locate(name)
    header = runs.read_header(folder) if folder else {}
    units, correct, task = None, None, None
    if stored and folder:  # the results are stored, so there is no need to load the model
        config, tokenizer = native.config_of(header), native.read_tokenizer(folder)
        parameters, result = stored["parameters"], Evaluation.from_json(stored["validation"])
    else:
        checkpoint = loading.load(folder or name, model=loading.class_for(name, model_class), **opening)
        config, tokenizer = checkpoint.model.config, checkpoint.tokenizer
        parameters, result = count_parameters(checkpoint.model).total, None
        if run_task:
            examples: list[ExampleScore] = []
            task = run_task(checkpoint, on_example=examples.append)
            correct = np.array([example.correct for example in examples], float)
        if corpus:
            checkpoint._seen.warn_if_trained_on(corpus, name)
            with TokenStore.temporary(corpus, tokenizer, progress, ends) as store:
                breakdown = Breakdown(corpus, store)
                result = evaluate(checkpoint.model, store, SlidingWindow.choose(config), breakdown, progress)
                units = breakdown.units

    settings = native.settings_of(header) if header else native.model_settings(native.stored_config(config))
    step, has_metrics = header.get("step", 0), folder and (folder.parent / runs.METRICS).is_file()
    flops = runs.progress_along(folder.parent, "flops").get(step) if folder and has_metrics else None
    entry = Entry(name, settings, parameters, step, header.get("tokens_trained"), flops, result, task)
    steps_taken = max([step, *runs.saved_steps(path)])
    return _Measured(
        entry, tokenizer.identity, units, correct, header.get("training") or {}, tokenizer.samples, steps_taken
    )


def _settings_without_seed(row: _Measured) -> str:
    return repr(sorted((name, value) for name, value in row.entry.settings.items() if name != "seed"))


def _label_code_variants(rows: list[_Measured]) -> None:
    """Add a "code" setting that distinguishes runs with equal settings but different code.

    Examples are runs with two different lambdas for the loss, or with a model class before and after an edit.
    """

    def is_same(a: dict, b: dict) -> bool:
        return not (a and b) or (same_code(a["program"], b["program"]) and migrate.same_old_code(a, b))

    variants: defaultdict[str, list[list[dict]]] = defaultdict(list)  # each variant lists its runs' `training`
    for row in rows:
        known = variants[_settings_without_seed(row)]
        variant = next((x for x in known if all(is_same(other, row.training) for other in x)), None)
        if variant is None:
            known.append(variant := [])
        elif row.training and (changes := version_changes(variant[0]["program"], row.training["program"])):
            log.info(
                f"{row.entry.model} is grouped with a run from other software versions ({changes}). {ACROSS_VERSIONS}"
            )
        variant.append(row.training)
        row.entry.settings["code"] = f"variant {known.index(variant) + 1}"


def _with_differing_settings(entries: list[Entry]) -> list[Entry]:
    names = dict.fromkeys(name for entry in entries for name in entry.settings)
    differing = [name for name in names if len({str(entry.settings.get(name)) for entry in entries}) > 1]
    return [replace(entry, settings={name: entry.settings.get(name) for name in differing}) for entry in entries]


def _by_seed(rows: list[_Measured]) -> list[list[_Measured]]:
    """Group the runs that differ only in their seed. A run that is listed twice counts once."""
    groups: dict[object, dict[object, _Measured]] = {}
    for row in rows:
        seed = row.entry.settings.get("seed")
        key = row.entry.model if seed is None else (row.steps_taken, _settings_without_seed(row))
        groups.setdefault(key, {}).setdefault(seed, row)
    return [list(group.values()) for group in groups.values()]


def _ranked(rows: list[_Measured], ranked_by: str, reason: str) -> Comparison:
    def figures(group: list[_Measured]) -> list[Estimate]:
        return [row.figure(ranked_by) for row in group]

    def sort_key(group: list[_Measured]) -> float:
        return statistics.mean(figure.value for figure in figures(group)) * (-1 if ranked_by == "accuracy" else 1)

    rows = sorted(rows, key=lambda row: sort_key([row]))
    entries = [rows[0].entry]
    entries += [replace(row.entry, difference=difference(figures([row]), figures(rows[:1]))) for row in rows[1:]]
    members, groups = sorted(_by_seed(rows), key=sort_key), []
    for group in members:
        values = [figure.value for figure in figures(group)]
        spread = statistics.stdev(values) if values[1:] else None
        behind = None if group is members[0] else difference(figures(group), figures(members[0]))
        groups.append(Group([row.entry.model for row in group], statistics.mean(values), spread, behind))

    names = [f"{x.models[0]} (the mean of {len(x.models)} seeds)" if x.models[1:] else x.models[0] for x in groups]
    measured = {name: group.difference for name, group in zip(names, groups, strict=True) if group.difference}
    for within, verdict in (True, "is within the noise"), (False, "is larger than the noise"):
        if trailing := [name for name, behind in measured.items() if behind.within_noise == within]:
            reason += f" The lead of {names[0]} over {', '.join(trailing)} {verdict}."
    if measured:
        noises = dict.fromkeys(NOISES[behind.noise] for behind in measured.values())
        reason += f" The confidence intervals cover {' for some models, and for others '.join(noises)}."
    elif groups[1:]:
        reason += " The noise could not be estimated. Use more --data, or several seeds of each model."
    elif others := groups[0].models[1:]:
        lead = f"The lead of {groups[0].models[0]} over {', '.join(others)}"
        reason += f" {lead} is within the noise: they differ only in their seed, so the gap is seed variance."
    seeded = any(group.spread is not None for group in groups)
    return Comparison(_with_differing_settings(entries), ranked_by, reason, groups if seeded else [])
