"""Passing named activations through a user's functions, by wrapping modules from outside."""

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
PATHS = {"": (), ".attn": ("attn",), ".mlp": ("mlp",), ".heads": ("attn", "c_proj")}  # from a block to a site's module


class Wrapper(nnx.Module):
    """Stands in for `inner`. Whoever holds it may still reach for that module's parts."""

    def __init__(self, inner: Any):
        self.inner = nnx.data(inner)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("inner") if name[0] != "_" else None, name)


class Intervened(Wrapper):
    """Changes a module's output or, given a number of `heads`, its input."""

    def __init__(self, inner: Any, site: str, function: Change, heads: int | None):
        def change(x: Array) -> Array:  # jit tells functions apart by identity, so each intervention makes its own
            y = function(x)
            found = getattr(y, "shape", type(y).__name__)
            require(found == x.shape, f"The function at {site} must keep the shape {x.shape}, but gave {found}.")
            return jnp.asarray(y, x.dtype)

        super().__init__(inner)
        self.change, self.heads = change, heads

    def __call__(self, x: Array, *rest: Any, **named: Any) -> Any:
        if self.heads:
            return self.inner(self.change(x.reshape(*x.shape[:2], self.heads, -1)).reshape(x.shape), *rest, **named)
        output = self.inner(x, *rest, **named)  # a block and attention also return their cache
        return (self.change(output[0]), *output[1:]) if isinstance(output, tuple) else self.change(output)


def with_changes(model: GPT, changes: Any) -> GPT:
    """A copy that shares the model's arrays. A site that was changed before gets the earlier change first."""
    model = jax.tree.map(lambda x: x, model)
    sites: dict[str, tuple[Any, str]] = {}  # the owner of each site's module, and the module's name there
    for layer in range(len(model.h)):
        for suffix, path in PATHS.items():
            owner, name = model.h, str(layer)
            for step in path:
                owner, name = _unwrapped(getattr(owner, name, None)), step
            if hasattr(owner, name):  # a user's block may have other parts
                sites[f"h.{layer}{suffix}"] = owner, name
    require(isinstance(changes, Mapping), 'Give each site with its function, as in {"h.0.mlp": lambda x: 0 * x}.')
    for site, function in changes.items():
        require(site in sites, f"This model has no site {site!r}. It has {', '.join(sites)}.")
        require(callable(function), f"{site} needs a function from its value to a new one, such as lambda x: 0 * x.")
        owner, name = sites[site]
        heads = model.config.heads if site.endswith(".heads") else None
        if heads:
            _require_heads_exist(site, function, (1, min(model.config.context, 64), heads, model.config.head_dim))
        setattr(owner, name, nnx.data(Intervened(getattr(owner, name), site, function, heads)))
    return model


def _require_heads_exist(site: str, function: Change, shape: tuple[int, ...]) -> None:
    """JAX drops a write past an array's end in silence."""
    try:
        error = checkify.checkify(function, checkify.index_checks)(jnp.zeros(shape))[0].get() or ""
    except (TypeError, ValueError, IndexError):  # it needs the shape of some text, or the values of a caller's trace
        return
    require("for axis 2 " not in error, f"The function at {site} names a head past the last, which is {shape[2] - 1}.")


def _unwrapped(module: Any) -> Any:
    return _unwrapped(module.inner) if isinstance(module, Intervened) else module


def interventions(model: GPT) -> list[Intervened]:
    return [module for _, module in nnx.iter_modules(model) if isinstance(module, Intervened)]


def changes_tokens_alike(model: GPT, length: int) -> bool:
    """Whether each function gives a token alone what it gives it in a text. Only then may a cache feed it one."""
    length = max(length, min(model.config.context, 2048))  # a packed row is longer than its texts

    def alike(module: Intervened) -> bool:
        shape = (module.heads, model.config.head_dim) if module.heads else (model.config.width,)
        x = jax.random.normal(jax.random.key(0), (2, length, *shape))
        try:
            alone = jax.vmap(jax.vmap(lambda token: module.change(token[None, None])[0, 0]))(x)
            return bool(jnp.allclose(module.change(x), alone, rtol=1e-3, atol=1e-3))
        except (TypeError, ValueError, IndexError):  # it needs the shape of some text
            return False

    return all(map(alike, interventions(model)))
