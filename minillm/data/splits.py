"""Assigning a dataset's files to splits by name, and skipping its metadata. See docs/data.md for the rule."""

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

# The split names that the `datasets` library recognizes, plus "holdout" and two common abbreviations.
SPLITS = {
    "train": "train|training|trn",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|tst|eval|evaluation|h[oe]ld ?out",
}
# The separators between the words of a name: file extensions, the Hugging Face Hub's shard numbers and hashes, a
# suffix such as "set" in "trainset", and anything that is not a letter.
_SEPARATOR = re.compile(
    r"\.(?:txt|n?d?jsonl?|[ct]sv|parquet|arrow|gz|bz2|xz|zst)\b|-of-|[\da-f]{8,}|(?:data|set)(?:set)?(?![a-z])|[\W\d_]"
)
SCORED = "test", "validation"  # evaluation uses the first of these splits that exists
Found = dict[str, list[Path]]  # each source's files


class Mark(NamedTuple):
    """The split that is indicated by the name of a file, or by the name of one of its parent folders."""

    file: Path
    split: str | None
    before: str  # the letters of the name before the split keyword, or all of them if there is no keyword
    after: str
    data_set: Path  # the folder that contains the named file or folder

    @property
    def rest(self) -> str:
        return self.before + self.after


@lru_cache(1024)
def parse_name(name: str, ignored: tuple[str, ...] = ()) -> tuple[str | None, str, str]:
    """Return the split that a name mentions (or None), and the letters before and after the split keyword."""
    words = _SEPARATOR.sub(" ", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    for split in reversed(SPLITS):
        found = re.search(rf"\b({SPLITS[split]})\b", words)
        if found and found[1] not in ignored:
            return split, words[: found.start()].replace(" ", ""), words[found.end() :].replace(" ", "")
    return None, words.replace(" ", ""), ""


def label_of_row(fields: Mapping[str, Any]) -> str | None:
    """Return the value of a row's `split` field, if it names a split."""
    return label if isinstance(label := fields.get("split"), str) and parse_name(label)[0] else None


def labels_of(split: str, labels: Collection[str | None], pooled: bool = False) -> set[str | None]:
    """Return the labels that belong to a split. Unless they are `pooled`, `test` is preferred to `test_scaffolds`."""
    own = {label for label in labels if label and parse_name(label)[0] == split}
    return {*({label for label in own if pooled or not any(parse_name(label)[1:])} or own)}


def choose_labels(source: object, labels: Collection[str | None], order: Sequence[str]) -> set[str | None]:
    """If the rows of a source have several labels, return those of the first split in `order` that is present."""
    chosen = next(filter(None, (labels_of(split, labels) for split in order)), set())
    if chosen and (others := set(labels) - chosen):
        used, unused = (", ".join(sorted(label or "none" for label in x)) for x in (chosen, others))
        log.info(f"Using the rows of {source} whose split is {used}, and not {unused}.")
        return chosen
    return set()


def _marks(files: Collection[Path], reading: ReadOptions) -> Iterator[Mark]:
    """Yield a `Mark` for each component of each file's path, starting from the outermost folder.

    A folder that contains all of the files is skipped, because its name does not distinguish between them.
    """
    holds = Counter(place for file in files for place in file.parents)
    for file in filterfalse(is_code, files):
        for place in *reversed(file.parents), file:
            if holds[place] < len(files):
                yield Mark(file, *parse_name(place.name, reading.not_split_names), place.parent)


def splits_of(files: Collection[Path], reading: ReadOptions) -> dict[Path, Mark]:
    """Return the split of each file that belongs to one.

    A split keyword counts if it is the whole name, if it is in the path of a file of rows, or if it is the only
    difference between two names. Next to a training split, a keyword always counts, as in test_hard.txt.
    """
    marks = list(_marks(files, reading))
    splits_named = Counter(rest for rest, _ in {(mark.rest, mark.split) for mark in marks})
    twins = [mark for mark in marks if splits_named[mark.rest] > 1]
    with_keyword = [mark for mark in marks if mark.split]
    certain = [mark for mark in with_keyword if not mark.rest or splits_named[mark.rest] > 1]
    of_rows = [mark for mark in with_keyword if holds_rows(mark.file, reading)]
    trained = {mark.data_set for mark in certain + of_rows if mark.split == "train"}
    beside_training = [mark for mark in with_keyword if trained.intersection(mark.file.parents)]
    # A name without a keyword is the training split if its twin has one, like wiki.txt next to wiki-test.txt.
    no_keyword = [mark._replace(split="train") for mark in twins if mark.rest and not mark.split]
    return {mark.file: mark for mark in no_keyword + of_rows + beside_training + certain}  # later marks take precedence


def _reject_ambiguous_names(files: Collection[Path], splits: Collection[Path], reading: ReadOptions) -> None:
    """Raise an error if a file's name could mean either test data or ordinary text.

    For example, driving-test.txt is an essay on its own, but is test data next to driving-train.txt. In cases between
    these two, the user must decide.
    """
    marks = list(_marks(files, reading))
    for mark in (mark for mark in marks if mark.split == "test" and mark.file not in splits):
        for other in (other for other in marks if other.data_set == mark.data_set and other.split != "test"):
            ends_alike = other.split == "train" and not (mark.after or other.after)
            require(
                mark.before and not ends_alike and not other.rest.startswith(mark.rest),
                f"{mark.file} may be test data, judging by its name. To exclude it, move it to a folder named "
                "test. To train on it, remove the word that suggests a test split from its name.",
            )


def _reject_parallel_files(files: set[Path]) -> None:
    """Raise an error for line-aligned source and target files, which would otherwise be read as unrelated texts."""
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
    """Return whether a file is metadata from `save_to_disk`, or a cache from `map`, in the `datasets` library."""
    saved = re.fullmatch(r"state\.json|cache-.*\.arrow", file.name) and file.with_name("dataset_info.json").exists()
    return bool(saved or re.fullmatch(r"dataset_(dict|infos?)\.json", file.name))


def _find(sources: Sequence[str], reading: ReadOptions) -> tuple[Found, dict[Path, Mark]]:
    """Return each source's data files, and their splits. Files that are all in one split are treated as unsplit."""
    found = {source: find_files(source, reading) for source in sources}
    files = set().union(*found.values())
    _reject_parallel_files(files)
    metadata = set(filter(_is_metadata, files))
    readmes = {file for file in files if file.stem.upper() in ("README", "LICENSE")}
    data = files - metadata - readmes
    splits = splits_of(data, reading)
    if splits or (data and all(holds_rows(file, reading) or file.stem == "train" for file in data)):
        metadata |= readmes  # in a folder of ordinary texts, a README is kept as data
    _log_files("Skipped metadata and documentation files", metadata)
    is_one_split = splits.keys() == data and len({mark.split for mark in splits.values()}) == 1
    return _only(found, files - metadata), {} if is_one_split else splits


def _log_files(what: str, files: Collection[Path]) -> None:
    if files:
        log.info(f"{what}: {', '.join(map(str, sorted(files)[:5]))}{' and more' * (len(files) > 5)}.")


def _only(found: Found, kept: set[Path]) -> Found:
    return {source: [file for file in files if file in kept] for source, files in found.items() if kept & set(files)}


def _choose(splits: dict[Path, Mark], *order: str) -> set[Path]:
    """Return the files of the first split in `order` that exists, separately for each dataset."""
    chosen: list[Mark] = []
    for split in order:
        served = {mark.data_set for mark in chosen}
        marks = [mark for mark in splits.values() if mark.split == split and mark.data_set not in served]
        _log_files(f"Using the {split} split", [mark.file for mark in marks])
        chosen += marks
    return {mark.file for mark in chosen}


def find_scored(sources: Sequence[str], reading: ReadOptions, order: Sequence[str] = SCORED) -> Found:
    """Return the files to evaluate: by default the test split, or else the validation split.

    A source that has no held-out split is evaluated in full.
    """
    found, splits = _find(sources, reading)
    if all(mark.split == "train" for mark in splits.values()):
        return found
    chosen = _choose(splits, *order)
    require(chosen, f"{sources[0]} has no validation split. Pass the validation files with --val-data.")
    return _only(found, chosen.union(*filter(splits.keys().isdisjoint, found.values())))


def find_few_shot_files(sources: Sequence[str], reading: ReadOptions) -> Found:
    """Return the files to draw few-shot examples from: the training files, or else the validation split."""
    found, splits = _find(sources, reading)
    held_out = {file for file, mark in splits.items() if mark.split != "train"}
    _log_files(
        "Not drawing few-shot examples from the held-out splits",
        held_out if len(held_out) < sum(map(len, found.values())) else (),
    )
    return _only(found, set().union(*found.values()) - held_out) or _only(found, _choose(splits, "validation"))


def find_splits(data: Sequence[str], reading: ReadOptions) -> tuple[Found, Found, Found]:
    """Return the training, validation and test files. A file that belongs to no split is used for training."""
    found, splits = _find(data, reading)
    files = set().union(*found.values())
    _reject_ambiguous_names(files, splits, reading)
    held_out = {file for file, mark in splits.items() if mark.split != "train"}
    _log_files("Not training on the held-out splits", held_out)
    training = _only(found, files - held_out)
    require(training or not data, "--data contains only held-out splits. Add the training data to it.")
    validation = {file for file in held_out if splits[file].split == "validation"}
    _log_files("The validation split", validation)
    return training, _only(found, validation), _only(found, held_out - validation)
