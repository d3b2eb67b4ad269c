"""Locking a run folder and writing to it. The run can be resumed after any write."""

import contextlib
import itertools
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import jax

from minillm.checkpoint import Checkpoint
from minillm.core.parameters import Params
from minillm.errors import UsageError, require
from minillm.experiments.model_outputs import Predictions
from minillm.storage import best, native, runs
from minillm.system import disk
from minillm.system.progress import log
from minillm.training.find_run import Settings, steps_before_decay
from minillm.training.tensorboard import Events


class RunFolder:
    """The folder of a run. With several processes, all of them read it and only the first writes to it."""

    def __init__(self, path: Path):
        self.path = path
        self.writer = jax.process_index() == 0
        self.events: Events | None = None

    @contextlib.contextmanager
    def claimed(self) -> Iterator["RunFolder"]:
        """Lock the folder against other trainers. The operating system releases the lock even if this process dies."""
        if not self.writer:
            yield self
            return
        runs.check_output("--out", self.path)
        require(self._is_run_or_empty(), f"{self.path} exists and is not a minillm run. Choose another --out.")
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
                self.events.writer.close()
            if created and disk.contents(self.path) <= {runs.LOCK}:  # the run failed before it started
                shutil.rmtree(self.path, ignore_errors=True)  # after unlocking: Windows cannot delete open files

    def _is_run_or_empty(self) -> bool:
        if not self.path.is_dir():
            return not self.path.exists()
        leftovers = disk.contents(self.path) - {runs.LOCK, f".{runs.MARKER}.partial"}
        saved = (runs.is_checkpoint(runs.step_folder(self.path, step)) for step in runs.saved_steps(self.path))
        return bool(runs.read_marker(self.path)) or not leftovers or any(saved)

    def begin(self, step: int, settings: Settings, chosen: Settings, is_longer: bool, tensorboard: bool) -> None:
        """Prepare the folder for training from `step`.

        Later checkpoints and metrics are removed. They are either damaged, or the end of a shorter run that is being
        extended, which is copied to a subfolder first.
        """
        if not self.writer:
            return
        path = self.path
        marker = {"program": "minillm", "format": runs.FORMAT}
        if "minutes" in chosen:
            marker["budget"] = {"minutes": chosen["minutes"], "chosen": chosen}
        disk.replace_text(path / runs.MARKER, json.dumps(marker | (runs.read_marker(path) if step else {})) + "\n")
        for kind in runs.STEP, runs.BEFORE_DECAY, runs.EARLIER:
            for leftover in path.glob(f".{kind}-*"):
                shutil.rmtree(leftover, ignore_errors=True)
        if not step and (path / runs.SOURCE).exists():  # left by an attempt that saved no checkpoint
            disk.remove_folder(path / runs.SOURCE)
        if not (path / runs.SOURCE).exists():
            with disk.new_folder(path / runs.SOURCE) as folder:
                for name, text in runs.CORE_SOURCE.items():
                    (folder / name).write_bytes(text)

        if is_longer and (runs.read_result(path) or max(runs.saved_steps(path), default=0) > step):
            self._archive_shorter_run()
        (path / runs.RESULT).unlink(missing_ok=True)
        for kind in runs.STEP, runs.BEFORE_DECAY:
            for later in runs.saved_steps(path, kind):
                if later > step:
                    disk.remove_folder(runs.step_folder(path, later, kind))
        self._rewind_metrics(step)
        before_decay = runs.step_folder(path, step, runs.BEFORE_DECAY)
        if 0 < step == steps_before_decay(settings) < settings["steps"] and not before_decay.exists():
            with disk.new_folder(before_decay) as folder:  # the process was killed between this step's two saves
                shutil.copytree(runs.step_folder(path, step), folder, dirs_exist_ok=True)
        if tensorboard:
            self.write_events()

    def _archive_shorter_run(self) -> None:
        """Copy the shorter run to a subfolder, which can be loaded like any other run."""
        names = (self.path / f"{runs.EARLIER}-{number}" for number in itertools.count(1))
        earlier = next(name for name in names if not name.exists())
        with disk.new_folder(earlier) as folder:
            for name in runs.MARKER, runs.METRICS, runs.SECONDS, runs.RESULT:
                with contextlib.suppress(FileNotFoundError):
                    shutil.copy(self.path / name, folder)
            for kept in self.path / runs.SOURCE, *(runs.step_folder(self.path, x) for x in runs.saved_steps(self.path)):
                shutil.copytree(kept, folder / kept.name)
        log.info(f"A full copy of the shorter run is in {earlier}.")

    def _rewind_metrics(self, step: int) -> None:
        """Remove the metrics after `step`, so that no step appears twice. Lines from other programs are kept."""
        file = self.path / runs.METRICS
        lines = file.read_bytes().splitlines(keepends=True) if file.exists() else []
        kept = [x for x in lines if x.endswith(b"\n") and runs.metrics_row(x).get("step", 0) <= step]
        disk.replace_text(file, b"".join(kept).decode(errors="surrogateescape"))

    def write_events(self) -> None:
        if self.writer:
            self.events = Events(self.path / runs.EVENTS, runs.read_metrics(self.path))

    def record(self, row: dict[str, Any], seconds: float) -> None:
        if not self.writer:
            return
        for name, line in (runs.SECONDS, f"{row['step']} {seconds:.3f}"), (runs.METRICS, json.dumps(row)):
            with disk.explained(self.path / name), disk.open_text(self.path / name, "a") as file:
                file.write(line + "\n")
        if self.events:
            self.events.add(row)

    def save(
        self, kind: str, checkpoint: Checkpoint, predictions: Predictions, opt_state: Params, training: Settings
    ) -> None:
        """Write a checkpoint, and only then remove the older checkpoints that are no longer needed."""
        if not self.writer:
            return
        disk.sync(self.path / runs.METRICS)
        folder = runs.step_folder(self.path, checkpoint.step, kind)
        native.write_checkpoint(checkpoint, folder, predictions, opt_state, training)

        steps, keep = runs.saved_steps(self.path, kind), training["keep"]
        kept: set[int | None] = {checkpoint.step}
        if kind == runs.STEP:
            kept |= {*steps[: None if keep == "all" else keep or 2], training["best_step"]}
            # If this checkpoint is damaged, the run resumes from the previous one, so keep that one's best checkpoint
            # too.
            if steps[1:] and steps[1] in kept:
                kept.add(best.recorded_in(runs.step_folder(self.path, steps[1])).step)
        for step in steps:
            folder = runs.step_folder(self.path, step, kind)
            if step not in kept:
                disk.remove_folder(folder)
            elif keep and step not in steps[:2]:
                runs.drop_optimizer(folder)

    def finish(self, result: dict[str, Any]) -> None:
        if self.writer:
            disk.replace_text(self.path / runs.RESULT, json.dumps(result) + "\n")
