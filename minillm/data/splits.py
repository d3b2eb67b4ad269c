"""Which of a data set's files are which split, and which only describe it. docs/data.md states the rule."""

import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import filterfalse
from pathlib import Path
from typing import Any, NamedTuple

from minillm.data.files import ReadOptions, find_files, holds_rows, is_code
from minillm.errors import require
from minillm.system.progress import log

# The words of the `datasets` library, "holdout", and two common abbreviations.
SPLITS = {
    "train": "train|training|trn",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|tst|eval|evaluation|h[oe]ld ?out",
}
# What parts the words of a name: formats, the hub's shard numbers and hashes, the end of "trainset", and non-letters.
_NO_WORD = re.compile(
    r"\.(?:txt|n?d?jsonl?|[ct]sv|parquet|arrow|gz|bz2|xz|zst)\b|-of-|[\da-f]{8,}|(?:data|set)(?:set)?(?![a-z])|[\W\d_]"
)
SCORED = "test", "validation"  # the first of these that there is
Found = dict[str, list[Path]]  # each source's files


class Mark(NamedTuple):
    """What the name of a file, or of a folder that it is in, says of its split."""

    file: Path
    split: str | None
    before: str  # the name's letters before the split's word, or all of them
    after: str
    data_set: Path  # the folder in which that name stands

    @property
    def rest(self) -> str:
        return self.before + self.after


@lru_cache(1024)
def read_name(name: str, as_in_format_5: bool = False) -> tuple[str | None, str, str]:
    """The split that a name mentions, if any, and its letters before and after that word."""
    words = _NO_WORD.sub(" ", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    for split in reversed(SPLITS):
        found = re.search(rf"\b({SPLITS[split]})\b", words)
        if found and not (as_in_format_5 and found[1] in ("trn", "tst")):
            return split, words[: found.start()].replace(" ", ""), words[found.end() :].replace(" ", "")
    return None, words.replace(" ", ""), ""


def label_of_row(fields: Mapping[str, Any]) -> str | None:
    """Return the value of a row's `split` field, if it names a split."""
    return label if isinstance(label := fields.get("split"), str) and read_name(label)[0] else None


def labels_of(split: str, labels: Collection[str | None], pooled: bool = False) -> set[str | None]:
    """Return the labels that belong to a split. Unless they are `pooled`, `test` is preferred to `test_scaffolds`."""
    own = {label for label in labels if label and read_name(label)[0] == split}
    return {*({label for label in own if pooled or not any(read_name(label)[1:])} or own)}


def choose_labels(source: object, labels: Collection[str | None], order: Sequence[str]) -> set[str | None]:
    """If the rows of a source have several labels, return those of the first split in `order` that is present."""
    chosen = next(filter(None, (labels_of(split, labels) for split in order)), set())
    if chosen and (others := set(labels) - chosen):
        used, unused = (", ".join(sorted(label or "none" for label in x)) for x in (chosen, others))
        log.info(f"Using the rows of {source} whose split is {used}, and not {unused}.")
        return chosen
    return set()


def _marks(files: Collection[Path], reading: ReadOptions) -> Iterator[Mark]:
    """A file's outermost come first. A folder that holds all the files tells none from another."""
    holds = Counter(place for file in files for place in file.parents)
    for file in filterfalse(is_code, files):
        for place in *reversed(file.parents), file:
            if holds[place] < len(files):
                yield Mark(file, *read_name(place.name, reading.as_in_format_5), place.parent)


def splits_of(files: Collection[Path], reading: ReadOptions) -> dict[Path, Mark]:
    """A split's word counts where it is the whole name, names a file of rows, or is all that two names differ in.

    Beside a training split it always counts, as in test_hard.txt.
    """
    marks = list(_marks(files, reading))
    splits_named = Counter(rest for rest, _ in {(mark.rest, mark.split) for mark in marks})
    twins = [mark for mark in marks if splits_named[mark.rest] > 1]
    worded = [mark for mark in marks if mark.split]
    certain = [mark for mark in worded if not mark.rest or splits_named[mark.rest] > 1]
    of_rows = [mark for mark in worded if holds_rows(mark.file, reading)]
    trained = {mark.data_set for mark in certain + of_rows if mark.split == "train"}
    beside_training = [mark for mark in worded if trained.intersection(mark.file.parents)]
    unworded = [mark._replace(split="train") for mark in twins if mark.rest and not mark.split]  # wiki.txt
    return {mark.file: mark for mark in unworded + of_rows + beside_training + certain}  # a file's last mark wins


def _refuse_unclear_names(files: Collection[Path], splits: Collection[Path], reading: ReadOptions) -> None:
    """driving-test.txt is an essay, but not beside driving-train.txt. Between those two cases, only its owner knows."""
    marks = list(_marks(files, reading))
    for mark in (mark for mark in marks if mark.split == "test" and mark.file not in splits):
        for other in (other for other in marks if other.data_set == mark.data_set and other.split != "test"):
            ends_alike = other.split == "train" and not (mark.after or other.after)
            require(
                mark.before and not ends_alike and not other.rest.startswith(mark.rest),
                f"{mark.file} may be test data, or a text to train on. To leave it out, move it to a folder named "
                "test. To train on it, take that word out of its name.",
            )


def _reject_parallel_files(files: set[Path]) -> None:
    """Line-aligned source and target files would otherwise be read as unrelated texts."""
    commands = ["mkdir pasted"]
    for file in sorted(files):
        target = file.with_name(re.sub(r"^src(?=[-_.])|(?<=\.)src\b", "tgt", file.name))
        if target != file and target in files and not is_code(file):
            name = re.sub(r"^src.|\.(src|txt)\b", "", file.name)
            commands.append(f"paste {shlex.join([str(file), str(target)])} > {shlex.quote(f'pasted/{name}.tsv')}")
    require(
        not commands[1:],
        f"These are line-aligned source and target files. Join them into tables with `{' && '.join(commands)}`, "
        "and then use --data pasted --prompt-field 1 --text-field 2 without --lines.",
    )


def _is_metadata(file: Path) -> bool:
    """What `save_to_disk` writes beside the rows, and the copies of them that `map` leaves there."""
    saved = re.fullmatch(r"state\.json|cache-.*\.arrow", file.name) and file.with_name("dataset_info.json").exists()
    return bool(saved or re.fullmatch(r"dataset_(dict|infos?)\.json", file.name))


def _find(sources: Sequence[str], reading: ReadOptions) -> tuple[Found, dict[Path, Mark]]:
    """Each source's files of data, and the splits among all of them. Files that are all of one split are just data."""
    found = {source: find_files(source, reading) for source in sources}
    files = set().union(*found.values())
    _reject_parallel_files(files)
    about = set(filter(_is_metadata, files))
    readmes = {file for file in files if file.stem.upper() in ("README", "LICENSE")}
    data = files - about - readmes
    splits = splits_of(data, reading)
    if splits or (data and all(holds_rows(file, reading) or file.stem == "train" for file in data)):
        about |= readmes  # among other texts, a README is one more
    _tell("Left out what only describes the data", about)
    is_one_split = splits.keys() == data and len({mark.split for mark in splits.values()}) == 1
    return _only(found, files - about), {} if is_one_split else splits


def _tell(what: str, files: Collection[Path]) -> None:
    if files:
        log.info(f"{what}: {', '.join(map(str, sorted(files)[:5]))}{' and more' * (len(files) > 5)}.")


def _only(found: Found, kept: set[Path]) -> Found:
    return {source: [file for file in files if file in kept] for source, files in found.items() if kept & set(files)}


def _choose(splits: dict[Path, Mark], *order: str) -> set[Path]:
    """Of each data set, the first split in `order` that it has."""
    chosen: list[Mark] = []
    for split in order:
        served = {mark.data_set for mark in chosen}
        marks = [mark for mark in splits.values() if mark.split == split and mark.data_set not in served]
        _tell(f"Using the {split} split", [mark.file for mark in marks])
        chosen += marks
    return {mark.file for mark in chosen}


def find_scored(sources: Sequence[str], reading: ReadOptions, order: Sequence[str] = SCORED) -> Found:
    """The test split, or else the validation split. A source that has no held-out split is scored whole."""
    found, splits = _find(sources, reading)
    if all(mark.split == "train" for mark in splits.values()):
        return found
    chosen = _choose(splits, *order)
    require(chosen, f"{sources[0]} has no validation split. Give --val-data the files to use.")
    return _only(found, chosen.union(*filter(splits.keys().isdisjoint, found.values())))


def find_few_shot_files(sources: Sequence[str], reading: ReadOptions) -> Found:
    """The files that shots come from: those that `train` would train on, or else the validation split."""
    found, splits = _find(sources, reading)
    held_out = {file for file, mark in splits.items() if mark.split != "train"}
    _tell(
        "The shots do not come from the held-out splits",
        held_out if len(held_out) < sum(map(len, found.values())) else (),
    )
    return _only(found, set().union(*found.values()) - held_out) or _only(found, _choose(splits, "validation"))


def find_splits(data: Sequence[str], reading: ReadOptions) -> tuple[Found, Found, Found]:
    """The files to train on, to validate on and to test on. A file of no split is trained on."""
    found, splits = _find(data, reading)
    files = set().union(*found.values())
    _refuse_unclear_names(files, splits, reading)
    held_out = {file for file, mark in splits.items() if mark.split != "train"}
    _tell("Not training on the held-out splits", held_out)
    training = _only(found, files - held_out)
    require(training or not data, "--data holds only held-out splits. Give it the text to train on.")
    validation = {file for file in held_out if splits[file].split == "validation"}
    return training, _only(found, validation), _only(found, held_out - validation)
