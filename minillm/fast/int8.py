"""Matrices of 8-bit integers, for decoding on a CPU, where the time goes to reading the weights."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Int8Matrix:
    """Stands in for a matrix in `matmul`. As [outputs, inputs], it is integers · output_scale · input_scale + mean."""

    integers: Any
    output_scale: Any
    input_scale: Any  # these three are an embedding's alone
    mean: Any  # of its rows, which would use up most of their range
    table: Any  # as it was, for looking tokens up
    flipped: bool = field(metadata={"static": True})  # it stands for [inputs, outputs]

    @classmethod
    def of(cls, matrix: Any, is_table: bool) -> "Int8Matrix":
        """Of an embedding, or else of a `Linear`'s weight."""
        rows, mean, input_scale = np.array(matrix if is_table else matrix.T, np.float32, order="C"), None, None
        if is_table:  # for the blocks' matrices, these two would add to the error
            mean = rows.mean(0)
            rows -= mean
            input_scale = np.maximum(np.abs(rows).max(0), 1e-30)
            rows /= input_scale
        output_scale = np.maximum(np.abs(rows).max(1), 1e-30) / 127
        rows /= output_scale[:, None]
        integers = np.rint(rows, out=rows).astype(np.int8)
        return cls(integers, output_scale, input_scale, mean, matrix if is_table else None, not is_table)

    @property
    def T(self) -> "Int8Matrix":
        return replace(self, flipped=not self.flipped)

    @property
    def size(self) -> int:
        return self.integers.size

    @property
    def at(self) -> Any:
        return self.table.at

    def __getitem__(self, rows: Any) -> Any:
        return self if rows is ... else self.table[rows]

    def __rmatmul__(self, x: Array) -> Array:
        """Each number of x is written as two 8-bit digits, which loses almost nothing.

        XLA has a fast kernel for one form alone: the matrix on the left, nothing transposed, and at least two rows.
        """
        if not self.flipped:
            raise TypeError("An 8-bit matrix multiplies from one side only.")
        rows = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
        scaled = rows if self.input_scale is None else rows * self.input_scale
        unit = jnp.maximum(jnp.abs(scaled).max(-1, keepdims=True), 1e-30) / 127
        high = jnp.round(scaled / unit)
        low = jnp.round((scaled / unit - high) * 254)
        digits = jnp.concatenate([high, low]).astype(jnp.int8)
        sums = jax.lax.dot_general(self.integers, digits, (((1,), (1,)), ((), ())), preferred_element_type=jnp.int32)
        high, low = jnp.split(jax.lax.optimization_barrier(sums).T.astype(jnp.float32), 2)
        result = (high + low / 254) * unit * self.output_scale
        if self.mean is not None:
            result += (rows * self.mean).sum(-1, keepdims=True)
        return result.reshape(*x.shape[:-1], -1).astype(x.dtype)
