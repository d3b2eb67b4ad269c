"""Reading attention's weights from outside, so that the model needs no line for it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from minillm.errors import require
from minillm.model.config import ModelConfig
from minillm.system import hardware


def with_attention(model: Any, tokens: Int[Array, "batch time"], attention_class: Any) -> Any:
    """The model's `Activations` with each layer's weights, from a copy in which `attend` is watched."""
    config, (batch, time) = model.config, tokens.shape
    size, room = 4 * config.layers * batch * config.heads * time**2, hardware.memory_per_device() // 4
    cause = (
        f"The attention weights would take {size / 1e9:,.1f} GB, and may take {room / 1e9:,.1f}, a quarter of memory."
    )
    require(size <= room, f"{cause} Give inspect fewer tokens, or attention=False.")
    model = jax.tree.map(lambda x: x, model)
    weights: list[Array | None] = [None] * len(model.h)

    def watched(attend: Callable[..., Array], layer: int) -> Callable[..., Array]:
        def call(q: Array, k: Array, v: Array, *rest: Any, **named: Any) -> Array:
            weights[layer] = _weights(lambda v: attend(q, k, v, *rest, **named), v)
            return attend(q, k, v, *rest, **named)

        return call

    for _, module in nnx.iter_modules(model):
        if isinstance(own := vars(module).get("config"), ModelConfig):  # remat and fused kernels would hide them
            vars(module)["config"] = replace(own, remat=False, plain=True)
    for layer, block in enumerate(model.h):
        for _, module in nnx.iter_modules(block):
            if isinstance(module, attention_class):
                vars(module)["attend"] = watched(module.attend, layer)
    return replace(model.forward(tokens)[0], attention=weights)


def _weights(attend: Callable[[Array], Array], v: Array) -> Float[Array, "batch heads queries keys"]:
    """Attention returns weights·v, so with the identity for v it returns the weights, `size` columns at a time."""
    *_, time, size = v.shape
    columns = jnp.eye(time, time + -time % size, dtype=v.dtype).reshape(time, -1, size)
    parts = jax.vmap(lambda part: attend(jnp.broadcast_to(part, v.shape)), in_axes=1, out_axes=3)(columns)
    return parts.reshape(*parts.shape[:3], -1)[..., :time].astype(jnp.float32)
