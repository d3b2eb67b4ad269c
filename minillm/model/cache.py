"""Earlier tokens' keys and values never change, so decoding keeps them and feeds one token a step."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from minillm.model.parts import Positions

Visible = Bool[Array, "#batch time slots"]  # the slots that each token may attend to


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Cache:
    """One block's keys and values, each [batch, kv_heads, slots, size]."""

    k: Array
    v: Array

    def place(self, positions: Positions) -> tuple[Positions, Visible]:
        """A token's slot is its position, and it sees the slots up to its own. Beam search overrides this."""
        return positions, jnp.arange(self.k.shape[2]) <= positions[..., None]

    def update(self, k: Array, v: Array, positions: Positions) -> tuple["Cache", Visible]:
        slots, visible = self.place(positions)
        batch, heads = k.shape[:2]
        where = jnp.arange(batch)[:, None, None], jnp.arange(heads)[:, None], slots[:, None]
        k = self.k.at[where].set(k.astype(self.k.dtype), mode="drop")
        v = self.v.at[where].set(v.astype(self.v.dtype), mode="drop")
        return replace(self, k=k, v=v), visible


def add_slots(caches: list[Cache], extra_slots: int) -> list[Cache]:
    return jax.tree.map(lambda x: jnp.pad(x, ((0, 0), (0, 0), (0, extra_slots), (0, 0))), caches)
