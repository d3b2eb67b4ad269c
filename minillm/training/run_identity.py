"""Which code a run is of. Two runs are one only if they trace to the same program, on the same schedule and batches."""

import functools
import math
import platform
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

import jax
import numpy as np

from minillm.experiments.fingerprint import digest, fingerprint
from minillm.experiments.model_class import construct, params_of
from minillm.system import devices, edits, hardware
from minillm.training import probe
from minillm.training.compiled_step import CompiledStep, Shape
from minillm.training.dataset import Batch, Data, dropout_rng
from minillm.training.find_run import Saved
from minillm.training.optimizer import make_optimizer
from minillm.training.plan import OwnCode, Plan, TrainState

PARTS = {
    "step": "its step traces to another program",
    "start": "its weights begin otherwise",
    "loop": "the loop in `train` differs",
    "schedule": "its schedule differs",
    "batches": "its batches differ",
}


@dataclass
class Program:
    loop: Callable  # `train`
    schedule: Callable[[Plan, int], float]
    step_fn: CompiledStep
    plan: Plan
    data: Data

    def difference(self, saved: Saved) -> str | None:
        """How today's code departs from that of a checkpoint."""
        before = saved.training["program"]
        if not before:
            return probe.difference(saved.training["probe"], self.step_fn, self.plan, self.data, self.schedule)
        if self._release and before["release"] not in (None, self._release):  # an upgrade, and no edit on either side
            return None
        now = self.record | {"schedule": self._schedule(saved.settings["steps"])}
        return next((cause for part, cause in PARTS.items() if before[part] != now[part]), None)

    @functools.cached_property
    def record(self) -> dict[str, Any]:
        """The same for any seed, on any devices, and under the flags that change only rounding."""
        data = replace(self.data, batches=replace(self.data.batches, seed=0))
        batches = [data.batch(step) for step in (1, 2, 2 + data.batches.per_epoch // data.batches.size)]
        code = self.loop.__code__
        return self._traces() | {
            "loop": digest(code.co_code, code.co_consts[1:]),  # the first constant is the docstring
            "schedule": self._schedule(self.plan.steps),
            "batches": digest(*(devices.to_host(jax.numpy.asarray(x)).tobytes() for batch in batches for x in batch)),
            "release": self._release,
        }

    def _traces(self) -> dict[str, str]:
        model = replace(self.plan.model, plain=True)
        plan = replace(self.plan, model=model, accumulate=1, remat=False, shard="data", seed=0)
        objective = self.step_fn.objective.following(plan)

        def step(state: TrainState, batch: Batch, lr: jax.Array) -> TrainState:
            return self.step_fn.train_step(plan, objective, state, batch, dropout_rng(plan, 2), lr)[0]

        def start() -> object:
            params = params_of(construct(plan.own.model, model, jax.random.key(0)))
            return params, make_optimizer(plan, 1.0).init({name: params[name] for name in self.step_fn.shapes.params})

        batch = Batch.shaped(plan.batch_size, plan.context)
        with hardware.as_one_cpu(), jax.default_prng_impl("threefry2x32"), jax.default_matmul_precision("highest"):
            traced = jax.make_jaxpr(step)(self.step_fn.shapes, batch, Shape((), "float32"))
            return {"step": fingerprint(traced), "start": fingerprint(jax.make_jaxpr(start)())}

    def _schedule(self, steps: int) -> str:
        """At every step, or in a run of over 100,000 at that many."""
        plan, every = replace(self.plan, steps=steps), math.ceil(steps / 100_000)
        return digest(np.array([self.schedule(plan, step) for step in range(1, steps + 1, every)], "<f4").tobytes())

    @functools.cached_property
    def _release(self) -> str | None:
        """The versions that ran, if nothing was edited and no code is the user's own."""
        if self.plan.own != OwnCode() or not edits.are_none(edits.TRAINING):
            return None
        versions = (f"{name} {version(name)}" for name in ("minillm", "jax", "flax", "optax", "numpy"))
        return f"{', '.join(versions)}, Python {platform.python_version()}, source {digest(edits.listing())[:8]}"
