"""The objective, and one optimizer step as a pure function."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, Int

from minillm.model.config import ModelConfig
from minillm.model.gpt import GPT
from minillm.model.loss import token_losses
from minillm.model.parts import DropoutKeys
from minillm.model.weights import Weights, assemble
from minillm.training import drafting
from minillm.training.optimizer import Optimizer

LOOKAHEAD_WEIGHT = 0.3  # of the further offsets' mean loss, beside the next token's
Metrics = dict[str, Array]
Loss = Callable[[Array, Array], Array]  # from logits [batch, time, vocab] and targets, a loss for each target


@dataclass(frozen=True)
class Design:
    """What is trained, and toward what."""

    config: ModelConfig
    kind: type[GPT] = GPT
    loss: Loss | None = None  # None is cross-entropy


class State(NamedTuple):
    trainable: Weights
    frozen: Weights
    optimizer: Weights


class Batch(NamedTuple):
    """A pass is a micro-batch. Their gradients add up."""

    tokens: Int[Array, "passes rows time+1"]
    weights: Float[Array, "passes rows time"]  # how much each target counts


def shares_of(target_weights: Array, lookahead: int) -> Float[Array, "passes offsets rows time"]:
    """Each target's share of the whole batch's loss, so that passes and devices only have to add."""
    time = target_weights.shape[-1]
    padded = jnp.pad(target_weights, ((0, 0), (0, 0), (0, lookahead)))
    shifted = jnp.stack([padded[..., offset : offset + time] for offset in range(lookahead)], axis=1)
    return shifted / jnp.maximum(1e-9, shifted.sum((0, 2, 3), keepdims=True))


def objective(
    model: GPT, loss: Loss | None, tokens: Int[Array, "rows time+1"], shares: Array, keys: DropoutKeys
) -> tuple[Array, Metrics]:
    """What is minimised, and what is logged. A model without a future encoder has no heads to loop over."""
    config, targets = model.config, tokens[:, 1:]
    if config.drafts_only:
        return drafting.objective(model, model.forward(tokens[:, :-1])[0], targets, shares)
    features = model.forward(tokens[:, :-1], None, None, keys)[0].features
    losses = loss(model.logits(features), targets) if loss else token_losses(config, model, features, targets)[0]
    total = (shares[0] * losses).sum()
    metrics = {"loss": total}
    for head in range(1, config.lookahead):  # each is given the true token that the one before had to predict
        features, targets = model.look_ahead(head - 1, features, targets), jnp.roll(targets, -1, axis=1)
        losses, correct = token_losses(config, model, features, targets)  # what rolled around has a share of 0
        metrics[f"loss_{head + 1}"] = (shares[head] * losses).sum()
        metrics[f"accuracy_{head + 1}"] = (shares[head] * correct).sum()
        total += LOOKAHEAD_WEIGHT / (config.lookahead - 1) * metrics[f"loss_{head + 1}"]
    return total, metrics


def train_step(
    design: Design, optimizer: Optimizer, state: State, batch: Batch, step: ArrayLike, seed: ArrayLike, rate: ArrayLike
) -> tuple[State, Metrics]:
    """Sum the gradient over the passes, then update. Frozen weights are never differentiated."""
    config, (passes, rows, _) = design.config, batch.tokens.shape
    keys = jax.random.split(jax.random.fold_in(jax.random.key(seed), step), passes * rows).reshape(passes, rows)
    inputs = batch.tokens, shares_of(batch.weights, config.lookahead), keys

    def gradient(tokens: Array, shares: Array, keys: Array) -> tuple[Weights, Metrics]:
        def of_weights(trainable: Weights) -> tuple[Array, Metrics]:
            return objective(assemble(config, trainable | state.frozen, design.kind), design.loss, tokens, shares, keys)

        return jax.grad(of_weights, has_aux=True)(state.trainable)

    def accumulate(total: Weights, inputs: tuple[Array, Array, Array]) -> tuple[Weights, Metrics]:
        grads, metrics = gradient(*inputs)
        return jax.tree.map(jnp.add, total, grads), metrics

    if passes == 1:
        grads, metrics = gradient(*(x[0] for x in inputs))
    else:
        grads, metrics = jax.lax.scan(accumulate, jax.tree.map(jnp.zeros_like, state.trainable), inputs)
    trainable, moments = optimizer.update(state.trainable, grads, state.optimizer, step, rate)
    metrics = jax.tree.map(jnp.sum, metrics) | {"gradient_norm": optax.tree.norm(grads)}
    return State(trainable, state.frozen, moments), metrics
