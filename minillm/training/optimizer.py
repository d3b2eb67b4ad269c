"""Muon for the blocks' matrices and AdamW for the rest, or AdamW alone.

optax does the arithmetic. The state is a flat dictionary of our own, so checkpoints do not depend on optax's classes.
"""

from collections import defaultdict
from dataclasses import dataclass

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

        by_shape = defaultdict(list)
        for name in filter(self.uses_muon, grads):
            by_shape[grads[name].shape].append(name)
        for names in by_shape.values():
            stacked = _muon([grads[name] for name in names], [state[f"momentum.{name}"] for name in names], step)
            updates |= zip(names, stacked[0], strict=True)
            momentum |= zip(names, stacked[1], strict=True)

        decays = {name: name.endswith(".weight") and x.ndim == 2 for name, x in weights.items()}  # no norm or bias
        rate = self.rate(step)
        weights = {
            n: x - rate * (updates[n] + WEIGHT_DECAY * x if decays[n] else updates[n]) for n, x in weights.items()
        }
        state = {f"momentum.{n}": x for n, x in momentum.items()} | {f"variance.{n}": x for n, x in variance.items()}
        return weights, state


def _muon(grads: list[Array], momenta: list[Array], step: Array) -> tuple[Array, Array]:
    """Orthogonalize the momenta of same-shaped matrices as one stack: less to compile, and the devices share it."""
    grad, momentum = jnp.stack(grads), jnp.stack(momenta)
    if len(grad) % jax.device_count() == 0:
        grad, momentum = jax.lax.with_sharding_constraint((grad, momentum), devices.split_along(0))
    muon = optax.contrib.scale_by_muon(weight_dimension_numbers=optax.contrib.MuonDimensionNumbers(1, 2))
    update, state = muon.update(grad, muon.init(grad)._replace(count=step, mu=momentum))
    # An orthogonal matrix has RMS 1 / √(longer side). At 0.2, as AdamW's updates have, one rate serves both.
    return update * 0.2 * max(grad.shape[1:]) ** 0.5, state.mu
