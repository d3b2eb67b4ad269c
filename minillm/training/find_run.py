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
    def first_format(self) -> int:
        """The format in which the run began. It keeps the defaults, split and batches of that release."""
        return self.training["first_format"]

    @classmethod
    def read(cls, folder: Path) -> "Saved":
        header = runs.read_header(folder)
        require(header["training"], f"{folder.parent} exists and is not a minillm run. Choose another --out.")
        return cls(folder, header, folder.parent, header["step"], header["training"], native.settings_of(header))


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
    """Return the settings that a stored run chose for itself, as far as this command leaves them open."""
    chosen = dict(saved.training["chosen"])
    timed = chosen.pop("minutes", None)
    before = f"--minutes {timed:g}" if timed else "no --minutes"
    remedy = "Repeat its command, extend it with its flags and more --steps, or choose another --out."
    require(asked.minutes in (None, timed), f"{saved.run} holds a run that had {before}. {remedy}")
    if timed != asked.minutes:  # its choices are now given as flags
        chosen = {"attention_dropout": chosen.get("attention_dropout")}
    elif not (timed or context_fits_data):
        chosen.pop("context", None)  # it is the preset's
    return chosen | {"dtype": saved.settings["dtype"]}


def default_folders(settings: Settings, name: str) -> Iterator[Path]:
    """Those that hold a run of these settings, and then a new one."""
    yield from (saved.run for saved in stored_runs(None) if not _changed(saved.settings, settings))
    stem = f"{name}-{hashlib.sha256(repr(settings).encode()).hexdigest()[:6]}"
    paths = (DEFAULT_PLACE / (f"{stem}-{number}" if number > 1 else stem) for number in itertools.count(1))
    yield next(path for path in paths if not latest(path))


def _changed(before: Settings, now: Settings) -> list[str]:
    """A setting that only one side knows was added by an edit. Whether it matters shows in the run's program."""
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

    remedy = "Repeat its flags and --preset to resume, or choose another --out (with --init to build on this run)."
    require(not changed, f"{saved.run} holds a run with other settings: {'; '.join(map(described, changed))}. {remedy}")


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
