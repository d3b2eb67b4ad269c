"""Which of a data set's files are which split, and which only describe it. docs/data.md states the rule."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from minillm.errors import require
from minillm.system.progress import log
from minillm.text.files import ReadOptions, find_files, holds_rows, is_code

# The words of the `datasets` library.
SPLITS = {"train": "train|training", "validation": "validation|valid|val|dev", "test": "test|testing|eval|evaluation"}
# What parts the words of a name: formats, the hub's shard numbers and hashes, the end of "trainset", and non-letters.
_NO_WORD = re.compile(
    r"\.(?:txt|n?d?jsonl?|[ct]sv|parquet|arrow|gz|bz2|xz|zst)\b|-of-|[\da-f]{8,}|(?:data|set)(?:set)?(?![a-z])|[\W\d_]"
)
Found = dict[str, list[Path]]  # each source's files


class Mark(NamedTuple):
    """A split's word in the name of a file, or of a folder that it is in."""

    file: Path
    split: str
    rest: str  # the name's other words
    data_set: Path  # the folder in which that name stands


def _marks(files: Collection[Path]) -> Iterator[Mark]:
    """A file's outermost come first. A folder that holds all the files tells none from another."""
    holds = Counter(place for file in files for place in file.parents)
    for file in files:
        for place in *reversed(file.parents), file:
            for split, words in SPLITS.items():
                rest, count = re.subn(rf"\b({words})\b", "", _NO_WORD.sub(" ", place.name.lower()))
                if count and holds[place] < len(files) and not is_code(file):
                    yield Mark(file, split, rest.replace(" ", ""), place.parent)


def splits_of(files: Collection[Path]) -> dict[Path, Mark]:
    """Names that differ only in a split's word are splits. Beside a training split any word counts: test_hard.txt."""
    marks = list(_marks(files))
    splits_named = Counter(rest for rest, _ in {(mark.rest, mark.split) for mark in marks})
    twins = [mark for mark in marks if splits_named[mark.rest] > 1]
    of_rows = [mark for mark in marks if holds_rows(mark.file)]
    has_train = any(mark.split == "train" for mark in twins + of_rows)
    return {mark.file: mark for mark in marks * has_train + twins}  # a file's last mark wins


def _is_metadata(file: Path) -> bool:
    """What `save_to_disk` writes beside the rows, and the copies of them that `map` leaves there."""
    saved = re.fullmatch(r"state\.json|cache-.*\.arrow", file.name) and file.with_name("dataset_info.json").exists()
    return bool(saved or re.fullmatch(r"dataset_(dict|infos?)\.json", file.name))


def _find(sources: Sequence[str], reading: ReadOptions) -> tuple[Found, dict[Path, Mark]]:
    """Each source's files of data, and the splits among all of them."""
    found = {source: find_files(source, reading) for source in sources}
    files = set().union(*found.values())
    about = set(filter(_is_metadata, files))
    readmes = {file for file in files if file.stem.upper() in ("README", "LICENSE")}
    data = files - about - readmes
    splits = splits_of(data)
    if splits or (data and all(holds_rows(file) or file.stem == "train" for file in data)):
        about |= readmes  # among other texts, a README is one more
    _tell("Left out what only describes the data", about)
    return _only(found, files - about), splits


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


def find_scored(sources: Sequence[str], reading: ReadOptions, order: Sequence[str] = ("test", "validation")) -> Found:
    """The test split, or else the validation split. A source that has no held-out split is scored whole."""
    found, splits = _find(sources, reading)
    if all(mark.split == "train" for mark in splits.values()):
        return found
    chosen = _choose(splits, *order)
    require(chosen, f"{sources[0]} has no validation split. Give --val-data the files to use.")
    return _only(found, chosen.union(*filter(splits.keys().isdisjoint, found.values())))


def find_splits(data: Sequence[str], val_data: Sequence[str], reading: ReadOptions) -> tuple[Found, Found]:
    """The files to train on and to validate on. A file of no split is trained on."""
    found, splits = _find(data, reading)
    held_out = {file for file, mark in splits.items() if mark.split != "train"}
    _tell("Not training on the held-out splits", held_out)
    training = _only(found, set().union(*found.values()) - held_out)
    require(training or not data, "--data holds only held-out splits. Give it the text to train on.")
    if val_data:
        return training, find_scored(val_data, reading, ["validation"])
    return training, _only(found, _choose(splits, "validation"))
