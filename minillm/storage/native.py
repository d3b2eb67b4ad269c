"""The minillm checkpoint format: a folder of safetensors and JSON files with checksums. See docs/reference.md."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from minillm.checkpoint import Checkpoint, read_arrays, write_arrays
from minillm.core.checkpoint import config_from_dict, config_to_dict
from minillm.core.parameters import Params, params_of
from minillm.data.seen import Seen
from minillm.experiments.model_class import code_fingerprint
from minillm.experiments.model_outputs import Predictions
from minillm.legacy.migrate import Header
from minillm.model import GPT, ModelConfig
from minillm.storage import runs
from minillm.system import disk
from minillm.tokenization.foreign import ForeignTokenizer
from minillm.tokenization.tokenizer import TRAITS, Tokenizer


def class_name(model_class: type[GPT]) -> str | None:
    """Return the class name to store. It is only compared and displayed: loading a checkpoint never imports code."""
    return None if model_class is GPT else model_class.__name__


def stored_config(config: ModelConfig) -> dict[str, Any]:
    return json.loads(json.dumps(config_to_dict(config), default=lambda number: number.item()))


def write_checkpoint(
    checkpoint: Checkpoint,
    path: Path,
    predictions: Predictions,
    opt_state: Params | None = None,
    training: dict[str, Any] | None = None,
) -> None:
    model, tokenizer = checkpoint.model, checkpoint.tokenizer
    header = {
        "format": runs.FORMAT,
        "step": checkpoint.step,
        "tokens_trained": checkpoint.tokens_trained,
        "model": stored_config(model.config),
        "class": class_name(type(model)),
        "predictions": predictions,
        "fingerprint": code_fingerprint(model.config, type(model)),
        "tokenizer": getattr(tokenizer, "settings", None),
        "token_roles": tokenizer.roles,
        "chat_template": tokenizer.chat_template,
        **tokenizer.traits,
        "training": training,
    }
    with disk.new_folder(path) as folder:
        disk.write_json(folder / runs.HEADER, header)
        if isinstance(tokenizer, ForeignTokenizer):
            disk.write_json(folder / runs.TOKENIZER, tokenizer.definition)
        else:
            disk.write_json(folder / runs.VOCABULARY, tokenizer.vocabulary)
        write_arrays(folder / runs.WEIGHTS, params_of(model))
        if opt_state is not None:
            write_arrays(folder / runs.OPTIMIZER, opt_state)
        if len(checkpoint._seen.trained):
            np.savez(folder / runs.SEEN, **checkpoint._seen._asdict())
        runs.write_checksums(folder)


def unknown_fields(header: Header) -> list[str]:
    """Return the stored config fields that the current ModelConfig lacks, such as fields from edited code."""
    return sorted(header["model"].keys() - {field.name for field in fields(ModelConfig)})


def config_of(header: Header) -> ModelConfig:
    """Return the stored ModelConfig. Missing fields get their defaults, and unknown fields are dropped."""
    stored = {name: x for name, x in header["model"].items() if name not in unknown_fields(header)}
    return config_from_dict(stored, ModelConfig)


def model_settings(stored: dict[str, Any]) -> dict[str, Any]:
    """Convert a stored config to settings that are keyed by the names of `train`'s flags."""
    settings = stored_config(ModelConfig()) | stored
    future = settings.pop("future") or {"layers": 0, "input": None, "lookahead": 1, "drafts_only": False}
    return settings | {f"future_{name}" if name in ("layers", "input") else name: x for name, x in future.items()}


def settings_of(header: Header) -> dict[str, Any]:
    """Return all the model and training settings that produced a checkpoint."""
    return model_settings(header["model"]) | (header["training"] or {}).get("settings", {})


def read_tokenizer(path: Path) -> Tokenizer:
    header = runs.read_header(path)
    settings = header["tokenizer"]
    stored = json.loads(runs.verified(path / (runs.TOKENIZER if settings else runs.VOCABULARY)).read_bytes())
    tokenizer = ForeignTokenizer(stored, **settings) if settings else Tokenizer.from_vocabulary(stored)
    tokenizer.roles, tokenizer.chat_template = header["token_roles"], header["chat_template"]
    vars(tokenizer).update({name: header[name] for name in TRAITS})
    return tokenizer


def read_seen(path: Path) -> Seen:
    if not runs.lists(path, runs.SEEN):
        return Seen()
    with np.load(runs.verified(path / runs.SEEN)) as stored:
        return Seen(**stored)


def read_params(path: Path) -> Params:
    return read_arrays(runs.verified(path / runs.WEIGHTS))


def read_opt_state(path: Path) -> Params:
    return read_arrays(runs.verified(path / runs.OPTIMIZER))
