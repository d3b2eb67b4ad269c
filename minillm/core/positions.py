"""Positional encodings. Attention compares only the contents of tokens, so their order has to be supplied.

Both encodings here treat a vector as pairs of numbers, and give pair i the angle position × frequency[i]. The third
option, learned positions, is an ordinary embedding table (`wpe` in gpt.py).
"""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

Positions = Int[Array, "#batch time"]  # the "#" means that the axis may have size 1, and then broadcasts


def sinusoids(positions: Int[Array, "*shape"], width: int) -> Float[Array, "*shape width"]:
    """The encoding of the original transformer, which is added to the token embeddings.

    PE(p, 2i) = sin(p · frequency[i]) and PE(p, 2i + 1) = cos(p · frequency[i]).
    """
    angle = positions[..., None] * frequencies(width)
    interleaved = jnp.stack([jnp.sin(angle), jnp.cos(angle)], axis=-1).reshape(*positions.shape, -1)
    return interleaved[..., :width]  # an odd width leaves out the last cosine


def rope(x: Array, positions: Array, base: float = 10000.0, scaling: tuple | None = None) -> Array:
    """Rotary position embedding (RoPE): rotate each adjacent pair of numbers in a query or key by its angle.

    The dot product of two rotated vectors depends only on the difference of their angles. So an attention score
    depends on the distance between two tokens, and not on their absolute positions.
    """
    angle = positions[..., None] * frequencies(x.shape[-1], base, scaling)
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    even, odd = jnp.unstack(x.reshape(*x.shape[:-1], -1, 2), axis=-1)  # x[..., 0::2] and x[..., 1::2]
    rotated = jnp.stack([even * cos - odd * sin, even * sin + odd * cos], axis=-1)
    return rotated.reshape(x.shape).astype(x.dtype)


def frequencies(size: int, base: float = 10000.0, scaling: tuple | None = None) -> Float[np.ndarray, "pairs"]:
    """frequency[i] = 1 / base^(2i / size). Pair 0 rotates by one radian per token, and each later pair more slowly."""
    # NumPy computes these constants because a TPU's powers are imprecise, and large positions magnify the error.
    frequency = base ** (-np.arange(0, size, 2) / size)
    if scaling is not None:
        # Llama 3 extends its context by slowing down the slow pairs. A pair that makes fewer than `low` full rotations
        # in the original context is slowed by `factor`. A pair that makes more than `high` is unchanged.
        factor, low, high, original_context = scaling
        rotations = original_context * frequency / (2 * math.pi)
        unchanged = np.clip((rotations - low) / (high - low), 0, 1)
        frequency *= unchanged + (1 - unchanged) / factor
    return frequency.astype(np.float32)
