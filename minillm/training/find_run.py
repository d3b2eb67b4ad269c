"""Finding the stored run that a command refers to, and the checkpoint to resume from. Nothing here writes to disk.

Two commands refer to the same run if the settings that affect the result are equal. Data is compared by content.
"""

import contextlib
import hashlib
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from minillm.core.parameters import Params
from minillm.errors import UsageError, flag, require
from minillm.legacy.migrate import Header
from minillm.legacy.resuming import DataChangedError
from minillm.storage import native, runs
from minillm.system.disk import Place
from minillm.system.progress import log
from minillm.training.config import TrainConfig

Settings = dict[str, Any]  # keyed by the names of `train`'s flags
DEFAULT_FOLDER = Path("checkpoints")


class Saved(NamedTuple):
    """One of a run's checkpoints."""

    folder: Path
    header: Header
    run: Path
    step: int
    training: dict[str, Any]
    settings: Settings

    @property
    def first_format(self) -> int:
        """The checkpoint format in which the run began. The run keeps that release's defaults, split and batches."""
        return self.training["first_format"]

    @classmethod
    def read(cls, folder: Path) -> "Saved":
        header = runs.read_header(folder)
        require(header["training"], f"{folder.parent} exists and is not a minillm run. Choose another --out.")
        return cls(folder, header, folder.parent, header["step"], header["training"], native.settings_of(header))


def steps_before_decay(settings: Settings) -> int:
    """Return the number of steps before the learning rate decays. A longer run can continue from this step."""
    return int(settings["steps"] * (1 - settings["decay"]))


def _folders(run: Path) -> list[Path]:
    """Return the run's checkpoint folders, latest first."""
    saved = [(step, kind) for kind in (runs.STEP, runs.BEFORE_DECAY) for step in runs.saved_steps(run, kind)]
    return [runs.step_folder(run, step, kind) for step, kind in sorted(saved, reverse=True)]


def latest(run: Path) -> Saved | None:
    """Return the latest checkpoint whose header and tokenizer are intact. The weights are not checked."""
    return next((Saved.read(folder) for folder in _folders(run) if runs.opens(folder, weights=False)), None)


def stored_runs(out: Path | None) -> list[Saved]:
    """Return the latest checkpoint of the run in `out`.

    Without `out`, return the latest checkpoint of every run in the default folder, oldest format first.
    """
    if out:
        return list(filter(None, [latest(out)]))
    found: list[Saved] = []
    for run in sorted(DEFAULT_FOLDER.glob("*")):
        with contextlib.suppress(UsageError, OSError):  # an unreadable folder cannot be this command's run
            found += filter(None, [latest(run)])
    return sorted(found, key=lambda saved: saved.header["format"])


def find(out: Place | None, name: str, resolve: Callable[[Saved], Any]) -> tuple[Saved | None, Any]:
    """Return the stored run for which `resolve` raises no error, and its result. A run in --out must match."""
    for saved in stored_runs(Path(out).expanduser() if out else None):
        try:
            return saved, resolve(saved)
        except UsageError as error:
            # Different text gets a different folder, so an unfinished run would silently start again from step 0.
            is_unfinished = saved.run.name.startswith(f"{name}-") and not runs.read_result(saved.run)
            if out or (is_unfinished and isinstance(error, DataChangedError)):
                raise
    return None, None


def stored_choices(saved: Saved, asked: TrainConfig, context_fits_data: bool) -> Settings:
    """Return the settings that were chosen automatically for a stored run, and that still apply to this command."""
    chosen = dict(saved.training["chosen"])
    timed = chosen.pop("minutes", None)
    before = f"--minutes {timed:g}" if timed else "no --minutes"
    remedy = "Repeat its command, adding a higher --steps if you want to train longer, or choose another --out."
    require(asked.minutes in (None, timed), f"{saved.run} holds a run that was started with {before}. {remedy}")
    if timed != asked.minutes:  # the settings that --minutes chose are now given as flags
        chosen = {"attention_dropout": chosen.get("attention_dropout")}
    elif not (timed or context_fits_data):
        chosen.pop("context", None)  # the context comes from the preset
    return chosen | {"dtype": saved.settings["dtype"]}


def default_folders(settings: Settings, name: str) -> Iterator[Path]:
    """Yield the default folders that hold a run with these settings, and then an unused folder."""
    yield from (saved.run for saved in stored_runs(None) if not _changed(saved.settings, settings))
    stem = f"{name}-{hashlib.sha256(repr(settings).encode()).hexdigest()[:6]}"
    paths = (DEFAULT_FOLDER / (f"{stem}-{number}" if number > 1 else stem) for number in itertools.count(1))
    yield next(path for path in paths if not latest(path))


def _changed(before: Settings, now: Settings) -> list[str]:
    """Return the names of the settings that differ.

    A setting that only one side has was added by a code edit. It is ignored here, because the run's code record shows
    whether the edit matters.
    """
    ignored = ["vocab_size", "dtype", *(name for name in ("steps", "context") if not now[name])]
    return [name for name in now if name not in ignored and before.get(name, now[name]) != now[name]]


def require_same_run(saved: Saved, now: Settings, may_be_longer: bool = True) -> None:
    before = saved.settings
    changed = _changed(before, now | {"steps": min(before["steps"], now["steps"] or 0)} if may_be_longer else now)
    if changed and saved.header["format"] < runs.FORMAT and set(changed) <= {"data", "val_data"}:
        raise DataChangedError(saved.run)

    def described(name: str) -> str:
        if name in ("data", "val_data", "init"):
            return f"the {'model' if name == 'init' else 'text'} of {flag(name)} differs"
        values = ["not set" if x[name] is None else str(x[name]) for x in (before, now)]
        labels = {"model_class": "the model's class", "loss": "the loss"}
        label = "train's optimizer=" if "()" in "".join(values) else labels.get(name, flag(name))
        return f"{label} was {values[0]} and is now {values[1]}"

    remedy = (
        f"To resume it, repeat its command. Otherwise choose another --out, with --init {saved.run} to fine-tune it."
    )
    require(not changed, f"{saved.run} has different settings: {'; '.join(map(described, changed))}. {remedy}")


def read_latest(run: Path, settings: Settings) -> tuple[Saved | None, Params, Params]:
    """Return the latest intact checkpoint to resume from, with its weights and optimizer state.

    When a shorter run is extended, a checkpoint from before its learning rate decay is preferred. If there is no such
    checkpoint, the latest one is used.
    """
    found = []
    for folder in _folders(run):
        with _skip_if_damaged():
            found.append(Saved.read(folder))
            require_same_run(found[-1], settings)

    def has_decayed(saved: Saved) -> bool:
        return saved.settings["steps"] < settings["steps"] and saved.step > steps_before_decay(saved.settings)

    for saved in sorted(found, key=has_decayed):
        if runs.was_pruned(saved.folder):
            continue
        with _skip_if_damaged():
            native.read_tokenizer(saved.folder)
            arrays = native.read_params(saved.folder), native.read_opt_state(saved.folder)
            if found[0].settings["steps"] < settings["steps"]:
                how = "after its learning rate decay" if has_decayed(saved) else "before its learning rate decay"
                log.info(f"Extending {run} to {settings['steps']:,} steps from step {saved.step:,}, {how}.")
            return saved, *arrays
    require(not _folders(run), f"Every checkpoint in {run} is damaged. Restore one, or choose another --out.")
    return None, {}, {}


@contextlib.contextmanager
def _skip_if_damaged() -> Iterator[None]:
    try:
        yield
    except runs.DamagedError as error:
        log.warning(f"{error.file} is damaged; falling back to the checkpoint before it.")
