"""A checkpoint knows its code: stored weights become a model only if today's code computes what theirs did."""

import shlex
from pathlib import Path

from minillm.errors import UsageError
from minillm.model import source
from minillm.model.config import ModelConfig
from minillm.model.gpt import GPT
from minillm.model.weights import Params, abstract_model, assemble, params_of
from minillm.storage import behaviour, native, runs
from minillm.storage.checkpoint import misfit


def difference(folder: Path | None, config: ModelConfig, params: Params, model_class: type[GPT]) -> str | None:
    """How today's code departs from that of a checkpoint or, with no folder, from the stock architecture."""
    header = runs.read_header(folder) if folder else {"predictions": None, "model": {}}
    cause = misfit(params, params_of(abstract_model(config, model_class)))
    if not cause and not behaviour.computes(assemble(config, params, model_class), header["predictions"]):
        cause = f"today's {model_class.__name__} predicts otherwise from its weights"
    if cause and (unknown := native.unknown_fields(header)):
        cause += f", and ModelConfig lacks its {', '.join(unknown)}"
    return cause


def how_to_see(folder: Path | None) -> str:
    kept = folder and folder.parent / runs.SOURCE
    command = ["diff", "-u", str(kept)] if kept and kept.is_dir() else ["git", "diff"]
    return f"See any edit with `{shlex.join([*command, str(source.FOLDER)])}`."


def build(
    name: object, folder: Path | None, config: ModelConfig, params: Params, model_class: type[GPT], allow_changes: bool
) -> GPT:
    if cause := misfit(params, params_of(abstract_model(config, model_class))):
        remedy = "Undo the change: these weights do not fit."
    else:
        remedy = "Undo the change, or run the weights all the same with --allow-changed-code (allow_changed_code=True)."
    if (cause or not allow_changes) and (cause := difference(folder, config, params, model_class)):
        raise UsageError(f"{name} was made by other code: {cause}. {how_to_see(folder)} {remedy}")
    return assemble(config, params, model_class)
