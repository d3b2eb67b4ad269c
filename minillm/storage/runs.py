"""The layout of a run folder: its file names, and functions to read and verify the files. See docs/reference.md."""

import contextlib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from minillm.core.checkpoint import HEADER as HEADER
from minillm.core.checkpoint import WEIGHTS as WEIGHTS
from minillm.errors import UsageError, require
from minillm.legacy import migrate
from minillm.system import disk

FORMAT = 6
MARKER, METRICS, RESULT, LOCK, EVENTS = "run.json", "metrics.jsonl", "result.json", ".lock", "tensorboard"
SECONDS = "seconds.txt"  # timings are stored separately, so that the metrics are exactly reproducible
STEP, BEFORE_DECAY = "step", "before-decay"  # the two kinds of checkpoint folder
OPTIMIZER, CHECKSUMS = "optimizer.safetensors", "SHA256SUMS"
VOCABULARY, TOKENIZER, SEEN = "vocab.json", "tokenizer.json", "seen.npz"
SOURCE, EARLIER = "source", "earlier"  # a copy of the core's source, and the shorter runs that this one extends
CORE = Path(__file__).parents[1] / "core"
CORE_SOURCE = {file.name: file.read_bytes() for file in sorted(CORE.glob("*.py"))}  # each run keeps a copy


class DamagedError(UsageError):
    def __init__(self, file: Path):
        run = file.parent.parent
        others = [str(folder) for step in saved_steps(run) if (folder := step_folder(run, step)) != file.parent]
        super().__init__(f"{file} is damaged or missing. Restore it, or load {' or '.join(others) or 'another model'}.")
        self.file = file


def step_folder(run: Path, step: int, kind: str = STEP) -> Path:
    return run / f"{kind}-{step:06d}"


def saved_steps(run: Path, kind: str = STEP) -> list[int]:
    """Return the saved steps, newest first. Folder names that minillm never writes, such as step-3, are ignored."""
    numbers = {path: path.name.removeprefix(f"{kind}-") for path in run.glob(f"{kind}-*") if path.is_dir()}
    steps = (int(n) for path, n in numbers.items() if n.isdecimal() and path == step_folder(run, int(n), kind))
    return sorted(steps, reverse=True)


def _read_object(file: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return dict(json.loads(file.read_bytes()))
    return {}


def read_marker(run: Path) -> dict[str, Any]:
    """Return the contents of run.json, or an empty dictionary if the folder is not a minillm run."""
    marker = _read_object(run / MARKER)
    return marker if marker.get("program") == "minillm" else {}


def is_checkpoint(folder: Path) -> bool:
    return (folder / HEADER).exists() or (folder / WEIGHTS).exists()


def read_result(run: Path) -> dict[str, Any]:
    """Return the final result of `train`, or an empty dictionary if the run has not finished."""
    result = _read_object(run / RESULT)
    return result if "validation" in result and result.get("step") in saved_steps(run) else {}


def metrics_row(line: bytes) -> dict[str, Any]:
    """Parse a line of metrics.jsonl. Return an empty dictionary if it is truncated or comes from another program."""
    with contextlib.suppress(ValueError, TypeError, KeyError):
        row = json.loads(line)
        if type(row["step"]) is int and all(type(x) in (int, float) for x in (row["loss"], row.get("val_loss", 0))):
            return row
    return {}


def read_metrics(run: Path) -> list[dict[str, Any]]:
    require((run / METRICS).is_file(), f"{run} has no {METRICS}. Give the folder of a training run.")
    return list(filter(None, map(metrics_row, (run / METRICS).read_bytes().splitlines())))


def progress_along(run: Path, axis: str) -> dict[int, float]:
    """Map each recorded step to the cumulative steps, tokens, flops or seconds, depending on `axis`."""
    if axis != "seconds":
        return {row["step"]: row[axis.replace("steps", "step")] for row in read_metrics(run) if axis in {"steps", *row}}
    lines = (run / SECONDS).read_bytes() if (run / SECONDS).is_file() else b""
    return {int(step): float(time) for step, time in re.findall(rb"^(\d+) (\d+\.\d{3})$", lines, re.MULTILINE)}


def write_checksums(folder: Path) -> None:
    lines = (f"{disk.sha256(folder / name)}  {name}\n" for name in sorted(disk.contents(folder)))
    (folder / CHECKSUMS).write_bytes("".join(lines).encode())


def verified(file: Path) -> Path:
    if not (checksums := file.with_name(CHECKSUMS)).is_file():
        raise DamagedError(checksums)
    if not file.is_file() or f"{disk.sha256(file)}  {file.name}".encode() not in checksums.read_bytes().splitlines():
        raise DamagedError(file)
    return file


def drop_optimizer(folder: Path) -> None:
    if (folder / OPTIMIZER).exists() and (folder / CHECKSUMS).exists():
        lines = (folder / CHECKSUMS).read_bytes().decode(errors="replace").splitlines(keepends=True)
        disk.replace_text(folder / CHECKSUMS, "".join(line for line in lines if OPTIMIZER not in line))
        (folder / OPTIMIZER).unlink()


def was_pruned(folder: Path) -> bool:
    """Return whether `drop_optimizer` removed the optimizer state, so the checkpoint can be loaded but not resumed."""
    return (folder / CHECKSUMS).exists() and not lists(folder, OPTIMIZER)


def lists(folder: Path, name: str) -> bool:
    return name.encode() in (folder / CHECKSUMS).read_bytes()


def read_header(folder: Path) -> dict[str, Any]:
    header = json.loads(verified(folder / HEADER).read_bytes())
    require(header["format"] <= FORMAT, f"{folder} has format {header['format']}, from a newer minillm. Upgrade.")
    return migrate.upgrade(header, read_marker(folder.parent), _read_object(folder.parent / RESULT))


def opens(folder: Path, weights: bool = True) -> bool:
    with contextlib.suppress(DamagedError):
        verified(folder / (TOKENIZER if read_header(folder)["tokenizer"] else VOCABULARY))
        return not weights or bool(verified(folder / WEIGHTS))
    return False


def earlier_runs(run: Path) -> list[Path]:
    """Return the copies of the shorter runs that were archived when this run was extended."""
    return sorted(filter(read_marker, run.glob(f"{EARLIER}-*")))


def check_output(flag: str, path: Path, inputs: Iterable[Path] = ()) -> None:
    """Raise a UsageError if `path` is an input, is in an input folder, or is among the files of a run or a model."""
    remedy, target = "Choose another name.", path.resolve()
    for source in inputs:
        same = target.exists() and target.samefile(source)  # also detects links and case-insensitive names
        require(not same, f"{flag} {path} would overwrite the data. {remedy}")
        inside = source.is_dir() and source.resolve() in target.parents
        require(not inside, f"{flag} {path} would become part of the data in {source}. Choose another folder.")
    own = {MARKER, METRICS, SECONDS, RESULT, LOCK, EVENTS, SOURCE}
    for inner in target, *target.parents:
        folder, name = inner.parent, inner.name.lower()
        in_run = read_marker(folder) and (
            name in own or name.startswith((f"{STEP}-", f"{BEFORE_DECAY}-", f"{EARLIER}-"))
        )
        in_checkpoint = (folder / HEADER).exists() and (folder / CHECKSUMS).exists()
        require(not (in_run or in_checkpoint), f"{flag} {path} is among the files of {folder}. {remedy}")
    of_model = (target.parent / "config.json").exists() and any(target.parent.glob("*.safetensors"))
    read_as_its_own = target.suffix in (".json", ".safetensors", ".jinja") or target.name == "merges.txt"
    require(
        not (of_model and read_as_its_own), f"{flag} {path} is among the files of the model in that folder. {remedy}"
    )
    holds_weights = target.is_file() and target.suffix.lower() in (".gguf", ".safetensors")
    require(not holds_weights, f"{flag} {path} already exists, and holds a model that would be overwritten. {remedy}")
