"""The settings that define a model."""

import math
from dataclasses import dataclass

from minillm.errors import check_choice, check_range, require

POSITIONS = ("rope", "sinusoidal", "learned")
BLOCKS = ("gpt2", "llama")
DTYPES = ("float32", "bfloat16", "int8")  # the last cannot train
FUTURE_INPUTS = ("all", "last")
MAX_CONTEXT = 2**16
RANGES: dict[str, tuple[float, float]] = {
    "vocab_size": (2, 2**22),
    "context": (1, MAX_CONTEXT),
    "layers": (1, 256),
    "heads": (1, 1024),
    "width": (1, 2**16),
    "dropout": (0.0, 0.99),
    "embedding_std": (1e-6, 100.0),
    "kv_heads": (1, 1024),
    "mlp_width": (1, 2**18),
    "rope_base": (1.0, 1e12),
    "norm_epsilon": (1e-12, 1.0),
}
MAX_LOOKAHEAD = 16


@dataclass(frozen=True, kw_only=True)
class FutureConfig:
    layers: int = 1  # with 0 there are only heads, which leave the next token's logits as they were
    input: str = "all"  # "last" is the control that reads only the last layer
    lookahead: int = 1  # tokens predicted at each position, the next one included
    drafts_only: bool = False  # heads that guess what a frozen model will say

    def __post_init__(self) -> None:
        require(not (self.drafts_only and self.layers), "--drafts-only adds heads and no blocks. Drop --future-layers.")
        require(self.layers or self.lookahead > 1, "Heads with no --future-layers need a --lookahead of 2 or more.")
        check_range("future_layers", self.layers, 0, RANGES["layers"][1])
        check_choice("future_input", self.input, FUTURE_INPUTS)
        check_range("lookahead", self.lookahead, 1, MAX_LOOKAHEAD)


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab_size: int = 257
    context: int = 64
    layers: int = 2
    heads: int = 4
    width: int = 128
    positions: str = "rope"
    dropout: float = 0.0  # of the embedding and of what each block adds
    attention_dropout: bool = False  # of attention's weights too, which rules out a GPU's fused kernel
    untied: bool = False  # an LM head of its own, instead of the token embedding
    embedding_std: float = 0.02  # of a new token embedding
    future: FutureConfig | None = None
    block: str = "gpt2"
    kv_heads: int | None = None  # fewer than `heads` is grouped-query attention (GQA); None is as many
    mlp_width: int | None = None  # None is the block's usual one
    rope_base: float = 10000.0
    norm_epsilon: float = 1e-5
    rope_scaling: tuple[float, float, float, int] | None = None  # Llama 3's: factor, low, high, original context
    # These two choose how to compute, not what, so checkpoints leave them out.
    dtype: str = "float32"  # of the matrix products; training keeps float32 weights
    plain: bool = False  # take every formula whole, and no faster branch beside it

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, list):  # as JSON has it
                object.__setattr__(self, name, tuple(value))
            require(value is not None or getattr(ModelConfig, name) is None, f"A model's {name} must be set.")
            if name in RANGES:
                check_range(name, value, *RANGES[name])
        check_choice("positions", self.positions, POSITIONS)
        check_choice("block", self.block, BLOCKS)
        check_choice("dtype", self.dtype, DTYPES)
        require(self.width % self.heads == 0, f"--width {self.width} must be a multiple of --heads {self.heads}.")
        require(self.heads % self.num_kv_heads == 0, f"--kv-heads {self.kv_heads} must divide --heads {self.heads}.")
        require(self.positions == "rope" or self.rope_base == 10000, "--rope-base needs --positions rope.")
        require(
            self.positions != "rope" or self.head_dim % 2 == 0,
            f"RoPE turns pairs of numbers, so --width divided by --heads must be even, not {self.head_dim}.",
        )

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    @property
    def num_kv_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def mlp_dim(self) -> int:
        """The MLP's. With SwiGLU it has three matrices for GPT-2's two, so it is two thirds as wide, rounded up."""
        multiple = 256 if self.width >= 2048 else 32
        usual = 4 * self.width if self.block == "gpt2" else math.ceil(8 * self.width / 3 / multiple) * multiple
        return self.mlp_width or usual

    @property
    def lookahead(self) -> int:
        return self.future.lookahead if self.future else 1
