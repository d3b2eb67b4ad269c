"""Auxiliary losses that a module adds to the training loss, such as the balancing loss of a mixture of experts."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from jaxtyping import Array

from minillm.errors import require


class AuxLoss(nnx.Intermediate):
    """An auxiliary loss. In any module, `self.sow(AuxLoss, name, scalar)` adds the scalar to the training loss.

    Inference ignores it.
    """


def with_aux_losses(function: Callable[..., Any], module: nnx.Module) -> tuple[Any, dict[str, Array]]:
    """Return function(module), and the losses that its submodules recorded, summed by name."""
    result, sown = nnx.capture(function, AuxLoss)(module)
    losses: dict[str, Any] = {}
    for (*_, name), values in nnx.to_flat_state(sown):
        total = sum(values.get_value())
        require(getattr(total, "shape", ()) == (), f"The AuxLoss {name!r} must be a scalar. Sow its mean.")
        losses[str(name)] = losses.get(str(name), 0) + total
    return result, losses


def records_aux_loss(model: nnx.Module, function: Callable[..., Any], *arguments: Any) -> bool:
    """Return whether this call makes a part of `model` record a loss. If so, the call must not be split into chunks."""
    modules = [vars(module) for _, module in nnx.iter_modules(model)]
    capturing = [(own, own["__captures__"]) for own in modules if own.get("__captures__")]
    sown: list[bool] = []

    def trial() -> None:
        for own, _ in capturing:
            own["__captures__"] = (AuxLoss({}),)
        function(*arguments)
        sown.extend(bool(own["__captures__"][0].get_value()) for own, _ in capturing)

    try:
        if capturing:
            jax.eval_shape(trial)
    finally:
        for own, captures in capturing:
            own["__captures__"] = captures
    return any(sown)


def ignore_sowing(model: nnx.Module) -> None:
    """Make the model discard values that are sown outside `nnx.capture`.

    Otherwise Flax would store each value in its module, which is not allowed inside a compiled loop.
    """
    for _, module in nnx.iter_modules(model):
        module.__captures__ = nnx.data(())  # type: ignore[attr-defined]
