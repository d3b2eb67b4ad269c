"""Our checkpoint: a folder of safetensors and JSON with checksums. docs/checkpoints.md specifies it."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from minillm.errors import require
from minillm.model.config import FutureConfig, ModelConfig
from minillm.model.gpt import GPT
from minillm.model.weights import Weights, abstract_model, assemble, weights_of
from minillm.storage import runs
from minillm.storage.checkpoint import Checkpoint, read_arrays, require_shapes, write_arrays
from minillm.system import disk
from minillm.text.foreign import ForeignTokenizer
from minillm.text.tokenizer import Tokenizer


def class_name(kind: type[GPT]) -> str | None:
    """Only ever compared and shown: a checkpoint names no code to import."""
    return None if kind is GPT else kind.__name__


def stored_config(config: ModelConfig) -> dict[str, Any]:
    return {name: value for name, value in asdict(config).items() if name not in ("dtype", "remat", "plain")}


def write_checkpoint(
    checkpoint: Checkpoint, path: Path, optimizer: Weights | None = None, training: dict[str, Any] | None = None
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
        write_arrays(folder / runs.WEIGHTS, weights_of(model))
        if optimizer is not None:
            write_arrays(folder / runs.OPTIMIZER, optimizer)
        runs.write_checksums(folder)


def read_config(path: Path) -> ModelConfig:
    """Format 1 lacks the later settings, whose defaults describe its models."""
    stored = runs.read_header(path)["model"]
    stored["rope_scaling"] = tuple(stored.get("rope_scaling") or ()) or None
    return ModelConfig(**stored | {"future": stored["future"] and FutureConfig(**stored["future"])})


def require_class(path: Path, kind: type[GPT]) -> None:
    name = runs.read_header(path).get("class")
    remedy = f"Its code is not stored, so open it from Python, with model={name}."
    require(name in (None, class_name(kind)), f"{path} holds a {name}, not a {kind.__name__}. {remedy}")


def read_tokenizer(path: Path) -> Tokenizer:
    header = runs.read_header(path)
    settings = header.get("tokenizer")
    stored = json.loads(runs.verified(path / (runs.TOKENIZER if settings else runs.VOCABULARY)).read_bytes())
    tokenizer = ForeignTokenizer(stored, **settings) if settings else Tokenizer.from_vocabulary(stored)
    tokenizer.roles, tokenizer.chat_template = header.get("token_roles", {}), header.get("chat_template")
    return tokenizer


def read_optimizer(path: Path) -> Weights:
    return read_arrays(runs.verified(path / runs.OPTIMIZER))


def as_kind(source: object, config: ModelConfig, weights: Weights, kind: type[GPT]) -> GPT:
    shapes = {name: x.shape for name, x in weights_of(abstract_model(config, kind)).items()}
    require_shapes(source, weights, shapes, kind.__name__)
    return assemble(config, weights, kind)


def read_checkpoint(path: Path, kind: type[GPT] = GPT) -> Checkpoint:
    """A stock model stays a GPT, whatever `kind` is."""
    require_class(path, kind)
    header, weights = runs.read_header(path), read_arrays(runs.verified(path / runs.WEIGHTS))
    model = as_kind(path, read_config(path), weights, kind if header.get("class") else GPT)
    return Checkpoint(model, read_tokenizer(path), header["step"], header["tokens_trained"])
