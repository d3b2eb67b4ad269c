"""The smallest parts: a table, a matrix, a norm and dropout."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, Key

from minillm.kernels import products, twin
from minillm.model.config import ModelConfig

Hidden = Float[Array, "batch time width"]
Positions = Int[Array, "#batch time"]
# A random key per row, so a row's dropout is the same however the batch is split. None turns dropout off.
DropoutKeys = Key[Array, "batch"] | None
INIT_STD = 0.02


class Embedding(nnx.Module):
    def __init__(self, rows: int, width: int, rngs: nnx.Rngs, std: float = INIT_STD):
        self.weight = nnx.Param(std * rngs.normal((rows, width)), role="table")

    def __call__(self, ids: Int[Array, "*shape"]) -> Float[Array, "*shape width"]:
        # Padding may run past the table of positions, and must stay finite.
        return self.weight[...].at[ids].get(mode="clip").astype(jnp.float32)


def matmul(config: ModelConfig, a: Array, b: Array) -> Array:
    """a @ b, with the inputs rounded to the config's type and the sums kept in float32."""
    a, b = (x.astype(config.dtype).astype(jnp.float32) for x in (a, b))
    return jnp.matmul(a, b, precision="highest")  # or GPUs round float32 too


@twin(products.linear)
def linear(config: ModelConfig, x: Array, weight: Array, bias: Array | None) -> Array:
    y = matmul(config, x, weight)
    return y if bias is None else y + bias


class Linear(nnx.Module):
    def __init__(
        self,
        inputs: int,
        outputs: int,
        config: ModelConfig,
        rngs: nnx.Rngs,
        std: float = INIT_STD,
        role: str = "matrix",
    ):
        self.weight = nnx.Param(std * rngs.normal((inputs, outputs)), role=role)
        self.bias = nnx.Param(jnp.zeros(outputs), role="bias") if config.block == "gpt2" else None  # Llama has none
        self.config = config

    def __call__(self, x: Float[Array, "*shape inputs"]) -> Float[Array, "*shape outputs"]:
        return linear(self.config, x, self.weight[...], None if self.bias is None else self.bias[...])


def unit_rms(x: Array, epsilon: float = 1e-5) -> Array:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon)


def standardize(x: Array, epsilon: float = 1e-5) -> Array:
    """Zero mean and unit variance."""
    x = x.astype(jnp.float32)
    return unit_rms(x - x.mean(-1, keepdims=True), epsilon)


class Norm(nnx.Module):
    """GPT-2's LayerNorm, or Llama's RMSNorm, which neither subtracts the mean nor adds a bias."""

    def __init__(self, config: ModelConfig):
        self.weight = nnx.Param(jnp.ones(config.width), role="norm")
        self.bias = nnx.Param(jnp.zeros(config.width), role="norm") if config.block == "gpt2" else None
        self.epsilon = config.norm_epsilon

    def __call__(self, x: Array) -> Array:
        if self.bias is None:
            return unit_rms(x, self.epsilon) * self.weight[...]
        return standardize(x, self.epsilon) * self.weight[...] + self.bias[...]


def subkeys(keys: DropoutKeys, index: int) -> DropoutKeys:
    return None if keys is None else jax.vmap(jax.random.fold_in, (0, None))(keys, index)


def dropout(x: Array, rate: float, keys: DropoutKeys) -> Array:
    if keys is None or rate == 0:
        return x
    keep = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - rate, x.shape[1:]))(keys)
    return jnp.where(keep, x / (1 - rate), 0)
