"""Path handling and atomic writes. Files are written with the same bytes on every operating system."""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

import platformdirs

from minillm.errors import RunError, reject_table, require

SYSTEM_FILES = {".DS_Store", "Thumbs.db", "desktop.ini"}  # a file browser leaves these in folders that look empty


def cache_folder() -> Path:
    return Path(os.environ.get("MINILLM_CACHE") or platformdirs.user_cache_dir("minillm"))


def open_text(path: Path, mode: str = "w") -> TextIO:
    return open(path, mode, encoding="utf-8", newline="\n")  # type: ignore[return-value]


def write_json(path: Path, value: object) -> None:
    path.write_bytes(json.dumps(value, indent=1, default=lambda number: number.item()).encode() + b"\n")


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sync(path: Path) -> None:
    with path.open("rb+") as file:  # Windows can sync only a file that is open for writing
        os.fsync(file.fileno())


def _sync_folder(path: Path) -> None:
    with contextlib.suppress(OSError):  # Windows cannot open a folder, and some network disks cannot sync one
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def contents(folder: Path) -> set[str]:
    """Return the names in a folder, ignoring files left by a file browser or by an unfinished write."""
    return {path.name for path in folder.iterdir() if not path.match(".*partial")} - SYSTEM_FILES


@contextlib.contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise RunError(
            f"Could not write {path}: {error}. Earlier files are intact; check the space and permissions, and retry."
        ) from None


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, and then rename it to `path`. On failure, an existing file is left unchanged."""
    path.parent.mkdir(parents=True, exist_ok=True)
    aside = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")  # other commands may write `path` too
    aside.touch()
    try:
        with explained(path):
            yield aside
            sync(aside)
            aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)


def replace_text(path: Path, text: str) -> None:
    with explained(path), new_file(path) as aside:
        aside.write_bytes(text.encode(errors="surrogateescape"))


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a temporary folder to fill, and then rename it to `path`.

    If `path` is an existing empty folder, the files are moved into it, since it may be a shell's working directory.
    """
    exists = path.exists()
    vacant = not exists or (path.is_dir() and not contents(path))
    require(vacant, f"{path} already exists and would be overwritten. Choose a new folder.")
    aside = path / ".partial" if exists else path.with_name(f".{path.name}.partial")
    shutil.rmtree(aside, ignore_errors=True)
    aside.mkdir(parents=True)
    try:
        with explained(path):
            yield aside
            for file in filter(Path.is_file, aside.rglob("*")):
                sync(file)
            _sync_folder(aside)
            if exists:
                for file in list(aside.iterdir()):
                    file.rename(path / file.name)
            else:
                aside.rename(path)
            _sync_folder(aside.parent)
    finally:
        shutil.rmtree(aside, ignore_errors=True)


def remove_folder(path: Path) -> None:
    shutil.rmtree(path.rename(path.with_name(f".{path.name}.removed")))  # rename first, so `path` is never half deleted


Place = str | os.PathLike[str]
Paths = Place | Iterable[Place]


def as_paths(places: Paths) -> tuple[str, ...]:
    reject_table(places, 'Give paths, or Corpus.from_rows(table.to_dict("records")).')
    return tuple(os.fsdecode(place) for place in ([places] if isinstance(places, str | os.PathLike) else places))
