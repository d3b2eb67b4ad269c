"""Choosing a run's best checkpoint among those that still load: by exact match if it is used, and then by loss."""

import contextlib
import math
from pathlib import Path
from typing import NamedTuple

from minillm.errors import require
from minillm.storage import runs
from minillm.system.progress import log


class Best(NamedTuple):
    """The best checkpoint so far. `step` and `loss` are None until the run's first validation."""

    step: int | None = None
    loss: float | None = None
    exact: float | None = None  # None unless the run ranks its checkpoints by exact match

    @property
    def rank(self) -> tuple[float, float]:
        """A sort key in which lower is better."""
        return -(self.exact or 0), math.inf if self.loss is None else self.loss


def recorded_in(checkpoint: Path) -> Best:
    """Return the run's best checkpoint at the time this checkpoint was saved, as recorded in its header."""
    with contextlib.suppress(runs.DamagedError):
        if training := runs.read_header(checkpoint)["training"]:
            return Best(training["best_step"], training["best_loss"], training["best_exact"])
    return Best()


def best_intact(checkpoint: Path, step: int, weights: bool = True, announce: bool = True) -> Best:
    """Return the best checkpoint up to `step`. If it is damaged or missing, return the best intact one."""
    run, best = checkpoint.parent, recorded_in(checkpoint)
    named = runs.step_folder(run, best.step) if best.step else checkpoint
    if runs.opens(named, weights):
        return best
    rows = runs.read_metrics(run) if (run / runs.METRICS).is_file() else []
    known = {
        x["step"]: Best(x["step"], x.get("val_loss"), None if best.exact is None else x.get("val_exact")) for x in rows
    }
    ranked = sorted((known.get(x, Best(x)) for x in runs.saved_steps(run) if x <= step), key=lambda x: x.rank)
    found = next((x for x in ranked if runs.opens(runs.step_folder(run, x.step or 0), weights)), Best())
    if announce and found.step:
        log.warning(f"{named} is damaged or missing. The best intact checkpoint is step {found.step}.")
    return found


def best_checkpoint(run: Path, weights: bool = True) -> Path:
    """Return the folder of the best checkpoint of a run, including the shorter runs that it extends.

    If `weights` is False, the weights' checksums are not verified.
    """
    parts = [part for part in (run, *runs.earlier_runs(run)) if runs.saved_steps(part)]
    require(parts, f"{run} has no checkpoint yet. Train until it saves one.")
    found = {}
    for part in parts:
        latest = runs.step_folder(part, step := runs.saved_steps(part)[0])
        best = best_intact(latest, step, weights)
        if best.step:
            found[runs.step_folder(part, best.step)] = best.rank
        elif runs.opens(latest, weights):  # before the first validation, use the latest checkpoint
            found[latest] = best.rank
    require(found, f"{run} holds only damaged checkpoints. Restore one, or train again.")
    return min(found, key=found.__getitem__)
