"""Loading a model from a run, a checkpoint, a Hugging Face folder or a hub name, and saving or exporting it."""

import functools
import os
import re
from dataclasses import replace
from pathlib import Path

import jax
from flax import nnx

from minillm.checkpoint import Checkpoint, require_checkpoint, require_full_precision
from minillm.convert import huggingface, llama_cpp
from minillm.convert.huggingface_tokenizer import Files, read_tokenizer
from minillm.core.config import DTYPES
from minillm.core.layers import Linear
from minillm.core.parameters import MATRICES, params_of, roles_of
from minillm.data.seen import Seen
from minillm.errors import UsageError, check_choice, require
from minillm.experiments.model_class import assemble, require_model_class, require_rebuildable
from minillm.experiments.model_outputs import record_outputs
from minillm.fast.int8 import Int8Matrix
from minillm.legacy.migrate import Header
from minillm.model import GPT, ModelConfig
from minillm.storage import best, compatibility, native, runs
from minillm.system.disk import Place
from minillm.system.hub import fetch
from minillm.tokenization.tokenizer import Tokenizer


def load(
    source: Place,
    *,
    model: type[GPT] = GPT,
    dtype: str = "float32",
    plain: bool = False,
    allow_changed_code: bool = False,
) -> Checkpoint:
    """Load the best checkpoint of a run folder, a single checkpoint, or a Hugging Face model (a folder or hub name).

    Raise a UsageError if the current code gives different logits from the code that saved the weights, unless
    `allow_changed_code` is set.
    """
    require(isinstance(source, str | os.PathLike), "load takes a folder or a hub name, such as a result's `run`.")
    check_choice("dtype", dtype, DTYPES)
    require_model_class(model)
    return on_device(read_checkpoint(source, model, allow_changed_code), dtype, plain)


def on_device(checkpoint: Checkpoint, dtype: str = "float32", plain: bool = False) -> Checkpoint:
    config = replace(checkpoint.model.config, dtype=dtype, plain=plain)
    params, roles = params_of(checkpoint.model), roles_of(checkpoint.model)
    matmul_weights = {
        f"{'.'.join(map(str, path))}.weight" for path, x in nnx.iter_modules(checkpoint.model) if type(x) is Linear
    }
    matmul_weights.add("lm_head.weight" if config.untied else "wte.weight")
    # Cast the matrices once here, instead of in every matmul.
    for name, role in roles.items():
        if dtype != "int8" and role in MATRICES:
            params[name] = params[name].astype(dtype, copy=False)
        elif dtype == "int8" and name in matmul_weights:
            params[name] = Int8Matrix.of(params[name], is_table=role == "table")
    model = assemble(config, jax.device_put(params), type(checkpoint.model))
    if dtype == "int8":
        try:
            jax.eval_shape(type(model).__call__, model, jax.ShapeDtypeStruct((1, 2), "int32"))
        except (TypeError, AttributeError):
            raise UsageError("This model uses a weight outside `matmul`, so it cannot use --dtype int8.") from None
    return replace(checkpoint, model=model)


def load_tokenizer(source: Place) -> Tokenizer:
    """Load a tokenizer from `bytes`, `gpt2`, a tokenizer.json file, or a model."""
    name = os.fspath(source)
    require(
        not re.fullmatch("bpe:.*|symbols", name),
        f"{name} is learned during training. Give the folder of a run that used it instead.",
    )
    return Tokenizer.named(name) or tokenizer_of(source)


def tokenizer_of(source: Place) -> Tokenizer:
    """Return the tokenizer of a model, even if its folder is named gpt2 or bytes."""
    name = os.fspath(source)
    if folder := locate(source, weights=False):
        return native.read_tokenizer(folder)
    if (path := Path(source).expanduser()).is_file():
        return read_tokenizer(Files(name, lambda file: path if file == runs.TOKENIZER else None), None)
    files = _files(source)
    is_whole_model = files.json("config.json").get("model_type") in huggingface.ARCHITECTURES
    return read_tokenizer(files, huggingface.read_config(files).vocab_size if is_whole_model else None)


def read_config(source: Place) -> ModelConfig:
    if folder := locate(source, weights=False):
        return native.config_of(_header(folder, GPT))
    return huggingface.read_config(_files(source))


def read_checkpoint(source: Place, model_class: type[GPT] = GPT, allow_changed_code: bool = False) -> Checkpoint:
    """Load a checkpoint like `load`, but keep the weights in host memory."""
    if folder := locate(source):
        header = _header(folder, model_class)
        config, tokenizer, params = native.config_of(header), native.read_tokenizer(folder), native.read_params(folder)
        history = header["step"], header["tokens_trained"]
    else:
        files, history = _files(source), (0, None)
        config = huggingface.read_config(files)
        tokenizer = read_tokenizer(files, config.vocab_size)  # first, to fail before downloading the weights
        params = huggingface.read_params(files, config)
    model = compatibility.build(source, folder, config, params, tokenizer, model_class, allow_changed_code)
    return Checkpoint(model, tokenizer, *history, folder, native.read_seen(folder) if folder else Seen())


def class_for(source: Place, model_class: type[GPT]) -> type[GPT]:
    """Return the class to load `source` with: `model_class` if it was saved from a subclass, and otherwise GPT."""
    folder = locate(source, weights=False)
    return model_class if folder and runs.read_header(folder)["class"] else GPT


def _header(folder: Path, model_class: type[GPT]) -> Header:
    header = runs.read_header(folder)
    name = header["class"]
    remedy = f"Its code is not stored, so load it from Python, with model={name}."
    fits = name in (None, native.class_name(model_class))
    require(fits, f"{folder} holds a {name}, not a {model_class.__name__}. {remedy}")
    return header


def locate(source: Place, weights: bool = True) -> Path | None:
    """Return the checkpoint folder that `source` refers to, or None if it is not a minillm run or checkpoint."""
    path = Path(source).expanduser()
    if runs.is_checkpoint(path):
        return path
    if runs.saved_steps(path) or (path / runs.MARKER).exists():
        return best.best_checkpoint(path, weights)
    return None


def _files(source: Place) -> Files:
    path, name = Path(source).expanduser(), os.fspath(source)
    if path.is_dir():
        return Files(name, lambda file: path / file if (path / file).is_file() else None)
    require(not path.exists(), f"{name} is a file. Give the folder of a run, a checkpoint or a Hugging Face model.")
    repo, _, revision = name.partition("@")
    like_hub_name = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", repo) and not Path(path.parts[0]).exists()
    require(like_hub_name, f"{name} does not exist. Give a model's folder, or a hub name like openai-community/gpt2.")

    @functools.cache
    def find(file: str) -> Path | None:
        return fetch(repo, file, revision=revision or None, optional=file != "config.json")

    try:
        find("config.json")
    except UsageError as error:
        raise UsageError(f"There is no folder {name}. {error}") from None
    return Files(name, find)


def save(checkpoint: Checkpoint, path: Place) -> None:
    """Save a checkpoint to a new folder that `load` can read."""
    require_checkpoint(checkpoint)
    require_full_precision(params_of(checkpoint.model))
    require_rebuildable(checkpoint.model)
    runs.check_output("The folder", Path(path).expanduser())
    native.write_checkpoint(checkpoint, Path(path).expanduser(), record_outputs(checkpoint.model, checkpoint.tokenizer))


def export(checkpoint: Checkpoint, out: Place, *, quantize: str | None = None) -> None:
    """Write a new folder for transformers or, if `out` ends in .gguf, one file for llama.cpp."""
    require_checkpoint(checkpoint)
    check_choice("quantize", quantize, ["q8_0"])
    path = Path(out).expanduser()
    runs.check_output("--out", path)
    if path.suffix.lower() == ".gguf":
        llama_cpp.write_checkpoint(checkpoint, path, quantize)
    else:
        require(not quantize, "--quantize applies to GGUF files. End --out in .gguf, or drop it.")
        huggingface.write_checkpoint(checkpoint, path)
