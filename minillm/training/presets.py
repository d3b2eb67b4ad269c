"""The values that settings take when they are not given, and the typed forms in which training uses them."""

from dataclasses import dataclass, fields, replace

from minillm.errors import flag, require
from minillm.model.config import FutureConfig, ModelConfig
from minillm.training.config import TrainConfig, vocab_size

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
FUTURE = ("future_layers", "future_input", "lookahead")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """All that the steps depend on, beside the model and the text."""

    steps: int
    batch_size: int
    learning_rate: float
    optimizer: str
    val_tokens: int = 2**14
    warm_up: float = 0.05
    decay: float = 0.6
    weight_decay: float = 0.1
    clip: float = 1.0
    seed: int = 0
    accumulate: int = 1
    shard: str = "data"
    freeze_trunk: bool = False

    @classmethod
    def of(cls, config: TrainConfig) -> "Recipe":
        """Until --epochs or --minutes has been turned into steps, there is one."""
        values = {field.name: getattr(config, field.name) for field in fields(cls)}
        values["steps"] = config.steps or 1
        return cls(**{name: value for name, value in values.items() if value is not None})

    def __post_init__(self) -> None:
        shares = f"--warm-up {self.warm_up} and --decay {self.decay}"
        require(self.warm_up + self.decay <= 1 + 1e-9, f"{shares} are more than the whole run. Lower one.")

    def rate(self, step: int) -> float:
        """A trapezoid: up, level, then down toward zero. `step` counts from 0."""
        rising = (step + 1) / max(1, self.warm_up * self.steps)
        falling = (self.steps - step) / max(1, self.decay * self.steps)
        return self.learning_rate * min(1, rising, falling)

    @property
    def level_steps(self) -> int:
        """Those before the decay, which a longer run would have taken too."""
        return int(self.steps * (1 - self.decay))


def fill(config: TrainConfig, defaults: dict[str, object]) -> TrainConfig:
    unset = [name for name in defaults if getattr(config, name) is None and not (name == "steps" and config.epochs)]
    return replace(config, **{name: defaults[name] for name in unset})  # type: ignore[arg-type]


def resolve(config: TrainConfig) -> TrainConfig:
    """The config with its preset filled in."""
    defaults = PRESETS[config.preset or "tiny"]
    if config.init:
        defaults = FROZEN_TRUNK if config.freeze_trunk else FINE_TUNING
    if config.drafts_only:
        defaults = replace(DRAFTING, hold_out=None if config.val_data else DRAFT_HOLD_OUT)
    config = fill(config, defaults.given())
    if config.tokenizer:
        model_config(config)  # a shape that cannot be built is refused at once
    return config


def model_config(config: TrainConfig, base: ModelConfig | None = None) -> ModelConfig:
    """The model that a resolved config asks for: a new one, or `base` with at most a future encoder added."""
    if base is None:
        shape = {name: value for name in (*SHAPE, "context") if (value := getattr(config, name)) is not None}
        base = ModelConfig(vocab_size=vocab_size(str(config.tokenizer)), **shape)
    fixed = {name: getattr(base, name) for name in SHAPE} | {"kv_heads": base.key_heads, "mlp_width": base.inner_width}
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
