"""A pure training step as a program for the devices: sharded, fit in memory, and compiled once in a process."""

import functools
import math
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from minillm.errors import require
from minillm.experiments.fingerprint import fingerprint
from minillm.experiments.model_class import (
    Params,
    abstract_model,
    assemble,
    construct,
    named_arrays,
    notice_edits,
    params_of,
    roles_of,
)
from minillm.fast.kernels import only_backward
from minillm.system import devices, hardware
from minillm.system.progress import log
from minillm.training.dataset import Batch
from minillm.training.flops import flops_per_token
from minillm.training.objectives import Objective
from minillm.training.optimizer import make_optimizer
from minillm.training.plan import Metrics, Recipe, TrainState

MEMORY_REMEDY = "Raise --accumulate or lower --batch-size or --context; or add --remat, or --shard fsdp."
Shape = jax.ShapeDtypeStruct
_PROGRAMS: dict[object, Future[jax.stages.Compiled]] = {}  # by what they compute, so that a sweep compiles once


def by_name(state: TrainState) -> Params:
    """A state's arrays, or their shapes or shardings, as one flat dictionary."""
    return state.params | state.frozen | named_arrays(state.opt_state)


def on_host(arrays: Params) -> Params:
    """Every process must call this together."""
    return {name: devices.to_host(x) for name, x in arrays.items()}


class CompiledStep:
    """It holds only shapes, so what cannot work is refused before any memory is taken."""

    def __init__(self, train_step: Callable, plan: Recipe, objective: Objective):
        self.train_step, self.plan, self.objective = train_step, plan, objective
        notice_edits(plan.model, plan.own.model)
        self.model = abstract_model(plan.model, plan.own.model)
        self.roles, shapes = roles_of(self.model), params_of(self.model)
        trained = "" if objective.trains_trunk else "future."
        params = {name: x for name, x in shapes.items() if name.startswith(trained) and self.roles[name] != "constant"}
        frozen = {name: x for name, x in shapes.items() if name not in params}
        opt_state = jax.eval_shape(make_optimizer(plan, 1.0).init, params)
        self.shapes = TrainState(params, frozen, opt_state, Shape((), "int32"))
        self.shardings = devices.state_sharding(self.shapes, plan.shard)
        self.placed = jax.tree.map(lambda x, to: Shape(x.shape, x.dtype, sharding=to), self.shapes, self.shardings)
        self.state_bytes = devices.bytes_per_device(self.placed[:3])
        self.fixed_bytes = self.state_bytes + devices.bytes_per_device(self.placed.params)  # with the gradient
        self._check()
        self.fitted: dict[int, jax.stages.Compiled] = {}  # by the length of a sequence
        self.compile_seconds = 0.0
        self.latest: Any = None  # the state
        self.flops, self.begin_compiling = functools.cache(self._flops), functools.cache(self._begin_compiling)

    def _check(self) -> None:
        plan, count = self.plan, self.plan.accumulate or 1
        rows = plan.batch_size // count
        split = f" / --accumulate {count} = {rows} rows" if count > 1 else ""
        devices.check_divides(rows, f"--batch-size {plan.batch_size}{split}")
        require_room(self.fixed_bytes)
        whole = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self.shapes))
        if plan.shard == "fsdp" and self.state_bytes > 1.5 * whole / jax.device_count():
            log.warning(f"Much of the state cannot be split. Make --width a multiple of {jax.device_count()}.")

    def following(self, plan: Recipe) -> "CompiledStep":
        return CompiledStep(self.train_step, plan, self.objective.following(plan))

    @functools.cached_property
    def _forward_flops(self) -> tuple[float, float]:
        config = replace(self.plan.model, dtype="float32", plain=True)

        def loss(params: Params, batch: Batch) -> object:
            model, positions = assemble(config, params, self.plan.own.model), jnp.arange(batch.inputs.shape[1])[None]
            return self.objective.loss(model, model.forward(batch.inputs, positions)[0], batch, batch)

        return flops_per_token(lambda length: jax.make_jaxpr(loss)(params_of(self.model), Batch.shaped(1, length)))

    def _flops(self, length: int) -> int:
        """For each token. The gradients take twice the forward pass, or under a frozen trunk, 4 for each weight."""
        forward = self._forward_flops[0] + self._forward_flops[1] * length
        trained = sum(x.size for name, x in self.shapes.params.items() if self.roles[name] in ("matrix", "zero_init"))
        return round(3 * forward if self.objective.trains_trunk else forward + 4 * trained)

    def __call__(self, state: TrainState, batch: Batch, rng: Array, lr: float) -> tuple[TrainState, Metrics]:
        """Returns at once, while the devices work. The given state is used up."""
        self.latest, metrics = self.compile(batch.loss_weights.shape[1])(state, batch, rng, np.float32(lr))
        return self.latest, metrics

    def free(self) -> None:
        """A stopped notebook cell keeps its variables, and with them the state, for as long as its traceback."""
        for array in jax.tree.leaves(self.latest):
            array.delete()
        self.latest = None

    def counts(self, length: int) -> list[int]:
        """The numbers of micro-batches to try, in order. A small model is fastest if each one fits the CPU's cache."""
        plan, rows = self.plan, self.plan.batch_size // jax.device_count()
        if plan.accumulate:
            return [plan.accumulate]
        counts = [n for n in range(1, rows + 1) if rows % n == 0]
        if plan.splits_freely:
            tokens = hardware.tokens_in_cache(plan.model.vocab_size, self.fixed_bytes - self.state_bytes)
            return [n for n in counts if rows // n * length <= tokens] or counts[-1:]
        return counts

    def compile(self, length: int) -> jax.stages.Compiled:
        """With the fewest micro-batches that fit in memory, for sequences of this many targets."""
        if length in self.fitted:
            return self.fitted[length]
        began, given, free = time.perf_counter(), self.plan.accumulate, devices.memory_free(self.latest)
        counts = self.counts(length)
        first = counts[0]
        while (needed := devices.memory_needed(self.begin_compiling(length, counts[0]).result)) > free:
            what = f"With --accumulate {given}, a step" if given else "Even with one row at a time, a step"
            remedy = "Raise or drop --accumulate, or add" if given else "Lower --context, or add"
            sizes = devices.shortfall(needed, free)
            require(counts[1:], f"{what} {sizes}. {remedy} --remat, or on several devices --shard fsdp.")
            # Only the activations get smaller with more micro-batches. Skip the counts that would leave too many.
            likely = counts[0] * (needed - self.fixed_bytes) / max(1, free - self.fixed_bytes)
            counts = [n for n in counts[1:] if n >= likely or needed == math.inf] or counts[-1:]
        if counts[0] > first:
            log.info(f"A whole batch does not fit in memory, so it is split: --accumulate {counts[0]}.")
        self.fitted[length] = self.begin_compiling(length, counts[0]).result()
        self.accumulate = counts[0]
        self.compile_seconds += time.perf_counter() - began
        return self.fitted[length]

    def _begin_compiling(self, length: int, count: int) -> Future[jax.stages.Compiled]:
        rows, whole = self.plan.batch_size, devices.split_along(None)
        tokens: Any = Shape((rows, length + 1), "int32", sharding=devices.split_along(0))
        batch = Batch(tokens, Shape((rows, length), "float32", sharding=whole))
        rng, lr = Shape((rows,), jax.eval_shape(jax.random.key, 0).dtype, sharding=whole), Shape((), "float32")
        step = jax.jit(
            functools.partial(self.train_step, replace(self.plan, accumulate=count), self.objective),
            out_shardings=(self.shardings, whole),
            donate_argnums=0,
            compiler_options=hardware.compiler_options(self.plan.remat),
        )
        with only_backward(self.plan.splits_freely):
            return self._program(step, self.placed, batch, rng, lr)

    def _program(self, function: Any, *shapes: Any) -> Future[jax.stages.Compiled]:
        """It compiles in another thread."""
        with jax.default_matmul_precision("highest" if self.plan.model.dtype == "float32" else None):
            traced = function.trace(*shapes)
            lowered = traced.lower()
        key = hash(lowered.as_text()), lowered.in_tree, lowered.out_tree, fingerprint(traced.jaxpr)
        if key not in _PROGRAMS:
            _PROGRAMS[key] = ThreadPoolExecutor(1).submit(lowered.compile)
        return _PROGRAMS[key]

    def random_params(self, names: Iterable[str], seed: int) -> Params:
        """Those of a new model. Each device makes only its own part."""
        everything = by_name(self.shardings)
        shardings = {name: everything[name] for name in names}

        def initialise(seed: Array) -> Params:
            params = params_of(construct(self.plan.own.model, self.plan.model, jax.random.key(seed)))
            return {name: params[name] for name in shardings}

        if not shardings:
            return {}
        quickly = {"xla_backend_optimization_level": 1} if hardware.platform() == "cpu" else None  # it runs once
        function = jax.jit(initialise, out_shardings=shardings, compiler_options=quickly)
        return self._program(function, Shape((), "uint32")).result()(np.uint32(seed))

    def make_state(self, given: Params, step: int = 0) -> TrainState:
        """From host arrays. The weights that they lack are drawn, and the optimizer's state begins anew."""
        self.free()
        shapes = by_name(self.placed)
        arrays = {name: devices.place(x, shapes[name].sharding, shapes[name].dtype) for name, x in given.items()}
        arrays |= self.random_params([name for name in self.roles if name not in given], self.plan.seed)
        params, frozen = ({name: arrays[name] for name in part} for part in self.shapes[:2])
        if shapes.keys() - arrays.keys():
            begin = jax.jit(make_optimizer(self.plan, 1.0).init, out_shardings=self.shardings.opt_state)
            arrays = named_arrays(self._program(begin, self.placed.params).result()(params)) | arrays
        leaves = [arrays[name] for name in named_arrays(self.shapes.opt_state)]
        opt_state = jax.tree.unflatten(jax.tree.structure(self.shapes.opt_state), leaves)
        self.latest = TrainState(
            params, frozen, opt_state, devices.place(np.array(step, np.int32), self.shardings.step)
        )
        return self.latest


def require_room(needed: int) -> None:
    room = hardware.memory_per_device()
    require(
        needed <= room,
        f"Weights, gradients and the optimizer need at least {needed / 1e9:,.1f} GB on each device, which has "
        f"{room / 1e9:,.1f}. Lower --width or --layers, or split them among more devices with --shard fsdp.",
    )
