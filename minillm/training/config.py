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
    """The data, hyperparameters and other settings of a training run.

    A setting that is None comes from the preset or, with `init`, from the model or the fine-tuning defaults.
    """

    data: "Paths | Corpus | None" = unset(
        "the training data: text, JSON, CSV, FASTA or Parquet files, or folders (default: Python's help topics)"
    )
    weights: Sequence[float] | None = unset("the sampling weight of each --data (default: proportional to size)")
    val_data: "Paths | Corpus | None" = unset("the validation data (default: a tenth of each --data is held out)")
    hold_out: int | None = unset("the maximum size of the held-out text, in characters (default: 1000000)", (1, 10**12))
    text_field: str | int | None = unset(
        "the name or column number of each example's text or completion (default: detected, such as text or completion)"
    )
    prompt_field: str | int | Sequence[str | int] | None = unset(
        "the names or column numbers of the prompt, which are joined by tabs (default: detected, such as prompt)"
    )
    lines: bool = setting("treat each line of a text file as one example, such as a name (default: off)", False)
    encoding: str | None = unset("the encoding of files that have no byte-order mark (default: utf-8)")
    out: Place | None = unset("the output folder of the run (default: a new or matching folder under checkpoints/)")
    minutes: float | None = unset(
        "a time budget in minutes, from which unset hyperparameters are chosen (default: none)", (0.1, 1e6)
    )
    preset: str | None = unset(
        "a named set of hyperparameters (default: tiny, or seq2seq for short prompt-completion examples)",
        choices=_PRESETS,
    )
    init: "Place | Checkpoint | None" = unset(
        "fine-tune this run, checkpoint, Hugging Face folder or hub model (default: train from scratch)"
    )
    allow_changed_code: bool = setting(
        "resume a run, or load --init, even if the code has changed (default: off)", False
    )
    tokenizer: Place | None = unset(
        "the tokenizer: symbols, bytes, gpt2, bpe:SIZE, a tokenizer.json or a MODEL "
        "(default: symbols for short examples, otherwise the preset's)"
    )
    block: str | None = unset(
        "the architecture; llama has RMSNorm, SwiGLU and no biases (default: gpt2, or llama for seq2seq)",
        choices=BLOCKS,
    )
    positions: str | None = unset("the positional encoding (default: the preset's)", choices=POSITIONS)
    rope_base: float | None = unset(
        "the base of the rotary position embedding (RoPE theta, rope_theta; default: 10000)"
    )
    layers: int | None = unset("the number of transformer blocks (n_layer; default: the preset's)")
    heads: int | None = unset("the number of attention heads (n_head; default: the preset's)")
    kv_heads: int | None = unset("the number of key and value heads, for grouped-query attention (default: --heads)")
    width: int | None = unset("the embedding dimension (d_model, n_embd; default: the preset's)")
    mlp_width: int | None = unset(
        "the MLP's hidden dimension (d_ff; default: 4 × width, or about 8/3 × width for llama)"
    )
    context: int | None = unset(
        "the context length in tokens (block_size; default: the preset's, or enough for the longest example)"
    )
    dropout: float | None = unset(
        "the dropout rate (default: the preset's; for short prompts and answers, by the epochs)"
    )
    attention_dropout: bool | None = unset("also apply dropout to the attention weights; slow on a GPU (default: off)")
    untied: bool | None = unset(
        "turn off weight tying, so that the LM head has its own matrix "
        "(default: tied, unless the preset or --minutes unties it)"
    )
    embedding_std: float | None = unset(
        "the standard deviation of the initial token embedding (default: 0.02; seq2seq and --minutes may use 0.3)"
    )
    future_layers: int | None = unset(
        "the number of blocks in the future encoder, which reads a mix of all layers' hidden states (default: 0)"
    )
    future_input: str | None = unset(
        "the layers that the future encoder or the look-ahead heads read "
        "(default: all with --future-layers or --drafts-only, otherwise last)",
        choices=FUTURE_INPUTS,
    )
    lookahead: int | None = unset(
        "multi-token prediction: the tokens predicted at each position (default: 1, or 4 with --drafts-only)"
    )
    freeze_trunk: bool = setting(
        "with --init, freeze the base model and train only the future encoder (default: off)", False
    )
    drafts_only: bool = setting(
        "with --init, train only the draft heads for speculative decoding (default: off)", False
    )
    steps: int | None = unset(
        "the number of optimizer steps; raise it to extend a run "
        "(max_iters; default: the preset's, or with --init, 3 epochs up to 200 steps)",
        _COUNT,
    )
    epochs: float | None = unset("the number of epochs, instead of --steps (default: none)", (1e-9, 1e6))
    flops: float | None = unset(
        "a compute budget in FLOPs, such as 1e13, instead of --steps (default: none)", (1.0, 1e30)
    )
    batch_size: int | None = unset(
        "the global batch size: sequences per step, over all devices (default: the preset's, or 4 with --init)", _BATCH
    )
    accumulate: int | None = unset(
        "gradient accumulation: the number of micro-batches that each batch is split into (default: the fewest that "
        "fit in memory; a small model on a CPU may use more, so that each micro-batch fits the CPU's cache)",
        _BATCH,
    )
    learning_rate: float | None = unset(
        "the peak learning rate, for both Muon and AdamW (lr; default: the preset's, or 1e-4 for fine-tuning)",
        (1e-12, 1e38),
    )
    embedding_rate: float | None = unset(
        "a multiplier on the token embedding's learning rate (default: 1; seq2seq and --minutes may use 4)", _FACTOR
    )
    warm_up: float | None = unset("learning rate warmup, as a fraction of the steps", _FRACTION)
    decay: float | None = unset("learning rate decay at the end of the run, as a fraction of the steps", _FRACTION)
    weight_decay: float | None = unset(
        "the weight decay of matrices and embeddings (default: 0.1; for short prompts and answers, by the epochs)",
        _FACTOR,
    )
    clip: float | None = unset("gradient clipping: the maximum gradient norm (grad_clip); 0 turns it off", (0.0, 1e38))
    optimizer: str | None = unset(
        "the optimizer; muon uses Muon for the blocks' matrices and AdamW for the rest "
        "(default: muon, or adamw with --init)",
        choices=OPTIMIZERS,
    )
    seed: int = setting("the random seed of the initial weights, the batches and dropout", 0, (0, 2**32 - 1))
    dtype: str | None = unset(
        "the matmul precision; bfloat16 is mixed precision, with float32 weights (default: the fastest on this device)",
        choices=DTYPES[:2],
    )
    eval_every: int | None = unset(
        "the number of steps between validations (eval_interval; default: a fifth of the run, at most 1000)", _COUNT
    )
    val_tokens: int | None = unset(
        "the approximate number of tokens that each validation scores (default: the preset's)", _COUNT
    )
    save_every: int | None = unset("the number of steps between checkpoints (default: at each validation)", _COUNT)
    keep: int | str | None = unset("keep the latest N checkpoints, or all, as well as the best one (default: 2)")
    pause_at: int | None = unset(
        "save at this step and exit; the same command without this flag resumes (default: none)", _COUNT
    )
    tensorboard: bool = setting("also write the metrics as TensorBoard events, in the run folder (default: off)", False)
    shard: str = setting(
        "the parallelism: data replicates the weights and optimizer state on each device (data parallel), and fsdp "
        "shards them (fully sharded data parallel) (default: data)",
        "data",
        choices=("data", "fsdp"),
    )
    remat: bool = setting(
        "gradient checkpointing: recompute each block in the backward pass, to save memory (default: off)", False
    )
    plain: bool = setting("use the reference implementation, without the optional fast paths (default: off)", False)

    def __post_init__(self) -> None:
        for name in "data", "val_data":  # paths are converted to a tuple of strings; a Corpus is left unchanged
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
        self._check_combinations()

    def _check_combinations(self) -> None:
        for name in "text_field", "prompt_field", "encoding", "lines":
            has_files = any(isinstance(given, tuple) and given for given in (self.data, self.val_data))
            remedy = f"For a Corpus, pass {name}= to the call that creates it."
            require(has_files or not getattr(self, name), f"{flag(name)} needs --data, as files. {remedy}")
        require(not (self.init and self.preset), f"{self.init} has its own architecture. Remove --preset.")
        require(not (self.init and self.tokenizer), f"{self.init} has its own tokenizer. Remove --tokenizer.")
        require(self.init or not self.freeze_trunk, "--freeze-trunk needs a trained model. Give one with --init.")
        require(self.init or not self.drafts_only, "--drafts-only needs a trained model. Give one with --init.")
        require(
            not (self.drafts_only and self.dropout), "--drafts-only runs the model in inference mode. Remove --dropout."
        )
        require(not (self.hold_out and self.val_data), "With --val-data, nothing is held out. Remove --hold-out.")
        lengths = [flag(name) for name in ("steps", "epochs", "flops") if getattr(self, name)]
        require(len(lengths) < 2, f"{' and '.join(lengths)} each set the run's length. Use only one of them.")
        if self.batch_size and self.accumulate:
            even = self.batch_size % self.accumulate == 0
            require(even, f"--accumulate {self.accumulate} must divide --batch-size {self.batch_size}.")
        if self.steps and self.pause_at:
            within = self.pause_at <= self.steps
            require(within, f"--pause-at {self.pause_at} is greater than --steps {self.steps}. Lower --pause-at.")

    def given(self) -> dict[str, Any]:
        """Return the settings that differ from their defaults."""
        return {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}


def _as_paths(name: str, given: Any) -> tuple[str, ...]:
    try:
        paths = as_paths(given)
    except TypeError:
        raise UsageError(f"{name}= takes paths. For examples in memory, use Corpus.from_rows(rows).") from None
    require(
        paths and all(paths), f"{flag(name)} names no file. If you used a glob pattern, check that it matches a file."
    )
    return paths


def _as_weights(given: Any, data: Any) -> tuple[float, ...]:
    weights = tuple(given) if isinstance(given, Iterable) else (given,)
    count = len(data if isinstance(data, tuple) else data.origin[0] if data and data.origin else "")
    require(len(weights) == count, f"--weights has {len(weights)} numbers for {count} --data. Give one for each.")
    for weight in weights:
        check_range("weights", weight, 0.0, 1e12)
    require(any(weights), "--weights are all 0, which leaves nothing to train on. Make at least one positive.")
    return tuple(map(float, weights))


def as_flags(settings: dict[str, Any]) -> list[str]:
    """Convert settings to command-line flags. A Corpus or a Checkpoint in memory has no flag, and is omitted."""
    flags = []
    for name, value in settings.items():
        if value is not False and isinstance(value, int | float | str | tuple | os.PathLike):
            values = value if isinstance(value, tuple) else () if value is True else [value]
            flags += [flag(name), *map(str, values)]
    return flags + ["--no-untied"] * (settings.get("untied") is False and settings.get("preset") == "seq2seq")


def vocab_size(tokenizer: object) -> int | None:
    """Return the vocabulary size that a tokenizer's name implies, or None if it must be read from its files."""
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
BUILTIN_OPTIMIZER_SETTINGS = (
    "optimizer",
    "weight_decay",
    "embedding_rate",
)  # the settings that a user's own optimizer replaces
FUTURE = ("future_layers", "future_input", "lookahead")
