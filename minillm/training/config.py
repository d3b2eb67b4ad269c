"""Training's settings and presets. Each field is also a flag of `minillm train`."""

import os
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from minillm.errors import check_choice, check_range, flag, require
from minillm.model.config import DTYPES, FUTURE_INPUTS, MAX_LOOKAHEAD, POSITIONS, RANGES, FutureConfig, ModelConfig

_COMMON = dict(positions="rope", dropout=0.0, untied=False, optimizer="muon", val_tokens=2**14)
_GPT2 = _COMMON | dict(tokenizer="gpt2", positions="learned", context=1024)
_GPT2 |= dict(steps=20_000, batch_size=32, learning_rate=1e-3, val_tokens=2**20)
PRESETS: dict[str, dict[str, Any]] = {
    "micro": _COMMON
    | dict(tokenizer="bpe:1024", layers=1, heads=2, width=64, context=64)
    | dict(steps=120, batch_size=16, learning_rate=0.02),
    "tiny": _COMMON
    | dict(tokenizer="bpe:1024", layers=2, heads=4, width=128, context=64)
    | dict(steps=650, batch_size=16, learning_rate=0.01),
    "small": _COMMON
    | dict(tokenizer="bpe:1024", layers=6, heads=6, width=384, context=256, dropout=0.2)
    | dict(steps=500, batch_size=32, learning_rate=3e-3, val_tokens=2**17),
    "gpt2": _GPT2 | dict(layers=12, heads=12, width=768),
    "gpt2-medium": _GPT2 | dict(layers=24, heads=16, width=1024, learning_rate=6e-4),
    "gpt2-large": _GPT2 | dict(layers=36, heads=20, width=1280, learning_rate=5e-4),
    "gpt2-xl": _GPT2 | dict(layers=48, heads=25, width=1600, learning_rate=4e-4),
}
# With --init there is no preset. Trained weights need small steps; a new encoder on a frozen trunk takes larger ones.
FINE_TUNING = dict(dropout=0.0, steps=200, batch_size=4, learning_rate=1e-4, optimizer="adamw", val_tokens=2**12)
FROZEN_TRUNK = FINE_TUNING | dict(learning_rate=3e-4)

SHAPE = ("positions", "layers", "heads", "width", "untied")
FUTURE = ("future_layers", "future_input", "lookahead")
# These may change when a run resumes. The others decide its result; data counts by content, not by path.
FREE = ("data", "val_data", "text_field", "encoding", "out", "preset", "eval_every", "save_every", "pause_at")
FREE_LAYOUT = ("accumulate", "shard", "remat")  # they change the order of sums, so only the last bits
_RANGES: dict[str, tuple[float, float]] = {
    **dict.fromkeys(["steps", "eval_every", "save_every", "pause_at", "val_tokens"], (1, 10**9)),
    **dict.fromkeys(["batch_size", "accumulate"], (1, 2**16)),
    **{name: limits for name, limits in RANGES.items() if name != "vocab_size"},
    "future_layers": (0, RANGES["layers"][1]),
    "lookahead": (1, MAX_LOOKAHEAD),
    "learning_rate": (1e-12, 1e38),
    "seed": (0, 2**32 - 1),
}
CHOICES = {
    "preset": tuple(PRESETS),
    "positions": POSITIONS,
    "future_input": FUTURE_INPUTS,
    "optimizer": ("muon", "adamw"),
    "dtype": DTYPES,
    "shard": ("data", "fsdp"),
}


def setting(explanation: str, default: Any = None) -> Any:
    return field(default=default, metadata={"help": explanation})


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """A setting left as None takes the preset's value or, with `init`, the model's own or the one for fine-tuning."""

    data: Sequence[str] = setting("text, JSON Lines or Parquet files, or folders (default: Python's help topics)", ())
    val_data: Sequence[str] = setting("text to validate on (default: the last tenth of the data, held out)", ())
    text_field: str | None = setting("the field of each row that holds its text (default: text)")
    encoding: str | None = setting("of files without a byte-order mark (default: utf-8)")
    out: str | None = setting("the run's folder (default: one under checkpoints/, named after the data and a hash)")
    preset: str | None = setting("the settings to start from (default: tiny)")
    init: str | None = setting("fine-tune this model: a run, a checkpoint, a GPT-2 folder or a hub name")
    tokenizer: str | None = setting("bytes, gpt2, or bpe:SIZE to learn one from the training text")
    positions: str | None = setting("how the model knows where a token stands")
    layers: int | None = setting("transformer blocks")
    heads: int | None = setting("attention heads in each block")
    width: int | None = setting("the size of a token's vector")
    context: int | None = setting("tokens in a training sequence")
    dropout: float | None = setting("the share of activations dropped in training")
    untied: bool | None = setting("give the output its own matrix, instead of the token embedding")
    future_layers: int | None = setting("add a future encoder of this many blocks")
    future_input: str | None = setting("the layers that the future encoder reads (default: all)")
    lookahead: int | None = setting("tokens that the future encoder predicts, the next one included (default: 1)")
    freeze_trunk: bool = setting("with --init, train only the future encoder", False)
    steps: int | None = setting("optimizer steps")
    batch_size: int | None = setting("sequences in one step, over all devices")
    accumulate: int = setting("split each batch into this many passes, to save memory", 1)
    learning_rate: float | None = setting("the peak rate, for Muon and AdamW alike")
    optimizer: str | None = setting("muon (with AdamW for all but the blocks' matrices) or adamw")
    seed: int = setting("decides the initial weights, the batches and dropout (default: 0)", 0)
    dtype: str | None = setting("the arithmetic; weights stay float32 (default: the fastest here)")
    eval_every: int | None = setting("steps between validations (default: a fifth of the run, at most 1000)")
    val_tokens: int | None = setting("val_loss samples about this many tokens; the final report scores them all")
    save_every: int | None = setting("steps between checkpoints (default: at each validation)")
    pause_at: int | None = setting("save at this step and exit; the same command without it carries on")
    shard: str = setting("data copies the state to each device, fsdp splits it among them (default: data)", "data")
    remat: bool = setting("recompute the blocks in the backward pass, to save memory", False)

    def __post_init__(self) -> None:
        for name in "data", "val_data":  # accept one path or several, as strings or Paths
            paths = getattr(self, name) or ()
            paths = [paths] if isinstance(paths, str | os.PathLike) else paths
            object.__setattr__(self, name, tuple(map(os.fspath, paths)))
        for name, (low, high) in _RANGES.items():
            check_range(name, value := getattr(self, name), low, high)
            object.__setattr__(self, name, None if value is None else type(low)(value))  # not NumPy's, for JSON
        for name, choices in CHOICES.items():
            check_choice(name, getattr(self, name), choices)
        if self.tokenizer is not None:
            vocab_size(self.tokenizer)
        for name in "text_field", "encoding":
            require(self.data or self.val_data or not getattr(self, name), f"{flag(name)} needs --data.")
        require(not (self.init and self.preset), f"{self.init} brings its own shape. Drop --preset.")
        require(not (self.init and self.tokenizer), f"{self.init} brings its own tokenizer. Drop --tokenizer.")
        require(self.init or not self.freeze_trunk, "--freeze-trunk needs a trained trunk. Give one with --init.")
        if self.batch_size:
            even = self.batch_size % self.accumulate == 0
            require(even, f"--accumulate {self.accumulate} must divide --batch-size {self.batch_size}.")
        if self.steps and self.pause_at:
            require(
                self.pause_at <= self.steps, f"--pause-at {self.pause_at} is past the last of {self.steps} --steps."
            )


def resolve(config: TrainConfig) -> Any:
    """The config with its preset filled in. Typed Any, since the settings in use are no longer None."""
    defaults = PRESETS[config.preset or "tiny"]
    if config.init:
        defaults = FROZEN_TRUNK if config.freeze_trunk else FINE_TUNING
    config = replace(config, **{name: value for name, value in defaults.items() if getattr(config, name) is None})
    if config.tokenizer:
        model_config(config, vocab_size(config.tokenizer))  # a shape that cannot be built is refused at once
    return config


def deciding_settings(config: TrainConfig) -> dict[str, Any]:
    settings = {name: value for name, value in asdict(config).items() if name not in FREE + FREE_LAYOUT}
    spelled_out = {"future_layers": 0, "future_input": "all", "lookahead": 1}  # the same as leaving them unset
    return settings | {name: None for name, default in spelled_out.items() if settings[name] == default}


def vocab_size(tokenizer: str) -> int:
    if tokenizer in ("bytes", "gpt2"):
        return 257 if tokenizer == "bytes" else 50257
    size = int(found[1]) if (found := re.fullmatch(r"bpe:(\d{1,9})", tokenizer)) else 0
    require(257 <= size <= 2**20, f"--tokenizer must be bytes, gpt2 or bpe:SIZE (257 to 1048576), not {tokenizer!r}.")
    return size


def model_config(config: Any, vocab_size: int, base: ModelConfig | None = None) -> ModelConfig:
    """The model that a resolved config asks for: a new one, or `base` with at most a future encoder added."""
    if base is None:
        base = ModelConfig(vocab_size=vocab_size, context=config.context, **{n: getattr(config, n) for n in SHAPE})
    fixed = {name: getattr(base, name) for name in SHAPE}
    future = base.future
    if future:
        fixed |= dict(zip(FUTURE, (future.layers, future.input, future.lookahead), strict=True))
    elif config.future_layers:
        future = FutureConfig(
            layers=config.future_layers, input=config.future_input or "all", lookahead=config.lookahead or 1
        )
    for name, value in fixed.items():
        require(getattr(config, name) in (None, value), f"The model has {name} = {value}. Drop {flag(name)}.")
    for name in "future_input", "lookahead", "freeze_trunk":
        require(future or not getattr(config, name), f"{flag(name)} needs a future encoder. Add --future-layers 1.")
    model = replace(base, future=future, dropout=config.dropout, remat=config.remat)
    context = config.context or model.context
    require(context <= model.context, f"--context {context} exceeds the model's, {model.context}. Lower it.")
    require(context >= model.lookahead, f"--lookahead {model.lookahead} needs a --context at least as long.")
    return model
