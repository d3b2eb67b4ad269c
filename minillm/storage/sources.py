"""Opening whatever a user calls a model: a run, a checkpoint, a GPT-2 folder or a hub name."""

import os
import re
from dataclasses import replace
from pathlib import Path

import jax

from minillm.checkpoint import Checkpoint
from minillm.errors import UsageError, check_choice, require
from minillm.hub import fetch
from minillm.model.config import DTYPES
from minillm.model.weights import assemble, turn, weights_of
from minillm.progress import log
from minillm.storage import huggingface, native
from minillm.text.files import RUN_MARKER
from minillm.text.tokenizer import Tokenizer

Source = str | os.PathLike[str]


def load(source: Source, *, dtype: str = "float32") -> Checkpoint:
    """Open a run folder at its best checkpoint, one checkpoint, a GPT-2 folder, or a GPT-2 on the hub."""
    check_choice("dtype", dtype, DTYPES)
    return on_device(read(source), dtype)


def on_device(checkpoint: Checkpoint, dtype: str) -> Checkpoint:
    weights = {  # matrices are rounded once here, instead of in every product
        name: x.astype(dtype, copy=False) if name.endswith(".weight") and x.ndim == 2 else x
        for name, x in weights_of(checkpoint.model).items()
    }
    model = assemble(replace(checkpoint.model.config, dtype=dtype), weights)
    # Narrow matrices gain little by it, and XLA has no bfloat16 kernel for turned ones.
    if jax.default_backend() == "cpu" and model.config.width >= 256 and dtype == "float32":
        turn(model)
    return replace(checkpoint, model=jax.device_put(model))


def load_tokenizer(source: Source) -> Tokenizer:
    """`bytes`, `gpt2`, or a model's."""
    name = os.fspath(source)
    require(not name.startswith("bpe:"), f"{name} is learned in training. Give the folder of such a run instead.")
    return Tokenizer.named(name) or read(source).tokenizer


def save(checkpoint: Checkpoint, path: Source) -> None:
    """Write a new folder that `load` opens."""
    native.write(checkpoint, Path(path).expanduser())


def read(source: Source) -> Checkpoint:
    """As `load`, but the weights stay in host memory."""
    path, name = Path(source).expanduser(), os.fspath(source)
    if folder := locate(source):
        return native.read(folder)
    if path.is_dir():
        return huggingface.read(name, lambda file: path / file if (path / file).is_file() else None)
    require(not path.exists(), f"{name} is a file. Give the folder of a run, a checkpoint or a GPT-2 model.")
    like_hub_name = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) and not Path(path.parts[0]).exists()
    require(like_hub_name, f"{name} does not exist. Give a model's folder, or a hub name like openai-community/gpt2.")
    try:
        fetch(name, "config.json")
    except UsageError as error:
        raise UsageError(f"There is no folder {name}. {error}") from None
    return huggingface.read(name, lambda file: fetch(name, file))


def locate(source: Source) -> Path | None:
    """The folder of the checkpoint that `source` means, if it is one of ours."""
    run = Path(source).expanduser()
    if (run / native.HEADER).exists() or (run / native.WEIGHTS).exists():
        return run
    if not (steps := native.saved_steps(run)) and not (run / RUN_MARKER).exists():
        return None
    for step in steps:  # each records the best so far; before the first validation, the latest stands in
        try:
            best = (native.read_header(native.step_folder(run, step))["training"] or {}).get("best_step")
        except native.DamagedError as error:
            log.warning(f"{error.file} is damaged, so the best of the checkpoints before it is used.")
        else:
            return native.step_folder(run, best or step)
    raise UsageError(f"{run} holds only damaged checkpoints." if steps else f"{run} has no checkpoint yet. Train on.")
