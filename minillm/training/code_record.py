"""A record of the code that trains a run. Each checkpoint stores it, and experiments/same_code.py compares it.

The record does not depend on the seed, on the devices, or on flags that change only rounding.
"""

import math
import platform
from dataclasses import replace
from importlib.metadata import version
from types import CodeType

import jax
import numpy as np

from minillm.core import train as core
from minillm.core.parameters import params_of
from minillm.core.train import Batch, TrainState
from minillm.errors import require
from minillm.experiments.check_cache import cached_result
from minillm.experiments.fingerprint import digest, fingerprint
from minillm.experiments.model_class import assemble, code_fingerprint, construct
from minillm.experiments.model_outputs import LONGEST, Predictions, is_causal, matches_reference, predictions
from minillm.experiments.same_code import CodeRecord
from minillm.system import devices, hardware
from minillm.training.compiled_step import CompiledStep, Shape, batch_shapes
from minillm.training.dataset import Data
from minillm.training.objectives import choose_objective
from minillm.training.plan import Plan
from minillm.training.step import optimizer_for, run_step


def record_code(plan: Plan, data: Data, step_fn: CompiledStep) -> CodeRecord:
    data = replace(data, batches=replace(data.batches, seed=0))
    batches = [data.batch(step) for step in (1, 2, 2 + data.batches.per_epoch // data.batches.size)]
    versions = {name: version(name) for name in ("minillm", "jax", "flax", "optax")}
    return hash_traces(plan, step_fn) | {
        "loop": _hash_bytecode(core.training_loop.__code__),
        "schedule": hash_schedule(plan, plan.steps),
        "batches": digest(*(devices.to_host(jax.numpy.asarray(x)).tobytes() for batch in batches for x in batch)),
        "outputs": check_model(plan, step_fn),
        "versions": versions | {"Python": platform.python_version().rpartition(".")[0]},
    }


def hash_traces(plan: Plan, step_fn: CompiledStep, dtype: str = "float32") -> CodeRecord:
    model = replace(plan.model, plain=True, dtype=dtype)
    objective = choose_objective(replace(plan, model=model, config=replace(plan.config, remat=False)))

    def step(state: TrainState, batch: Batch, lr: jax.Array) -> TrainState:
        return run_step(objective, 1, False, state, batch, core.dropout_rng(np.uint32(0), 1, plan.batch_size), lr)[0]

    def start() -> object:
        params = params_of(construct(plan.own.model, model, jax.random.key(0)))
        return params, optimizer_for(plan, 1.0).init({name: params[name] for name in step_fn.shapes.params})

    with hardware.as_one_cpu(), jax.default_prng_impl("threefry2x32"), jax.default_matmul_precision("highest"):
        traced = jax.make_jaxpr(step)(step_fn.shapes, batch_shapes(plan.batch_size, plan.context), Shape((), "float32"))
        return {"step": fingerprint(traced), "start": fingerprint(jax.make_jaxpr(start)())}


def hash_schedule(plan: Plan, steps: int) -> str:
    """Hash the learning rate at every step of a run of this length, sampling at most 100,000 of the steps."""
    settings, every = replace(plan.hyperparameters, steps=steps), math.ceil(steps / 100_000)
    return digest(
        np.array([core.learning_rate(settings, step) for step in range(1, steps + 1, every)], "<f4").tobytes()
    )


def _hash_bytecode(code: CodeType) -> str:
    """Hash a function's bytecode. The training loop runs in Python, so it has no JAX trace to hash.

    A comprehension or lambda inside the function is a nested code object, which is hashed recursively.
    """
    constants = [_hash_bytecode(x) if isinstance(x, CodeType) else x for x in code.co_consts]
    constants = [sorted(x, key=repr) if isinstance(x, frozenset) else x for x in constants]  # a set has no fixed order
    return digest(code.co_code, code.co_names, constants[code.co_name == "training_loop" :])  # without its docstring


def check_model(plan: Plan, step_fn: CompiledStep) -> Predictions | None:
    """Raise an error if the model is not causal.

    Return the model's outputs on fixed test weights, or None if they match the reference implementation.
    """

    def check() -> tuple[bool, Predictions | None]:
        model, length = assemble(plan.model, step_fn.test_params(), plan.own.model), min(plan.context, LONGEST)
        outputs = predictions(model, length)
        is_standard = matches_reference(model, outputs, length, (), 1e-3)
        return is_causal(model, length, outputs), None if is_standard else outputs

    causal, outputs = cached_result(check, "causal", code_fingerprint(plan.model, plan.own.model), plan.context)
    require(
        causal,
        f"{plan.own.model.__name__} is not causal: a later token changes an earlier token's logits. The model could "
        "copy its targets, so the loss would be meaningless. Check the mask, and anything else that mixes positions.",
    )
    return outputs
