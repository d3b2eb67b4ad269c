"""Muon's matrices in stacks: one loop to compile for each shape, of which each device takes a share."""

from collections.abc import Callable
from itertools import accumulate

import jax
import jax.numpy as jnp
from jaxtyping import Array

from minillm.system import devices


def together(_: object, function: Callable[[Array], Array], stacks: dict[str, Array]) -> dict[str, Array]:
    """Every device must hold every matrix: stacking differently sharded ones can produce an invalid all-to-all."""
    rows, whole = devices.split_along(0), devices.split_along(None)
    done: dict[str, Array] = {}
    for shape in dict.fromkeys(x.shape[1:] for x in stacks.values()):
        alike = {name: x for name, x in stacks.items() if x.shape[1:] == shape}
        stack = jnp.concatenate(list(alike.values()))
        stack = jnp.pad(stack, ((0, -len(stack) % jax.device_count()), (0, 0), (0, 0)))
        stack = jax.lax.with_sharding_constraint(stack, whole)  # or XLA splits what comes before, too
        stack = jax.shard_map(function, mesh=rows.mesh, in_specs=rows.spec, out_specs=rows.spec)(stack)
        stack = jax.lax.with_sharding_constraint(stack, whole)
        done |= dict(zip(alike, jnp.split(stack, list(accumulate(map(len, alike.values())))), strict=False))
    return done
