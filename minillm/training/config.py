"""Training's settings, each also a flag of `minillm train`, and the values that they take when not given."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, TypeVar

from minillm.core.config import (
    BLOCKS,
    DTYPES,
    FUTURE_INPUTS,
    MAX_LOOKAHEAD,
    POSITIONS,
    RANGES,
    FutureConfig,
    ModelConfig,
)
from minillm.errors import UsageError, check_choice, check_range, flag, require
from minillm.system.disk import Paths, Place, as_paths

if TYPE_CHECKING:  # for real, these would slow `minillm --help`
    from minillm.checkpoint import Checkpoint
    from minillm.data.corpus import Corpus

T = TypeVar("T")

_RANGES: dict[str, tuple[float, float]] = {
    **dict.fromkeys(["steps", "eval_every", "save_every", "pause_at", "val_tokens"], (1, 10**9)),
    **dict.fromkeys(["batch_size", "accumulate"], (1, 2**16)),
    **dict.fromkeys(["warm_up", "decay"], (0.0, 1.0)),
    **{name: limits for name, limits in RANGES.items() if name not in ("vocab_size", "norm_epsilon")},
    "future_layers": (0, RANGES["layers"][1]),
    "lookahead": (1, MAX_LOOKAHEAD),
    "learning_rate": (1e-12, 1e38),
    **dict.fromkeys(["weight_decay", "embedding_rate"], (0.0, 100.0)),
    "clip": (0.0, 1e38),
    "minutes": (0.1, 1e6),
    "epochs": (1e-9, 1e6),
    "flops": (1.0, 1e30),
    "hold_out": (1, 10**12),
    "seed": (0, 2**32 - 1),
}
CHOICES = {
    "preset": ("micro", "tiny", "small", "gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl"),
    "positions": POSITIONS,
    "block": BLOCKS,
    "future_input": FUTURE_INPUTS,
    "optimizer": ("muon", "adamw"),
    "dtype": DTYPES[:2],
    "shard": ("data", "fsdp"),
}


def setting(explanation: str, default: T) -> T:
    return field(default=default, metadata={"help": explanation})


def unset(explanation: str) -> T | None:
    return setting(explanation, None)


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """A setting left as None takes the preset's value or, with `init`, the model's own or the one for fine-tuning."""

    data: "Paths | Corpus | None" = unset("text, JSON, CSV or Parquet files, or folders (default: Python's help)")
    weights: Sequence[float] | None = unset("each --data's share of the sequences (default: by their sizes)")
    val_data: "Paths | Corpus | None" = unset("text to validate on (default: a tenth of each --data, held out)")
    hold_out: int | None = unset("without --val-data, hold out at most this many characters (default: 1000000)")
    text_field: str | None = unset("the field of each row that holds its text, or its completion (default: text)")
    prompt_field: str | None = unset("the field of each row that holds its prompt, which is read but not learned")
    lines: bool = setting("make each line of a text file a document, as for names or molecules", False)
    encoding: str | None = unset("of files without a byte-order mark (default: utf-8)")
    out: Place | None = unset("the run's folder (default: one of its own under checkpoints/)")
    minutes: float | None = unset("choose every setting that is not given, for the best model in this time")
    preset: str | None = unset("the settings to start from (default: tiny)")
    init: "Place | Checkpoint | None" = unset("tune this model: a run, a checkpoint, a Hugging Face folder or hub name")
    allow_changed_code: bool = setting("resume a run, or start from --init, though the code has changed", False)
    tokenizer: Place | None = unset("bytes, gpt2, bpe:SIZE to learn one from the text, a tokenizer.json, or a MODEL")
    block: str | None = unset("gpt2 (the default), or llama: RMSNorm, SwiGLU and no biases")
    positions: str | None = unset("how the model knows where a token stands")
    rope_base: float | None = unset("the base of RoPE's wavelengths (default: 10000)")
    layers: int | None = unset("transformer blocks")
    heads: int | None = unset("attention heads in each block")
    kv_heads: int | None = unset("heads of keys and values; fewer is grouped-query attention (default: --heads)")
    width: int | None = unset("the size of a token's vector")
    mlp_width: int | None = unset("units in each MLP (default: 4 × width, or about 8/3 × width for llama)")
    context: int | None = unset("tokens in a training sequence (default: the preset's, or the longest pair's)")
    dropout: float | None = unset("the share of activations dropped in training")
    attention_dropout: bool | None = unset("drop attention's weights too, as GPT-2 did; slow on a GPU")
    untied: bool | None = unset("give the LM head its own matrix, instead of the token embedding")
    embedding_std: float | None = unset("the size of a new token embedding's numbers (default: 0.02)")
    future_layers: int | None = unset("add a future encoder of this many blocks")
    future_input: str | None = unset("the layers that it reads (default: last for heads alone, else all)")
    lookahead: int | None = unset("add heads, to predict this many tokens at each place (default: 1; 4 for drafts)")
    freeze_trunk: bool = setting("with --init, train only the future encoder", False)
    drafts_only: bool = setting("with --init, train only heads that guess ahead, for generate --speculative", False)
    steps: int | None = unset("optimizer steps; raise it to carry a run on")
    epochs: float | None = unset("passes over the text, instead of --steps")
    flops: float | None = unset("train for this much compute, such as 1e13, instead of --steps")
    batch_size: int | None = unset("sequences in one step, over all devices")
    accumulate: int | None = unset("split each batch into this many micro-batches (default: as few as fit in memory)")
    learning_rate: float | None = unset("the peak, for Muon and AdamW alike")
    embedding_rate: float | None = unset("how many times as fast the token embedding learns (default: 1)")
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
        for name in "data", "val_data":  # one path or several become a tuple of strings, and a Corpus stays
            given = getattr(self, name)
            if isinstance(given, Iterable | os.PathLike):
                object.__setattr__(self, name, _as_paths(name, given))
        if self.weights is not None:
            object.__setattr__(self, "weights", _as_weights(self.weights, self.data))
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
            object.__setattr__(self, "tokenizer", os.fspath(self.tokenizer))
            vocab_size(self.tokenizer)
        self._check_together()

    def _check_together(self) -> None:
        for name in "text_field", "prompt_field", "encoding", "lines":
            has_files = any(isinstance(given, tuple) and given for given in (self.data, self.val_data))
            remedy = f"For a Corpus, give {name}= to the call that makes it."
            require(has_files or not getattr(self, name), f"{flag(name)} needs --data, as files. {remedy}")
        require(not (self.init and self.preset), f"{self.init} brings its own shape. Drop --preset.")
        require(not (self.init and self.tokenizer), f"{self.init} brings its own tokenizer. Drop --tokenizer.")
        require(self.init or not self.freeze_trunk, "--freeze-trunk needs a trained trunk. Give one with --init.")
        require(self.init or not self.drafts_only, "--drafts-only needs a trained model. Give one with --init.")
        require(not (self.drafts_only and self.dropout), "--drafts-only runs the model as it decodes. Drop --dropout.")
        require(not (self.hold_out and self.val_data), "With --val-data nothing is held out. Drop --hold-out.")
        lengths = [flag(name) for name in ("steps", "epochs", "flops") if getattr(self, name)]
        require(len(lengths) < 2, f"{' and '.join(lengths)} each set the run's length. Keep one.")
        if self.batch_size and self.accumulate:
            even = self.batch_size % self.accumulate == 0
            require(even, f"--accumulate {self.accumulate} must divide --batch-size {self.batch_size}.")
        if self.steps and self.pause_at:
            within = self.pause_at <= self.steps
            require(within, f"--pause-at {self.pause_at} is past the last of {self.steps} --steps.")

    def given(self) -> dict[str, Any]:
        """The settings that differ from a bare TrainConfig()."""
        return {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}


def _as_paths(name: str, given: Any) -> tuple[str, ...]:
    try:
        paths = as_paths(given)
    except TypeError:
        raise UsageError(f"{name}= takes paths, or for rows in memory, Corpus.from_rows(rows).") from None
    require(paths and all(paths), f"{flag(name)} names no file. If it came from a pattern, that matches nothing.")
    return paths


def _as_weights(given: Any, data: Any) -> tuple[float, ...]:
    weights = tuple(given) if isinstance(given, Iterable) else (given,)
    count = len(data if isinstance(data, tuple) else data.origin[0] if data and data.origin else "")
    require(len(weights) == count, f"--weights has {len(weights)} numbers for {count} --data. Give one for each.")
    for weight in weights:
        check_range("weights", weight, 0.0, 1e12)
    require(any(weights), "--weights are all 0, which leaves nothing to train on. Raise one.")
    return tuple(map(float, weights))


def as_flags(settings: dict[str, Any]) -> list[str]:
    """A Corpus or a Checkpoint in memory has no flag."""
    flags = []
    for name, value in settings.items():
        if value is not False and isinstance(value, int | float | str | tuple | os.PathLike):
            values = value if isinstance(value, tuple) else () if value is True else [value]
            flags += [flag(name), *map(str, values)]
    return flags


def vocab_size(tokenizer: object) -> int | None:
    """None for a tokenizer that only its files can tell about."""
    if not re.match(r"bpe(\d*$|[: =-])", str(tokenizer)) or os.path.exists(str(tokenizer)):
        return {"bytes": 257, "gpt2": 50257}.get(str(tokenizer))
    size = int(found[1]) if (found := re.fullmatch(r"bpe:(\d{1,9})", str(tokenizer))) else 0
    require(257 <= size <= 2**20, f"--tokenizer bpe:SIZE takes a size from 257 to 1048576, not {tokenizer!r}.")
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
FINE_TUNING = TrainConfig(dropout=0.0, batch_size=4, learning_rate=1e-4, optimizer="adamw", val_tokens=2**12)
FROZEN_TRUNK = replace(FINE_TUNING, learning_rate=3e-4)
DRAFTING = replace(FINE_TUNING, steps=400, learning_rate=1e-3, val_tokens=2**10)
DRAFT_LOOKAHEAD, DRAFT_HOLD_OUT = 4, 2**14
TUNING_EPOCHS, TUNING_STEPS = 3, 200  # tuning ends at whichever comes first; past that, a small text is only memorised
EVERY_RUN = {"warm_up": 0.05, "decay": 0.6, "weight_decay": 0.1, "clip": 1.0, "embedding_rate": 1.0}

# A field of one name in ModelConfig and TrainConfig is a flag of the model. --init fixes all of those but these.
_NOT_FIXED = "context", "dropout", "attention_dropout", "dtype", "plain"
SHAPE = [f.name for f in fields(ModelConfig) if f.name in TrainConfig.__annotations__ and f.name not in _NOT_FIXED]
OUR_OPTIMIZERS = ("optimizer", "weight_decay", "embedding_rate")  # settings that a user's own optimizer replaces
FUTURE = ("future_layers", "future_input", "lookahead")


def fill(config: TrainConfig, defaults: dict[str, Any]) -> TrainConfig:
    """Only what is unset."""
    names = [name for name in defaults if getattr(config, name, "gone") is None]
    if config.epochs or config.flops:
        names = [name for name in names if name != "steps"]
    return replace(config, **{name: defaults[name] for name in names})


def with_defaults(config: TrainConfig) -> TrainConfig:
    """The config with its preset's values, or those of tuning. With --minutes, the steps are left to the clock."""
    defaults = PRESETS[config.preset or "tiny"]
    if config.init:
        defaults = FROZEN_TRUNK if config.freeze_trunk else FINE_TUNING
    if config.drafts_only:
        defaults = replace(DRAFTING, hold_out=None if config.val_data else DRAFT_HOLD_OUT)
    config = fill(config, (replace(defaults, steps=None) if config.minutes else defaults).given() | EVERY_RUN)
    shares = f"--warm-up {config.warm_up} and --decay {config.decay}"
    require(
        (config.warm_up or 0) + (config.decay or 0) <= 1 + 1e-9, f"{shares} are more than the whole run. Lower one."
    )
    return config


def model_config(config: TrainConfig, base: ModelConfig | None = None) -> ModelConfig:
    """The model that a config with its defaults asks for: a new one, or `base` with at most a future encoder added.

    A new one's vocabulary is set again once its tokenizer is at hand.
    """
    given = config.given()
    if base is None:
        shape = {name: given[name] for name in (*SHAPE, "context") if name in given}
        base = ModelConfig(vocab_size=vocab_size(config.tokenizer) or 257, **shape)
    fixed = {name: getattr(base, name) for name in SHAPE} | {"kv_heads": base.num_kv_heads, "mlp_width": base.mlp_dim}
    future = base.future
    if future:
        usable = future.drafts_only or not config.drafts_only
        require(usable, "The model already has a future encoder, which changes its predictions. Drop --drafts-only.")
        fixed |= dict(zip(FUTURE, (future.layers, future.input, future.lookahead), strict=True))
    elif config.future_layers or config.drafts_only or (config.lookahead or 1) > 1:
        future = FutureConfig(
            layers=config.future_layers or 0,
            input=config.future_input or ("all" if config.future_layers or config.drafts_only else "last"),
            lookahead=config.lookahead or (DRAFT_LOOKAHEAD if config.drafts_only else 1),
            drafts_only=config.drafts_only,
        )
    for name, value in fixed.items():
        require(given.get(name, value) == value, f"The model has {name} = {value}. Drop {flag(name)}.")
    require(future or not config.future_input, "--future-input needs --lookahead or --future-layers. Add one.")
    has_blocks = future and (future.layers or future.drafts_only)
    require(has_blocks or not config.freeze_trunk, "--freeze-trunk needs --future-layers. Or use --drafts-only alone.")
    model = replace(base, future=future, plain=config.plain)
    if not config.drafts_only:
        model = replace(model, dropout=config.dropout or 0.0, attention_dropout=bool(config.attention_dropout))
    context = config.context or model.context
    require(context <= model.context, f"--context {context} exceeds the model's, {model.context}. Lower it.")
    require(context >= model.lookahead, f"--lookahead {model.lookahead} needs a --context at least as long.")
    return model
