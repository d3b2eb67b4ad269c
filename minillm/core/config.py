"""The hyperparameters of the model and of training. nanoGPT's names are given in parentheses."""

import math
from dataclasses import dataclass
from typing import Any

from .errors import require

POSITIONS = ("rope", "sinusoidal", "learned")
BLOCKS = ("gpt2", "llama")
DTYPES = ("float32", "bfloat16", "int8")  # int8 marks weights that the minillm package has quantized for inference
FUTURE_INPUTS = ("all", "last")
OPTIMIZERS = ("muon", "adamw")


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The architecture. The defaults describe a very small GPT-2 with rotary positions."""

    vocab_size: int = 257  # enough for the 256 bytes and an end-of-text token
    context: int = 64  # the maximum sequence length (block_size)
    layers: int = 2  # the number of transformer blocks (n_layer)
    heads: int = 4  # the number of attention heads in each block (n_head)
    width: int = 128  # the embedding dimension (n_embd)
    positions: str = "rope"  # the positional encoding, one of POSITIONS
    dropout: float = 0.0  # applied to the embeddings, and to the outputs of attention and the MLP
    attention_dropout: bool = False  # also apply dropout to the attention weights, as GPT-2 does
    untied: bool = False  # give the LM head its own matrix instead of reusing the token embedding
    embedding_std: float = 0.02  # the standard deviation of the initial token embedding
    future: "FutureConfig | None" = None  # optional additions to the GPT; see below
    block: str = "gpt2"  # "llama" uses RMSNorm, SwiGLU and no biases
    kv_heads: int | None = None  # fewer than `heads` gives grouped-query attention; None means `heads`
    mlp_width: int | None = None  # the hidden dimension of the MLP; None means the default of `mlp_dim`
    rope_base: float = 10000.0  # a larger base makes RoPE rotate more slowly
    norm_epsilon: float = 1e-5  # added to the variance in each norm, to avoid dividing by zero
    rope_scaling: tuple[float, float, float, int] | None = None  # only for Llama 3; see positions.py
    dtype: str = "float32"  # the precision of matmuls: "float32" or "bfloat16". It is not saved in checkpoints.

    def __post_init__(self) -> None:
        require(self.positions in POSITIONS, f"`positions` must be one of {POSITIONS}, not {self.positions!r}.")
        require(self.block in BLOCKS, f"`block` must be one of {BLOCKS}, not {self.block!r}.")
        require(self.dtype in DTYPES, f"`dtype` must be one of {DTYPES}, not {self.dtype!r}.")
        require(self.width % self.heads == 0, f"`width` {self.width} must be a multiple of `heads` {self.heads}.")
        require(self.heads % self.num_kv_heads == 0, f"`kv_heads` {self.kv_heads} must divide `heads` {self.heads}.")
        if self.positions == "rope":
            require(self.head_dim % 2 == 0, f"RoPE needs `width` divided by `heads` to be even, not {self.head_dim}.")
        else:
            require(self.rope_base == 10000, "`rope_base` needs `positions` rope.")

    @property
    def head_dim(self) -> int:
        """The dimension of each attention head."""
        return self.width // self.heads

    @property
    def num_kv_heads(self) -> int:
        """The number of key and value heads."""
        return self.kv_heads or self.heads

    @property
    def mlp_dim(self) -> int:
        """The hidden dimension of the MLP."""
        if self.mlp_width:
            return self.mlp_width
        if self.block == "gpt2":
            return 4 * self.width
        # Llama's MLP has three matrices instead of two, so 8/3 × width gives the same number of parameters.
        multiple = 256 if self.width >= 2048 else 32
        return math.ceil(8 * self.width / 3 / multiple) * multiple

    @property
    def lookahead(self) -> int:
        """The number of tokens predicted at each position. An ordinary GPT predicts one."""
        return self.future.lookahead if self.future else 1

    @property
    def kernels(self) -> Any:
        """The low-level operations that the model uses. A subclass of ModelConfig can return faster versions."""
        from .kernels import Kernels  # imported here, so that reading a config does not load JAX

        return Kernels(self)


@dataclass(frozen=True, kw_only=True)
class Hyperparameters:
    """The settings of the optimizer and of the learning rate schedule."""

    steps: int  # the number of optimizer steps (max_iters)
    learning_rate: float = 0.01  # the peak learning rate
    warm_up: float = 0.05  # the fraction of the steps, at the start, in which the learning rate rises
    decay: float = 0.6  # the fraction of the steps, at the end, in which the learning rate falls
    optimizer: str = "muon"  # one of OPTIMIZERS
    weight_decay: float = 0.1  # applied to matrices and embeddings, but not to biases and norms
    clip: float = 1.0  # the maximum norm of the gradient (grad_clip); 0 turns clipping off
    embedding_rate: float = 1.0  # a multiplier on the learning rate of the token embedding (but not on its decay)
    seed: int = 0  # the random seed of dropout

    def __post_init__(self) -> None:
        require(self.optimizer in OPTIMIZERS, f"`optimizer` must be one of {OPTIMIZERS}, not {self.optimizer!r}.")


@dataclass(frozen=True, kw_only=True)
class FutureConfig:
    """Two optional additions to the GPT, which you can skip on a first reading.

    The future encoder (future.py) runs more blocks on a mix of all the layers' hidden states.
    The look-ahead heads (heads.py) predict tokens beyond the next one.
    """

    layers: int = 1  # the number of blocks in the future encoder; 0 means look-ahead heads and no encoder
    input: str = "all"  # the layers that are mixed; "last" is an ablation that uses only the last layer
    lookahead: int = 1  # the number of tokens predicted at each position, including the next token
    drafts_only: bool = False  # the heads imitate a frozen model, to draft tokens for speculative decoding

    def __post_init__(self) -> None:
        require(self.input in FUTURE_INPUTS, f"`input` must be one of {FUTURE_INPUTS}, not {self.input!r}.")
        require(not (self.drafts_only and self.layers), "`drafts_only` adds only heads, so `layers` must be 0.")
        require(self.layers or self.lookahead > 1, "With 0 `layers`, `lookahead` must be 2 or more.")
