"""The presets, and the other defaults of settings that the user leaves unset."""

from dataclasses import replace
from typing import Any

from minillm.core.config import FutureConfig
from minillm.errors import flag, require
from minillm.model import ModelConfig
from minillm.training.config import CORE_DEFAULTS, FUTURE, SHAPE, TrainConfig, vocab_size

# An embedding that is not tied to the LM head can start larger and learn faster. It needs RoPE, because it would
# overwhelm positional embeddings that are added to it.
FAST_EMBEDDING: dict[str, Any] = {"untied": True, "embedding_std": 0.3, "embedding_rate": 4.0}
COMMON = TrainConfig(positions="rope", dropout=0.0, untied=False, val_tokens=2**14)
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
    "seq2seq": replace(
        replace(COMMON, tokenizer="symbols", block="llama", layers=3, heads=4, width=64, context=128, **FAST_EMBEDDING),
        steps=3000,
        batch_size=64,
        learning_rate=0.01,
        val_tokens=2**16,
    ),
    "gpt2": replace(_GPT2, layers=12, heads=12, width=768, learning_rate=1e-3),
    "gpt2-medium": replace(_GPT2, layers=24, heads=16, width=1024, learning_rate=6e-4),
    "gpt2-large": replace(_GPT2, layers=36, heads=20, width=1280, learning_rate=5e-4),
    "gpt2-xl": replace(_GPT2, layers=48, heads=25, width=1600, learning_rate=4e-4),
}
# With --init there is no preset. Pretrained weights need a low learning rate, and a new encoder on a frozen trunk can
# use a higher one.
FINE_TUNING = TrainConfig(dropout=0.0, batch_size=4, learning_rate=1e-4, optimizer="adamw", val_tokens=2**12)
FROZEN_TRUNK = replace(FINE_TUNING, learning_rate=3e-4)
DRAFTING = replace(FINE_TUNING, steps=400, learning_rate=1e-3, val_tokens=2**10)
DRAFT_LOOKAHEAD, DRAFT_HOLD_OUT = 4, 2**14
TUNING_EPOCHS, TUNING_STEPS = 3, 200  # fine-tuning stops at the first of these limits, to avoid overfitting


def fill(config: TrainConfig, defaults: dict[str, Any]) -> TrainConfig:
    """Return the config with `defaults` applied to the settings that are unset."""
    names = [name for name in defaults if getattr(config, name, "gone") is None]
    if config.epochs or config.flops:
        names = [name for name in names if name != "steps"]
    values, multiple = {name: defaults[name] for name in names}, config.accumulate or 1
    if values.get("batch_size"):
        values["batch_size"] += -values["batch_size"] % multiple  # round up
    return replace(config, **values)


def with_defaults(config: TrainConfig) -> TrainConfig:
    """Fill in the preset's values, or the fine-tuning defaults. With --minutes, no default is used for the steps."""
    defaults = PRESETS[config.preset or "tiny"]
    has_rope = config.positions in (None, "rope")
    if config.untied is False or not has_rope:  # FAST_EMBEDDING needs both, and a Llama block needs RoPE
        defaults = replace(defaults, untied=False, embedding_std=None, embedding_rate=None)
        defaults = defaults if has_rope else replace(defaults, block=None)
    if config.init:
        defaults = FROZEN_TRUNK if config.freeze_trunk else FINE_TUNING
    if config.drafts_only:
        defaults = replace(DRAFTING, hold_out=None if config.val_data else DRAFT_HOLD_OUT)
    config = fill(config, CORE_DEFAULTS | (replace(defaults, steps=None) if config.minutes else defaults).given())
    fractions = f"--warm-up {config.warm_up} and --decay {config.decay}"
    require((config.warm_up or 0) + (config.decay or 0) <= 1 + 1e-9, f"{fractions} add up to more than 1. Lower one.")
    return config


def model_config(config: TrainConfig, base: ModelConfig | None = None) -> ModelConfig:
    """Return the model config for a TrainConfig whose defaults are filled in.

    With `base`, the architecture is unchanged, except that a future encoder or look-ahead heads may be added. For a new
    model, the vocabulary size is provisional until the tokenizer is available.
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
        require(
            not (config.drafts_only and config.future_layers), "--drafts-only adds no blocks. Drop --future-layers."
        )
        require(config.future_layers or config.lookahead != 1, "--drafts-only needs a --lookahead of 2 or more.")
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
