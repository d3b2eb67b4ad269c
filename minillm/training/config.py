"""`TrainConfig`: the settings of a training run. Each field is also a flag of `minillm train`."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from minillm.core.config import BLOCKS, DTYPES, FUTURE_INPUTS, OPTIMIZERS, POSITIONS, Hyperparameters, ModelConfig
from minillm.errors import UsageError, check_choice, check_range, flag, require
from minillm.limits import MODEL_LIMITS
from minillm.system.disk import Paths, Place, as_paths

if TYPE_CHECKING:  # importing these at run time would slow down `minillm --help`
    from minillm.checkpoint import Checkpoint
    from minillm.data.corpus import Corpus

_COUNT, _BATCH, _FRACTION, _FACTOR = (1, 10**9), (1, 2**16), (0.0, 1.0), (0.0, 100.0)
_PRESETS = "micro", "tiny", "small", "seq2seq", "gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl"


def setting(explanation: str, default: Any, limits: tuple | None = None, choices: tuple | None = None) -> Any:
    """Declare a setting with its help text and its allowed values. The limits of a model's fields are in limits.py."""
    return field(default=default, metadata={"help": explanation, "limits": limits, "choices": choices})


def unset(explanation: str, limits: tuple | None = None, choices: tuple | None = None) -> Any:
    """Declare a setting whose default depends on the preset or on the data."""
    return setting(explanation, None, limits, choices)


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """A setting that is None comes from the preset or, with `init`, from the model or the fine-tuning defaults."""

    data: "Paths | Corpus | None" = unset("text, JSON, CSV or Parquet files, or folders (default: Python's help)")
    weights: Sequence[float] | None = unset("the sampling weight of each --data (default: proportional to size)")
    val_data: "Paths | Corpus | None" = unset("validation data (default: a tenth of each --data is held out)")
    hold_out: int | None = unset("the maximum size of the held-out text, in characters (default: 1000000)", (1, 10**12))
    text_field: str | int | None = unset(
        "the name or column number of each example's text or completion (default: text)"
    )
    prompt_field: str | int | Sequence[str | int] | None = unset(
        "the names or column numbers of the prompt, which are joined by tabs (default: none)"
    )
    lines: bool = setting("treat each line of a text file as one example, such as a name", False)
    encoding: str | None = unset("the encoding of files that have no byte-order mark (default: utf-8)")
    out: Place | None = unset("the run folder (default: a new or matching folder under checkpoints/)")
    minutes: float | None = unset(
        "a time budget, from which every unset hyperparameter is chosen (default: none)", (0.1, 1e6)
    )
    preset: str | None = unset(
        "a named set of hyperparameters (default: tiny, or seq2seq for short prompt-completion examples)",
        choices=_PRESETS,
    )
    init: "Place | Checkpoint | None" = unset(
        "fine-tune this run, checkpoint, Hugging Face folder or hub model (default: train from scratch)"
    )
    allow_changed_code: bool = setting("resume a run, or load --init, even if the code has changed", False)
    tokenizer: Place | None = unset(
        "symbols, bytes, gpt2, bpe:SIZE, a tokenizer.json or a MODEL (default: symbols if short, else the preset's)"
    )
    block: str | None = unset(
        "the architecture; llama has RMSNorm, SwiGLU and no biases (default: gpt2)", choices=BLOCKS
    )
    positions: str | None = unset("the positional encoding (default: the preset's)", choices=POSITIONS)
    rope_base: float | None = unset("the base of RoPE's wavelengths (rope_theta; default: 10000)")
    layers: int | None = unset("the number of transformer blocks (n_layer; default: the preset's)")
    heads: int | None = unset("the number of attention heads (n_head; default: the preset's)")
    kv_heads: int | None = unset("the number of key and value heads, for grouped-query attention (default: --heads)")
    width: int | None = unset("the embedding dimension (d_model, n_embd; default: the preset's)")
    mlp_width: int | None = unset(
        "the MLP's hidden dimension (d_ff; default: 4 × width, or about 8/3 × width for llama)"
    )
    context: int | None = unset(
        "the sequence length in tokens (block_size; default: the preset's, or enough for the longest example)"
    )
    dropout: float | None = unset("the dropout rate (default: the preset's)")
    attention_dropout: bool | None = unset("also apply dropout to the attention weights; slow on a GPU (default: off)")
    untied: bool | None = unset(
        "give the LM head its own matrix (default: tied, unless the preset or --minutes unties it)"
    )
    embedding_std: float | None = unset("the standard deviation of the initial token embedding (default: 0.02)")
    future_layers: int | None = unset("add a future encoder with this many blocks (default: 0)")
    future_input: str | None = unset(
        "the layers that the encoder or the heads read (default: last for heads alone, otherwise all)",
        choices=FUTURE_INPUTS,
    )
    lookahead: int | None = unset(
        "multi-token prediction: the tokens predicted at each position (default: 1, or 4 with --drafts-only)"
    )
    freeze_trunk: bool = setting("with --init, train only the future encoder", False)
    drafts_only: bool = setting("with --init, train only draft heads, for generate --speculative", False)
    steps: int | None = unset(
        "the number of optimizer steps; raise it to train a run for longer (max_iters; default: the preset's)", _COUNT
    )
    epochs: float | None = unset("train for this many epochs, instead of --steps", (1e-9, 1e6))
    flops: float | None = unset("train for this much compute, such as 1e13, instead of --steps", (1.0, 1e30))
    batch_size: int | None = unset(
        "the global batch size: sequences per step, over all devices (default: the preset's)", _BATCH
    )
    accumulate: int | None = unset(
        "gradient accumulation: micro-batches per step (default: chosen to fit the memory and a CPU's cache)",
        _BATCH,
    )
    learning_rate: float | None = unset(
        "the peak learning rate, for both Muon and AdamW (default: the preset's)", (1e-12, 1e38)
    )
    embedding_rate: float | None = unset("a multiplier on the token embedding's learning rate", _FACTOR)
    warm_up: float | None = unset("the fraction of the steps in which the learning rate rises", _FRACTION)
    decay: float | None = unset("the fraction of the steps in which the learning rate falls", _FRACTION)
    weight_decay: float | None = unset("the weight decay of matrices and embeddings", _FACTOR)
    clip: float | None = unset("the maximum gradient norm (grad_clip); 0 turns clipping off", (0.0, 1e38))
    optimizer: str | None = unset(
        "muon uses AdamW for all but the blocks' matrices (default: muon, or adamw with --init)", choices=OPTIMIZERS
    )
    seed: int = setting("the random seed of the initial weights, the batches and dropout", 0, (0, 2**32 - 1))
    dtype: str | None = unset(
        "the matmul precision; weights stay in float32 (default: the fastest on this device)", choices=DTYPES[:2]
    )
    eval_every: int | None = unset(
        "the steps between validations (eval_interval; default: a fifth of the run, at most 1000)", _COUNT
    )
    val_tokens: int | None = unset(
        "the approximate number of tokens that each validation scores (default: the preset's)", _COUNT
    )
    save_every: int | None = unset("the steps between checkpoints (default: at each validation)", _COUNT)
    keep: int | str | None = unset("keep the latest N checkpoints, or all, as well as the best one (default: 2)")
    pause_at: int | None = unset("save at this step and exit; the same command without this flag resumes", _COUNT)
    tensorboard: bool = setting("also write the metrics as TensorBoard events, in the run folder", False)
    shard: str = setting(
        "data copies the state to each device, and fsdp splits it among them (default: data)",
        "data",
        choices=("data", "fsdp"),
    )
    remat: bool = setting("gradient checkpointing: recompute each block in the backward pass, to save memory", False)
    plain: bool = setting("turn off the optional fast paths", False)

    def __post_init__(self) -> None:
        for name in "data", "val_data":  # one path or several become a tuple of strings, and a Corpus stays
            given = getattr(self, name)
            if isinstance(given, Iterable | os.PathLike):
                object.__setattr__(self, name, _as_paths(name, given))
        if isinstance(self.prompt_field, list):
            object.__setattr__(self, "prompt_field", tuple(self.prompt_field))
        if self.weights is not None:
            object.__setattr__(self, "weights", _as_weights(self.weights, self.data))
        for each in fields(self):
            name, value = each.name, getattr(self, each.name)
            if value is not None and (limits := each.metadata["limits"] or MODEL_LIMITS.get(name)):
                check_range(name, value, *limits)
                object.__setattr__(self, name, type(limits[0])(value))  # JSON cannot store NumPy's numbers
            if choices := each.metadata["choices"]:
                check_choice(name, value, choices)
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
    return flags + ["--no-untied"] * (settings.get("untied") is False and settings.get("preset") == "seq2seq")


def vocab_size(tokenizer: object) -> int | None:
    """None for a tokenizer that only its files can tell about."""
    if not re.match(r"bpe(\d*$|[: =-])", str(tokenizer)) or os.path.exists(str(tokenizer)):
        return {"bytes": 257, "symbols": 257, "gpt2": 50257}.get(str(tokenizer))
    size = int(found[1]) if (found := re.fullmatch(r"bpe:(\d{1,9})", str(tokenizer))) else 0
    require(257 <= size <= 2**20, f"--tokenizer bpe:SIZE takes a size from 257 to 1048576, not {tokenizer!r}.")
    return size


# The core's defaults apply to every hyperparameter that a preset leaves unset.
CORE_DEFAULTS: dict[str, Any] = {each.name: each.default for each in fields(Hyperparameters) if each.name != "steps"}
# A field with the same name in ModelConfig and TrainConfig is a flag of the model. --init fixes all but these.
_NOT_FIXED = "context", "dropout", "attention_dropout", "dtype"
SHAPE = [f.name for f in fields(ModelConfig) if f.name in TrainConfig.__annotations__ and f.name not in _NOT_FIXED]
OUR_OPTIMIZERS = ("optimizer", "weight_decay", "embedding_rate")  # the settings that a user's own optimizer replaces
FUTURE = ("future_layers", "future_input", "lookahead")
