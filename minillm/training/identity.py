"""What makes two commands the same run: the settings that decide the result, with data known by its content."""

import hashlib
import os
from pathlib import Path
from typing import Any

import numpy as np

from minillm.errors import flag
from minillm.model.weights import weights_of
from minillm.storage.checkpoint import Checkpoint
from minillm.storage.runs import LATER
from minillm.system.disk import as_paths
from minillm.training.config import TrainConfig

Settings = dict[str, Any]  # as stored in checkpoint.json
# A default folder is named by a hash of these, in this order. Changing either would orphan users' runs.
FIRST = ("init", "tokenizer", "positions", "layers", "heads", "width", "context", "dropout", "untied", "future_layers",
         "future_input", "lookahead", "freeze_trunk", "steps", "batch_size", "learning_rate", "optimizer", "seed",
         "dtype", "val_tokens", "data", "val_data")  # fmt: skip
_SAME_AS_UNSET = {"future_layers": 0, "future_input": "all", "lookahead": 1}


def deciding_settings(config: TrainConfig, **known: object) -> Settings:
    """`known` holds what a config cannot: digests of the text and of --init, and the names of a user's code."""
    values = vars(config) | known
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
    for array in weights_of(checkpoint.model).values():
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def function_name(function: object) -> str:
    function = getattr(function, "func", function)  # of a functools.partial
    return getattr(function, "__name__", type(function).__name__)
