"""Which run a command means, and which checkpoint that goes on from. Nothing here changes the disk.

Two commands are the same run if the settings that decide the result are equal, with data known by its content.
"""

import hashlib
import os
from pathlib import Path

import numpy as np

from minillm.errors import flag, require
from minillm.model.weights import Params, params_of
from minillm.storage import native, runs
from minillm.storage.checkpoint import Checkpoint, read_arrays
from minillm.storage.runs import LATER
from minillm.system.disk import as_paths
from minillm.system.progress import log
from minillm.text.corpus import Corpus
from minillm.training import data
from minillm.training.config import Resolved, TrainConfig
from minillm.training.optimizer import steps_before_decay
from minillm.runs.folder import Run, Settings

Texts = tuple[Corpus, Corpus]  # to train on and to validate on
# A default folder is named by a hash of these, in this order. Changing either would orphan users' runs.
FIRST = ("init", "tokenizer", "positions", "layers", "heads", "width", "context", "dropout", "untied", "future_layers",
         "future_input", "lookahead", "freeze_trunk", "steps", "batch_size", "learning_rate", "optimizer", "seed",
         "dtype", "val_tokens", "data", "val_data")  # fmt: skip
_SAME_AS_UNSET = {"future_layers": 0, "future_input": "all", "lookahead": 1}


def deciding_settings(config: TrainConfig, texts: Texts, known: Settings) -> Settings:
    """`known` holds what a config cannot: a digest of --init, and the names of a user's functions."""
    values = vars(config) | known | {"data": texts[0].stats.digest, "val_data": texts[1].stats.digest}
    first = {name: None if values[name] == _SAME_AS_UNSET.get(name) else values[name] for name in FIRST}
    return first | {name: usual if values[name] is None else values[name] for name, usual in LATER.items()}


def default_folder(config: TrainConfig, settings: Settings) -> Path:
    """The same command finds the same folder, and any other command a new one."""
    hashed = {name: value for name, value in settings.items() if name not in LATER or value != LATER[name]}
    hashed |= {name: value for name in ("minutes", "epochs") if (value := getattr(config, name))}
    data = Path(as_paths(config.data)[0]).resolve().stem if config.data else "pydoc"
    data = data.replace(":", "-") if os.name == "nt" else data  # as in wikitext-2:train
    return Path("checkpoints", f"{data}-{hashlib.sha256(repr(hashed).encode()).hexdigest()[:6]}")


def changes(before: Settings, now: Settings) -> list[str]:
    before, content = LATER | before, {"data": "text", "val_data": "text", "init": "model"}
    labels = {"model_class": "the model's class", "loss": "the loss"}

    if "()" in f"{before.get('optimizer')}{now['optimizer']}":  # a user's, which no flag can give
        labels["optimizer"] = "train's optimizer="

    def shown(value: object) -> str:
        return "not set" if value is None else str(value)

    return [
        f"the {content[name]} of {flag(name)} differs"
        if name in content
        else f"{labels.get(name, flag(name))} was {shown(before.get(name))} and is now {shown(value)}"
        for name, value in now.items()
        if before.get(name) != value
    ]


def weights_digest(checkpoint: Checkpoint) -> str:
    digest = hashlib.sha256()
    for array in params_of(checkpoint.model).values():
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def function_name(function: object) -> str | None:
    function = getattr(function, "func", function)  # of a functools.partial
    return None if function is None else getattr(function, "__name__", type(function).__name__)


def find_run(config: TrainConfig, known: Settings, suffix: str) -> tuple[Path, Texts]:
    settings = deciding_settings(config, texts := data.open_corpora(config), known)
    path = Path(config.out or f"{default_folder(config, settings)}{suffix}").expanduser()
    _refuse_if_read_anew(config, deciding_settings(config, texts, known), path, texts)
    return path, texts


def _refuse_if_read_anew(config: TrainConfig, settings: Settings, path: Path, texts: Texts) -> None:
    """Other text means another default folder, so an unfinished run would be started again in silence."""
    for run in [path] if config.out or runs.saved_steps(path) else sorted(path.parent.glob("*")):
        if data.is_older(run) and (config.out or not runs.read_result(run)) and (stored := stored_settings(run)):
            then = settings | {name: stored[1][name] for name in ("data", "val_data")}
            if config.out or default_folder(config, then) == run:
                data.refuse_if_read_anew(config, stored[0], texts, same_text=then == settings)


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


def resume(run: Run, config: Resolved) -> tuple[Params, int] | None:
    """The latest whole checkpoint that a run of this length would have passed through: its state and tokens.

    One from a shorter run counts only from before its decay. Failing that, the latest of all serves.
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
        fits = before["steps"] == config.steps or header["step"] <= steps_before_decay(before["steps"], config.decay)
        (on_course if fits else decayed).append((folder, header))
    for folder, header in on_course + decayed:
        if runs.was_pruned(folder):
            continue
        try:
            saved = read_arrays(runs.verified(folder / runs.WEIGHTS)) | native.read_optimizer(folder)
            native.read_tokenizer(folder)
        except runs.DamagedError as error:
            log.warning(f"{error.file} is damaged; falling back to the checkpoint before it.")
            continue
        training = header["training"]
        run.step, run.best_step, run.best_loss = header["step"], training["best_step"], training["best_loss"]
        run.order, run.behaviour = training.get("order", config.seed), training.get("behaviour", {})
        run.keep = run.keep or (on_course + decayed)[0][1]["training"].get("keep")  # forgetting the flag loses nothing
        if decayed or training["settings"]["steps"] < config.steps:
            run.held_rows = []
            start = (
                "which was kept from before the learning rate's decay"
                if on_course
                else "whose learning rate had already decayed"
            )
            log.info(f"Carrying {run.path} on to {config.steps:,} steps from step {run.step:,}, {start}.")
        run.lacks_before_decay = run.held_rows is None and run.step not in runs.saved_steps(run.path, runs.BEFORE_DECAY)
        _recover_best(run, announce=run.held_rows is None)
        return saved, header["tokens_trained"] or 0
    require(not _folders(run.path), f"Every checkpoint in {run.path} is damaged. Restore one, or choose another --out.")
    return None


def _recover_best(run: Run, announce: bool) -> None:
    if run.best_step and not runs.opens(lost := runs.step_folder(run.path, run.best_step)):
        run.best_step, run.best_loss = runs.best_surviving(run.path, run.step) or (None, None)
        if announce:
            log.warning(f"{lost} is damaged or missing. The best that survives is step {run.best_step or run.step}.")
