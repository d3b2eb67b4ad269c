"""The loss, and one optimizer step as a pure function."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from minillm.model.config import ModelConfig
from minillm.model.gpt import GPT
from minillm.model.layers import DropoutKeys
from minillm.model.logprobs import target_logprobs
from minillm.model.weights import Weights, assemble
from minillm.training.optimizer import Optimizer

LOOKAHEAD_WEIGHT = 0.3  # of the further offsets' mean loss, beside the next token's
Metrics = dict[str, Array]


class State(NamedTuple):
    trainable: Weights
    frozen: Weights
    optimizer: Weights


def objective(model: GPT, tokens: Int[Array, "batch time+1"], keys: DropoutKeys) -> tuple[Array, Metrics]:
    """What is minimised, and what is logged. `loss` is next-token cross-entropy alone."""
    features, targets = model.read(tokens[:, :-1], keys=keys)[0].features, tokens[:, 1:]
    total = -target_logprobs(model, features, targets)[0].mean()
    metrics, heads, time = {"loss": total}, model.config.lookahead - 1, targets.shape[1]
    for head in range(heads):  # each is given the true token that the one before had to predict
        features, targets = model.look_ahead(head, features, targets), jnp.roll(targets, -1, axis=1)
        logprobs, correct = (x[:, : time - head - 1] for x in target_logprobs(model, features, targets))
        metrics |= {f"loss_{head + 2}": -logprobs.mean(), f"accuracy_{head + 2}": correct.mean()}
        total -= LOOKAHEAD_WEIGHT / heads * logprobs.mean()
    return total, metrics


def train_step(
    config: ModelConfig,
    optimizer: Optimizer,
    state: State,
    batch: Int[Array, "passes rows time+1"],
    step: Array,
    seed: Array,
) -> tuple[State, Metrics]:
    """Average the gradient over the passes, then update. Frozen weights are never differentiated."""
    passes, rows, _ = batch.shape
    keys = jax.random.split(jax.random.fold_in(jax.random.key(seed), step), passes * rows).reshape(passes, rows)

    def gradient(tokens: Array, keys: Array) -> tuple[Weights, Metrics]:
        def loss(trainable: Weights) -> tuple[Array, Metrics]:
            return objective(assemble(config, trainable | state.frozen), tokens, keys if config.dropout else None)

        return jax.grad(loss, has_aux=True)(state.trainable)

    def accumulate(mean: Weights, inputs: tuple[Array, Array]) -> tuple[Weights, Metrics]:
        grads, metrics = gradient(*inputs)
        return jax.tree.map(lambda old, new: old + new / passes, mean, grads), metrics

    if passes == 1:
        grads, metrics = gradient(batch[0], keys[0])
    else:
        grads, metrics = jax.lax.scan(accumulate, jax.tree.map(jnp.zeros_like, state.trainable), (batch, keys))
    trainable, moments = optimizer.update(state.trainable, grads, state.optimizer, step)
    return State(trainable, state.frozen, moments), jax.tree.map(jnp.mean, metrics)
