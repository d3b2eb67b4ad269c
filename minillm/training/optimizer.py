"""Muon for the blocks' matrices with AdamW for the rest, or AdamW alone, or a user's optimizer.

optax does the arithmetic. The state is a flat dictionary of our own, so checkpoints do not depend on optax's classes.
"""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from minillm.errors import UsageError
from minillm.experiments.model_class import MATRICES, Params, abstract_model, roles_of
from minillm.system import devices
from minillm.training.plan import Recipe


def make_optimizer(plan: Recipe, lr: Any) -> optax.GradientTransformationExtraArgs:
    if plan.own.optimizer is not None:
        return users_own(plan.own.optimizer, lr)
    return muon_or_adamw(plan, roles_of(abstract_model(plan.model, plan.own.model)), lr)


def users_own(optimizer: Callable[[Any], Any], lr: Any) -> optax.GradientTransformationExtraArgs:
    """Any of optax's, which is made anew in each step, from that step's learning rate."""
    theirs = optimizer(lr) if callable(optimizer) else None
    if not isinstance(theirs, optax.GradientTransformation):
        raise UsageError("optimizer= takes a function from a learning rate to an optimizer, such as optax.lion.")

    def update(grads: Params, opt_state: Any, params: Params, *, step: Any) -> tuple[Params, Any]:
        if optax.tree.get_all_with_path(opt_state, "learning_rate"):  # inject_hyperparams would keep the first for ever
            opt_state = optax.tree.set(opt_state, learning_rate=optax.tree.get(theirs.init(params), "learning_rate"))
        return theirs.update(grads, opt_state, params)

    return optax.GradientTransformationExtraArgs(theirs.init, update)  # type: ignore[arg-type]


def muon_or_adamw(plan: Recipe, roles: dict[str, str], lr: Any) -> optax.GradientTransformationExtraArgs:
    def uses_muon(name: str) -> bool:
        return plan.optimizer == "muon" and roles[name] == "matrix"

    def init(params: Params) -> Params:
        momentum = {f"momentum.{name}": jnp.zeros_like(x) for name, x in params.items()}
        return momentum | {f"variance.{name}": jnp.zeros_like(x) for name, x in params.items() if not uses_muon(name)}

    def update(grads: Params, opt_state: Params, params: Params, *, step: Any) -> tuple[Params, Params]:
        matrices = {name: grad for name, grad in grads.items() if uses_muon(name)}
        rest = {name: grad for name, grad in grads.items() if not uses_muon(name)}

        moments = ({name: opt_state[f"{moment}.{name}"] for name in rest} for moment in ("momentum", "variance"))
        directions, adam = optax.scale_by_adam(b2=0.95).update(rest, optax.ScaleByAdamState(step, *moments))

        # Muon is Nesterov momentum, orthogonalized: every direction in the update then moves at the same pace.
        momentum = optax.TraceState({name: opt_state[f"momentum.{name}"] for name in matrices})
        nesterov, muon = optax.trace(0.95, nesterov=True).update(matrices, momentum)
        directions |= orthogonalize_each(nesterov, plan.model.width)

        if "wte.weight" in directions:  # a token's row gets a gradient only when that token is read
            directions["wte.weight"] *= plan.embedding_rate

        decay = {name: plan.weight_decay * (roles[name] in MATRICES) for name in params}
        updates = {name: -lr * (directions[name] + decay[name] * x) for name, x in params.items()}
        opt_state = {f"momentum.{name}": x for name, x in (adam.mu | muon.trace).items()}
        return updates, opt_state | {f"variance.{name}": x for name, x in adam.nu.items()}

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


def orthogonalize(stack: Float[Array, "count rows columns"]) -> Float[Array, "count rows columns"]:
    """Newton-Schulz, scaled to an RMS of 0.2 as AdamW's updates have, so that one learning rate serves both."""
    axes = optax.contrib.MuonDimensionNumbers(1, 2)
    newton_schulz = optax.contrib.scale_by_muon(beta=0, weight_dimension_numbers=axes)  # the momentum is ours, above
    return newton_schulz.update(stack, newton_schulz.init(stack))[0] * 0.2 * max(stack.shape[1:]) ** 0.5


def orthogonalize_each(matrices: Params, width: int) -> Params:
    """Tiles of one shape go in one stack, so there is one loop to compile, of which each device takes a share."""
    rows, whole = devices.split_along(0), devices.split_along(None)
    # Stacking matrices that are split in different ways can produce an invalid all-to-all.
    grids = {name: _tiles(jax.lax.with_sharding_constraint(x, whole), width) for name, x in matrices.items()}
    done = {}
    for shape in dict.fromkeys(grid.shape[2:] for grid in grids.values()):
        alike = {name: grid.reshape(-1, *shape) for name, grid in grids.items() if grid.shape[2:] == shape}
        stack = jnp.concatenate(list(alike.values()))
        stack = jnp.pad(stack, ((0, -len(stack) % rows.num_devices), (0, 0), (0, 0)))
        stack = jax.lax.with_sharding_constraint(stack, whole)  # or XLA splits what comes before, too
        stack = jax.shard_map(orthogonalize, mesh=rows.mesh, in_specs=rows.spec, out_specs=rows.spec)(stack)
        stack = jax.lax.with_sharding_constraint(stack, whole)
        for name, tiles in zip(alike, jnp.split(stack, list(accumulate(map(len, alike.values())))), strict=False):
            done[name] = tiles.reshape(grids[name].shape).swapaxes(1, 2).reshape(matrices[name].shape)
    return done


def _tiles(matrix: Array, width: int) -> Float[Array, "down across rows columns"]:
    """A matrix made of squares of the model's width (queries, keys and values are three) is treated as those.

    Any other stays whole, and one with more axes is a stack of matrices.
    """
    rows, columns = matrix.shape[-2:]
    tile = (width, width) if rows % width == columns % width == 0 else (rows, columns)
    return matrix.reshape(-1, tile[0], columns // tile[1], tile[1]).swapaxes(1, 2)
