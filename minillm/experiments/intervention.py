"""Interventions: applying a user's functions to named activations, by wrapping the modules that compute them."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.experimental import checkify
from jaxtyping import Array

from minillm.errors import require
from minillm.model import GPT

Change = Callable[[Array], Array]
PATHS = {"": (), ".attn": ("attn",), ".mlp": ("mlp",), ".heads": ("attn", "c_proj")}  # each site's path in a block


class Wrapper(nnx.Module):
    """A module that wraps `inner`, and forwards access to its public attributes."""

    def __init__(self, inner: Any):
        self.inner = nnx.data(inner)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("inner") if name[0] != "_" else None, name)


class Intervened(Wrapper):
    """A wrapper that applies a function to a module's output or, if `heads` is given, to its input split by head."""

    def __init__(self, inner: Any, site: str, function: Change, heads: int | None):
        def change(x: Array) -> Array:  # a new function each time, because jit caches functions by identity
            y = function(x)
            found = getattr(y, "shape", type(y).__name__)
            require(found == x.shape, f"The function at {site} must keep the shape {x.shape}, but returned {found}.")
            return jnp.asarray(y, x.dtype)

        super().__init__(inner)
        self.change, self.heads = change, heads

    def __call__(self, x: Array, *rest: Any, **named: Any) -> Any:
        if self.heads:
            return self.inner(self.change(x.reshape(*x.shape[:2], self.heads, -1)).reshape(x.shape), *rest, **named)
        output = self.inner(x, *rest, **named)  # blocks and attention layers also return their KV cache
        return (self.change(output[0]), *output[1:]) if isinstance(output, tuple) else self.change(output)


def with_changes(model: GPT, changes: Any) -> GPT:
    """Return a copy of the model with the interventions applied. The copy shares the model's arrays.

    If a site already has an intervention, the earlier one runs first.
    """
    model = jax.tree.map(lambda x: x, model)
    sites: dict[str, tuple[Any, str]] = {}  # the owner of each site's module, and the module's name there
    for layer in range(len(model.h)):
        for suffix, path in PATHS.items():
            owner, name = model.h, str(layer)
            for step in path:
                owner, name = _unwrapped(getattr(owner, name, None)), step
            if hasattr(owner, name):  # a user's block may have other parts
                sites[f"h.{layer}{suffix}"] = owner, name
    require(isinstance(changes, Mapping), 'Map each site to a function, as in {"h.0.mlp": lambda x: 0 * x}.')
    for site, function in changes.items():
        require(site in sites, f"This model has no site {site!r}. It has {', '.join(sites)}.")
        require(
            callable(function), f"{site} needs a function that returns the new activation, such as lambda x: 0 * x."
        )
        owner, name = sites[site]
        heads = model.config.heads if site.endswith(".heads") else None
        if heads:
            _require_heads_exist(site, function, (1, min(model.config.context, 64), heads, model.config.head_dim))
        setattr(owner, name, nnx.data(Intervened(getattr(owner, name), site, function, heads)))
    return model


def _require_heads_exist(site: str, function: Change, shape: tuple[int, ...]) -> None:
    """Raise an error if the function indexes a head that does not exist. JAX silently drops out-of-bounds writes."""
    try:
        error = checkify.checkify(function, checkify.index_checks)(jnp.zeros(shape))[0].get() or ""
    except (TypeError, ValueError, IndexError):  # the function needs a specific shape, or the caller's traced values
        return
    require("for axis 2 " not in error, f"The function at {site} indexes past the last head, which is {shape[2] - 1}.")


def _unwrapped(module: Any) -> Any:
    return _unwrapped(module.inner) if isinstance(module, Intervened) else module


def interventions(model: GPT) -> list[Intervened]:
    return [module for _, module in nnx.iter_modules(model) if isinstance(module, Intervened)]


def is_position_wise(model: GPT, length: int) -> bool:
    """Return whether every intervention treats each token independently of its position and of the other tokens.

    A KV cache requires this, because it runs the model on one token at a time.
    """
    length = max(length, min(model.config.context, 2048))  # a packed sequence is longer than the texts in it

    def check(module: Intervened) -> bool:
        shape = (module.heads, model.config.head_dim) if module.heads else (model.config.width,)
        x = jax.random.normal(jax.random.key(0), (2, length, *shape))
        try:
            alone = jax.vmap(jax.vmap(lambda token: module.change(token[None, None])[0, 0]))(x)
            return bool(jnp.allclose(module.change(x), alone, rtol=1e-3, atol=1e-3))
        except (TypeError, ValueError, IndexError):  # the function needs a specific input shape
            return False

    return all(map(check, interventions(model)))
