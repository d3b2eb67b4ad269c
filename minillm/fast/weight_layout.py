"""Ways to run a model from outside, which leave its code as it is: a KV cache, rearranged matrices, and remat."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from minillm.core import heads
from minillm.core.gpt import GPT
from minillm.core.layers import KVCache, Linear, Mask, Positions
from minillm.experiments import source
from minillm.experiments.aux_loss import AuxLoss, with_aux_losses
from minillm.experiments.intervention import Wrapper, changes_tokens_alike
from minillm.fast.int8 import Int8Matrix
from minillm.system import hardware


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TreeCache(KVCache):
    """Holds several texts that begin alike. Each token is stored at the last place that its mask allows."""

    mask: Mask

    def place(self, positions: Positions) -> tuple[Positions, Mask]:
        return (jnp.arange(self.k.shape[2]) * self.mask).max(-1), self.mask


def lengthen(caches: list[KVCache], more: int) -> list[KVCache]:
    return jax.tree.map(lambda x: jnp.pad(x, ((0, 0), (0, 0), (0, more), (0, 0))), caches)


def works_from_a_cache(model: GPT, length: int, tree: bool = False) -> bool:
    """Whether a cache gives what the whole model as written does, on a text of this length.

    It does not if a layer looks back by its own means, or takes a key's index in the cache for its position.
    """
    if source.is_stock(model):
        return True
    if not changes_tokens_alike(model, length):
        return False
    tokens = np.random.default_rng(0).integers(model.config.vocab_size, size=(1, min(length, model.config.context)))
    try:
        with jax.default_matmul_precision("highest"):
            error = _cache_error(model, tokens, tree)
    except (TypeError, ValueError, IndexError, AttributeError):  # it was written with no cache in mind
        return False
    return bool(error < (1e-4 if model.config.dtype == "float32" else 2e-2))


@functools.partial(jax.jit, static_argnames="tree")
def _cache_error(model: GPT, tokens: Int[Array, "1 time"], tree: bool) -> Array:
    whole, caches = model.forward(tokens)
    if not caches or not all(isinstance(cache, KVCache) for cache in caches):
        return jnp.array(jnp.inf)
    last, caches = tokens.shape[1] - 1, lengthen(caches, 32)
    if tree:  # other texts' tokens stand between the last token and those before it
        places = jnp.arange(last + 33)[None, None]
        caches = [TreeCache(cache.k, cache.v, (places < last) | (places == last + 16)) for cache in caches]
    alone = model.forward(tokens[:, last:], jnp.array([[last]]), caches)[0].features[:, 0]
    return jnp.linalg.norm(alone - whole.features[:, last]) / jnp.linalg.norm(alone)


def transposed(model: GPT, rows: int) -> GPT:
    """A copy that stores its matrices as `matmul` likes them for so few rows. It runs only after `untranspose`.

    Narrow matrices gain little by it, and XLA has no bfloat16 kernel for several rows in that form.
    """
    config, arrays = model.config, jax.tree.leaves(model)
    pays = hardware.platform() == "cpu" and hardware.prefers_matrix_on_the_left(rows)
    pays = pays and config.width >= 256 and (config.dtype == "float32" or (config.dtype == "bfloat16" and rows == 1))
    fits = 3 * sum(array.nbytes for array in arrays) < hardware.memory_per_device()
    if config.plain or not (pays and fits and all(isinstance(array, jax.Array) for array in arrays)):
        return model

    def store(linear: Linear) -> Linear:
        if isinstance(linear.weight.get_value(), Int8Matrix):
            return linear
        linear = jax.tree.map(lambda x: _derived(jnp.transpose, x) if x.ndim == 2 else x, linear)
        linear.transposed = True
        return linear

    return jax.tree.map(lambda x: store(x) if _is_linear(x) else x, model, is_leaf=_is_linear)


def untranspose(model: GPT) -> GPT:
    """The model itself again. Within a compiled step, this transpose and `matmul`'s cancel, and nothing is copied."""
    return jax.tree.map(
        lambda x: jax.tree.map(jnp.transpose, x) if _is_linear(x) and x.transposed else x, model, is_leaf=_is_linear
    )


def _is_linear(node: object) -> bool:
    return isinstance(node, Linear)


def with_quick_heads(model: GPT) -> tuple[GPT, Any]:
    """A copy for speculating, and the rows of its LM head that drafts are chosen among.

    A draft is only a guess, so on a CPU the heads may read a quarter of the bytes.
    """
    table = model.output_matrix
    if hardware.platform() != "cpu" or model.config.width < 256 or model.config.plain:
        return model, table[: heads.DRAFT_VOCABULARY]
    copy = jax.tree.map(lambda x: x, model)
    for head in copy.future.heads:
        for linear in head.c_fc, head.c_proj:
            if not isinstance(weight := linear.weight.get_value(), Int8Matrix):
                linear.weight.set_value(_derived(_rounded_weight, weight))
    return copy, _derived(_rounded_table, table.table if isinstance(table, Int8Matrix) else table)


def _rounded_table(table: Any) -> Int8Matrix:
    return jax.device_put(replace(Int8Matrix.of(table[: heads.DRAFT_VOCABULARY], is_table=True), table=None))


def _rounded_weight(weight: Any) -> Int8Matrix:
    return jax.device_put(Int8Matrix.of(weight, is_table=False))


_copies: dict[object, Any] = {}


def _derived(function: Callable[[Any], Any], array: Any) -> Any:
    """JAX's arrays never change, so what is made from one stays right for as long as that lives."""
    if not isinstance(array, jax.Array):
        return function(array)
    key = function, id(array)
    if key not in _copies:
        _copies[key] = function(array)
        weakref.finalize(array, _copies.pop, key)
    return _copies[key]


class Rematerialized(Wrapper):
    """A block that the backward pass runs again, instead of keeping its activations."""

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        def run() -> Any:
            copy = jax.tree.map(lambda x: x, self.inner)  # Flax lets a module sow only in the trace that made it
            return with_aux_losses(lambda block: block(*arguments, **named), copy)

        output, losses = jax.checkpoint(run)()
        for name, loss in losses.items():
            self.sow(AuxLoss, name, loss)
        return output


def rematerialize(model: GPT) -> None:
    for blocks in model.h, getattr(model.future, "h", []):
        for index, block in enumerate(blocks):
            blocks[index] = Rematerialized(block)
