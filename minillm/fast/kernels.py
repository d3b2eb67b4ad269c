"""The core's kernels, adapted to the hardware. They compute the same values, apart from rounding."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from minillm.core.kernels import Kernels, matmul_in
from minillm.experiments.aux_loss import records_aux_loss
from minillm.fast.attention import fast_attention
from minillm.fast.int8 import Int8Matrix
from minillm.system import devices, hardware

MAX_STORED_LOGITS = 2**27  # with more logits than this, the backward pass recomputes each chunk


@dataclass(frozen=True)
class FastKernels(Kernels):
    plain: bool = False  # compute attention and the logits in one piece, as the core does
    transposed: bool = False  # the right operand of `matmul` is stored transposed in memory
    training: bool = False  # only reverse-mode derivatives are needed, so a custom gradient can be used

    def matmul(self, a: Array, b: Any) -> Array:
        return self._matmul(a, b, self.transposed)

    def matmul_transposed(self, a: Array, b: Any) -> Array:
        return self._matmul(a, b.T, transposed=True)

    def _matmul(self, a: Array, b: Array | Int8Matrix, transposed: bool) -> Array:
        """Return a @ b. If b is stored transposed, (b.T @ a.T).T needs no copy, and is faster on some devices."""
        if isinstance(b, Int8Matrix):
            return b.__rmatmul__(a)
        dtype = self.config.dtype
        product = functools.partial(_bfloat16_matmul if dtype == "bfloat16" else matmul_in, dtype, a.dtype)
        if b.ndim > 2:
            return product(a, b)
        rows = a.reshape(-1, len(b))
        if transposed and self.training and dtype == "float32" and hardware.platform() == "cpu":
            result = _cpu_matmul(dtype, a.dtype, rows, b)
        elif not (transposed and hardware.prefers_weights_as_left_operand(len(rows))):
            padded = jnp.pad(rows, ((0, max(0, hardware.min_matmul_rows() - len(rows))), (0, 0)))
            result = product(padded, b)[: len(rows)]
        elif len(rows) == 1 and dtype == "bfloat16":  # for a matmul, XLA would first convert all of b to float32
            result = (b.T.astype(dtype).astype(a.dtype) * rows.astype(dtype).astype(a.dtype)).sum(-1)
        else:
            result = jax.lax.optimization_barrier(product(b.T, rows.T)).T  # the barrier stops XLA from swapping back
        return result.reshape(*a.shape[:-1], -1)

    def causal_attention(self, attention: Any, q: Array, k: Array, v: Array, rng: Any) -> Array:
        reference = functools.partial(super().causal_attention, attention)
        return (reference if self.plain else fast_attention(attention, reference, q, k, v, rng))(q, k, v, rng)

    def apply(self, function: Callable[[Array], Array], x: Array) -> Array:
        """Apply a norm or an activation. In bfloat16, recomputing it is faster than storing intermediate values."""
        run = functools.partial(super().apply, function)
        if x.dtype == jnp.float32 or (isinstance(function, nnx.Module) and records_aux_loss(function, run, x)):
            return run(x)
        return jax.checkpoint(run)(x)

    def cast_activations(self, x: Array) -> Array:
        return x.astype(hardware.activation_dtype(self.config.dtype))

    def in_chunks(self, model: Any, function: Callable[[Array, Array], Any], features: Array, targets: Array) -> Any:
        """If the logits would take too much memory, split the time axis into chunks."""
        (batch, time, _), limit = features.shape, hardware.logits_at_once()
        size = batch * time * self.config.vocab_size * self.config.lookahead / devices.sharing()
        if self.plain or size <= limit or records_aux_loss(model, function, features, targets):
            return function(features, targets)
        count = next((n for n in range(2, time) if size <= n * limit and time % n == 0), time)
        chunks = [x.reshape(batch, count, -1, *x.shape[2:]).swapaxes(0, 1) for x in (features, targets)]
        each = jax.checkpoint(function) if size > MAX_STORED_LOGITS else function
        results = jax.lax.map(lambda chunk: each(*chunk), chunks)
        return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(targets.shape), results)

    def while_loop(self, condition: Callable, step: Callable, state: Any) -> Any:
        """Test the condition less often. This is safe because a decoding step leaves finished sequences unchanged."""
        if (count := hardware.steps_between_checks()) == 1:
            return super().while_loop(condition, step, state)
        return super().while_loop(condition, lambda x: jax.lax.fori_loop(0, count, lambda _, x: step(x), x), state)


def _with_gradients(gradients: Callable) -> Callable:
    """Return the core's `matmul_in` with a custom backward pass."""
    function = jax.custom_vjp(matmul_in, nondiff_argnums=(0, 1))
    function.defvjp(lambda dtype, result_dtype, a, b: (matmul_in(dtype, result_dtype, a, b), (a, b)), gradients)
    return function


@_with_gradients
def _cpu_matmul(dtype: str, result_dtype: np.dtype, inputs: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    """Compute the gradients of a @ b on a CPU. This is faster for the LM head, but not for the blocks' matrices.

    XLA's fast CPU kernel does not support a transposed left operand, as in aᵀ·grad. The barriers force the transpose to
    be computed first, as a separate operation.
    """
    (a, b), barrier, product = inputs, jax.lax.optimization_barrier, functools.partial(matmul_in, dtype, result_dtype)
    return product(grad, b.T), barrier(product(barrier(a.T), grad))


@_with_gradients
def _bfloat16_matmul(dtype: str, _: np.dtype, inputs: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    """Compute the gradients of a @ b with bfloat16 inputs.

    JAX's own backward pass would not round a float32 gradient, so two of the three matmuls would run in float32.
    """
    a, b = inputs
    return matmul_in(dtype, a.dtype, grad, b.mT), matmul_in(dtype, b.dtype, a.mT, grad)


def is_argmax(logits: Array, targets: Array) -> Array:
    """Return logits.argmax(-1) == targets, computed in a way that is several times faster on a CPU."""
    is_best = logits == logits.max(-1, keepdims=True)
    return jnp.where(is_best, jnp.arange(logits.shape[-1]), logits.shape[-1]).min(-1) == targets
