"""Muon for the blocks' matrices and AdamW for the rest, or AdamW alone.

optax does the arithmetic. The state is a flat dictionary of our own, so checkpoints do not depend on optax's classes.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float

from minillm.kernels import muon, twin
from minillm.model.weights import MATRICES, Weights


@dataclass(frozen=True)
class Optimizer:
    kind: str  # muon or adamw
    roles: dict[str, str]  # of each weight
    width: int  # the model's
    weight_decay: float
    clip: float  # 0 is none
    plain: bool

    def uses_muon(self, name: str) -> bool:
        return self.kind == "muon" and self.roles[name] == "matrix"

    def init(self, weights: Weights) -> Weights:
        momentum = {f"momentum.{name}": jnp.zeros_like(x) for name, x in weights.items()}
        return momentum | {f"variance.{n}": jnp.zeros_like(x) for n, x in weights.items() if not self.uses_muon(n)}

    def update(
        self, weights: Weights, grads: Weights, state: Weights, step: ArrayLike, rate: ArrayLike
    ) -> tuple[Weights, Weights]:
        if self.clip:
            grads, _ = optax.clip_by_global_norm(self.clip).update(grads, optax.EmptyState())
        adam = {name: grad for name, grad in grads.items() if not self.uses_muon(name)}
        moments = ({name: state[f"{kind}.{name}"] for name in adam} for kind in ("momentum", "variance"))
        updates, new = optax.scale_by_adam(b2=0.95).update(adam, optax.ScaleByAdamState(step, *moments))
        momentum, variance = new.mu, new.nu

        if matrices := {name: grad for name, grad in grads.items() if self.uses_muon(name)}:
            directions, momenta = self._muon(matrices, {name: state[f"momentum.{name}"] for name in matrices})
            updates, momentum = updates | directions, momentum | momenta

        decay = {name: self.weight_decay * (self.roles[name] in MATRICES) for name in weights}
        weights = {name: x - rate * (updates[name] + decay[name] * x) for name, x in weights.items()}
        state = {f"momentum.{n}": x for n, x in momentum.items()} | {f"variance.{n}": x for n, x in variance.items()}
        return weights, state

    def _muon(self, grads: Weights, momenta: Weights) -> tuple[Weights, Weights]:
        """Nesterov momentum, orthogonalized: every direction in the update moves at the same pace."""
        nesterov, state = optax.trace(0.95, nesterov=True).update(grads, optax.TraceState(momenta))
        grids = {name: self._tiles(x) for name, x in nesterov.items()}
        done = each(self, orthogonalize, {name: x.reshape(-1, *x.shape[2:]) for name, x in grids.items()})
        directions = {n: done[n].reshape(x.shape).swapaxes(1, 2).reshape(grads[n].shape) for n, x in grids.items()}
        return directions, state.trace

    def _tiles(self, matrix: Array) -> Float[Array, "down across rows columns"]:
        """A matrix made of squares of the model's width (queries, keys and values are three) is treated as those.

        Any other stays whole, and one with more axes is a stack of matrices.
        """
        rows, columns = matrix.shape[-2:]
        tile = (self.width, self.width) if rows % self.width == columns % self.width == 0 else (rows, columns)
        return matrix.reshape(-1, tile[0], columns // tile[1], tile[1]).swapaxes(1, 2)


def orthogonalize(stack: Float[Array, "count rows columns"]) -> Float[Array, "count rows columns"]:
    """Newton-Schulz, scaled to an RMS of 0.2 as AdamW's updates have, so that one learning rate serves both."""
    axes = optax.contrib.MuonDimensionNumbers(1, 2)
    newton_schulz = optax.contrib.scale_by_muon(beta=0, weight_dimension_numbers=axes)  # the momentum is ours, above
    return newton_schulz.update(stack, newton_schulz.init(stack))[0] * 0.2 * max(stack.shape[1:]) ** 0.5


@twin(muon.together)
def each(optimizer: Optimizer, function: Callable[[Array], Array], stacks: Weights) -> Weights:
    return {name: function(stack) for name, stack in stacks.items()}
