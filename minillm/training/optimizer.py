"""Muon for the blocks' matrices and AdamW for the rest, or AdamW alone.

optax does the arithmetic. The state is a flat dictionary of our own, so checkpoints do not depend on optax's classes.
"""

from dataclasses import dataclass
from itertools import accumulate

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from minillm import devices
from minillm.model.weights import Weights

WEIGHT_DECAY = 0.1
CLIP_NORM = 1.0
WARM_UP, DECAY = 0.05, 0.6  # shares of the run


@dataclass(frozen=True)
class Optimizer:
    name: str
    peak_rate: float
    steps: int
    shard: str = "data"

    def rate(self, step: Array) -> Array:
        """A trapezoid: up, level, then down toward zero. `step` counts from 0."""
        rising, falling = (step + 1) / (WARM_UP * self.steps), (self.steps - step) / (DECAY * self.steps)
        return self.peak_rate * jnp.minimum(1, jnp.minimum(rising, falling))

    def uses_muon(self, name: str) -> bool:
        return self.name == "muon" and ".c_" in name and name.endswith(".weight")

    def init(self, weights: Weights) -> Weights:
        momentum = {f"momentum.{name}": jnp.zeros_like(x) for name, x in weights.items()}
        return momentum | {f"variance.{n}": jnp.zeros_like(x) for n, x in weights.items() if not self.uses_muon(n)}

    def update(self, weights: Weights, grads: Weights, state: Weights, step: Array) -> tuple[Weights, Weights]:
        grads, _ = optax.clip_by_global_norm(CLIP_NORM).update(grads, optax.EmptyState())
        adam = {name: grad for name, grad in grads.items() if not self.uses_muon(name)}
        moments = ({name: state[f"{kind}.{name}"] for name in adam} for kind in ("momentum", "variance"))
        updates, new = optax.scale_by_adam(b2=0.95).update(adam, optax.ScaleByAdamState(step, *moments))
        momentum, variance = new.mu, new.nu

        if matrices := {name: grad for name, grad in grads.items() if self.uses_muon(name)}:
            directions, momenta = _muon(matrices, {name: state[f"momentum.{name}"] for name in matrices}, self.shard)
            updates, momentum = updates | directions, momentum | momenta

        decays = {name: name.endswith(".weight") and x.ndim == 2 for name, x in weights.items()}  # no norm or bias
        rate = self.rate(step)
        weights = {
            n: x - rate * (updates[n] + WEIGHT_DECAY * x if decays[n] else updates[n]) for n, x in weights.items()
        }
        state = {f"momentum.{n}": x for n, x in momentum.items()} | {f"variance.{n}": x for n, x in variance.items()}
        return weights, state


def _muon(grads: Weights, momenta: Weights, shard: str) -> tuple[Weights, Weights]:
    """Nesterov momentum, orthogonalized: every direction in the update moves at the same pace.

    Each matrix is a whole number of squares (queries, keys and values are three), which are treated one by one.
    """
    nesterov, state = optax.trace(0.95, nesterov=True).update(grads, optax.TraceState(momenta))
    side = min(min(x.shape) for x in grads.values())
    grids = {name: x.reshape(-1, side, x.shape[1] // side, side).swapaxes(1, 2) for name, x in nesterov.items()}
    squares = [grid.reshape(-1, side, side) for grid in grids.values()]
    done = map(_orthogonalize, squares) if shard == "fsdp" else _orthogonalize_together(squares)
    pairs = zip(grids.items(), done, strict=True)
    return {
        name: x.reshape(grid.shape).swapaxes(1, 2).reshape(grads[name].shape) for (name, grid), x in pairs
    }, state.trace


def _orthogonalize(squares: Array) -> Array:
    """Newton-Schulz, scaled to an RMS of 0.2 as AdamW's updates have, so that one learning rate serves both."""
    muon = optax.contrib.scale_by_muon(beta=0, weight_dimension_numbers=optax.contrib.MuonDimensionNumbers(1, 2))
    return muon.update(squares, muon.init(squares))[0] * 0.2 * squares.shape[-1] ** 0.5


def _orthogonalize_together(squares: list[Array]) -> list[Array]:
    """Where every device holds every matrix, one stack is one loop to compile, and each device takes a share of it."""
    stack, rows = jnp.concatenate(squares), devices.split_along(0)
    stack = jnp.pad(stack, ((0, -len(stack) % jax.device_count()), (0, 0), (0, 0)))
    stack = jax.lax.with_sharding_constraint(stack, devices.split_along(None))  # or XLA splits what comes before, too
    stack = jax.shard_map(_orthogonalize, mesh=rows.mesh, in_specs=rows.spec, out_specs=rows.spec)(stack)
    stack = jax.lax.with_sharding_constraint(stack, devices.split_along(None))
    return jnp.split(stack, list(accumulate(map(len, squares))))[:-1]
