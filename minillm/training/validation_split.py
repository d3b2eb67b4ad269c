"""What a run trains on and what it validates on: a data set's own splits, --val-data, or else a hold-out."""

import contextlib
import functools
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minillm.checkpoint import Checkpoint
from minillm.data import hold_out
from minillm.data.chunks import BLANK, Units, among, distinct, only, survey
from minillm.data.corpus import Corpus, joined, require_options_apply
from minillm.data.files import ReadOptions
from minillm.data.hold_out import HOLD_OUT, NO_KEYS, Seen
from minillm.data.splits import find_scored, find_splits
from minillm.errors import UsageError, require
from minillm.legacy.tail import split_off_the_tail
from minillm.storage import native, runs
from minillm.system.progress import log
from minillm.training.config import TrainConfig


class TrainValSplit(NamedTuple):
    train: Corpus
    val: Corpus
    seen: Seen  # once the run has trained
    tail: int | None = None  # the most characters that it holds out from the text's end, if it began that way


class Texts:
    """`text` is free of every held-out split. `val` is the validation text that came with it, if any did."""

    def __init__(self, config: TrainConfig):
        reading = ReadOptions(config.text_field, config.prompt_field, config.encoding, config.lines)
        text, val, tests = _open_data(config.data, reading)
        self.name, self.order = _name_for_a_folder(config.data), list(text.sources | val.sources)
        given = config.val_data and _open_val_data(config.val_data, reading)
        require_options_apply(reading, [*text.files, *(given or val).files])

        if (splits := set().union(*text.stats.splits.values())) - {None, "train"}:
            log.info(f"Not training on the rows of {text.name} whose split is validation or test.")
            require(splits & {None, "train"}, f"{text.name} holds only rows of held-out splits.")
            tests.append(text.rows_of("test"))
            parts = val.sources, text.rows_of("validation").sources
            names = [name for name in self.order if any(name in part for part in parts)]
            val = Corpus(text.name, {name: joined([x[name] for x in parts if name in x]) for name in names})
            text = text.rows_of(None, "train")
        self.text, self.units = _without(text, [*tests, val] if not given else tests)
        self.val, self.is_given = given or val, bool(given)
        if given:
            _warn_of_overlap(self.units, given)
        self.with_a_tail = functools.cache(self._with_a_tail)

    def split(self, most: int | None, base: Checkpoint | None, is_drafting: bool = False) -> TrainValSplit:
        """`base` is the checkpoint that the run is tuned from. New heads on a frozen model have seen nothing yet."""
        seen = base._seen if base else Seen()
        training = runs.read_header(base.folder)["training"] if base and base.folder and base.folder.is_dir() else None
        sources = [units for name, units in self.units.items() if not self._has_validation(name)]
        if sources and training and not len(seen.trained) and not is_drafting:  # it knows only its whole text's digest
            trained_on, theirs = training["settings"]["data"], training["tail"] or HOLD_OUT
            require(
                trained_on != self.text.stats.digest,
                f"--init's model was trained on all of {self.text.name}. Give --val-data.",
            )
            with contextlib.suppress(UsageError):
                if self.with_a_tail(theirs).train.stats.digest == trained_on:
                    return self.with_a_tail(min(theirs, most or HOLD_OUT))
        held = hold_out.choose(sources, most or HOLD_OUT, Seen() if is_drafting else seen) if sources else NO_KEYS
        if not (len(held) or self.val.sources):
            is_known = among(hold_out.keys_of(sources), seen.trained).any() and not is_drafting
            require(
                not is_known,
                f"--init's model was trained on all of {self.text.name} that could validate. Give --val-data.",
            )
            raise UsageError(
                f"{self.text.name} is too small or too repetitive to hold a tenth of it out. Give --val-data."
            )
        return self._dealt(held, seen)

    def split_as(self, checkpoint: Path) -> TrainValSplit:
        """Without --init's record, a run's own says which units it was never trained on."""
        seen = native.read_seen(checkpoint)
        keys = hold_out.keys_of(self.units.values())
        return self._dealt(keys[~among(keys, seen.trained)], seen)

    def _has_validation(self, source: str) -> bool:
        """In itself, or as in `train.txt val.txt`, in a source that is nothing else."""
        return self.is_given or source in self.val.sources or bool(self.val.sources.keys() - self.units.keys())

    def _dealt(self, held: np.ndarray, seen: Seen) -> TrainValSplit:
        text, seen = self.text, seen.after(self.units.values(), held)
        if not len(held):
            return TrainValSplit(text, self.val, seen)
        train, val = {}, {}
        for name in self.order:
            parts = [self.val.sources[name]] if name in self.val.sources else []
            if units := self.units.get(name):
                is_held = among(units.keys, held)
                train[name] = only(text.sources[name], units, ~is_held)
                parts.append(only(text.sources[name], units, is_held))
            val[name] = joined(parts)
        names = (f"the {part} part of {text.name}" for part in ("training", "held-out"))
        return TrainValSplit(Corpus(next(names), train, text.files), Corpus(next(names), val, text.files), seen)

    def _with_a_tail(self, most: int) -> TrainValSplit:
        train, val = (self.text, self.val) if self.val.sources else split_off_the_tail(self.text, most)
        return TrainValSplit(
            train, val, Seen().after(self.units.values(), hold_out.keys_of(survey(val).values())), most
        )


def _open_data(data: Any, reading: ReadOptions) -> tuple[Corpus, Corpus, list[Corpus]]:
    """The training split, the validation split, and each file of the test split."""
    if data is None:
        log.info("There is no --data, so the text is Python's help topics.")
        data = Corpus.embedded()
    if isinstance(data, Corpus):
        if not data.origin:
            return data, Corpus("", {}), []
        data, reading = data.origin
    train, val, test = find_splits(data, reading)
    tests = []
    for file in sorted(set().union(*test.values())):
        with contextlib.suppress(UsageError):  # such as one whose answers are withheld: no training row is like those
            corpus = Corpus.from_found({str(file): [file]}, reading)
            tests += [corpus] if corpus.stats else []
    return Corpus.from_found(train, reading), Corpus.from_found(val, reading), tests


def _open_val_data(data: Any, reading: ReadOptions) -> Corpus:
    if isinstance(data, Corpus):
        if not data.origin:
            return data.scored(["validation"])
        data, reading = data.origin
    return Corpus.from_found(find_scored(data, reading, ["validation"]), reading).scored(["validation"])


def _name_for_a_folder(data: Any) -> str:
    if not isinstance(data, tuple):
        return "corpus" if data else "pydoc"
    name = Path(data[0]).resolve().stem
    return name.replace(":", "-") if os.name == "nt" else name  # as in wikitext-2:train


def _digests(sources: list[Units]) -> np.ndarray:
    return distinct(np.zeros(0, np.uint64), *(units.digests[units.digests != BLANK] for units in sources))


def _without(text: Corpus, splits: list[Corpus]) -> tuple[Corpus, dict[str, Units]]:
    """The text less whatever also stands in these splits, and its units."""
    units, theirs = survey(text), _digests([x for split in splits for x in survey(split).values()])
    is_shared = {name: among(own.digests, theirs) for name, own in units.items()}
    if not (count := sum(map(np.sum, is_shared.values()))):
        return text, units
    log.info(f"{count:,} rows or passages of the training split also stand in a held-out one, and are left out.")
    remaining = {name: only(text.sources[name], own, ~is_shared[name]) for name, own in units.items()}
    text = Corpus(f"what only the training split of {text.name} has", remaining, text.files)
    return text, survey(text)


def _warn_of_overlap(units: dict[str, Units], val: Corpus) -> None:
    """What a user names as --val-data is their choice."""
    held_out = _digests(list(survey(val).values()))
    if shared := among(held_out, _digests(list(units.values()))).sum():
        count = f"{shared:,} of {len(held_out):,} rows or passages of --val-data"
        log.warning(f"{count} also stand in the training data, so validation will flatter the model.")
