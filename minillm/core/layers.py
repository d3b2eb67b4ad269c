"""Linear layers, embeddings, normalization and dropout.

`nnx.Param` is like `torch.nn.Parameter`, and `self.weight[...]` reads the array inside it. Each parameter is tagged
with a `role`, which tells the optimizer how to update it (see `roles_of` in parameters.py).
"""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, Int, Key

from .config import ModelConfig
from .errors import require

Hidden = Float[Array, "batch time width"]
# A random key for each sequence, so that its dropout does not depend on how the batch is split. None means no dropout.
DropoutRng = Key[Array, "batch"] | None
INIT_STD = 0.02  # GPT-2's standard deviation for initial weights


class Linear(nnx.Module):
    """x·W + b. W has the shape [inputs, outputs], the transpose of PyTorch's. Llama has no bias b."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        config: ModelConfig,
        rngs: nnx.Rngs,
        residual: bool = False,
        zero_init: bool = False,
    ):
        """`residual` marks a layer whose output is added to the residual stream. `zero_init` starts W at zero."""
        std = 0.0 if zero_init else INIT_STD
        if residual:  # as in GPT-2: there are 2 · layers such additions, and their total variance should stay constant
            std /= math.sqrt(2 * config.layers)
        self.weight = nnx.Param(std * rngs.normal((inputs, outputs)), role="zero_init" if zero_init else "matrix")
        self.bias = None if config.block == "llama" else nnx.Param(jnp.zeros(outputs), role="bias")
        self.kernels = config.kernels

    def __call__(self, x: Float[Array, "*shape inputs"]) -> Float[Array, "*shape outputs"]:
        y = self.kernels.matmul(x.reshape(-1, x.shape[-1]), self.weight[...])
        if self.bias is not None:
            y += self.bias[...].astype(y.dtype)
        return y.reshape(*x.shape[:-1], -1)


class Embedding(nnx.Module):
    """A lookup table with one learned vector for each id."""

    def __init__(self, size: int, width: int, rngs: nnx.Rngs, std: float = INIT_STD):
        self.weight = nnx.Param(std * rngs.normal((size, width)), role="table")

    def __call__(self, ids: Int[Array, "*shape"]) -> Float[Array, "*shape width"]:
        # This is weight[ids]. Compiled code cannot raise an IndexError, so an id that is out of range gives NaN.
        vectors = self.weight[...].at[ids].get(mode="fill", wrap_negative_indices=False)
        return vectors.astype(jnp.float32)


def check_token_ids(tokens: ArrayLike, vocab_size: int) -> Array:
    """Raise an error unless `tokens` is a batch of valid ids, and return it as a JAX array."""
    if not isinstance(tokens, jax.core.Tracer):  # inside `jax.jit`, arrays are placeholders that have no values
        ids = np.asarray(tokens)
        is_batch = ids.ndim == 2 and ids.dtype.kind in "iu"
        require(is_batch, "Give ids as [batch, time], a list of lists such as [[1, 2, 3]].")
        require(((ids >= 0) & (ids < vocab_size)).all(), f"Token ids must be from 0 to {vocab_size - 1}.")
    return jnp.asarray(tokens)


class LayerNorm(nnx.Module):
    """GPT-2's normalization: zero mean and unit variance, followed by a learned gain and bias."""

    def __init__(self, config: ModelConfig):
        self.weight = nnx.Param(jnp.ones(config.width), role="norm")
        self.bias = nnx.Param(jnp.zeros(config.width), role="norm")
        self.epsilon, self.kernels = config.norm_epsilon, config.kernels

    def __call__(self, x: Array) -> Array:
        return self.kernels.apply(lambda x: standardize(x, self.epsilon) * self.weight[...] + self.bias[...], x)


class RMSNorm(nnx.Module):
    """Llama's normalization: a root mean square (RMS) of 1, followed by a learned gain."""

    def __init__(self, config: ModelConfig):
        self.weight = nnx.Param(jnp.ones(config.width), role="norm")
        self.epsilon, self.kernels = config.norm_epsilon, config.kernels

    def __call__(self, x: Array) -> Array:
        return self.kernels.apply(lambda x: unit_rms(x.astype(jnp.float32), self.epsilon) * self.weight[...], x)


def make_norm(config: ModelConfig) -> LayerNorm | RMSNorm:
    return RMSNorm(config) if config.block == "llama" else LayerNorm(config)


def standardize(x: Array, epsilon: float = 1e-5) -> Array:
    """Shift and scale each vector to zero mean and unit variance."""
    x = x.astype(jnp.float32)
    return unit_rms(x - x.mean(-1, keepdims=True), epsilon)


def unit_rms(x: Array, epsilon: float) -> Array:
    """Divide each vector by its root mean square."""
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon)


def dropout(x: Array, rate: float, rng: DropoutRng) -> Array:
    """Zero each element with probability `rate`, and scale up the others so that the expected value is unchanged."""
    if rng is None or rate == 0:
        return x
    # jax.vmap applies a function to each element of a batch. Here it draws each sequence's mask from its own key.
    keep = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - rate, x.shape[1:]))(rng)
    return jnp.where(keep, x / (1 - rate), 0)


def fold_in(rng: DropoutRng, *labels: ArrayLike) -> DropoutRng:
    """Derive new random keys from `rng`. Different labels give independent random numbers."""
    if rng is not None:
        for label in labels:
            rng = jax.vmap(jax.random.fold_in, (0, None))(rng, label)
    return rng


# Registering a dataclass makes it a "pytree": a container of arrays that `jax.jit` and `jax.grad` can look inside.
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Activations:
    """The outputs of `GPT.forward`. Arrays have the shape [batch, time, width] unless noted."""

    hidden_states: list[Array]  # the embeddings, followed by the output of each block
    features: Array  # the final hidden state after the last norm, which is the input of the LM head

    # Only a model with a future encoder (future.py) sets these two.
    depth_weights: Array | None = None  # [batch, time, layers + 1]: the weight of each hidden state in the mix
    encoder_output: Array | None = None  # the part of `features` that the encoder added

    # Only `inspect`, which the minillm package adds to the GPT, sets these two.
    attention: list[Array | None] | None = None  # each layer's attention weights, [batch, heads, time, time]
    future_features: tuple[Array, ...] = ()  # the hidden states that predict the tokens 1, 2, ... positions ahead
