"""Which run a command means, and which checkpoint that goes on from. Nothing here changes the disk.

Two commands are the same run if the settings that decide the result are equal, with data known by its content.
"""

import contextlib
import hashlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from minillm.data.batches import Batches
from minillm.errors import UsageError, flag, require
from minillm.experiments.model_class import Params
from minillm.legacy.migrate import Header
from minillm.storage import native, runs
from minillm.system.progress import log

Settings = dict[str, Any]  # by the names of `train`'s flags
DEFAULT_PLACE = Path("checkpoints")


class Saved(NamedTuple):
    """One of a run's checkpoints."""

    folder: Path
    header: Header
    run: Path
    step: int
    training: dict[str, Any]
    settings: Settings

    @property
    def is_older(self) -> bool:
        return self.header["format"] < runs.FORMAT

    @classmethod
    def read(cls, folder: Path) -> "Saved":
        header = runs.read_header(folder)
        require(header["training"], f"{folder.parent} exists and is not a minillm run. Choose another --out.")
        return cls(folder, header, folder.parent, header["step"], header["training"], native.settings_of(header))


class ReadOtherwise(UsageError):
    def __init__(self, saved: Saved):
        super().__init__(
            f"{saved.run} holds a run of an earlier release, and its files give other text now: they have changed, or "
            f"that release read them otherwise (see CHANGELOG.md). Choose a new --out, with --init {saved.run} to "
            "build on it, or finish it with that release."
        )


def steps_before_decay(settings: Settings) -> int:
    """A longer run would have taken these too."""
    return int(settings["steps"] * (1 - settings["decay"]))


def _folders(run: Path) -> list[Path]:
    """Latest first."""
    saved = [(step, kind) for kind in (runs.STEP, runs.BEFORE_DECAY) for step in runs.saved_steps(run, kind)]
    return [runs.step_folder(run, step, kind) for step, kind in sorted(saved, reverse=True)]


def latest(run: Path) -> Saved | None:
    """The latest checkpoint whose description opens."""
    return next((Saved.read(folder) for folder in _folders(run) if runs.opens(folder, weights=False)), None)


def stored_runs(out: Path | None) -> list[Saved]:
    """The latest checkpoint of the run in `out` or, without one, of each in the default place, oldest format first."""
    if out:
        return list(filter(None, [latest(out)]))
    found: list[Saved] = []
    for run in sorted(DEFAULT_PLACE.glob("*")):
        with contextlib.suppress(UsageError, OSError):  # it is no run that this command could mean
            found += filter(None, [latest(run)])
    return sorted(found, key=lambda saved: saved.header["format"])


def default_folders(settings: Settings, name: str) -> Iterator[Path]:
    """Those that hold a run of these settings, and then a new one."""
    yield from (saved.run for saved in stored_runs(None) if not _changed(saved.settings, settings))
    stem = f"{name}-{hashlib.sha256(repr(settings).encode()).hexdigest()[:6]}"
    paths = (DEFAULT_PLACE / (f"{stem}-{number}" if number > 1 else stem) for number in itertools.count(1))
    yield next(path for path in paths if not latest(path))


def _changed(before: Settings, now: Settings) -> list[str]:
    """A setting that only one side knows was added by an edit. Whether it matters shows in the run's program."""
    still_open = [name for name in ("steps", "context") if not now[name]]
    return [
        name for name in now if name not in ("vocab_size", *still_open) and before.get(name, now[name]) != now[name]
    ]


def require_same_run(saved: Saved, now: Settings, may_be_longer: bool = True) -> None:
    before = saved.settings
    changed = _changed(before, now | {"steps": min(before["steps"], now["steps"] or 0)} if may_be_longer else now)
    if changed and saved.is_older and set(changed) <= {"data", "val_data"}:
        raise ReadOtherwise(saved)

    def described(name: str) -> str:
        if name in ("data", "val_data", "init"):
            return f"the {'model' if name == 'init' else 'text'} of {flag(name)} differs"
        values = ["not set" if x[name] is None else str(x[name]) for x in (before, now)]
        labels = {"model_class": "the model's class", "loss": "the loss"}
        label = "train's optimizer=" if "()" in "".join(values) else labels.get(name, flag(name))
        return f"{label} was {values[0]} and is now {values[1]}"

    remedy = "Repeat its flags and --preset to resume, or choose another --out (with --init to build on this run)."
    require(not changed, f"{saved.run} holds a run with other settings: {'; '.join(map(described, changed))}. {remedy}")


def require_same_tokens(saved: Saved, batches: Batches) -> None:
    """An earlier release may have marked other targets in the same pairs or chats."""
    if saved.is_older and batches.store.has_loss_mask and not runs.read_result(saved.run):
        targets = sum(int(batches.at(step)[1].sum()) for step in range(saved.step))
        if targets != saved.header["tokens_trained"]:
            raise ReadOtherwise(saved)


def read_latest(run: Path, settings: Settings) -> tuple[Saved | None, Params, Params]:
    """The latest whole checkpoint that a run of these settings would have passed through, with its arrays.

    One from a shorter run counts only from before its decay. Failing that, the latest of all serves.
    """
    found = []
    for folder in _folders(run):
        with _passing_over_damage():
            found.append(Saved.read(folder))
            require_same_run(found[-1], settings)

    def has_decayed(saved: Saved) -> bool:
        return saved.settings["steps"] < settings["steps"] and saved.step > steps_before_decay(saved.settings)

    for saved in sorted(found, key=has_decayed):
        if runs.was_pruned(saved.folder):
            continue
        with _passing_over_damage():
            native.read_tokenizer(saved.folder)
            arrays = native.read_params(saved.folder), native.read_opt_state(saved.folder)
            if found[0].settings["steps"] < settings["steps"]:
                how = "whose learning rate had already decayed" if has_decayed(saved) else "from before its decay"
                log.info(f"Carrying {run} on to {settings['steps']:,} steps from step {saved.step:,}, {how}.")
            return saved, *arrays
    require(not _folders(run), f"Every checkpoint in {run} is damaged. Restore one, or choose another --out.")
    return None, {}, {}


@contextlib.contextmanager
def _passing_over_damage() -> Iterator[None]:
    try:
        yield
    except runs.DamagedError as error:
        log.warning(f"{error.file} is damaged; falling back to the checkpoint before it.")
