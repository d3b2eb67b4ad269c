"""Reading attention's weights from outside, so that the model needs no line for it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from minillm.core.heads import LookAhead, Trunk
from minillm.core.layers import Activations
from minillm.errors import require
from minillm.system import hardware


@runtime_checkable
class Model(Trunk, Protocol):
    h: nnx.List
    future: LookAhead | None

    def forward(self, tokens: Array) -> tuple[Activations, list]: ...


def inspect(model: Model, tokens: Int[Array, "batch time"], attention: bool) -> Activations:
    seen = _with_attention(model, tokens) if attention else model.forward(tokens)[0]
    return model.future.guess(model, seen) if model.future else replace(seen, future_features=(seen.features,))


def _with_attention(model: Model, tokens: Int[Array, "batch time"]) -> Activations:
    """From a copy in which each `attend` is watched."""
    batch, time = tokens.shape
    size = 4 * len(model.h) * batch * model.config.heads * time**2
    room = hardware.memory_per_device() // 4
    require(
        size <= room,
        f"The attention weights would take {size / 1e9:,.1f} GB, and may take {room / 1e9:,.1f}, a quarter of memory. "
        "Give inspect fewer tokens, or attention=False.",
    )
    model = jax.tree.map(lambda x: x, model)
    probs: list[Array | None] = [None] * len(model.h)

    def watched(attend: Callable[..., Array], layer: int) -> Callable[..., Array]:
        def call(q: Array, k: Array, v: Array, *rest: Any, **named: Any) -> Array:
            probs[layer] = _probs(lambda v: attend(q, k, v, *rest, **named), v)
            return attend(q, k, v, *rest, **named)

        return call

    for layer, block in enumerate(model.h):
        for _, module in nnx.iter_modules(block):
            if attend := getattr(type(module), "attend", None):
                own = vars(module)
                own["config"] = replace(own["config"], plain=True)  # a fused kernel would hide them
                own["attend"] = watched(attend.__get__(module), layer)
    return replace(model.forward(tokens)[0], attention=probs)


def _probs(attend: Callable[[Array], Array], v: Array) -> Float[Array, "batch heads queries keys"]:
    """Attention returns probs·v, so with the identity for v it returns the probs, `size` columns at a time."""
    *_, time, size = v.shape
    columns = jnp.eye(time, time + -time % size, dtype=v.dtype).reshape(time, -1, size)
    parts = jax.vmap(lambda part: attend(jnp.broadcast_to(part, v.shape)), in_axes=1, out_axes=3)(columns)
    return parts.reshape(*parts.shape[:3], -1)[..., :time].astype(jnp.float32)
