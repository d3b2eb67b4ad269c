"""Losses that a module adds to training's, such as the one that balances a mixture of experts."""

from collections.abc import Callable
from typing import Any

from flax import nnx
from jaxtyping import Array

from minillm.errors import require


class AuxLoss(nnx.Intermediate):
    """In any module, `self.sow(AuxLoss, name, scalar)` adds to the loss. Only training reads it."""


def with_aux_losses(function: Callable[..., Any], module: nnx.Module) -> tuple[Any, dict[str, Array]]:
    """function(module), and what its modules sowed meanwhile, summed by name."""
    result, sown = nnx.capture(function, AuxLoss)(module)
    losses: dict[str, Any] = {}
    for (*_, name), values in nnx.to_flat_state(sown):
        total = sum(values.get_value())
        require(getattr(total, "shape", ()) == (), f"The AuxLoss {name!r} must be a scalar. Sow its mean.")
        losses[str(name)] = losses.get(str(name), 0) + total
    return result, losses


def ignore_sowing(model: nnx.Module) -> None:
    """Outside `nnx.capture`, Flax would keep each sown value in its module, which a compiled loop cannot change."""
    for _, module in nnx.iter_modules(model):
        module.__captures__ = nnx.data(())  # type: ignore[attr-defined]
