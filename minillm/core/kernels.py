"""The operations that can be computed in several ways, with different speed, memory use and rounding.

These are the simple versions, and they are all that this folder needs. The minillm package uses a subclass with faster
versions (minillm/fast/kernels.py), which it passes in through `ModelConfig.kernels`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .config import ModelConfig


@dataclass(frozen=True)
class Kernels:
    config: ModelConfig

    def matmul(self, a: Array, b: Array) -> Array:
        """a @ b, in the precision that the config asks for."""
        return matmul_in(self.config.dtype, a.dtype, a, b)

    def matmul_transposed(self, a: Array, b: Array) -> Array:
        """a @ b.T, which is what the LM head computes."""
        return self.matmul(a, b.T)

    def causal_attention(self, attention: Any, q: Array, k: Array, v: Array, rng: Any) -> Array:
        """Attention with a lower-triangular mask. A faster version may use flash attention."""
        return attention.formula(q, k, v, jnp.tri(q.shape[2], dtype=bool)[None], rng)

    def apply(self, function: Callable[[Array], Array], x: Array) -> Array:
        """function(x), for a norm or an activation. A faster version may recompute it in the backward pass."""
        return function(x).astype(x.dtype)

    def cast_activations(self, x: Array) -> Array:
        """Return x unchanged. A faster version may convert it to bfloat16."""
        return x

    def in_chunks(self, model: Any, function: Callable[[Array, Array], Any], features: Array, targets: Array) -> Any:
        """function(features, targets), for a loss. A faster version inspects `model`, and may work in chunks."""
        return function(features, targets)

    def while_loop(self, condition: Callable, step: Callable, state: Any) -> Any:
        """A compiled `while condition(state): state = step(state)`.

        A faster version tests the condition less often, so `step` must not change the result once it is false.
        """
        return jax.lax.while_loop(condition, step, state)


def matmul_in(dtype: str, result_dtype: Any, a: Array, b: Array) -> Array:
    """a @ b. With a `dtype` of bfloat16, the inputs are rounded to that type first, as in mixed-precision training."""
    if dtype == "bfloat16":
        return jnp.matmul(a.astype(dtype), b.astype(dtype), preferred_element_type=result_dtype)
    return jnp.matmul(a, b, precision="highest")  # by default, GPUs and TPUs would round float32 inputs too


def padded_length(length: int, minimum: int) -> int:
    """Round a length up to a power of two. JAX compiles again for each new shape, so inputs are padded to few sizes."""
    return max(minimum, 1 << (int(length) - 1).bit_length())
