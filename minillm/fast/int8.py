"""Int8 weight quantization, for decoding on a CPU, where the speed is limited by memory bandwidth."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Int8Matrix:
    """A quantized matrix, which can replace an array in `matmul`.

    In the shape [outputs, inputs], its value is integers · output_scale · input_scale + mean.
    """

    integers: Any
    output_scale: Any
    input_scale: Any  # this field and the next two are set only for an embedding table
    mean: Any  # the mean row, which is subtracted because it would use up most of the int8 range
    table: Any  # the unquantized table, for embedding lookups
    flipped: bool = field(metadata={"static": True})  # whether the matrix acts as [inputs, outputs]

    @classmethod
    def of(cls, matrix: Any, is_table: bool) -> "Int8Matrix":
        """Quantize an embedding table if `is_table`, or else the weight of a `Linear` layer."""
        rows, mean, input_scale = np.array(matrix if is_table else matrix.T, np.float32, order="C"), None, None
        if is_table:  # for the matrices in the blocks, a mean and an input scale would increase the error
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
        """Return x @ self. Each element of x is split into a high and a low int8 digit, which loses little precision.

        XLA has a fast int8 kernel for only one case: the matrix is on the left, nothing is transposed, and the input
        has at least two rows.
        """
        if not self.flipped:
            raise TypeError("An int8 matrix supports x @ matrix only in the shape [inputs, outputs].")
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
