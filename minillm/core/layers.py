"""The small parts: norms, a linear layer, embeddings and positions, the KV cache, dropout and the loss.

In Flax, `self.weight[...]` is the array inside a parameter. A matrix is [inputs, outputs]. A parameter's `role` tells
the optimizer how to treat it. `x.at[i].get()` is x[i], and `x.at[i].set(y)` is a copy of x with y there.
"""

import math
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Key

from minillm.core.config import ModelConfig
from minillm.errors import require
from minillm.fast.kernels import logsumexp, matmul, pick, remat

Hidden = Float[Array, "batch time width"]
Positions = Int[Array, "#batch time"]  # an axis with a # may also be 1
Mask = Bool[Array, "#batch queries keys"]  # True where a query may attend to a key
DropoutRng = Key[Array, "batch"] | None  # one a row, so that splitting a batch changes nothing; None is no dropout
INIT_STD = 0.02


class LayerNorm(nnx.Module):
    """GPT-2's norm: zero mean and unit variance, then a learned gain and bias."""

    def __init__(self, config: ModelConfig):
        self.weight = nnx.Param(jnp.ones(config.width), role="norm")
        self.bias = nnx.Param(jnp.zeros(config.width), role="norm")
        self.epsilon = config.norm_epsilon

    def __call__(self, x: Array) -> Array:
        return remat(lambda x: standardize(x, self.epsilon) * self.weight[...] + self.bias[...], x)


class RMSNorm(nnx.Module):
    """Llama's norm: a root mean square of 1, then a learned gain."""

    def __init__(self, config: ModelConfig):
        self.weight = nnx.Param(jnp.ones(config.width), role="norm")
        self.epsilon = config.norm_epsilon

    def __call__(self, x: Array) -> Array:
        return remat(lambda x: unit_rms(x.astype(jnp.float32), self.epsilon) * self.weight[...], x)


def norm(config: ModelConfig) -> LayerNorm | RMSNorm:
    return RMSNorm(config) if config.block == "llama" else LayerNorm(config)


def standardize(x: Array, epsilon: float = 1e-5) -> Array:
    x = x.astype(jnp.float32)
    return unit_rms(x - x.mean(-1, keepdims=True), epsilon)


def unit_rms(x: Array, epsilon: float) -> Array:
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon)


class Linear(nnx.Module):
    """x·W + b, where Llama has no b."""

    transposed = False  # how W lies in memory, which decoding may change

    def __init__(
        self,
        inputs: int,
        outputs: int,
        config: ModelConfig,
        rngs: nnx.Rngs,
        residual: bool = False,
        zero_init: bool = False,
    ):
        std = 0.0 if zero_init else INIT_STD
        if residual:  # each block adds to the stream twice, and the sum's variance should not grow with depth
            std /= math.sqrt(2 * config.layers)
        self.weight = nnx.Param(std * rngs.normal((inputs, outputs)), role="zero_init" if zero_init else "matrix")
        self.bias = None if config.block == "llama" else nnx.Param(jnp.zeros(outputs), role="bias")
        self.config = config

    def __call__(self, x: Float[Array, "*shape inputs"]) -> Float[Array, "*shape outputs"]:
        y = matmul(x.reshape(-1, x.shape[-1]), self.weight[...], self.config.dtype, self.transposed)
        if self.bias is not None:
            y += self.bias[...].astype(y.dtype)
        return y.reshape(*x.shape[:-1], -1)


class Embedding(nnx.Module):
    def __init__(self, rows: int, width: int, rngs: nnx.Rngs, std: float = INIT_STD):
        self.weight = nnx.Param(std * rngs.normal((rows, width)), role="table")

    def __call__(self, ids: Int[Array, "*shape"]) -> Float[Array, "*shape width"]:
        rows = self.weight[...].at[ids].get(mode="fill", wrap_negative_indices=False)  # NaN for an id that it lacks
        return rows.astype(jnp.float32)


def token_ids(tokens: ArrayLike, vocab_size: int) -> Array:
    """Refuses an id outside the embedding. Under `jit` there are no values to check."""
    if not isinstance(tokens, jax.core.Tracer):
        ids = np.asarray(tokens)
        is_batch = ids.ndim == 2 and ids.dtype.kind in "iu"
        require(is_batch, "Give ids as [batch, time], such as [tokenizer.encode(text)].")
        require(((ids >= 0) & (ids < vocab_size)).all(), f"Token ids must be from 0 to {vocab_size - 1}.")
    return jnp.asarray(tokens)


def frequencies(size: int, base: float = 10000.0, scaling: tuple | None = None) -> Float[np.ndarray, "pairs"]:
    """1 / base^(2i / size): pair 0 turns a radian per token, and each later pair more slowly.

    NumPy computes these constants, since a TPU's powers are rough, and a late position multiplies their error.
    """
    frequency = base ** (-np.arange(0, size, 2) / size)
    if scaling is not None:
        factor, low, high, context = scaling  # Llama 3 slows the pairs that make few turns in its original context
        kept = np.clip((context * frequency / (2 * math.pi) - low) / (high - low), 0, 1)
        frequency *= kept + (1 - kept) / factor
    return frequency.astype(np.float32)


def sinusoids(positions: Int[Array, "*shape"], width: int) -> Float[Array, "*shape width"]:
    """PE(p, 2i) = sin(p·frequency i) and PE(p, 2i + 1) = cos(the same), to be added to the embeddings."""
    angle = positions[..., None] * frequencies(width)
    return jnp.stack([jnp.sin(angle), jnp.cos(angle)], axis=-1).reshape(*positions.shape, -1)[..., :width]


def rope(x: Array, positions: Array, base: float = 10000.0, scaling: tuple | None = None) -> Array:
    """Rotary positions: turn each adjacent pair by its angle. A dot product then sees only the distance."""
    angle = positions[..., None] * frequencies(x.shape[-1], base, scaling)
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    even, odd = jnp.unstack(x.reshape(*x.shape[:-1], -1, 2), axis=-1)
    return jnp.stack([even * cos - odd * sin, even * sin + odd * cos], axis=-1).reshape(x.shape).astype(x.dtype)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KVCache:
    """Earlier tokens' keys and values never change, so decoding keeps each block's: [batch, heads, length, size]."""

    k: Array
    v: Array

    def place(self, positions: Positions) -> tuple[Positions, Mask]:
        """A token is stored at its position, and sees all up to there. Beam search overrides this."""
        return positions, jnp.arange(self.k.shape[2]) <= positions[..., None]

    def update(self, k: Array, v: Array, positions: Positions) -> tuple["KVCache", Mask]:
        places, mask = self.place(positions)
        batch, heads = k.shape[:2]
        # Three indices that broadcast to [batch, heads, time]: every row, every head, and each new token's place.
        where = jnp.arange(batch)[:, None, None], jnp.arange(heads)[:, None], places[:, None]
        k = self.k.at[where].set(k.astype(self.k.dtype), mode="drop")
        v = self.v.at[where].set(v.astype(self.v.dtype), mode="drop")
        return replace(self, k=k, v=v), mask


def positions_in(mask: Mask) -> tuple[Int[Array, "#batch 1 queries 1"], Int[Array, "#batch 1 queries keys"]]:
    """Of queries and keys, for `score_mod` alone. A token sees all up to itself, so it can count them."""
    kv_idx = mask[:, None].cumsum(-1) - 1
    return kv_idx[..., -1:], kv_idx


def dropout(x: Array, rate: float, rng: DropoutRng) -> Array:
    if rng is None or rate == 0:
        return x
    keep = jax.vmap(lambda row: jax.random.bernoulli(row, 1 - rate, x.shape[1:]))(rng)
    return jnp.where(keep, x / (1 - rate), 0)


def fold_in(rng: DropoutRng, *path: ArrayLike) -> DropoutRng:
    """Other random numbers for each path of indices."""
    if rng is not None:
        for index in path:
            rng = jax.vmap(jax.random.fold_in, (0, None))(rng, index)
    return rng


def cross_entropy(logits: Float[Array, "*shape vocab"], targets: Int[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The surprise at each target: −ln softmax(logits)[target], which is ln Σ exp(logits) − the target's logit."""
    return logsumexp(logits) - pick(logits, targets)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Activations:
    """What the model computed. Arrays are [batch, time, width] unless noted."""

    hidden_states: list[Array]  # the embedding, then each block's output
    features: Array  # the final hidden state, after the last norm: it predicts the next token
    depth_weights: Array | None = None  # [batch, time, layers + 1]: the future encoder's weight on each hidden state
    encoder_output: Array | None = None  # the future encoder's part of `features`
    future_features: tuple[Array, ...] = ()  # from `inspect`: what predicts the token 1, 2 ... lookahead places on
    attention: list[Array | None] | None = None  # from `inspect`: each layer's weights, [batch, heads, time, time]
