"""Copies of a model's weights in the forms that a CPU reads fastest when it decodes only a few tokens at a time."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from minillm.core import heads
from minillm.core.layers import Linear
from minillm.experiments.intervention import Wrapper
from minillm.fast.int8 import Int8Matrix
from minillm.model import GPT, ModelConfig
from minillm.system import hardware


def with_transposed_weights(model: Any, rows: int) -> Any:
    """Return a model that is faster for a batch of this many tokens, or the same model if there is nothing to gain."""
    arrays = jax.tree.leaves(model)
    fits = 3 * sum(array.nbytes for array in arrays) < hardware.memory_per_device()
    is_usable = fits and all(isinstance(array, jax.Array) for array in arrays)
    return TransposedWeights(model) if is_usable and _transposing_helps(model.config, rows) else model


def _transposing_helps(config: ModelConfig, rows: int) -> bool:
    """Return whether transposed weights are faster for a batch of `rows` tokens.

    Narrow matrices gain little, and XLA has no bfloat16 kernel for several rows with a transposed matrix.
    """
    has_kernel = config.dtype == "float32" or (config.dtype == "bfloat16" and rows == 1)
    is_preferred = hardware.platform() == "cpu" and hardware.prefers_weights_as_left_operand(rows)
    return has_kernel and is_preferred and config.width >= 256 and not config.plain


class TransposedWeights(Wrapper):
    """A model, together with a transposed copy of the matrix of each of its linear layers."""

    def __init__(self, model: GPT):
        super().__init__(model)
        self.matrices = nnx.data([_cached_copy(jnp.transpose, x.weight.get_value()) for x in _linear_layers(model)])

    def forward(self, tokens: Array, *rest: Any) -> Any:
        if not _transposing_helps(self.config, tokens.size):
            return self.inner.forward(tokens, *rest)
        model = jax.tree.map(lambda x: x, self.inner)
        for linear, matrix in zip(_linear_layers(model), self.matrices, strict=True):
            # In compiled code, this transpose cancels the one in `matmul`, so nothing is copied.
            linear.weight.set_value(matrix.T)
            linear.kernels = replace(linear.kernels, transposed=True)
        return model.forward(tokens, *rest)


def _linear_layers(model: GPT) -> list[Any]:
    layers = (x for _, x in nnx.iter_modules(model) if isinstance(x, Linear))
    return [x for x in layers if not isinstance(x.weight.get_value(), Int8Matrix)]


def with_int8_heads(model: Any) -> tuple[GPT, Any]:
    """Return a model for speculative decoding, and the rows of its LM head that drafts are chosen from.

    Every draft is verified, so on a CPU the look-ahead heads can use 8-bit weights without changing the result.
    """
    table = model.output_matrix
    if hardware.platform() != "cpu" or model.config.width < 256 or model.config.plain:
        return model, table[: heads.DRAFT_VOCABULARY]
    copy = jax.tree.map(lambda x: x, model)
    for head in copy.future.heads:
        for linear in head.c_fc, head.c_proj:
            if not isinstance(weight := linear.weight.get_value(), Int8Matrix):
                linear.weight.set_value(_cached_copy(_quantize_weight, weight))
    return copy, _cached_copy(_quantize_table, table.table if isinstance(table, Int8Matrix) else table)


def _quantize_table(table: Any) -> Int8Matrix:
    return jax.device_put(replace(Int8Matrix.of(table[: heads.DRAFT_VOCABULARY], is_table=True), table=None))


def _quantize_weight(weight: Any) -> Int8Matrix:
    return jax.device_put(Int8Matrix.of(weight, is_table=False))


_copies: dict[object, Any] = {}


def _cached_copy(function: Callable[[Any], Any], array: Any) -> Any:
    """Return function(array), cached for as long as the array exists. JAX arrays are immutable, so that is safe."""
    if not isinstance(array, jax.Array):
        return function(array)
    key = function, id(array)
    if key not in _copies:
        _copies[key] = function(array)
        weakref.finalize(array, _copies.pop, key)
    return _copies[key]
