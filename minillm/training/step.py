"""The objective, and one optimizer step as a pure function."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, Int

from minillm.errors import require
from minillm.training import objectives as future
from minillm.model.arithmetic import to_compute_dtype
from minillm.model.gpt import GPT
from minillm.model.layers import DropoutRng
from minillm.model.loss import token_losses
from minillm.model.weights import Params, assemble, named_arrays
from minillm.system import devices

Metrics = dict[str, Array]
Loss = Callable[[Array, Array], Any]  # from logits [batch, time, vocab] and targets, a loss for each target
Optimizer = Callable[[Any], optax.GradientTransformation]  # from a learning rate
OUR_METRICS = re.compile(r"step|loss|val_loss|learning_rate|gradient_norm|tokens|flops|seconds|(loss|accuracy)_\d+")


class State(NamedTuple):
    trainable: Params
    frozen: Params
    optimizer: Any


def by_name(state: Any) -> Params:
    """A state, or its shapes or shardings, as one flat dictionary."""
    return {name: x for part in state for name, x in named_arrays(part).items()}


class Batch(NamedTuple):
    """In micro-batches, whose gradients add up."""

    tokens: Int[Array, "micro rows time+1"]
    loss_weights: Float[Array, "micro rows time"]  # how much each target counts: 0 for a prompt or padding


def objective(
    model: GPT, loss: Loss | None, tokens: Int[Array, "rows time+1"], weights: Array, rng: DropoutRng
) -> tuple[Array, Metrics]:
    """What is minimised, and what is logged. `weights[0]` are the next token's loss weights."""
    inputs, targets = tokens[:, :-1], tokens[:, 1:]
    activations, _ = model.forward(inputs, None, None, None if model.config.drafts_only else rng)
    if loss:
        values = named_values(loss(model.logits(activations.features), targets))
    else:
        values = {
            "loss": token_losses(
                model.logits, to_compute_dtype(activations.features, model.config), targets, model.config
            )[0]
        }
    metrics = {name: jnp.where(weights[0] > 0, weights[0] * value, 0).sum() for name, value in values.items()}
    return (
        future.with_heads(model, activations, targets, weights, metrics) if model.future else (metrics["loss"], metrics)
    )


def named_values(returned: Any) -> Metrics:
    """What a user's loss gave: the losses, or those and a dictionary of other values for each target."""
    paired = isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[1], dict)
    losses, others = returned if paired else (returned, {})
    for name in others:
        require(
            isinstance(name, str) and not OUR_METRICS.fullmatch(name),
            f"The metric {name!r} needs another name: it must be text, and none of ours.",
        )
    return {"loss": losses} | others


def train_step(
    model: GPT,  # only its class and config count: the weights are in `state`
    loss: Loss | None,
    optimizer: Optimizer,
    clip: float,
    state: State,
    batch: Batch,
    step: ArrayLike,
    seed: ArrayLike,
    learning_rate: ArrayLike,
) -> tuple[State, Metrics]:
    """Sum the gradient over the micro-batches, clip it, and update. Frozen weights are never differentiated."""
    count, rows, _ = batch.tokens.shape
    rngs = jax.random.split(jax.random.fold_in(jax.random.key(seed), step), count * rows).reshape(count, rows)
    weights = future.shifted(batch.loss_weights, model.config.lookahead)
    weights /= jnp.maximum(1e-9, weights.sum((1, 2, 3), keepdims=True))  # so micro-batches and devices only have to add
    micro_batches = batch.tokens, weights.swapaxes(0, 1), rngs

    def of_weights(trainable: Params, *micro_batch: Array) -> tuple[Array, Metrics]:
        # Under FSDP each device gathers the weights. Left to itself, XLA would gather every device's rows instead.
        gathered = jax.lax.with_sharding_constraint(trainable | state.frozen, devices.split_along(None))
        return objective(assemble(model.config, gathered, type(model)), loss, *micro_batch)

    gradient = jax.grad(of_weights, has_aux=True)

    def accumulate(total: Params, micro_batch: tuple[Array, ...]) -> tuple[Params, Metrics]:
        grads, metrics = gradient(state.trainable, *micro_batch)
        return jax.tree.map(jnp.add, total, grads), metrics

    if count == 1:
        grads, metrics = gradient(state.trainable, *(x[0] for x in micro_batches))
    else:
        grads, metrics = jax.lax.scan(accumulate, jax.tree.map(jnp.zeros_like, state.trainable), micro_batches)
    norm = optax.tree.norm(grads)
    if clip:
        grads = optax.tree.scale(jnp.minimum(1, clip / norm), grads)
    updates, moments = optimizer(learning_rate).update(grads, state.optimizer, state.trainable, step=step)
    state = State(optax.apply_updates(state.trainable, updates), state.frozen, moments)
    return state, jax.tree.map(jnp.sum, metrics) | {"gradient_norm": norm}
