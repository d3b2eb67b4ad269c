"""The check that a run of format 4 knows its code by: figures of one step, from made-up weights and a made-up batch."""

import math
import zlib
from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from minillm.experiments.model_class import Params, named_arrays
from minillm.experiments.model_outputs import made_up_text
from minillm.legacy.migrate import differing_figures
from minillm.system import devices
from minillm.training.compiled_step import CompiledStep, by_name, on_host
from minillm.training.dataset import Batch, Data
from minillm.training.plan import Plan

LR = 0.1
PERIOD = 65537  # made-up numbers repeat after so many, and so many of each array are measured


def difference(
    stored: dict[str, float], step_fn: CompiledStep, plan: Plan, data: Data, schedule: Callable
) -> str | None:
    """Formats 1 to 3 have no figures. Those of format 4 drew on JAX's random numbers, of either of its two kinds."""
    cause = None
    for is_partitionable in (True, False) if stored else ():
        with jax.default_prng_impl("threefry2x32"), jax.threefry_partitionable(is_partitionable):
            differing = differing_figures(stored, _figures(step_fn, plan, data, schedule))
        if not differing:
            return None
        cause = cause or f"a check of its {differing[0]} gives another figure"
    return cause


def _figures(step_fn: CompiledStep, plan: Plan, data: Data, schedule: Callable) -> dict[str, float]:
    batches, figures = replace(data.batches, seed=0), {}
    for steps in 10, 1000, 100_000:
        longer = replace(plan, steps=steps, learning_rate=1.0)
        rates = np.array([schedule(longer, step) for step in range(1, steps + 1, math.ceil(steps / 1000))])
        figures[f"schedule:{steps}"] = float(rates @ (2 + noise("schedule", rates.shape)))
    drawn = [batches.at(step)[0][:, 0] for step in (0, 1, 1 + batches.per_epoch // batches.size)]
    figures["batches"] = zlib.crc32(np.array(drawn, "<i8").tobytes())
    length = batches.at(0)[1].shape[1]
    if plan.model.dtype != "float32":
        plan = replace(plan, model=replace(plan.model, dtype="float32"), batch_size=jax.device_count(), accumulate=None)
        length = min(length, 256)
    return figures | _one_step(step_fn.following(plan), length)


def _one_step(step_fn: CompiledStep, length: int) -> dict[str, float]:
    plan, figures = step_fn.plan, {}
    params = on_host(step_fn.random_params(step_fn.roles, 0))
    if not plan.config.init:
        figures["initial weights"] = float(sum(np.abs(params[x]).sum(dtype=float) for x in step_fn.shapes.params))
    params = with_noise(params, step_fn)
    scale = 0.1 / sum(x.size for x in step_fn.shapes.params.values()) ** 0.5  # about a tenth of a clipped gradient
    moments = named_arrays(step_fn.shapes.opt_state)
    moments = {name: x for name, x in moments.items() if x.shape and jnp.issubdtype(x.dtype, jnp.floating)}
    state = step_fn.make_state(params | {name: scale * abs(noise(name, x.shape)) for name, x in moments.items()}, 9)

    rows, row = plan.batch_size, np.int32(made_up_text(length, plan.model.vocab_size))
    tokens = devices.place(np.tile(row, (rows, 1)), devices.split_along(0))
    rng = jax.random.wrap_key_data(jax.device_put(np.zeros((rows, 2), np.uint32)))
    state, metrics = step_fn(state, Batch(tokens, np.ones((rows, length), np.float32)), rng, LR)

    for name, value in jax.device_get(metrics).items():
        if name not in step_fn.objective.own_metrics and not name.startswith("accuracy_"):
            figures[name.replace("gradient_norm", "gradient")] = float(value)
    before = _sample({name: params[name] for name in state.params})
    moved = (_sample(on_host(state.params)) - before) / LR
    after = _sample(on_host({name: x for name, x in by_name(state).items() if name in moments})) / scale
    return figures | {
        "optimizer:size": np.square(moved).mean() ** 0.5,
        "optimizer:mean": moved.mean(),
        "optimizer:decay": moved @ before / (before @ before),
        "optimizer:state": np.abs(after).sum() / max(1, len(after)),
    }


def with_noise(params: Params, step_fn: CompiledStep) -> Params:
    """A gate or a matrix may begin at zero, and hide what lies behind it. So every parameter gets noise."""
    noisy = dict(params)
    for name, x in params.items():
        if step_fn.roles[name] != "constant":
            added = noise(name, x.shape)
            noisy[name] = added / step_fn.plan.model.width**0.5 if x.ndim > 1 else x + added / 10
    return noisy


def noise(name: str, shape: tuple[int, ...]) -> np.ndarray:
    """From the legacy generator, whose numbers NumPy never changes."""
    numbers = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(min(PERIOD, math.prod(shape)))
    return np.resize(numbers.astype(np.float32), shape)


def _sample(arrays: Params) -> np.ndarray:
    return np.hstack([[], *(np.float32(arrays[name].ravel()[:PERIOD]) for name in sorted(arrays))])
