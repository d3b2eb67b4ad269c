"""Checking, before a model is loaded, that the current code gives the same outputs as the code that saved it."""

import shlex
from pathlib import Path

import jax

from minillm.checkpoint import describe_shape_mismatch
from minillm.core.parameters import Params, params_of
from minillm.errors import UsageError
from minillm.experiments.model_class import abstract_model, assemble
from minillm.experiments.model_outputs import matches_outputs
from minillm.model import GPT, ModelConfig
from minillm.storage import native, runs
from minillm.system.progress import log
from minillm.tokenization.tokenizer import Tokenizer


def difference(
    folder: Path | None, config: ModelConfig, params: Params, tokenizer: Tokenizer, model_class: type[GPT]
) -> str | None:
    """Describe how the current code differs from the code that saved a checkpoint, or return None if it does not.

    If `folder` is None, compare with the reference implementation of the built-in architecture.
    """
    header = runs.read_header(folder) if folder else {}
    if cause := describe_shape_mismatch(params, params_of(abstract_model(config, model_class))):
        return cause
    model = assemble(config, params, model_class)
    if not matches_outputs(model, tokenizer, header.get("predictions"), header.get("fingerprint")):
        return f"the current {model_class.__name__} gives different logits from the same weights"
    return None


def explained(cause: str, folder: Path | None) -> str:
    """Extend `cause` with any stored fields that ModelConfig lacks, and with advice on how to find the edit."""
    if folder and (unknown := native.unknown_fields(runs.read_header(folder))):
        cause += f", and ModelConfig has no field {', '.join(unknown)}"
    kept = folder and folder.parent / runs.SOURCE
    stored = {file.name: file.read_bytes() for file in kept.glob("*.py")} if kept else {}
    if stored == runs.CORE_SOURCE:
        return f"{cause}. The files in minillm/core are unchanged, so look at your own class, patch, loss or optimizer."
    command = ["diff", "-u", str(kept)] if stored.keys() >= {"train.py"} else ["git", "diff"]
    return f"{cause}. To see the changes, run `{shlex.join([*command, str(runs.CORE)])}`."


def build(
    name: object,
    folder: Path | None,
    config: ModelConfig,
    params: Params,
    tokenizer: Tokenizer,
    model_class: type[GPT],
    allow_changes: bool,
) -> GPT:
    if not allow_changes and (cause := difference(folder, config, params, tokenizer, model_class)):
        remedy = "Undo the change, or load it anyway with --allow-changed-code (not available for export)."
        raise UsageError(f"{name} was saved by different code: {explained(cause, folder)} {remedy}")
    wanted = params_of(abstract_model(config, model_class))
    if unused := sorted(params.keys() - wanted.keys()):
        log.warning(f"The current code does not use {len(unused)} of {name}'s weights, such as {unused[0]}.")
    if new := [key for key, x in wanted.items() if key not in params or params[key].shape != x.shape]:
        log.warning(f"{name} lacks {len(new)} of the model's weights, such as {new[0]}. They are newly initialized.")
        drawn = params_of(model_class(config, key=jax.random.key(0)))
        params = params | {key: drawn[key] for key in new}
    return assemble(config, params, model_class)
