"""Our checkpoint: a folder of safetensors and JSON with checksums. docs/checkpoints.md specifies it."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from minillm.errors import require
from minillm.model.config import FutureConfig, ModelConfig
from minillm.model.gpt import GPT
from minillm.model.weights import Params, abstract_model, assemble, params_of
from minillm.storage import runs
from minillm.storage.checkpoint import Checkpoint, read_arrays, require_shapes, write_arrays
from minillm.system import devices, disk
from minillm.system.progress import log
from minillm.text.foreign import ForeignTokenizer
from minillm.text.tokenizer import Tokenizer

PREDICTIONS_AGREE = 5e-5  # to this share of their size, on any device


def class_name(model_class: type[GPT]) -> str | None:
    """Only ever compared and shown: a checkpoint names no code to import."""
    return None if model_class is GPT else model_class.__name__


def stored_config(config: ModelConfig) -> dict[str, Any]:
    return {name: value for name, value in asdict(config).items() if name not in ("dtype", "remat", "plain")}


def write_checkpoint(
    checkpoint: Checkpoint, path: Path, optimizer: Params | None = None, training: dict[str, Any] | None = None
) -> None:
    model, tokenizer = checkpoint.model, checkpoint.tokenizer
    header = {"format": runs.FORMAT, "step": checkpoint.step, "tokens_trained": checkpoint.tokens_trained}
    with disk.new_folder(path) as folder:
        if isinstance(tokenizer, ForeignTokenizer):
            disk.write_json(folder / runs.TOKENIZER, tokenizer.definition)
        else:
            disk.write_json(folder / runs.VOCABULARY, tokenizer.vocabulary)
        described = {"model": stored_config(model.config), "class": class_name(type(model))}
        settings = {"tokenizer": getattr(tokenizer, "settings", None), "training": training}
        settings |= {"token_roles": tokenizer.roles, "chat_template": tokenizer.chat_template}
        disk.write_json(folder / runs.HEADER, {**header, **described, **settings})
        write_arrays(folder / runs.WEIGHTS, params_of(model))
        if optimizer is not None:
            write_arrays(folder / runs.OPTIMIZER, optimizer)
        runs.write_checksums(folder)


def read_config(path: Path) -> ModelConfig:
    """Format 1 lacks the later settings, whose defaults describe its models."""
    stored = runs.read_header(path)["model"]
    stored["rope_scaling"] = tuple(stored.get("rope_scaling") or ()) or None
    return ModelConfig(**stored | {"future": stored["future"] and FutureConfig(**stored["future"])})


def require_class(path: Path, model_class: type[GPT]) -> None:
    name = runs.read_header(path).get("class")
    remedy = f"Its code is not stored, so open it from Python, with model={name}."
    require(name in (None, class_name(model_class)), f"{path} holds a {name}, not a {model_class.__name__}. {remedy}")


def read_tokenizer(path: Path) -> Tokenizer:
    header = runs.read_header(path)
    settings = header.get("tokenizer")
    stored = json.loads(runs.verified(path / (runs.TOKENIZER if settings else runs.VOCABULARY)).read_bytes())
    tokenizer = ForeignTokenizer(stored, **settings) if settings else Tokenizer.from_vocabulary(stored)
    tokenizer.roles, tokenizer.chat_template = header.get("token_roles", {}), header.get("chat_template")
    return tokenizer


def read_optimizer(path: Path) -> Params:
    return read_arrays(runs.verified(path / runs.OPTIMIZER))


def as_class(source: object, config: ModelConfig, weights: Params, model_class: type[GPT]) -> GPT:
    shapes = {name: x.shape for name, x in params_of(abstract_model(config, model_class)).items()}
    require_shapes(source, weights, shapes, model_class.__name__)
    return assemble(config, weights, model_class)


def read_checkpoint(path: Path, model_class: type[GPT] = GPT) -> Checkpoint:
    """A stock model stays a GPT, whatever `model_class` is."""
    require_class(path, model_class)
    header, weights = runs.read_header(path), read_arrays(runs.verified(path / runs.WEIGHTS))
    model = as_class(path, read_config(path), weights, model_class if header.get("class") else GPT)
    return Checkpoint(model, read_tokenizer(path), header["step"], header["tokens_trained"])


def predictions(model: GPT, length: int, changed_from: int | None = None) -> dict[str, float]:
    """A few log-probabilities on a made-up text, by position. A small change to a model would cancel in their mean.

    With `changed_from`, the model is fed other tokens from that position on.
    """
    text, places = np.arange(length + 1) ** 2 * 31 // 7, np.linspace(0, length - 1, 16, dtype=int)
    fed = text[:-1] + (np.arange(length) >= (changed_from or length))
    logprobs = _logprobs(model, fed[None] % model.config.vocab_size, places, text[places + 1] % model.config.vocab_size)
    return {f"predictions:{place}": x for place, x in zip(places, devices.to_host(logprobs).tolist(), strict=True)}


@jax.jit
def _logprobs(model: GPT, tokens: jax.Array, places: jax.Array, targets: jax.Array) -> jax.Array:
    logits = model.logits(model.forward(tokens)[0].features[:, places])[0]
    return jax.nn.log_softmax(logits)[jnp.arange(len(places)), targets]


def warn_of_other_code(path: Path | None, model: GPT) -> None:
    """A checkpoint names its class, but not what that class did."""
    behaviour = (path and runs.read_header(path)["training"] or {}).get("behaviour", {})
    if places := [int(name.partition(":")[2]) for name in behaviour if name.startswith("predictions:")]:
        now = predictions(model, max(places) + 1)
        if any(abs(now[name] - behaviour[name]) > PREDICTIONS_AGREE * max(1, -behaviour[name]) for name in now):
            log.warning(
                f"{path} predicts otherwise than when it was trained: this {type(model).__name__} is other code."
            )
