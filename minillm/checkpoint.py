"""`Checkpoint`, which is a model with its tokenizer, and the reading and writing of safetensors files."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import safetensors.numpy

from minillm.core import gpt
from minillm.core.checkpoint import to_numpy
from minillm.core.parameters import Params, params_of
from minillm.data.seen import Seen
from minillm.errors import UsageError, require
from minillm.experiments.model_class import assemble, require_model_class
from minillm.fast.int8 import Int8Matrix
from minillm.model import GPT, ModelConfig
from minillm.tokenization.tokenizer import Tokenizer


@dataclass(frozen=True)
class Checkpoint:
    """A model and its tokenizer. `step` is the number of steps for which minillm has trained the model."""

    model: GPT
    tokenizer: Tokenizer
    step: int = 0
    tokens_trained: int | None = None  # None for a model trained elsewhere
    folder: Path | None = field(default=None, compare=False)  # the folder it was loaded from, for a minillm checkpoint
    _seen: Seen = field(default=Seen(), compare=False)  # keeps earlier training text out of fine-tuning's validation

    def __post_init__(self) -> None:
        # Convert a model that was built with minillm.core alone to the public classes.
        if type(self.model) is gpt.GPT or type(self.model.config) is not ModelConfig:
            config, own = ModelConfig(**vars(self.model.config)), type(self.model)
            object.__setattr__(self, "model", assemble(config, params_of(self.model), GPT if own is gpt.GPT else own))
        require_model_class(type(self.model))
        ours, theirs = self.model.config.vocab_size, self.tokenizer.vocab_size
        require(theirs <= ours, f"The tokenizer has {theirs:,} tokens, but the model has only {ours:,}.")

    def __repr__(self) -> str:
        config = self.model.config
        shape = f"{config.layers} layers × {config.width}, context {config.context:,}, {config.vocab_size:,} tokens"
        return f"Checkpoint({type(self.model).__name__} of {shape}, step {self.step:,})"


def require_checkpoint(given: object) -> None:
    folder = os.fspath(given) if isinstance(given, str | os.PathLike) else getattr(given, "run", None)
    remedy = (
        f"Load it first: minillm.load({folder!r})." if folder else "Use load(path) or Checkpoint(model, tokenizer)."
    )
    require(isinstance(given, Checkpoint), f"A Checkpoint is needed, not a {type(given).__name__}. {remedy}")


FLOATS = ("F64", "F32", "F16", "BF16")


def _is_utf8_path(file: Path) -> bool:
    """Return whether the path is valid UTF-8, which safetensors requires. Other files are read and written as bytes."""
    return not any("\ud800" <= character <= "\udfff" for character in str(file))


def require_full_precision(weights: Params) -> None:
    rounded = any(isinstance(x, Int8Matrix) or x.dtype == "bfloat16" for x in weights.values())
    require(
        not rounded,
        "This model's weights were rounded on loading. Load it with dtype='float32' to fine-tune, save or export it.",
    )


def write_arrays(file: Path, arrays: Params, metadata: dict[str, str] | None = None) -> None:
    contiguous = to_numpy(arrays)
    try:
        if _is_utf8_path(file):
            safetensors.numpy.save_file(contiguous, file, metadata)
        else:
            file.write_bytes(safetensors.numpy.save(contiguous, metadata))
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from None
    file.chmod(file.parent.stat().st_mode & 0o666)  # safetensors ignores the umask


def read_arrays(file: Path) -> Params:
    try:
        if not _is_utf8_path(file):
            return safetensors.numpy.load(file.read_bytes())
        with safetensors.safe_open(str(file), "numpy") as stored:
            names = stored.keys()
            for name in names:
                kind = stored.get_slice(name).get_dtype()
                supported = kind in FLOATS or not kind.startswith("F")
                require(supported, f"{file} stores {name} as {kind} (float8 or less). Use a float32 or bfloat16 copy.")
            return {name: stored.get_tensor(name) for name in names}
    except safetensors.SafetensorError as error:
        raise UsageError(f"{file} is damaged ({error}). Download or save it again.") from None


def describe_shape_mismatch(stored: Params, wanted: Params) -> str | None:
    """Describe the first array whose shape differs between `stored` and `wanted`, or return None if all match."""
    for name in wanted | stored:
        before, now = (arrays[name].shape if name in arrays else "absent" for arrays in (stored, wanted))
        if before != now:
            return f"its weight {name} is {before}, and should now be {now}"
    return None
