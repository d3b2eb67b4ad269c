"""Checking that a model works with a KV cache, and decoding without one if it does not.

A cache gives wrong results if a layer reads earlier tokens by its own means, as a convolution does, or if attention
mistakes a key's slot in the cache for its position.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from minillm.core.kernels import padded_length
from minillm.core.kv_cache import KVCache, TreeCache, add_slots
from minillm.core.layers import Activations
from minillm.experiments.check_cache import cached_check, trace_check, weights_key
from minillm.experiments.intervention import Wrapper, is_position_wise
from minillm.model import GPT


def works_with_cache(model: GPT, length: int, tree: bool = False) -> bool:
    """Check that a KV cache does not change the model's output, on a random text of about `length` tokens.

    With `tree`, check a cache that several texts share.
    """
    length = padded_length(length, 64)
    if not is_position_wise(model, length):
        return False
    tokens = np.random.default_rng(0).integers(model.config.vocab_size, size=(1, min(length, model.config.context)))
    try:
        traced = trace_check(_cache_error, model, tokens, tree)
    except (TypeError, ValueError, IndexError, AttributeError):  # the model was not written for a cache
        return False
    error = cached_check(traced, lambda program: float(program(model, tokens)), weights_key(model))
    return error < (1e-4 if model.config.dtype == "float32" else 2e-2)


@partial(jax.jit, static_argnames="tree")
def _cache_error(model: GPT, tokens: Int[Array, "1 time"], tree: bool) -> Array:
    """Return the relative difference between the last token's features with and without a cache."""
    whole, caches = model.forward(tokens)
    if not caches or not all(isinstance(cache, KVCache) for cache in caches):
        return jnp.array(jnp.inf)
    last, caches = tokens.shape[1] - 1, add_slots(caches, 32)
    if tree:  # put other texts' slots between the last token and the tokens before it
        slots = jnp.arange(last + 33)[None, None]
        caches = [TreeCache(cache.k, cache.v, (slots < last) | (slots == last + 16)) for cache in caches]
    alone = model.forward(tokens[:, last:], jnp.array([[last]]), caches)[0].features[:, 0]
    return jnp.linalg.norm(alone - whole.features[:, last]) / jnp.linalg.norm(alone)


class Uncached(Wrapper):
    """A model whose cache holds token ids instead of keys and values. Each step runs it on the whole text again."""

    def forward(self, tokens: Array, positions: Any = None, caches: Any = None) -> tuple[Any, list[KVCache]]:
        ids = tokens[:, None, :, None]
        if caches is None:
            return None, [KVCache(ids, ids)]
        cache, mask = caches[0].update(ids, ids, positions)
        # The text of each query consists of the slots that it may attend to, in order.
        slots = jnp.argsort(~mask, stable=True)[..., : self.config.context]
        texts = jnp.take_along_axis(cache.k[..., 0], slots, axis=-1).reshape(tokens.size, -1)
        last = select_positions(self.inner.forward(texts)[0], positions.reshape(-1, 1))
        return jax.tree.map(lambda x: x.reshape(*tokens.shape, -1), last), [cache]


def select_positions(activations: Activations, positions: Int[Array, "batch time"]) -> Activations:
    return jax.tree.map(lambda x: jnp.take_along_axis(x, positions[..., None], axis=1, mode="clip"), activations)
