"""Saving and loading a model: a folder with its config as JSON, and its weights in the safetensors format.

The minillm package writes the same two files, so `load` also reads the step-NNNNNN folders of a training run. The
package adds the tokenizer, the optimizer state, checksums, and a check that the model's code has not changed.
"""

import json
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from .config import FutureConfig, ModelConfig
from .errors import require
from .gpt import GPT
from .parameters import Params, empty_model, params_of, with_params

HEADER, WEIGHTS = "checkpoint.json", "weights.safetensors"


def save(model: GPT, folder: str | Path) -> None:
    """Write the model to a new folder. An existing folder is an error, so that nothing is ever overwritten."""
    header = {"model": config_to_dict(model.config), "class": None if type(model) is GPT else type(model).__name__}
    Path(folder).mkdir(parents=True)
    Path(folder, HEADER).write_text(json.dumps(header, indent=1), "utf-8")
    safetensors.numpy.save_file(to_numpy(params_of(model)), Path(folder, WEIGHTS))


def load(folder: str | Path, model_class: type[GPT] = GPT) -> GPT:
    """Only the name of a subclass of GPT is stored, and not its code. So pass the class itself."""
    header = json.loads(Path(folder, HEADER).read_bytes())
    require(
        header.get("class") in (None, model_class.__name__), f"Load {folder} with model_class={header.get('class')}."
    )
    model = empty_model(config_from_dict(header["model"]), model_class)
    return with_params(model, jax.device_put(safetensors.numpy.load_file(Path(folder, WEIGHTS))))


def config_to_dict(config: ModelConfig) -> dict[str, Any]:
    """Return the fields that define the architecture. The precision is not one of them."""
    values = asdict(config)
    return {field.name: values[field.name] for field in fields(ModelConfig) if field.name != "dtype"}


def config_from_dict(stored: dict[str, Any], config_class: Any = ModelConfig) -> Any:
    values = {name: tuple(x) if isinstance(x, list) else x for name, x in stored.items()}  # JSON has no tuples
    values["future"] = FutureConfig(**stored["future"]) if stored["future"] else None
    return config_class(**values)


def to_numpy(arrays: Params) -> Params:
    """Convert floats to float32, and make each array contiguous. safetensors would scramble a transposed array."""
    return {
        name: np.asarray(x, np.float32 if jnp.issubdtype(x.dtype, jnp.floating) else None, order="C")
        for name, x in arrays.items()
    }
