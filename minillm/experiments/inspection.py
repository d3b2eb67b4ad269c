"""`GPT.inspect` returns the hidden states and the attention weights, without any extra code in the forward pass.

Attention returns weights·v. So if v is the identity matrix, attention returns the weights themselves. This also works
for a subclass that computes attention in its own way.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from minillm.core.future import LastLayer
from minillm.core.gpt import GPT
from minillm.core.kernels import Kernels
from minillm.core.layers import Activations
from minillm.errors import require
from minillm.system import hardware


def inspect(model: GPT, tokens: Int[Array, "batch time"], attention: bool) -> Activations:
    return run_heads(model, _forward_with_attention(model, tokens) if attention else model.forward(tokens)[0])


def run_heads(model: GPT, trunk: Activations) -> Activations:
    """Run any look-ahead heads, giving each one the most likely token of the previous prediction."""
    features = [trunk.features]
    if future := model.future:
        for head in range(len(future.heads)):
            logits = future.logits(model, features[-1]) if head else model.logits(features[-1])
            features.append(future.look_ahead(model, head, features[-1], logits.argmax(-1), trunk.hidden_states))
        if trunk.depth_weights is None:  # there is no encoder, so report the first head's mix instead
            mix = future.heads[0].mix or LastLayer()
            trunk = replace(trunk, depth_weights=mix(trunk.hidden_states)[1])
    return replace(trunk, future_features=tuple(features))


def _forward_with_attention(model: GPT, tokens: Int[Array, "batch time"]) -> Activations:
    """Run a temporary copy of the model in which each `attend` also records its weights, like a PyTorch hook."""
    batch, time = tokens.shape
    size = 4 * len(model.h) * batch * model.config.heads * time**2  # in bytes
    require(
        size <= hardware.memory_per_device() / 4,
        f"The attention weights would take {size / 1e9:,.1f} GB, which is more than a quarter of the memory. "
        "Give inspect fewer tokens, or attention=False.",
    )
    weights: list[Array | None] = [None] * len(model.h)

    def attend_and_record(
        attend: Callable, layer: int, q: Array, k: Array, v: Array, *rest: Any, **named: Any
    ) -> Array:
        weights[layer] = _attention_weights(lambda v: attend(q, k, v, *rest, **named), v)
        return attend(q, k, v, *rest, **named)

    copy = jax.tree.map(lambda x: x, model)  # new modules that share the original's arrays
    for layer, block in enumerate(copy.h):
        for _, module in nnx.iter_modules(block):
            if hasattr(type(module), "attend"):
                attend = partial(attend_and_record, module.attend, layer)  # type: ignore[attr-defined]
                vars(module).update(attend=attend, kernels=Kernels(model.config))  # fast kernels lose precision
    return replace(copy.forward(tokens)[0], attention=weights)


def _attention_weights(attend: Callable[[Array], Array], v: Array) -> Float[Array, "batch heads queries keys"]:
    """Call `attend` with the identity matrix for v. Since v has only head_dim columns, do that many at a time."""
    *_, time, head_dim = v.shape
    identity = jnp.eye(time, time + -time % head_dim, dtype=v.dtype)  # with zero columns up to a multiple of head_dim
    slices = identity.reshape(time, -1, head_dim)
    parts = jax.vmap(lambda part: attend(jnp.broadcast_to(part, v.shape)), in_axes=1, out_axes=3)(slices)
    return parts.reshape(*parts.shape[:3], -1)[..., :time].astype(jnp.float32)
