"""Training's settings, each also a flag of `minillm train`, and the values that they take when not given."""

import re
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

from minillm.errors import check_choice, check_range, flag, require
from minillm.model.config import (
    BLOCKS,
    DTYPES,
    FUTURE_INPUTS,
    MAX_LOOKAHEAD,
    POSITIONS,
    RANGES,
    FutureConfig,
    ModelConfig,
)
from minillm.system.disk import Paths, Place, as_paths

T = TypeVar("T")
Resolved = Any  # a TrainConfig after `resolve`, in which what a run needs is no longer None

_RANGES: dict[str, tuple[float, float]] = {
    **dict.fromkeys(["steps", "eval_every", "save_every", "pause_at", "val_tokens"], (1, 10**9)),
    **dict.fromkeys(["batch_size", "accumulate"], (1, 2**16)),
    **dict.fromkeys(["warm_up", "decay"], (0.0, 1.0)),
    **{name: limits for name, limits in RANGES.items() if name not in ("vocab_size", "norm_epsilon")},
    "future_layers": (0, RANGES["layers"][1]),
    "lookahead": (1, MAX_LOOKAHEAD),
    "learning_rate": (1e-12, 1e38),
    "weight_decay": (0.0, 100.0),
    "clip": (0.0, 1e38),
    "minutes": (0.1, 1e6),
    "epochs": (1e-9, 1e6),
    "hold_out": (1, 10**12),
    "seed": (0, 2**32 - 1),
}
CHOICES = {
    "preset": ("micro", "tiny", "small", "gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl"),
    "positions": POSITIONS,
    "block": BLOCKS,
    "future_input": FUTURE_INPUTS,
    "optimizer": ("muon", "adamw"),
    "dtype": DTYPES,
    "shard": ("data", "fsdp"),
}


def setting(explanation: str, default: T) -> T:
    return field(default=default, metadata={"help": explanation})


def unset(explanation: str) -> T | None:
    return setting(explanation, None)


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """A setting left as None takes the preset's value or, with `init`, the model's own or the one for fine-tuning."""

    data: Paths = setting("text, JSON, CSV or Parquet files, or folders (default: Python's help)", ())
    val_data: Paths = setting("text to validate on (default: the data's last tenth, held out)", ())
    hold_out: int | None = unset("without --val-data, hold out at most this many characters (default: 1000000)")
    text_field: str | None = unset("the field of each row that holds its text, or its completion (default: text)")
    prompt_field: str | None = unset("the field of each row that holds its prompt, which is read but not learned")
    encoding: str | None = unset("of files without a byte-order mark (default: utf-8)")
    out: Place | None = unset("the run's folder (default: one under checkpoints/, named after the data and a hash)")
    minutes: float | None = unset("choose every setting that is not given, for the best model in this time")
    preset: str | None = unset("the settings to start from (default: tiny)")
    init: Place | None = unset("fine-tune this model: a run, a checkpoint, a Hugging Face folder or a hub name")
    tokenizer: str | None = unset("bytes, gpt2, or bpe:SIZE to learn one from the training text")
    block: str | None = unset("gpt2 (the default), or llama: RMSNorm, SwiGLU and no biases")
    positions: str | None = unset("how the model knows where a token stands")
    rope_base: float | None = unset("the base of RoPE's wavelengths (default: 10000)")
    layers: int | None = unset("transformer blocks")
    heads: int | None = unset("attention heads in each block")
    kv_heads: int | None = unset("heads of keys and values; fewer is grouped-query attention (default: --heads)")
    width: int | None = unset("the size of a token's vector")
    mlp_width: int | None = unset("units in each MLP (default: 4 × width, or about 8/3 × width for llama)")
    context: int | None = unset("tokens in a training sequence")
    dropout: float | None = unset("the share of activations dropped in training")
    untied: bool | None = unset("give the LM head its own matrix, instead of the token embedding")
    future_layers: int | None = unset("add a future encoder of this many blocks")
    future_input: str | None = unset("the layers that the future encoder reads (default: all)")
    lookahead: int | None = unset("tokens that the future encoder predicts, the next one included (default: 1, or 4)")
    freeze_trunk: bool = setting("with --init, train only the future encoder", False)
    drafts_only: bool = setting("with --init, train only heads that guess ahead, for generate --speculative", False)
    steps: int | None = unset("optimizer steps; raise it to carry a run on")
    epochs: float | None = unset("passes over the text, instead of --steps")
    batch_size: int | None = unset("sequences in one step, over all devices")
    accumulate: int | None = unset("split each batch into this many micro-batches (default: as few as fit in memory)")
    learning_rate: float | None = unset("the peak, for Muon and AdamW alike")
    warm_up: float | None = unset("the share of the run in which the learning rate rises (default: 0.05)")
    decay: float | None = unset("the share of the run in which it falls (default: 0.6)")
    weight_decay: float | None = unset("of embeddings and matrices (default: 0.1)")
    clip: float | None = unset("the largest norm of a gradient, or 0 for any (default: 1)")
    optimizer: str | None = unset("muon (with AdamW for all but the blocks' matrices) or adamw")
    seed: int = setting("decides the initial weights, the batches and dropout (default: 0)", 0)
    dtype: str | None = unset("the arithmetic; weights stay float32 (default: the fastest here)")
    eval_every: int | None = unset("steps between validations (default: a fifth of the run, at most 1000)")
    val_tokens: int | None = unset("val_loss samples about this many tokens; the final report scores them all")
    save_every: int | None = unset("steps between checkpoints (default: at each validation)")
    keep: int | str | None = unset("keep the latest N checkpoints, or all, beside the best (default: 2)")
    pause_at: int | None = unset("save at this step and exit; the same command without it carries on")
    tensorboard: bool = setting("also write the metrics as TensorBoard events, in the run's folder", False)
    shard: str = setting("data copies the state to each device, fsdp splits it among them (default: data)", "data")
    remat: bool = setting("recompute the blocks in the backward pass, to save memory", False)
    plain: bool = setting("run each formula whole, and no faster branch beside it", False)

    def __post_init__(self) -> None:
        for name in "data", "val_data":  # accept one path or several, as strings or Paths
            object.__setattr__(self, name, as_paths(getattr(self, name) or ()))
        for name, (low, high) in _RANGES.items():
            check_range(name, value := getattr(self, name), low, high)
            object.__setattr__(self, name, None if value is None else type(low)(value))  # not NumPy's, for JSON
        for name, choices in CHOICES.items():
            check_choice(name, getattr(self, name), choices)
        if self.keep not in (None, "all"):
            require(
                str(self.keep).isdecimal() and int(self.keep), f"--keep must be 1 or more, or all, not {self.keep!r}."
            )
            object.__setattr__(self, "keep", int(self.keep))
        if self.tokenizer is not None:
            vocab_size(self.tokenizer)
        self._check_together()

    def _check_together(self) -> None:
        for name in "text_field", "prompt_field", "encoding":
            require(self.data or self.val_data or not getattr(self, name), f"{flag(name)} needs --data.")
        require(not (self.init and self.preset), f"{self.init} brings its own shape. Drop --preset.")
        require(not (self.init and self.tokenizer), f"{self.init} brings its own tokenizer. Drop --tokenizer.")
        require(self.init or not self.freeze_trunk, "--freeze-trunk needs a trained trunk. Give one with --init.")
        require(self.init or not self.drafts_only, "--drafts-only needs a trained model. Give one with --init.")
        require(not (self.drafts_only and self.dropout), "--drafts-only runs the model as it decodes. Drop --dropout.")
        require(not (self.hold_out and self.val_data), "With --val-data nothing is held out. Drop --hold-out.")
        require(not (self.steps and self.epochs), "--steps and --epochs both set the run's length. Drop one.")
        if self.batch_size and self.accumulate:
            even = self.batch_size % self.accumulate == 0
            require(even, f"--accumulate {self.accumulate} must divide --batch-size {self.batch_size}.")
        if self.steps and self.pause_at:
            within = self.pause_at <= self.steps
            require(within, f"--pause-at {self.pause_at} is past the last of {self.steps} --steps.")

    def given(self) -> dict[str, object]:
        """The settings that differ from a bare TrainConfig()."""
        return {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}


def as_flags(settings: dict[str, object]) -> list[str]:
    flags = []
    for name, value in settings.items():
        if value is not False:
            values = value if isinstance(value, tuple) else () if value is True else [value]
            flags += [flag(name), *map(str, values)]
    return flags


def vocab_size(tokenizer: str) -> int:
    if tokenizer in ("bytes", "gpt2"):
        return 257 if tokenizer == "bytes" else 50257
    size = int(found[1]) if (found := re.fullmatch(r"bpe:(\d{1,9})", tokenizer)) else 0
    require(257 <= size <= 2**20, f"--tokenizer must be bytes, gpt2 or bpe:SIZE (257 to 1048576), not {tokenizer!r}.")
    return size


COMMON = TrainConfig(positions="rope", dropout=0.0, untied=False, optimizer="muon", val_tokens=2**14)
_SMALL = replace(COMMON, tokenizer="bpe:1024", context=64, batch_size=16)
_GPT2 = replace(
    COMMON, tokenizer="gpt2", positions="learned", context=1024, steps=20_000, batch_size=32, val_tokens=2**20
)
PRESETS = {
    "micro": replace(_SMALL, layers=1, heads=2, width=64, steps=120, learning_rate=0.02),
    "tiny": replace(_SMALL, layers=2, heads=4, width=128, steps=650, learning_rate=0.01),
    "small": replace(
        replace(_SMALL, layers=6, heads=6, width=384, context=256, dropout=0.2),
        steps=500,
        batch_size=32,
        learning_rate=3e-3,
        val_tokens=2**17,
    ),
    "gpt2": replace(_GPT2, layers=12, heads=12, width=768, learning_rate=1e-3),
    "gpt2-medium": replace(_GPT2, layers=24, heads=16, width=1024, learning_rate=6e-4),
    "gpt2-large": replace(_GPT2, layers=36, heads=20, width=1280, learning_rate=5e-4),
    "gpt2-xl": replace(_GPT2, layers=48, heads=25, width=1600, learning_rate=4e-4),
}
# With --init there is no preset. Trained weights need small steps; a new encoder on a frozen trunk takes larger ones.
FINE_TUNING = TrainConfig(dropout=0.0, steps=200, batch_size=4, learning_rate=1e-4, optimizer="adamw", val_tokens=2**12)
FROZEN_TRUNK = replace(FINE_TUNING, learning_rate=3e-4)
DRAFTING = replace(FINE_TUNING, steps=400, learning_rate=1e-3, val_tokens=2**10)
DRAFT_LOOKAHEAD, DRAFT_HOLD_OUT = 4, 2**14
LONG_CONTEXT = 1024  # a Llama with more is fine-tuned on sequences of SHORT_CONTEXT, to fit a laptop
SHORT_CONTEXT = 128

SHAPE = ("block", "positions", "rope_base", "layers", "heads", "kv_heads", "width", "mlp_width", "untied")
EVERY_RUN = {"warm_up": 0.05, "decay": 0.6, "weight_decay": 0.1, "clip": 1.0}
FUTURE = ("future_layers", "future_input", "lookahead")


def fill(config: TrainConfig, defaults: dict[str, object]) -> TrainConfig:
    unset = [name for name in defaults if getattr(config, name) is None and not (name == "steps" and config.epochs)]
    return replace(config, **{name: defaults[name] for name in unset})  # type: ignore[arg-type]


def resolve(config: Resolved) -> Resolved:
    """The config with its preset and the other defaults filled in. All that trains reads its settings from this."""
    defaults = PRESETS[config.preset or "tiny"]
    if config.init:
        defaults = FROZEN_TRUNK if config.freeze_trunk else FINE_TUNING
    if config.drafts_only:
        defaults = replace(DRAFTING, hold_out=None if config.val_data else DRAFT_HOLD_OUT)
    config = fill(config, defaults.given() | EVERY_RUN)
    shares = f"--warm-up {config.warm_up} and --decay {config.decay}"
    require(config.warm_up + config.decay <= 1 + 1e-9, f"{shares} are more than the whole run. Lower one.")
    if config.tokenizer:
        model_config(config)  # a shape that cannot be built is refused at once
    return config


def model_config(config: TrainConfig, base: ModelConfig | None = None) -> ModelConfig:
    """The model that a resolved config asks for: a new one, or `base` with at most a future encoder added."""
    if base is None:
        shape = {name: value for name in (*SHAPE, "context") if (value := getattr(config, name)) is not None}
        base = ModelConfig(vocab_size=vocab_size(str(config.tokenizer)), **shape)
    fixed = {name: getattr(base, name) for name in SHAPE} | {"kv_heads": base.num_kv_heads, "mlp_width": base.mlp_dim}
    future = base.future
    if future:
        usable = future.drafts_only or not config.drafts_only
        require(usable, "The model already has a future encoder, which changes its predictions. Drop --drafts-only.")
        fixed |= dict(zip(FUTURE, (future.layers, future.input, future.lookahead), strict=True))
    elif config.future_layers or config.drafts_only:
        future = FutureConfig(
            layers=config.future_layers or 0,
            input=config.future_input or "all",
            lookahead=config.lookahead or (DRAFT_LOOKAHEAD if config.drafts_only else 1),
            drafts_only=config.drafts_only,
        )
    for name, value in fixed.items():
        require(getattr(config, name) in (None, value), f"The model has {name} = {value}. Drop {flag(name)}.")
    for name in "future_input", "lookahead", "freeze_trunk":
        require(future or not getattr(config, name), f"{flag(name)} needs a future encoder. Add --future-layers 1.")
    dropout = base.dropout if config.drafts_only else config.dropout or 0.0
    model = replace(base, future=future, dropout=dropout, remat=config.remat, plain=config.plain)
    context = config.context or model.context
    require(context <= model.context, f"--context {context} exceeds the model's, {model.context}. Lower it.")
    require(context >= model.lookahead, f"--lookahead {model.lookahead} needs a --context at least as long.")
    return model


def lengths(config: TrainConfig, model: ModelConfig) -> tuple[int, int]:
    """Of a training sequence, and of a window in validation."""
    if config.drafts_only or (config.init and model.block == "llama" and model.context > LONG_CONTEXT):
        short = config.context or min(SHORT_CONTEXT, model.context)
        return short, short
    return config.context or model.context, model.context
