"""How sums are rounded and laid on a device. Nothing here is needed to read the model."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from minillm.core.config import ModelConfig
from minillm.experiments.aux_loss import sows
from minillm.fast.int8 import Int8Matrix
from minillm.system import hardware


def matmul(a: Array, b: Array | Int8Matrix, dtype: str, transposed: bool = False) -> Array:
    """a @ b, with the inputs rounded to `dtype`, the sums in float32, and the result in a's type.

    `transposed` says that b lies in memory as b.T, so that (b.T @ a.T).T is at hand where the device prefers it.
    """
    if isinstance(b, Int8Matrix):  # it was rounded on loading
        return b.__rmatmul__(a)
    if b.ndim > 2:
        return _product(dtype, a.dtype, a, b)
    rows = a.reshape(-1, len(b))
    if transposed and dtype == "float32" and _ONLY_BACKWARD.get() and hardware.platform() == "cpu":
        result = _cpu_product(rows, b)
    elif not (transposed and hardware.prefers_matrix_on_the_left(len(rows))):
        padded = jnp.pad(rows, ((0, max(0, hardware.fewest_rows() - len(rows))), (0, 0)))
        result = _product(dtype, a.dtype, padded, b)[: len(rows)]
    elif len(rows) == 1 and dtype == "bfloat16":  # as a product, XLA would first widen the whole matrix
        result = (b.T.astype(dtype).astype(a.dtype) * rows.astype(dtype).astype(a.dtype)).sum(-1)
    else:
        result = jax.lax.optimization_barrier(_product(dtype, a.dtype, b.T, rows.T)).T  # or XLA swaps them back
    return result.reshape(*a.shape[:-1], -1)


def _product(dtype: str, result: np.dtype, a: Array, b: Array) -> Array:
    if dtype == "bfloat16":
        return _bfloat16_product(result, a, b)
    return _exact(a, b)


def _exact(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision="highest")  # or GPUs round float32 too


def _cpu_gradients(inputs: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    """XLA's fast kernel refuses a transposed left operand, as in aᵀ·grad. The barriers make it transpose beforehand.

    That pays for the LM head, and not for the blocks' smaller matrices.
    """
    (a, b), barrier = inputs, jax.lax.optimization_barrier
    return _exact(grad, b.T), barrier(_exact(barrier(a.T), grad))


_cpu_product = jax.custom_vjp(_exact)
_cpu_product.defvjp(lambda a, b: (_exact(a, b), (a, b)), _cpu_gradients)
_ONLY_BACKWARD = ContextVar("only backward", default=False)


@contextlib.contextmanager
def only_backward(is_so: bool) -> Iterator[None]:
    """A gradient of our own rules out forward-mode derivatives, so it is for code that is known to take none."""
    token = _ONLY_BACKWARD.set(is_so)
    try:
        yield
    finally:
        _ONLY_BACKWARD.reset(token)


def _rounded(result: np.dtype, a: Array, b: Array) -> Array:
    return jnp.matmul(a.astype(jnp.bfloat16), b.astype(jnp.bfloat16), preferred_element_type=result)


def _rounded_gradients(_: np.dtype, inputs: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    """JAX's own would not round a float32 gradient, and so run two products in three at float32's speed."""
    a, b = inputs
    return _rounded(a.dtype, grad, b.mT), _rounded(b.dtype, a.mT, grad)


_bfloat16_product = jax.custom_vjp(_rounded, nondiff_argnums=(0,))
_bfloat16_product.defvjp(lambda result, a, b: (_rounded(result, a, b), (a, b)), _rounded_gradients)


def remat(function: Callable[[Array], Array], x: Array) -> Array:
    """function(x), in x's type. In bfloat16 the backward pass repeats it, which is quicker than storing its steps."""
    if x.dtype == jnp.float32 or sows(function, x):
        return function(x).astype(x.dtype)
    return jax.checkpoint(lambda x: function(x).astype(x.dtype))(x)


def to_compute_dtype(x: Array, config: ModelConfig) -> Array:
    """Into bfloat16, if that is the config's type and the device gains by it. What is computed from x follows."""
    return x.astype(hardware.activation_dtype(config.dtype))


def is_likeliest(logits: Array, targets: Array) -> Array:
    """logits.argmax(-1) == targets, over which a CPU would take several times as long."""
    is_best = logits == logits.max(-1, keepdims=True)
    return jnp.where(is_best, jnp.arange(logits.shape[-1]), logits.shape[-1]).min(-1) == targets


# The logits are the largest array of a training step. JAX's own gradients of these two would each store one more like
# it, in float32. These are recomputed from the logits instead.


@jax.custom_jvp
def logsumexp(x: Array) -> Array:
    largest = x.max(-1).astype(jnp.float32)
    return jnp.log(jnp.exp(x - largest[..., None]).sum(-1)) + largest


@jax.custom_jvp
def pick(x: Array, index: Array) -> Array:
    return jnp.take_along_axis(x, index[..., None], axis=-1)[..., 0].astype(jnp.float32)


logsumexp.defjvps(lambda dx, result, x: (jnp.exp(x - result[..., None]) * dx).sum(-1))  # its gradient is the softmax
pick.defjvps(lambda dx, _, x, index: (jax.nn.one_hot(index, x.shape[-1]) * dx).sum(-1), None)
