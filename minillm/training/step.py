"""The core's `train_step`, extended with gradient accumulation, several devices and a user's own optimizer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from minillm.core.optimizer import make_optimizer, orthogonalize, orthogonalize_all
from minillm.core.parameters import Params, roles_of
from minillm.core.train import Batch, Metrics, TrainState, train_step
from minillm.errors import UsageError
from minillm.experiments.model_class import abstract_model
from minillm.system import devices
from minillm.training.objectives import Objective
from minillm.training.plan import Plan


def run_step(
    objective: Objective,
    micro_batches: int,
    can_microbatch: bool,
    state: TrainState,
    batch: Batch,
    rng: Array,
    lr: Array,
) -> tuple[TrainState, Metrics]:
    def accumulate(gradients: Callable, *arguments: Any) -> tuple[Params, Metrics]:
        total = partial(_sum_over_micro_batches, gradients, micro_batches)
        # If the sequences are independent, each device sums its own gradients, and the devices communicate only once.
        return devices.summed(total, *arguments) if can_microbatch else total(*arguments)

    loss_fn = partial(objective.loss_fn, batch=batch, micro_batches=micro_batches)
    return train_step(state, batch, rng, loss_fn, optimizer_for(objective.plan, lr), objective.plan.clip, accumulate)


def _sum_over_micro_batches(
    gradients: Callable, count: int, state: TrainState, batch: Batch, rng: Array
) -> tuple[Params, Metrics]:
    def add(total: Params, micro_batch_and_rng: tuple[Batch, Array]) -> tuple[Params, Metrics]:
        grads, metrics = gradients(state, *micro_batch_and_rng)
        return jax.tree.map(jnp.add, total, grads), metrics

    if count == 1:
        return gradients(state, batch, rng)
    tokens, loss_weights = (x.reshape(count, -1, x.shape[1]) for x in batch)
    micro_batches = Batch(devices.constrain(tokens, 1), loss_weights), rng.reshape(count, -1)
    grads, metrics = jax.lax.scan(add, jax.tree.map(jnp.zeros_like, state.params), micro_batches)
    return grads, jax.tree.map(jnp.sum, metrics)


def optimizer_for(plan: Plan, lr: Any) -> optax.GradientTransformationExtraArgs:
    """Return the core's optimizer or the user's. It is recreated in each step, with that step's learning rate."""
    if plan.own.optimizer is None:
        roles = roles_of(abstract_model(plan.model, plan.own.model))
        return make_optimizer(plan.hyperparameters, roles, plan.model.width, lr, _orthogonalize_on_devices)
    theirs = plan.own.optimizer(lr) if callable(plan.own.optimizer) else None
    if not isinstance(theirs, optax.GradientTransformation):
        raise UsageError("optimizer= takes a function from a learning rate to an optimizer, such as optax.lion.")

    def update(grads: Params, opt_state: Any, params: Params, *, step: Any) -> tuple[Params, Any]:
        if optax.tree.get_all_with_path(opt_state, "learning_rate"):  # inject_hyperparams would keep the first rate
            opt_state = optax.tree.set(opt_state, learning_rate=optax.tree.get(theirs.init(params), "learning_rate"))
        return theirs.update(grads, opt_state, params)

    return optax.GradientTransformationExtraArgs(theirs.init, update)  # type: ignore[arg-type]


def _orthogonalize_on_devices(matrices: Params, width: int) -> Params:
    """Each device orthogonalizes a part of each stack of tiles."""
    split = devices.split_along(0)
    replicate = partial(jax.lax.with_sharding_constraint, shardings=devices.split_along(None))

    def orthogonalize_stack(stack: Array) -> Array:
        stack = replicate(jnp.pad(stack, ((0, -len(stack) % split.num_devices), (0, 0), (0, 0))))
        return replicate(
            jax.shard_map(orthogonalize, mesh=split.mesh, in_specs=split.spec, out_specs=split.spec)(stack)
        )

    # Stacking matrices that are sharded in different ways can produce an invalid all-to-all, so gather them first.
    return orthogonalize_all({name: replicate(x) for name, x in matrices.items()}, width, orthogonalize_stack)
