"""A checkpoint knows its code: stored weights become a model only if today's code computes what theirs did."""

import shlex
from pathlib import Path

import jax

from minillm.checkpoint import misfit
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
    """How today's code departs from that of a checkpoint or, with no folder, from the stock architecture."""
    header = runs.read_header(folder) if folder else {}
    if cause := misfit(params, params_of(abstract_model(config, model_class))):
        return cause
    model = assemble(config, params, model_class)
    if not matches_outputs(model, tokenizer, header.get("predictions"), header.get("fingerprint")):
        return f"the current {model_class.__name__} gives different logits from the same weights"
    return None


def explained(cause: str, folder: Path | None) -> str:
    """With any field that an edit had added, and the way to see the edit."""
    if folder and (unknown := native.unknown_fields(runs.read_header(folder))):
        cause += f", and ModelConfig lacks its {', '.join(unknown)}"
    kept = folder and folder.parent / runs.SOURCE
    stored = {file.name: file.read_bytes() for file in kept.glob("*.py")} if kept else {}
    if stored == runs.CORE_SOURCE:
        return f"{cause}. The files in minillm/core are unchanged, so look at your own class, patch, loss or optimizer."
    command = ["diff", "-u", str(kept)] if stored.keys() >= {"train.py"} else ["git", "diff"]
    return f"{cause}. See any edit with `{shlex.join([*command, str(runs.CORE)])}`."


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
        remedy = "Undo it or, except to export, run the weights all the same with --allow-changed-code."
        raise UsageError(f"{name} was made by other code: {explained(cause, folder)} {remedy}")
    wanted = params_of(abstract_model(config, model_class))
    if unused := sorted(params.keys() - wanted.keys()):
        log.warning(f"Today's code has no place for {len(unused)} of {name}'s weights, such as {unused[0]}.")
    if new := [key for key, x in wanted.items() if key not in params or params[key].shape != x.shape]:
        log.warning(f"{name} lacks {len(new)} of today's weights, such as {new[0]}. They begin as in a new model.")
        drawn = params_of(model_class(config, key=jax.random.key(0)))
        params = params | {key: drawn[key] for key in new}
    return assemble(config, params, model_class)
