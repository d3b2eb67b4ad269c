"""Matrix products, arranged for the hardware."""

import weakref
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from minillm.kernels import Arithmetic
from minillm.system import hardware

Model = TypeVar("Model")
FEW_ROWS = 64


def matmul(a: Array, b: Array, dtype: str) -> Array:
    """The leading axes of a and b must match."""
    if dtype == "bfloat16":
        # The casts give the gradients their type. XLA removes those that only undo one another.
        return _bfloat16_matmul(a.astype(jnp.float32), b.astype(jnp.float32))
    return jnp.matmul(a, b, precision="highest")


def _rounded(a: Array, b: Array) -> Array:
    return jnp.matmul(a.astype(jnp.bfloat16), b.astype(jnp.bfloat16), preferred_element_type=jnp.float32)


# JAX's own gradient would multiply by the float32 cotangent, and so run two products in three at float32's speed.
_bfloat16_matmul = jax.custom_vjp(_rounded)
_bfloat16_matmul.defvjp(
    lambda a, b: (_rounded(a, b), (a.astype(jnp.bfloat16), b.astype(jnp.bfloat16))),
    lambda inputs, grad: (_rounded(grad, inputs[1].mT), _rounded(inputs[0].mT, grad)),
)


def linear(config: Arithmetic, x: Array, weight: Array, bias: Array | None) -> Array:
    """Where the hardware gains by it, the result is bfloat16, and so are the activations and caches made from it."""
    y = matmul(x.reshape(-1, x.shape[-1]), weight, config.dtype)
    y = y if bias is None else y + bias
    return y.reshape(*x.shape[:-1], -1).astype(hardware.activation_dtype(config.dtype))


def similarities(config: Arithmetic, features: Array, table: Array) -> Array:
    """features @ table.T. For a few rows on a CPU, the large matrix goes on the left, where it is not repacked."""
    rows = features.reshape(-1, features.shape[-1])
    if len(rows) > FEW_ROWS or not hardware.repacks_matrices():
        products = matmul(rows, table.T, config.dtype)
    elif len(rows) == 1 and config.dtype == "bfloat16":  # as a product, XLA would first widen the whole matrix
        wide_table, wide_row = (x.astype(jnp.bfloat16).astype(jnp.float32) for x in (table, rows))
        products = (wide_table * wide_row).sum(-1)
    else:
        products = jax.lax.optimization_barrier(matmul(table, rows.T, config.dtype)).T  # or XLA swaps them back
    return products.reshape(*features.shape[:-1], -1)


class _TransposedLinear(nnx.Module):
    def __init__(self, linear: Any):
        self.weight = nnx.Param(_transposed(linear.weight.get_value()))
        self.bias, self.config = linear.bias, linear.config

    def __call__(self, x: Array) -> Array:
        y = similarities(self.config, x, self.weight[...])
        return y if self.bias is None else y + self.bias[...]


_copies: dict[int, Array] = {}


def _transposed(matrix: Array) -> Array:
    """JAX's arrays never change, so a copy stays right for as long as its original lives."""
    if id(matrix) not in _copies:
        _copies[id(matrix)] = matrix.T
        weakref.finalize(matrix, _copies.pop, id(matrix))
    return _copies[id(matrix)]


def for_decoding(config: Arithmetic, model: Model, rows: int) -> Model:
    """An equal model with its matrices stored as [outputs, inputs], for `similarities`. The original is untouched.

    Narrow matrices gain little by it, and XLA has no bfloat16 kernel for several rows in that form.
    """
    arrays = jax.tree.leaves(model)
    pays = hardware.repacks_matrices() and config.width >= 256 and (config.dtype == "float32" or rows == 1)
    fits = 3 * sum(array.nbytes for array in arrays) < hardware.memory_per_device()
    if not (pays and fits and all(isinstance(array, jax.Array) for array in arrays)):
        return model

    def is_linear(node: object) -> bool:
        weight = getattr(node, "weight", None)
        return isinstance(weight, nnx.Param) and weight.get_metadata().get("role") in ("matrix", "readout")

    return jax.tree.map(lambda node: _TransposedLinear(node) if is_linear(node) else node, model, is_leaf=is_linear)
