"""Holding a run's folder and writing to it. Every write leaves it fit to resume from."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import filelock

from minillm.errors import UsageError, import_extra, require
from minillm.model.weights import Params
from minillm.storage import native, runs
from minillm.storage.checkpoint import Checkpoint
from minillm.system import disk

Figures = dict[str, float]  # a row of metrics.jsonl
Settings = dict[str, Any]  # as stored in checkpoint.json


class Run:
    """Among several processes, all read the folder and only the `writer` changes it."""

    def __init__(self, path: Path, writer: bool):
        self.path, self.writer = path, writer
        self.settings: Settings = {}
        self.order = 0  # the seed of the batches
        self.keep: int | str | None = None
        self.step = 0  # of the checkpoint that training would go on from
        self.best_step: int | None = None
        self.best_loss: float | None = None
        self.behaviour: Figures = {}  # what checks.py found of the code, at the checkpoint that training goes on from
        self.code = ""  # a digest that tells `compare` two variants from two seeds
        self.lacks_before_decay = False  # at `step`, as the folder was found
        self.events: Events | None = None
        # A run that is made longer leaves the shorter one whole until it first saves, and so holds its rows back.
        self.held_rows: list[Figures] | None = None

    @contextlib.contextmanager
    def claimed(self) -> Iterator["Run"]:
        """Hold the folder against other trainers. The system frees the lock however this process ends."""
        if not self.writer:
            yield self
            return
        runs.check_output("--out", self.path)
        require(self._is_ours(), f"{self.path} exists and is not a minillm run. Choose another --out.")
        created = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / runs.LOCK).acquire(blocking=False)
        except filelock.Timeout:
            raise UsageError(f"Another trainer is using {self.path}. Wait for it, or choose another --out.") from None
        try:
            with lock:
                yield self
        finally:
            if self.events:
                self.events.close()
            if created and disk.contents(self.path) <= {runs.LOCK}:  # refused before it began
                shutil.rmtree(self.path, ignore_errors=True)  # only now, since Windows keeps an open file

    def _is_ours(self) -> bool:
        if not self.path.is_dir():
            return not self.path.exists()
        leftovers = disk.contents(self.path) - {runs.LOCK, f".{runs.MARKER}.partial"}
        saved = (runs.is_checkpoint(runs.step_folder(self.path, step)) for step in runs.saved_steps(self.path))
        return bool(runs.read_marker(self.path)) or not leftovers or any(saved)

    def begin(self, budget: dict[str, Any] | None, tensorboard: bool) -> None:
        if not self.writer:
            return
        marker = {"program": "minillm", "format": runs.FORMAT} | (runs.read_marker(self.path) if self.step else {})
        disk.replace_text(self.path / runs.MARKER, json.dumps(marker | ({"budget": budget} if budget else {})) + "\n")
        for kind in runs.STEP, runs.BEFORE_DECAY:
            for leftover in self.path.glob(f".{kind}-*"):
                shutil.rmtree(leftover, ignore_errors=True)
        self.events = Events(self.path / runs.EVENTS) if tensorboard else None
        if self.held_rows is None:
            self._rewind_metrics([])
            self._drop_later(self.step)

    def _rewind_metrics(self, rows: list[Figures]) -> None:
        """Drop the rows after the checkpoint that training went on from, so that none appears twice. Others' stay."""
        file = self.path / runs.METRICS
        lines = file.read_bytes().splitlines(keepends=True) if file.exists() else []
        kept = [x for x in lines if x.endswith(b"\n") and runs.metrics_row(x).get("step", 0) <= self.step]
        text = b"".join(kept).decode(errors="surrogateescape")
        disk.replace_text(file, text + "".join(json.dumps(row) + "\n" for row in rows))
        if self.events:
            self.events.restart(runs.read_metrics(self.path))

    def _drop_later(self, step: int) -> None:
        """They are damaged, or the end of a shorter run."""
        (self.path / runs.RESULT).unlink(missing_ok=True)
        for kind in runs.STEP, runs.BEFORE_DECAY:
            for saved in runs.saved_steps(self.path, kind):
                if saved > self.step and (saved, kind) != (step, runs.STEP):
                    disk.remove_folder(runs.step_folder(self.path, saved, kind))

    def record(self, row: Figures, seconds: float) -> None:
        if self.writer:
            with disk.explained(self.path / runs.SECONDS), disk.open_text(self.path / runs.SECONDS, "a") as file:
                file.write(f"{row['step']} {seconds:.3f}\n")
        if self.held_rows is not None:
            self.held_rows.append(row)
        elif self.writer:
            with disk.explained(self.path / runs.METRICS), disk.open_text(self.path / runs.METRICS, "a") as file:
                file.write(json.dumps(row) + "\n")
            if self.events:
                self.events.add(row)

    def save(self, checkpoint: Checkpoint, optimizer: Params, kind: str = runs.STEP) -> None:
        """Write a checkpoint, and only then remove what it makes needless."""
        if self.writer:
            folder = runs.step_folder(self.path, checkpoint.step, kind)
            names = "settings", "best_step", "best_loss", "order", "keep", "behaviour", "code"
            training = {name: getattr(self, name) for name in names}
            if self.held_rows is None:
                disk.sync(self.path / runs.METRICS)
                native.write_checkpoint(checkpoint, folder, optimizer, training)
            else:  # the shorter run may have a checkpoint of the same name
                native.write_checkpoint(
                    checkpoint, aside := folder.with_name(f".{folder.name}.new"), optimizer, training
                )
                self._rewind_metrics(self.held_rows)
                if folder.exists():
                    disk.remove_folder(folder)
                aside.rename(folder)
                self._drop_later(checkpoint.step)
            self._prune(checkpoint.step, kind)
        if kind == runs.STEP:
            self.step, self.held_rows = checkpoint.step, None

    def _prune(self, newest: int, kind: str) -> None:
        steps = runs.saved_steps(self.path, kind)
        kept = {newest}
        if kind == runs.STEP:
            kept |= {*steps[: None if self.keep == "all" else int(self.keep or 2)], self.best_step or newest}
            for previous in kept.intersection(steps[1:2]):  # falling back to it makes its best the best again
                with contextlib.suppress(runs.DamagedError):
                    kept.add(runs.read_header(runs.step_folder(self.path, previous))["training"]["best_step"])
        for step in steps:
            folder = runs.step_folder(self.path, step, kind)
            if step not in kept:
                disk.remove_folder(folder)
            elif self.keep and step not in steps[:2]:
                runs.drop_optimizer(folder)

    def finish(self, result: dict[str, Any]) -> None:
        if self.writer:
            disk.replace_text(self.path / runs.RESULT, json.dumps(result) + "\n")


def tensorboardx() -> ModuleType:
    return import_extra("tensorboardX", "tensorboard", "--tensorboard needs")


class Events:
    """The metrics for TensorBoard."""

    def __init__(self, folder: Path):
        self.folder = folder
        self.writer: Any = None

    def restart(self, rows: list[dict[str, float]]) -> None:
        """Events cannot be taken back, so after a resume they are written anew, and no step stands twice."""
        for file in self.folder.glob("events.out.tfevents.*"):
            file.unlink()
        self.writer = tensorboardx().SummaryWriter(str(self.folder.resolve()), flush_secs=10)
        for row in rows:
            self.add(row)

    def add(self, row: dict[str, float]) -> None:
        for name, value in row.items():
            if name != "step":
                self.writer.add_scalar(name, value, row["step"])

    def close(self) -> None:
        if self.writer:
            self.writer.close()
