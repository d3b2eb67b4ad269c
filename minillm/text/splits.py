"""A downloaded data set's folder: which files are which split, and which only describe it."""

import re
from collections.abc import Sequence
from pathlib import Path

from minillm.errors import require
from minillm.system.progress import log
from minillm.text.documents import WIKITEXT
from minillm.text.files import ReadOptions, find_files, format_of
from minillm.text.rows import ALWAYS_ROWS, MAYBE_ROWS

ROWS = {*ALWAYS_ROWS, *MAYBE_ROWS}
SPLITS = {"train": "train", "test": "test"} | dict.fromkeys(["validation", "valid", "val", "dev"], "validation")
Found = dict[str, list[Path]]  # each source's files


def _split_of(file: Path) -> str | None:
    """By a word in the name of a data file, or else of its folders: data/train-00000.parquet, test/a.txt."""
    words = re.split(r"[-_./\d]+", file.as_posix().lower())
    is_data = format_of(file) in (*ROWS, ".txt", ".raw", ".tokens")
    return next((SPLITS[word] for word in reversed(words) if word in SPLITS and is_data), None)


def _is_metadata(file: Path) -> bool:
    """What `save_to_disk` writes beside the rows, and the copies of them that `map` leaves there."""
    saved = re.fullmatch(r"state\.json|cache-.*\.arrow", file.name) and file.with_name("dataset_info.json").exists()
    return bool(saved or re.fullmatch(r"dataset_(dict|infos?)\.json", file.name))


def _names(files: Sequence[Path], folder: str) -> str:
    shown = ", ".join(str(file.relative_to(Path(folder).expanduser())) for file in files[:5])
    return shown + f" and {len(files) - 5} more" * (len(files) > 5)


def _by_split(source: str, reading: ReadOptions) -> dict[Path, str | None]:
    """A source's files of data. They have splits only in a folder where one of them is of `train`."""
    files, folder = [] if source.startswith(WIKITEXT) else find_files(source, reading), Path(source).expanduser()
    if not folder.is_dir():
        return dict.fromkeys(files)
    readmes = [file for file in files if file.parent == folder and file.stem.upper() in ("README", "LICENSE")]
    splits = {file: _split_of(file.relative_to(folder)) for file in files if not _is_metadata(file)}
    has_splits, formats = "train" in splits.values(), {format_of(file) for file in splits if file not in readmes}
    if has_splits or (formats and formats <= ROWS):  # among other texts, a README is one more
        splits = {file: split for file, split in splits.items() if file not in readmes}
    if about := [file for file in files if file not in splits]:
        log.info(f"Left out what only describes the data set in {source}: {_names(about, source)}.")
    return splits if has_splits else dict.fromkeys(splits)


def find_all(sources: Sequence[str], reading: ReadOptions) -> Found:
    found = {source: _by_split(source, reading) for source in sources}
    for source, splits in found.items():
        if len(set(splits.values()) - {None}) > 1:
            log.warning(f"{source} holds several splits, and all are read. To score one, give its files instead.")
    return {source: list(splits) for source, splits in found.items()}


def find_splits(data: Sequence[str], val_data: Sequence[str], reading: ReadOptions) -> tuple[Found, Found]:
    """The files to train on and to validate on. A file of no split is trained on."""
    training: Found = {}
    validation: Found = {}
    for source in dict.fromkeys([*data, *val_data]):
        splits = _by_split(source, reading)
        held_out = [file for file, split in splits.items() if split == "validation"]
        if source in data:
            training[source] = [file for file, split in splits.items() if split in ("train", None)]
        if held_out and (source in val_data or not val_data):
            validation[source] = held_out
        elif source in val_data:
            require(not any(splits.values()), f"{source} has no validation split. Give --val-data the files to use.")
            validation[source] = list(splits)
        if any(splits.values()):
            uses = {"training on": training.get(source, []), "validating on": validation.get(source, [])}
            uses["leaving out"] = sorted(set(splits).difference(*uses.values()))
            told = (f"{use} {_names(files, source)}" for use, files in uses.items() if files)
            log.info(f"{source} has splits: {'; '.join(told)}.")
    return training, {source: validation[source] for source in val_data or validation}
