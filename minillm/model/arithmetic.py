"""The two places where precision and hardware matter: matrix products and fused attention."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from minillm.model.config import ModelConfig


def matmul(a: Array, b: Array, dtype: str) -> Array:
    """a @ b with inputs rounded to `dtype` and sums kept in float32. The leading axes of a and b must match."""
    if dtype == "bfloat16":
        # The casts give the gradients their type. XLA removes those that only undo one another.
        return _bfloat16_matmul(a.astype(jnp.float32), b.astype(jnp.float32))
    return jnp.matmul(a, b, precision="highest")  # by default GPUs and TPUs round float32 inputs too


def _rounded(a: Array, b: Array) -> Array:
    return jnp.matmul(a.astype(jnp.bfloat16), b.astype(jnp.bfloat16), preferred_element_type=jnp.float32)


# JAX's own gradient would multiply by the float32 cotangent, and so run two products in three at float32's speed.
_bfloat16_matmul = jax.custom_vjp(_rounded)
_bfloat16_matmul.defvjp(
    lambda a, b: (_rounded(a, b), (a.astype(jnp.bfloat16), b.astype(jnp.bfloat16))),
    lambda inputs, grad: (_rounded(grad, inputs[1].mT), _rounded(inputs[0].mT, grad)),
)


def matmul_turned(rows: Array, turned: Array, dtype: str) -> Array:
    """rows @ turned.T, for a large matrix that is stored as [outputs, inputs].

    A CPU repacks the right-hand matrix for each product, which takes longer than a few rows' arithmetic. So then the
    large one goes on the left. The barrier stops XLA from swapping them back.
    """
    if len(rows) > 64:
        return matmul(rows, turned.T, dtype)
    return jax.lax.optimization_barrier(matmul(turned, rows.T, dtype)).T


def can_fuse_attention(config: ModelConfig) -> bool:
    """cuDNN's flash attention wants 16-bit inputs, certain head sizes and an Ampere or later GPU."""
    capability = getattr(jax.local_devices()[0], "compute_capability", "0")
    modern_gpu = capability.replace(".", "").isdigit() and float(capability) >= 8
    return modern_gpu and config.dtype == "bfloat16" and config.head_size in range(8, 129, 8)


def fused_attention(q: Array, k: Array, v: Array) -> Array:
    """Causal attention over [batch, heads, time, size] in one kernel, which never stores the scores."""
    q, k, v = (x.swapaxes(1, 2).astype(jnp.bfloat16) for x in (q, k, v))
    mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")
    return mixed.swapaxes(1, 2).astype(jnp.float32)
