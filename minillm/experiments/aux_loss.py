"""Losses that a module adds to training's, such as the one that balances a mixture of experts."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import jax
from flax import nnx
from jaxtyping import Array

from minillm.errors import require
from minillm.experiments import source
from minillm.system import edits


class AuxLoss(nnx.Intermediate):
    """In any module, `self.sow(AuxLoss, name, scalar)` adds to the loss. Only training reads it."""


_LISTENING: ContextVar[nnx.Module | None] = ContextVar("the model whose losses are being collected", default=None)


def with_aux_losses(function: Callable[..., Any], module: nnx.Module) -> tuple[Any, dict[str, Array]]:
    """function(module), and what its modules sowed meanwhile, summed by name."""
    token = _LISTENING.set(None if source.is_stock(module) and edits.are_none(edits.TRAINING) else module)
    try:
        result, sown = nnx.capture(function, AuxLoss)(module)
    finally:
        _LISTENING.reset(token)
    losses: dict[str, Any] = {}
    for (*_, name), values in nnx.to_flat_state(sown):
        total = sum(values.get_value())
        require(getattr(total, "shape", ()) == (), f"The AuxLoss {name!r} must be a scalar. Sow its mean.")
        losses[str(name)] = losses.get(str(name), 0) + total
    return result, losses


def sows(function: Callable[..., Any], *arguments: Any, within: nnx.Module | None = None) -> bool:
    """Whether this call would add to the loss. Then it must run once and whole, and not in parts or in a loop."""
    model = _LISTENING.get() if within is None else within
    modules = [] if model is None else [vars(module) for _, module in nnx.iter_modules(model)]
    listening = [(own, own["__captures__"]) for own in modules if own.get("__captures__")]
    sown: list[bool] = []

    def trial() -> None:
        for own, _ in listening:
            own["__captures__"] = (AuxLoss({}),)
        function(*arguments)
        sown.extend(bool(own["__captures__"][0].get_value()) for own, _ in listening)

    try:
        if listening:
            jax.eval_shape(trial)
    finally:
        for own, captures in listening:
            own["__captures__"] = captures
    return any(sown)


def ignore_sowing(model: nnx.Module) -> None:
    """Outside `nnx.capture`, Flax would keep each sown value in its module, which a compiled loop cannot change."""
    for _, module in nnx.iter_modules(model):
        module.__captures__ = nnx.data(())  # type: ignore[attr-defined]
