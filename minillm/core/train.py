"""Training: the loop, one step, the loss and the learning rate schedule.

JAX arrays are immutable, so a step does not modify the model. It takes the old parameters and optimizer state, and
returns new ones. `jax.jit` compiles the whole step into a single program, much as `torch.compile` does.
"""

import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from .config import Hyperparameters
from .gpt import GPT
from .loss import token_losses
from .optimizer import make_optimizer
from .parameters import Params, params_of, roles_of, with_params

Metrics = dict[str, Array]  # values to log, such as {"loss": ...}


class Batch(NamedTuple):
    """Sequences of time + 1 tokens. The targets are the inputs, shifted by one token."""

    tokens: Int[Any, "batch time+1"]
    loss_weights: Float[Any, "batch time"]  # 1 for a target that counts, and 0 for one in a prompt or in padding

    @property
    def inputs(self) -> Int[Array, "batch time"]:
        return self.tokens[:, :-1]

    @property
    def targets(self) -> Int[Array, "batch time"]:
        return self.tokens[:, 1:]


class TrainState(NamedTuple):
    """Everything that one step passes on to the next."""

    params: Params  # the parameters that are trained
    frozen: Params  # any other arrays of the model
    opt_state: Any  # the optimizer's running averages
    step: Any  # the number of steps taken so far


def train(model: GPT, get_batch: Callable[[int], Batch], settings: Hyperparameters) -> Iterator[tuple[GPT, dict]]:
    """Train on `get_batch(1)`, `get_batch(2)` and so on. After each step, yield the updated model and the metrics.

    This function only connects the pieces below. The `minillm train` command connects the same pieces in its own way,
    to add checkpoints, gradient accumulation and multiple devices.
    """
    roles, arrays = roles_of(model), params_of(model)
    params = {name: x for name, x in arrays.items() if roles[name] != "constant"}
    frozen = {name: x for name, x in arrays.items() if roles[name] == "constant"}
    # An optimizer holds no state, so each step builds a new one from its learning rate, at no cost.
    optimizer = partial(make_optimizer, settings, roles, model.config.width)

    def loss_fn(params: Params, batch: Batch, rng: Array) -> tuple[Array, Metrics]:
        current = with_params(model, params)
        activations, _ = current.forward(batch.inputs, rng=rng)
        loss = next_token_loss(current, activations.features, batch, jnp.maximum(1, batch.loss_weights.sum()))
        return loss, {"loss": loss}

    @jax.jit
    def step_fn(state: TrainState, batch: Batch, rng: Array, lr: Array) -> tuple[TrainState, Metrics]:
        return train_step(state, batch, rng, loss_fn, optimizer(lr), settings.clip)

    initial = TrainState(params, frozen, optimizer(0.0).init(params), step=0)  # any learning rate will do here
    for state, _, metrics in training_loop(step_fn, initial, get_batch, settings):
        yield with_params(model, state.params | state.frozen), metrics


def training_loop(
    step_fn: Callable, state: TrainState, get_batch: Callable[[int], Batch], settings: Hyperparameters
) -> Iterator[tuple[TrainState, Batch, dict[str, Any]]]:
    """Take steps until `settings.steps` is reached. It yields after each one, so the caller can log, evaluate and save.

    The batch, the learning rate and dropout depend only on the step number. So to resume training, pass a saved state.
    """
    for step in range(int(state.step) + 1, settings.steps + 1):
        batch = get_batch(step)
        lr = learning_rate(settings, step)
        rng = dropout_rng(np.uint32(settings.seed), step - 1, len(batch.tokens))
        state, metrics = step_fn(state, batch, rng, lr)  # `train_step`, compiled
        yield state, batch, {"step": step, "learning_rate": lr} | metrics


def train_step(
    state: TrainState,
    batch: Batch,
    rng: Array,
    loss_fn: Callable[[Params, Batch, Array], tuple[Array, Metrics]],
    optimizer: optax.GradientTransformationExtraArgs,
    clip: float,
    accumulate: Callable = operator.call,
) -> tuple[TrainState, Metrics]:
    """Update the parameters once: compute the gradient, clip it, and apply the optimizer.

    `accumulate` is a hook for gradient accumulation. By default, accumulate(f, *arguments) is just f(*arguments).
    """

    def gradients(state: TrainState, batch: Batch, rng: Array) -> tuple[Params, Metrics]:
        # jax.grad takes the place of loss.backward(). It turns a function of the parameters into a function that
        # returns the gradient. `has_aux` says that the function also returns metrics, which are passed through.
        grad_fn = jax.grad(lambda params: loss_fn(params | state.frozen, batch, rng), has_aux=True)
        return grad_fn(state.params)

    grads, metrics = accumulate(gradients, state, batch, rng)

    norm = optax.tree.norm(grads)
    if clip:  # gradient clipping stops one unusual batch from causing a very large update
        grads = optax.tree.scale(jnp.minimum(1, clip / norm), grads)

    updates, opt_state = optimizer.update(grads, state.opt_state, state.params, step=state.step)
    params = optax.apply_updates(state.params, updates)  # add the updates to the parameters
    return TrainState(params, state.frozen, opt_state, state.step + 1), metrics | {"gradient_norm": norm}


def next_token_loss(model: GPT, features: Array, batch: Batch, num_targets: Array) -> Array:
    """The mean cross-entropy of the targets that count, given the model's final hidden states.

    Under gradient accumulation, `batch` is a micro-batch and `num_targets` counts the targets of the whole batch, so
    the losses of the micro-batches add up to the mean.
    """
    losses = token_losses(model, model.kernels.cast_activations(features), batch.targets)
    return (batch.loss_weights / num_targets * losses).sum()


def learning_rate(settings: Hyperparameters, step: int) -> float:
    """The warmup-stable-decay schedule: a linear rise, a constant peak, and a linear fall toward zero."""
    rising = step / max(1, settings.warm_up * settings.steps)
    falling = (settings.steps + 1 - step) / max(1, settings.decay * settings.steps)
    return settings.learning_rate * min(1, rising, falling)


@partial(jax.jit, static_argnames="batch_size")  # a static argument is a constant of the compiled code
def dropout_rng(seed: np.uint32, steps_taken: int, batch_size: int) -> Array:
    """Return the random keys for one step's dropout, one for each sequence."""
    return jax.random.split(jax.random.fold_in(jax.random.key(seed), steps_taken), batch_size)
