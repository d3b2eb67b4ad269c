"""What the code does, judged by running it: whether it is causal, and whether it still computes what a run's did.

A hash of the source would say no after every upgrade, and yes after a change to a function's arguments.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from minillm.errors import UsageError
from minillm.model.weights import Params
from minillm.storage import native
from minillm.system.progress import log
from minillm.text.batches import Batches
from minillm.runs.folder import Figures, Run
from minillm.training.compiled import Trainer

TOLERANCES = {  # for another device's rounding, in float32 and in bfloat16; relative for a figure above 1
    "initial weights": (1e-5, 1e-5),
    "optimizer": (2e-3, 2e-3),
    "loss": (2e-5, 1e-2),
    "predictions": (native.PREDICTIONS_AGREE,) * 2,  # they are always computed in float32
    "gradient": (1e-3, 0.1),
    "update": (5e-3, 0.1),
}


class OtherCode(UsageError):
    def __init__(self, run: Run, cause: object):
        self.cause = f"{run.path} holds a run of other code: {cause}."
        super().__init__(f"{self.cause} Undo the change, or choose another out (--out).")


def require_same_behaviour(run: Run, now: Figures) -> None:
    """Runs of earlier releases stored no figures, and pass."""
    for name, before in run.behaviour.items():
        what = name.partition(":")[0]
        tolerance = TOLERANCES[what][run.settings["dtype"] == "bfloat16"]
        if abs(now.get(name, before) - before) > tolerance * max(1, abs(run.behaviour.get(what, before))):
            raise OtherCode(run, f"a check of its {what} gave {before:.6g}, and now gives {now[name]:.6g}")


def before_training(trainer: Trainer, batches: Batches) -> Figures:
    """Of what no checkpoint shows: how the weights begin, and what a user's optimizer makes of fixed gradients."""
    figures = {}
    if trainer.own_optimizer:
        size, *projections = jax.jit(functools.partial(_three_updates, trainer))().tolist()
        figures = {"optimizer": size} | {f"optimizer:{number}": x for number, x in enumerate(projections)}
    if not trainer.config.init:
        trainer.start(batches, {})
        figures["initial weights"] = float(sum(np.abs(x).sum(dtype=float) for x in trainer.snapshot(slice(1)).values()))
    return figures


def _three_updates(trainer: Trainer) -> jax.Array:
    """How far random weights move, and how far along four random directions."""

    def random(seed: Any) -> Params:
        shapes = trainer.shapes.trainable
        numbers = jax.random.uniform(jax.random.key(seed), [max(x.size for x in shapes.values())], minval=-2, maxval=2)
        drawn = {name: numbers[: x.size].reshape(x.shape) for name, x in shapes.items()}
        return jax.lax.with_sharding_constraint(drawn, trainer.shardings.trainable)

    def update(step: Any, state: tuple) -> tuple:
        updates, moments = trainer.optimizer(0.1).update(random(step + 1), state[1], state[0], step=step)
        return optax.apply_updates(state[0], updates), moments

    weights = random(0)
    moved = optax.tree.sub(jax.lax.fori_loop(0, 3, update, (weights, trainer.optimizer(0.1).init(weights)))[0], weights)
    return jnp.append(
        optax.tree.norm(moved), jax.lax.map(lambda x: optax.tree.vdot(moved, random(x)), jnp.arange(4, 8))
    )


def next_step(trainer: Trainer, step: int, before: Params) -> Figures:
    """Of one more real step, which is then undone. `before` is the trainer's snapshot."""
    tokens, figures = trainer.tokens, native.predictions(trainer.model(), trainer.batches.context)
    metrics = trainer.advance(step, trainer.config.learning_rate)
    after = trainer.snapshot(slice(1))
    trainer.start(trainer.batches, before, tokens)
    update = math.sqrt(sum(np.square(after[name] - before[name]).sum(dtype=float) for name in after))
    return figures | {"loss": float(metrics["loss"]), "gradient": float(metrics["gradient_norm"]), "update": update}


def warn_unless_causal(trainer: Trainer) -> None:
    """Changing a text's end must leave every prediction before it as it was."""
    state, batches, rng = trainer.snapshot(), trainer.batches, np.random.default_rng(0)
    shut = (name for name in trainer.shapes.trainable if not state[name].any())  # a gate or a matrix may begin at zero
    trainer.start(batches, state | {name: rng.normal(0, 0.02, state[name].shape) for name in shut})
    model = trainer.model()
    before = native.predictions(model, batches.context)
    places, leaks = {name: int(name.partition(":")[2]) for name in before}, False
    for last in list(places.values())[:-1:5]:
        after = native.predictions(model, batches.context, changed_from=last + 1)
        leaks |= any(abs(after[name] - before[name]) > 1e-5 for name, place in places.items() if place <= last)
    del model
    trainer.start(batches, state)
    if leaks:
        log.warning(
            f"{type(trainer.abstract).__name__} is not causal: a later token changes an earlier one's logits. It can "
            "copy the answer, so its loss will mean nothing. Check the mask, and all else that mixes positions."
        )
