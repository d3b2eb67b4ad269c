"""The KV cache. A token's keys and values depend only on earlier tokens, so decoding computes them once and keeps them.

Compiled code needs fixed shapes, so the cache cannot grow. It is allocated with a slot for every token that it will
hold, and the attention mask hides the slots that are not filled yet.
"""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from .positions import Positions

Mask = Bool[Array, "#batch queries keys"]  # True where a query may attend to a key


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KVCache:
    """The keys and values of one block. Each has the shape [batch, kv_heads, slots, head_dim]."""

    k: Array
    v: Array

    def update(self, k: Array, v: Array, positions: Positions) -> tuple["KVCache", Mask]:
        """Store the keys and values of new tokens. Return the new cache, and the attention mask for those tokens."""
        slots, mask = self.slots_and_mask(positions)
        batch, heads = k.shape[:2]
        # Three index arrays that broadcast to [batch, heads, time]: every sequence, every head, and each token's slot.
        index = jnp.arange(batch)[:, None, None], jnp.arange(heads)[:, None], slots[:, None]
        # The compiler makes these writes in place. With mode="drop", an index past the end is ignored.
        k = self.k.at[index].set(k.astype(self.k.dtype), mode="drop")
        v = self.v.at[index].set(v.astype(self.v.dtype), mode="drop")
        return replace(self, k=k, v=v), mask

    def slots_and_mask(self, positions: Positions) -> tuple[Positions, Mask]:
        """The token at position p is stored in slot p, and attends to slots 0 to p."""
        return positions, jnp.arange(self.k.shape[2]) <= positions[..., None]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TreeCache(KVCache):
    """A cache that several continuations of one prompt share, as in beam search. The caller supplies the mask."""

    mask: Mask

    def slots_and_mask(self, positions: Positions) -> tuple[Positions, Mask]:
        """Slots fill from left to right, and a token attends to itself. So its slot is the last True in its mask."""
        return (jnp.arange(self.k.shape[2]) * self.mask).max(-1), self.mask


def add_slots(caches: list[KVCache], count: int) -> list[KVCache]:
    """Append `count` empty slots to each cache. `jax.tree.map` applies a function to every array in a container."""
    return jax.tree.map(lambda x: jnp.pad(x, ((0, 0), (0, 0), (0, count), (0, 0))), caches)


def positions_from_mask(mask: Mask) -> tuple[Int[Array, "#batch 1 queries 1"], Int[Array, "#batch 1 queries keys"]]:
    """Recover the positions of the queries and the keys, for `Attention.score_mod`.

    A query attends to exactly the tokens up to itself. So counting the keys that it attends to numbers them 0, 1, 2,
    and so on, wherever they are stored, and the last of those numbers is the query's own position.
    """
    kv_idx = mask[:, None].cumsum(-1) - 1
    return kv_idx[..., -1:], kv_idx
