"""A run's folder: its lock, settings, metrics and checkpoints. Every write leaves it fit to resume from."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from minillm.checkpoint import Checkpoint
from minillm.errors import RunError, UsageError, flag, require
from minillm.model.weights import Weights
from minillm.progress import log
from minillm.storage import native
from minillm.text.files import RUN_MARKER

METRICS, RESULT, LOCK = "metrics.jsonl", "result.json", ".lock"


def read_metrics(run: Path) -> list[dict[str, Any]]:
    require((run / METRICS).is_file(), f"{run} has no {METRICS}. Give the folder of a training run.")
    rows = []
    for line in (run / METRICS).read_bytes().splitlines():
        with contextlib.suppress(ValueError):  # a kill can cut the last row short
            rows.append(json.loads(line))
    return rows


def read_result(run: Path) -> dict[str, Any] | None:
    """What `train` reported at the end, if the run has finished."""
    with contextlib.suppress(OSError, ValueError):
        return json.loads((run / RESULT).read_bytes()) if native.saved_steps(run) else None
    return None


class Run:
    """Among several processes, all read the folder and only the `writer` changes it."""

    def __init__(self, path: Path, settings: dict[str, Any], writer: bool):
        self.path, self.settings, self.writer = path, settings, writer
        self.step = 0  # of the newest checkpoint
        self.best_step: int | None = None
        self.best_loss: float | None = None

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder against other trainers. The system frees the lock however this process ends."""
        if not self.writer:
            yield
            return
        require(self._is_ours(), f"{self.path} exists and is not a minillm run. Choose another --out.")
        created = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / LOCK).acquire(blocking=False)
        except filelock.Timeout:
            raise UsageError(f"Another trainer is using {self.path}. Wait for it, or choose another --out.") from None
        with lock:
            try:
                yield
            finally:
                if created and {path.name for path in self.path.iterdir()} <= {LOCK}:  # refused before it began
                    shutil.rmtree(self.path)

    def _is_ours(self) -> bool:
        if not self.path.is_dir():
            return not self.path.exists()
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            return json.loads((self.path / RUN_MARKER).read_bytes())["program"] == "minillm"
        leftovers = {path.name for path in self.path.iterdir()} - {LOCK, f".{RUN_MARKER}.partial"}
        return not leftovers or any(self.path.glob(f"step-*/{native.WEIGHTS}"))

    def resume(self) -> tuple[Checkpoint, Weights] | None:
        """The newest whole checkpoint and its optimizer state, if its settings are ours. Changes nothing on disk."""
        steps = native.saved_steps(self.path)
        for step in steps:
            folder = native.step_folder(self.path, step)
            try:
                training = native.read_header(folder)["training"]
                require(training, f"{self.path} exists and is not a minillm run. Choose another --out.")
                self._refuse_changes(training["settings"])
                saved = native.read(folder), native.read_optimizer(folder)
            except native.DamagedError as error:
                log.warning(f"{error.file} is damaged; falling back to the checkpoint before it.")
                continue
            self.step, self.best_step, self.best_loss = step, training["best_step"], training["best_loss"]
            return saved
        require(not steps, f"Every checkpoint in {self.path} is damaged. Restore one, or choose another --out.")
        return None

    def _refuse_changes(self, before: dict[str, Any]) -> None:
        # An unset --dtype means the run's own, and so does an --init that no longer opens.
        self.settings |= {name: before[name] for name in ("dtype", "init") if self.settings[name] is None}
        content = {"data": "text", "val_data": "text", "init": "model"}
        changes = [
            f"the {content[name]} of {flag(name)} differs"
            if name in content
            else f"{flag(name)} was {_shown(before.get(name))} and is now {_shown(now)}"
            for name, now in self.settings.items()
            if before.get(name) != now
        ]
        remedy = "Repeat its flags and --preset to resume, or choose another --out (with --init to build on this run)."
        require(not changes, f"{self.path} holds a run with other settings: {'; '.join(changes)}. {remedy}")

    def rewind(self) -> None:
        """Drop what came after the checkpoint that training goes on from, so that nothing appears twice."""
        if not self.writer:
            return
        self._replace(RUN_MARKER, json.dumps({"program": "minillm", "format": native.FORMAT}) + "\n")
        rows = read_metrics(self.path) if (self.path / METRICS).exists() else []
        self._replace(METRICS, "".join(json.dumps(row) + "\n" for row in rows if row["step"] <= self.step))
        (self.path / RESULT).unlink(missing_ok=True)
        for step in native.saved_steps(self.path):
            if step > self.step:  # damaged
                self._remove(step)
        for leftover in self.path.glob(".step-*"):
            shutil.rmtree(leftover)

    def record(self, row: dict[str, Any]) -> None:
        if self.writer:
            with self._explained(METRICS), (self.path / METRICS).open("a") as file:
                file.write(json.dumps(row) + "\n")

    def save(self, checkpoint: Checkpoint, optimizer: Weights) -> None:
        """Write a checkpoint, and only then remove all but it, the one before it and the best."""
        previous, self.step = self.step, checkpoint.step
        if not self.writer:
            return
        native.sync(self.path / METRICS)
        training = {"settings": self.settings, "best_step": self.best_step, "best_loss": self.best_loss}
        native.write(checkpoint, native.step_folder(self.path, self.step), optimizer, training)
        keep = {self.step, previous, self.best_step}
        with contextlib.suppress(native.DamagedError):  # falling back to `previous` makes its best the best again
            keep.add(native.read_header(native.step_folder(self.path, previous))["training"]["best_step"])
        for step in set(native.saved_steps(self.path)) - keep:
            self._remove(step)

    def finish(self, result: dict[str, Any]) -> None:
        if self.writer:
            self._replace(RESULT, json.dumps(result) + "\n")

    def _remove(self, step: int) -> None:
        folder = native.step_folder(self.path, step)
        shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.removed")))  # never half there

    def _replace(self, name: str, text: str) -> None:
        with self._explained(name):
            aside = self.path / f".{name}.partial"
            aside.write_text(text)
            native.sync(aside)
            aside.replace(self.path / name)

    @contextlib.contextmanager
    def _explained(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(f"Could not write {self.path / name}: {error}. Free some space and resume.") from None


def _shown(value: object) -> str:
    return "not set" if value is None else str(value)
