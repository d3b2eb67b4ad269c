"""Which checkpoint a run goes on from. Nothing here changes the disk."""

from dataclasses import replace
from pathlib import Path

from minillm.errors import require
from minillm.model.gpt import GPT
from minillm.model.weights import Weights
from minillm.storage import native, runs
from minillm.storage.checkpoint import Checkpoint
from minillm.system.progress import log
from minillm.training.config import Recipe
from minillm.training.identity import Settings, changes
from minillm.training.run import Run


def _folders(run: Path) -> list[Path]:
    """Latest first."""
    saved = [(step, kind) for kind in (runs.STEP, runs.BEFORE_DECAY) for step in runs.saved_steps(run, kind)]
    return [runs.step_folder(run, step, kind) for step, kind in sorted(saved, reverse=True)]


def stored_settings(run: Path) -> tuple[Path, Settings] | None:
    """The latest checkpoint whose description opens, and its settings."""
    for folder in _folders(run):
        if runs.opens(folder, weights=False):
            training = runs.read_header(folder)["training"]
            require(training, f"{run} exists and is not a minillm run. Choose another --out.")
            return folder, training["settings"]
    return None


def refuse_changes(run: Path, before: Settings, now: Settings) -> None:
    """More steps carry a run on."""
    found = changes(before, now | {"steps": min(before["steps"], now["steps"] or before["steps"])})
    remedy = "Repeat its flags and --preset to resume, or choose another --out (with --init to build on this run)."
    require(not found, f"{run} holds a run with other settings: {'; '.join(found)}. {remedy}")


def resume(run: Run, recipe: Recipe, kind: type[GPT]) -> tuple[Checkpoint, Weights] | None:
    """The latest whole checkpoint that a run of this length would have passed through, and its optimizer state.

    One from a shorter run counts only if its rate had not begun to decay. Failing that, the latest of all serves.
    """
    on_course: list[tuple[Path, dict]] = []
    decayed: list[tuple[Path, dict]] = []
    for folder in _folders(run.path):
        try:
            header = runs.read_header(folder)
        except runs.DamagedError as error:
            log.warning(f"{error.file} is damaged; falling back to the checkpoint before it.")
            continue
        refuse_changes(run.path, before := header["training"]["settings"], run.settings)
        fits = before["steps"] == recipe.steps or header["step"] <= replace(recipe, steps=before["steps"]).level_steps
        (on_course if fits else decayed).append((folder, header))
    for folder, header in on_course + decayed:
        try:
            saved = native.read_checkpoint(folder, kind), native.read_optimizer(folder)
        except runs.DamagedError as error:
            log.warning(f"{error.file} is damaged; falling back to the checkpoint before it.")
            continue
        training = header["training"]
        run.step, run.best_step, run.best_loss = header["step"], training["best_step"], training["best_loss"]
        run.order = training.get("order", recipe.seed)
        run.keep = run.keep or (on_course + decayed)[0][1]["training"].get("keep")  # forgetting the flag loses nothing
        if decayed or training["settings"]["steps"] < recipe.steps:
            run.held_rows = []
            start = "which was kept from before the rate's decay" if on_course else "whose rate had already decayed"
            log.info(f"Carrying {run.path} on to {recipe.steps:,} steps from step {run.step:,}, {start}.")
        _recover_best(run, announce=run.held_rows is None)
        return saved
    require(not _folders(run.path), f"Every checkpoint in {run.path} is damaged. Restore one, or choose another --out.")
    return None


def _recover_best(run: Run, announce: bool) -> None:
    if run.best_step and not runs.opens(lost := runs.step_folder(run.path, run.best_step)):
        run.best_step, run.best_loss = runs.best_surviving(run.path, run.step) or (None, None)
        if announce:
            log.warning(f"{lost} is damaged or missing. The best that survives is step {run.best_step or run.step}.")
