"""Splitting the data into training and validation text: by its own splits, by --val-data, or else by a hold-out."""

import contextlib
import functools
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minillm.checkpoint import Checkpoint
from minillm.data import hold_out
from minillm.data.chunks import Units, among, chunk_corpus, only
from minillm.data.corpus import Corpus, joined, require_options_apply
from minillm.data.documents import Documents, file_documents
from minillm.data.files import ReadOptions
from minillm.data.hold_out import HOLD_OUT
from minillm.data.overlap import HeldOutIndex, fraction_shared
from minillm.data.seen import CHANCE_OVERLAP, NO_KEYS, Seen, file_keys
from minillm.data.splits import find_scored, find_splits, labels_of
from minillm.errors import UsageError, require
from minillm.storage import native
from minillm.system.progress import log
from minillm.training.config import TrainConfig
from minillm.training.data_defaults import DataKind

MAX_LEAK = 0.05  # the largest fraction of the validation text that a base model may have been trained on


class TrainValSplit(NamedTuple):
    train: Corpus
    val: Corpus
    seen: Seen  # the record of the text that the model will have seen after this run
    has_many_answers: bool = False  # see `Units`
    tail: int | None = None  # see legacy/splits.py


class Texts:
    """The data of a run. `text` excludes the held-out splits. `val` is the provided validation text, if any."""

    reading_class = ReadOptions

    def __init__(self, config: TrainConfig):
        reading = self.reading_class(config.text_field, config.prompt_field, config.encoding, config.lines)
        data, self.reading = _origin(config.data, reading)
        text, val, tests = _open_data(data, self.reading)
        self.name, self.order = _name_for_a_folder(config.data), list(text.sources | val.sources)
        given = config.val_data and _open_val_data(*_origin(config.val_data, reading))
        require_options_apply(reading, [*text.files, *(given or val).files])

        labels = set().union(*text.stats.splits.values())
        if held_out := labels - (trained := {None} | labels_of("train", labels, pooled=True)):
            log.info(f"Not training on the rows of {text.name} whose split is {', '.join(sorted(map(str, held_out)))}.")
            require(labels & trained, f"{text.name} holds only rows of held-out splits.")
            validating = labels_of("validation", labels, pooled=reading.pools_labels)
            tests.append(text.rows_of(*held_out - validating))
            parts = val.sources, text.rows_of(*validating).sources
            names = [name for name in self.order if any(name in part for part in parts)]
            val = Corpus(text.name, {name: joined([x[name] for x in parts if name in x]) for name in names})
            text = text.rows_of(*trained)
        self.text, self.val, self.is_given, self.kind = text, given or val, bool(given), DataKind.of(text)
        self.whole_examples = text.stats.has_loss_mask or self.kind.has_whole_lines  # see `HeldOutIndex`
        self.held_out_splits = [x for x in (tests if given else [*tests, val]) if x.sources]
        self.weights = dict.fromkeys(data if config.weights and isinstance(data, tuple) else (), 0.0)
        for name, weight in zip(self.weights and data, config.weights or (), strict=False):
            self.weights[name] += weight

    @functools.cached_property
    def usable(self) -> tuple[Corpus, dict[str, Units]]:
        """The text without anything that also occurs in the data's held-out splits, and the chunks of that text."""
        text, units = self.text, self.chunk_corpus(self.text)
        if self.held_out_splits:
            sources = self.without_overlap(text, units, self.held_out_splits, NO_KEYS)
            if sources != text.sources:
                text = Corpus(text.name, sources, text.files)
                units = self.chunk_corpus(text)
        return text, units

    def chunk_corpus(self, text: Corpus) -> dict[str, Units]:
        return chunk_corpus(text)

    def with_weight(self, text: Corpus) -> Corpus:
        """Return the text without the sources that have a weight of 0. Those are used only for validation."""
        sources = {name: x for name, x in text.sources.items() if self.weights.get(name, 1)}
        return text if sources == text.sources else Corpus(text.name, sources, text.files)

    def split(self, most: int | None, base: Checkpoint | None, is_drafting: bool = False) -> TrainValSplit:
        """Split the text, holding out at most `most` characters. `base` is the model that is being fine-tuned.

        With `is_drafting`, only new heads are trained. They have seen no text, so any text can be used to validate
        them.
        """
        seen, (text, units) = base._seen if base else Seen(), self.usable
        known = Seen() if is_drafting else seen
        sources = self.needing_validation()
        self.check(sources, known)
        held = hold_out.choose([*sources.values()], most or HOLD_OUT, known) if sources else NO_KEYS
        if not (len(held) or self.val.sources):
            require(
                not known.fraction_trained(units.values()),
                f"--init's model was trained on all of {text.name} that could be held out. Give --val-data.",
            )
            raise UsageError(f"{text.name} is too small or too repetitive to hold out a tenth of it. Give --val-data.")
        return self._split_by_keys(held, seen, known)

    def split_as(self, checkpoint: Path) -> TrainValSplit:
        """Recreate a run's split from its own checkpoint. This is used when the --init model cannot be loaded."""
        seen, keys = native.read_seen(checkpoint), hold_out.keys_of(self.usable[1].values())
        return self._split_by_keys(keys[among(keys, seen.held_out)], seen, Seen())

    def needing_validation(self) -> dict[str, Units]:
        """Return the sources that have no validation split. In `train.txt val.txt`, val.txt is train.txt's split."""
        units = self.usable[1]
        has_one = self.is_given or self.val.sources.keys() - units.keys()
        return {name: x for name, x in units.items() if not (has_one or name in self.val.sources)}

    def check(self, sources: dict[str, Units], seen: Seen) -> None:
        """Warn or raise an error if the validation text could overlap this run's or an earlier run's training text."""
        text, units = self.usable
        if self.val.sources:
            seen.warn_if_trained_on(self.val, "--init's model")
        fraction = self.is_given and fraction_shared(self.val, self.with_weight(text), units, self.whole_examples)
        if fraction >= 0.005:
            log.warning(f"{fraction:.0%} of --val-data also occurs in the training data, so its scores are too good.")
        if not (sources and len(seen.trained)):
            return
        cause = "read with different options, so training text could leak into validation. Give --val-data."
        for file, key in zip(text.files, file_keys(text.files), strict=True):
            if key in seen.files:
                own = Units.of(Corpus("", {"": file_documents(file, self.reading)}).documents)
                is_known = seen.was_trained_on(own) | among(own.keys, seen.held_out)
                require(is_known.mean() > 0.5, f"--init's model was trained on {file}, {cause}")
        for name, own in sources.items():
            unexplained = seen.fraction_in_another_form(text.sources[name], [own])
            require(unexplained <= CHANCE_OVERLAP, f"--init's model was trained on text of {name}, {cause}")

    def without_overlap(
        self, text: Corpus, units: dict[str, Units], held_out: list[Corpus], held_keys: np.ndarray
    ) -> dict[str, Documents]:
        """Return the sources without the chunks that have `held_keys`, and without text that is also in `held_out`."""
        index, sources, removed, total = HeldOutIndex(held_out, self.whole_examples), dict(text.sources), 0, 0
        for name, own in units.items():
            sizes, unit, is_shared = index.find_in(text.sources[name], own)
            is_training = ~among(own.keys, held_keys)[unit]
            removed, total = removed + int(sizes[is_training & is_shared].sum()), total + int(sizes[is_training].sum())
            if not (kept := is_training & ~is_shared).all():
                sources[name] = only(sources[name], sizes, unit.searchsorted(own.firsts), kept)
        amount = f"{100 * removed / max(1, total):.3g}% of the training text ({removed:,} characters)"
        require(
            2 * removed <= total,
            f"{amount} also occurs in the held-out text, which leaves too little. If each line is an example, add "
            "--lines. Otherwise remove the repeats, or give only training files to --data and others to --val-data.",
        )
        if removed:
            log.info(f"Left out {amount}, because those lines or examples also occur in the held-out text.")
        return sources

    def _split_by_keys(self, held: np.ndarray, seen: Seen, known: Seen) -> TrainValSplit:
        """Hold out the chunks whose keys are in `held`. Raise an error if they are a copy of text in `known`."""
        text, units = self.usable
        own = {name: only(text.sources[name], x.sizes, x.firsts, among(x.keys, held)) for name, x in units.items()}
        held_out = Corpus(f"the held-out part of {text.name}", own if len(held) else {})
        copied = known.fraction_copied(held_out)
        cause = f"--init's model was trained on about {copied:.0%} of {held_out.name}, perhaps with other line breaks."
        require(copied <= MAX_LEAK, f"{cause} Give --val-data.")

        names = self.with_weight(text).sources
        files = [x for x in text.files if any(x.is_relative_to(Path(name).expanduser()) for name in names)]
        seen = seen.after(map(units.__getitem__, names), held, files)
        train, val = text, self.val
        if len(held):
            kept = self.without_overlap(text, units, [held_out], held)
            train = Corpus(f"the training part of {text.name}", kept, text.files)
            parts = self.val.sources, held_out.sources
            sources = {name: joined([x[name] for x in parts if name in x]) for name in self.order}
            val = Corpus(held_out.name, sources, text.files)
        if not self.whole_examples:
            seen = seen.with_windows(self.with_weight(train), held_out)
        return TrainValSplit(train, val, seen, any(x.has_many_answers for x in units.values()))


def _origin(data: Any, reading: ReadOptions) -> tuple[Any, ReadOptions]:
    """Return the paths and read options behind `data`.

    A corpus that came from files is opened again, because training reads different splits from evaluation.
    """
    if isinstance(data, Corpus) and data.origin:
        return data.origin[0], type(reading)(**vars(data.origin[1]))
    return data, reading


def _open_data(data: Any, reading: ReadOptions) -> tuple[Corpus, Corpus, list[Corpus]]:
    """Return the training split, the validation split, and a corpus for each file of the test split."""
    if data is None:
        log.info("There is no --data, so the text is Python's help topics.")
        data = Corpus.embedded()
    if isinstance(data, Corpus):
        return data, Corpus("", {}), []
    train, val, test = find_splits(data, reading)
    tests = []
    for file in sorted(set().union(*test.values())):
        with contextlib.suppress(UsageError):  # skip unreadable files, such as those with withheld answers
            corpus = Corpus.from_found({str(file): [file]}, reading)
            tests += [corpus] if corpus.stats else []
    text, validation = Corpus.from_found(train, reading), Corpus.from_found(val, reading)
    validation.name = f"the validation split of {validation.name}"
    return text, validation, tests


def _open_val_data(data: Any, reading: ReadOptions) -> Corpus:
    if isinstance(data, Corpus):
        return data.scored(["validation"])
    return Corpus.from_found(find_scored(data, reading, ["validation"]), reading).scored(["validation"])


def _name_for_a_folder(data: Any) -> str:
    if not isinstance(data, tuple):
        return "corpus" if data else "pydoc"
    name = Path(data[0]).resolve().stem
    return name.replace(":", "-") if os.name == "nt" else name  # as in wikitext-2:train
