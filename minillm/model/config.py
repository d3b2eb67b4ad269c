"""The settings that define a model."""

from dataclasses import dataclass

from minillm.errors import check_choice, check_range, require

POSITIONS = ("rope", "sinusoidal", "learned")
DTYPES = ("float32", "bfloat16")
MAX_CONTEXT = 2**16


@dataclass(frozen=True, kw_only=True)
class FutureConfig:
    layers: int = 1
    input: str = "all"  # "last" is the control that reads only the last layer
    lookahead: int = 1  # tokens predicted at each position, the next one included

    def __post_init__(self) -> None:
        check_range("future_layers", self.layers, 1, 256)
        check_choice("future_input", self.input, ("all", "last"))
        check_range("lookahead", self.lookahead, 1, 16)


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab_size: int = 257
    context: int = 64
    layers: int = 2
    heads: int = 4
    width: int = 128
    positions: str = "rope"
    dropout: float = 0.0
    untied: bool = False  # a separate output matrix, instead of the token embedding
    future: FutureConfig | None = None
    # These two choose how to compute, not what, so checkpoints leave them out.
    dtype: str = "float32"  # of the matrix products; weights are always float32
    remat: bool = False  # recompute each block in the backward pass instead of keeping its activations

    def __post_init__(self) -> None:
        check_range("vocab_size", self.vocab_size, 2, 2**22)
        check_range("context", self.context, 1, MAX_CONTEXT)
        check_range("layers", self.layers, 1, 256)
        check_range("heads", self.heads, 1, 1024)
        check_range("width", self.width, 1, 2**16)
        check_range("dropout", self.dropout, 0.0, 0.99)
        check_choice("positions", self.positions, POSITIONS)
        check_choice("dtype", self.dtype, DTYPES)
        require(self.width % self.heads == 0, f"--width {self.width} must be a multiple of --heads {self.heads}.")
        require(
            self.positions != "rope" or self.head_size % 2 == 0,
            f"RoPE turns pairs of numbers, so --width divided by --heads must be even, not {self.head_size}.",
        )

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def blocks(self) -> int:
        """The trunk's and the future encoder's together."""
        return self.layers + (self.future.layers if self.future else 0)

    @property
    def lookahead(self) -> int:
        return self.future.lookahead if self.future else 1
