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

    Each matrix is a whole number of squares (queries, keys and values are three). All the squares go through
    Newton-Schulz as one stack, which is one loop to compile and one share for each device.
    """
    nesterov, state = optax.trace(0.95, nesterov=True).update(grads, optax.TraceState(momenta))
    side = min(min(x.shape) for x in grads.values())
    squares = [x.reshape(-1, side, x.shape[1] // side, side).swapaxes(1, 2) for x in nesterov.values()]
    stack = jnp.concatenate([x.reshape(-1, side, side) for x in squares])

    def orthogonalize(share: Array) -> Array:
        muon = optax.contrib.scale_by_muon(beta=0, weight_dimension_numbers=optax.contrib.MuonDimensionNumbers(1, 2))
        return muon.update(share, muon.init(share))[0]

    # Left alone, XLA would split a copied state here too, at the price of many small exchanges.
    rows, home = devices.split_along(0), devices.split_along(0 if shard == "fsdp" else None)
    stack = jnp.pad(stack, ((0, -len(stack) % jax.device_count()), (0, 0), (0, 0)))
    shared = jax.shard_map(orthogonalize, mesh=rows.mesh, in_specs=rows.spec, out_specs=rows.spec)
    stack = jax.lax.with_sharding_constraint(shared(jax.lax.with_sharding_constraint(stack, home)), home)
    stack *= 0.2 * side**0.5  # an RMS of 0.2, as AdamW's updates have, so that one rate serves both
    parts = jnp.split(stack, list(accumulate(x.size // side**2 for x in squares)))
    return {
        name: part.reshape(x.shape).swapaxes(1, 2).reshape(grads[name].shape)
        for name, x, part in zip(nesterov, squares, parts, strict=False)
    }, state.trace
