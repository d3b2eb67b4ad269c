"""Two ways to tell the model where a token stands, both from the same angles. The third is a learned table."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int


def angles(positions: Int[Array, "*shape"], size: int, base: float = 10000.0) -> Float[Array, "*shape pairs"]:
    """p / base^(2i / size): pair 0 turns a radian per token, and each later pair more slowly."""
    return positions[..., None] * base ** (-jnp.arange(0, size, 2, dtype=jnp.float32) / size)


def sinusoids(positions: Int[Array, "*shape"], width: int) -> Float[Array, "*shape width"]:
    """PE(p, 2i) = sin(angle i) and PE(p, 2i + 1) = cos(angle i), to be added to the embeddings."""
    angle = angles(positions, width)
    return jnp.stack([jnp.sin(angle), jnp.cos(angle)], axis=-1).reshape(*positions.shape, -1)[..., :width]


def rope(
    x: Float[Array, "*shape size"], positions: Int[Array, "*#shape"], base: float = 10000.0
) -> Float[Array, "*shape size"]:
    """Turn each adjacent pair by its angle. Positions then enter a dot product only through their distance."""
    angle = angles(positions, x.shape[-1], base)
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    even, odd = jnp.unstack(x.reshape(*x.shape[:-1], -1, 2), axis=-1)
    return jnp.stack([even * cos - odd * sin, even * sin + odd * cos], axis=-1).reshape(x.shape).astype(x.dtype)
