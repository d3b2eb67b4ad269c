"""The KV cache of a beam search.

A prompt's beams share one row of it, as a tree: each step adds a place for each beam, and a beam sees the prompt and
its own ancestors. So choosing among beams reorders a mask, and no key or value is ever copied.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from minillm.core.decode import State, without_cache
from minillm.core.gpt import GPT
from minillm.core.layers import KVCache
from minillm.fast.weight_layout import TreeCache, lengthen, untranspose


class Tree(NamedTuple):
    caches: list[KVCache]
    sees: Bool[Array, "batch width places"]
    free: Int[Array, "batch 1 1"]  # the first place that is not yet taken

    @classmethod
    def of(cls, state: State, width: int, room: int) -> "Tree":
        """From the prompts' caches, with places for `room` steps."""
        caches, last = lengthen(state.caches, (width - 1) * room), state.length[:, None, None] - 1
        places = jnp.arange(caches[0].k.shape[2] if caches else 0)
        return cls(caches, jnp.repeat(places < last, width, axis=1), last)

    def feed(self, model: GPT, tokens: Array, length: Int[Array, "batch width"]) -> tuple[Array, "Tree"]:
        """The logits after each beam's last token, as [batch · width, vocab]."""
        model, (_, width, places) = untranspose(model), self.sees.shape
        if not self.caches:
            seen = without_cache(model, tokens.reshape(length.size, -1), 0, length.reshape(-1, 1) - 1)
            return model.logits(seen.features[:, 0]), self
        sees = self.sees | (jnp.arange(places) == self.free + jnp.arange(width)[:, None])
        last = jnp.take_along_axis(tokens, length[..., None] - 1, axis=2, mode="clip")[..., 0]
        seen, caches = model.forward(last, length - 1, [TreeCache(cache.k, cache.v, sees) for cache in self.caches])
        tree = Tree([KVCache(cache.k, cache.v) for cache in caches], sees, self.free + width)
        return model.logits(seen.features).reshape(length.size, -1), tree

    def follow(self, parents: Int[Array, "batch width"]) -> "Tree":
        return self._replace(sees=jnp.take_along_axis(self.sees, parents[..., None], axis=1))
