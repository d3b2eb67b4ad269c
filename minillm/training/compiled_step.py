"""The compiled training step: sharded across devices, split to fit in memory, and compiled once per process."""

import functools
import math
import time
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from minillm.core.parameters import Params, named_leaves, params_of, roles_of
from minillm.core.train import Batch, Metrics, TrainState
from minillm.errors import require
from minillm.experiments.aux_loss import with_aux_losses
from minillm.experiments.check_cache import cached_check, trace_check
from minillm.experiments.fingerprint import fingerprint
from minillm.experiments.model_class import abstract_model, assemble, code_fingerprint, construct
from minillm.experiments.model_outputs import synthetic_tokens
from minillm.system import devices, hardware
from minillm.system.progress import log
from minillm.training.flops import flops_per_token
from minillm.training.objectives import choose_objective
from minillm.training.plan import Plan
from minillm.training.step import optimizer_for, run_step

MEMORY_REMEDY = "Raise --accumulate or lower --batch-size or --context; or add --remat, or --shard fsdp."
Shape = jax.ShapeDtypeStruct
_PROGRAMS: dict[object, Future[jax.stages.Compiled]] = {}  # keyed by the computation, so a sweep compiles only once


def by_name(state: TrainState) -> Params:
    """Return a state's arrays (or their shapes or shardings) as one flat dictionary."""
    return state.params | state.frozen | named_leaves(state.opt_state)


def batch_shapes(rows: int, time: int) -> Batch:
    return Batch(Shape((rows, time + 1), "int32"), Shape((rows, time), "float32"))


class CompiledStep:
    """The training step for a plan. It is built from shapes alone, so invalid settings fail before any allocation."""

    def __init__(self, plan: Plan):
        code_fingerprint(plan.model, plan.own.model)  # this clears JAX's caches if the code was edited in this process
        self.plan, self.objective = plan, choose_objective(plan)
        self.model = abstract_model(plan.model, plan.own.model)
        self.roles, shapes = roles_of(self.model), params_of(self.model)
        trained = "" if self.objective.trains_trunk else "future."
        params = {name: x for name, x in shapes.items() if name.startswith(trained) and self.roles[name] != "constant"}
        frozen = {name: x for name, x in shapes.items() if name not in params}
        opt_state = jax.eval_shape(optimizer_for(plan, 1.0).init, params)
        self.shapes = TrainState(params, frozen, opt_state, Shape((), "int32"))
        self.shardings = devices.state_sharding(self.shapes, plan.shard)
        self.placed = jax.tree.map(lambda x, to: Shape(x.shape, x.dtype, sharding=to), self.shapes, self.shardings)
        self.state_bytes = devices.bytes_per_device(self.placed[:3])
        self.fixed_bytes = self.state_bytes + devices.bytes_per_device(self.placed.params)  # including the gradients
        self._check()
        self.fitted: dict[int, jax.stages.Compiled] = {}  # the compiled step for each sequence length
        self.compile_seconds = 0.0
        self.latest: Any = None  # the most recent training state
        self.flops, self.begin_compiling = functools.cache(self._flops), functools.cache(self._begin_compiling)

    def _check(self) -> None:
        plan, count = self.plan, self.plan.accumulate or 1
        rows = plan.batch_size // count
        split = f" / --accumulate {count} = {rows} sequences" if count > 1 else ""
        devices.check_divides(rows, f"--batch-size {plan.batch_size}{split}")
        require_memory(self.fixed_bytes)
        whole = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self.shapes))
        if plan.shard == "fsdp" and self.state_bytes > 1.5 * whole / hardware.device_count():
            log.warning(f"Much of the state cannot be sharded. Make --width a multiple of {hardware.device_count()}.")

    @functools.cached_property
    def can_microbatch(self) -> bool:
        """Whether the batch can be split into micro-batches in any way without changing the result.

        This requires that each device has all the weights, and that the loss is a sum over sequences. The loss is not a
        sum if a layer or a loss term uses a statistic of the whole batch, as a mixture of experts may.
        """
        plan = self.plan
        if plan.shard != "data" or plan.model.plain:
            return False
        objective = choose_objective(replace(plan, model=replace(plan.model, dtype="float32")))
        first = synthetic_tokens(min(plan.context, 32), plan.model.vocab_size).astype(np.int32)
        rows = np.stack([first, first[::-1]])
        batch = Batch(rows, np.ones_like(rows[:, 1:], np.float32))

        @jax.jit
        def losses(params: Params, part: Batch) -> object:
            return with_aux_losses(
                partial(objective.run, micro_batch=part, rng=None, batch=batch), objective.model(params)
            )

        def is_additive(program: Callable) -> bool:
            params, only_first = self.test_params(), batch.loss_weights * np.array([[True], [False]])
            # The first sequence is scored next to a copy of itself, and the second next to the first.
            parts = [batch, Batch(rows[[0, 0]], only_first), Batch(rows, only_first[::-1])]
            (whole, aux_losses), (one, _), (other, _) = jax.device_get([program(params, part) for part in parts])
            whole, one, other = (np.array(jax.tree.leaves(x)) for x in (whole, one, other))
            return not aux_losses and bool(np.allclose(one + other, whole, rtol=1e-5, atol=0))

        return cached_check(trace_check(losses, self.placed.params | self.placed.frozen, batch), is_additive)

    def test_params(self) -> Params:
        """Return fixed pseudo-random weights for the checks. Real initial weights could hide zero-initialized parts."""
        shapes = by_name(self.placed)
        params = self.random_params([name for name, role in self.roles.items() if role == "constant"], 0)
        for name in self.roles.keys() - params.keys():
            # NumPy guarantees that this legacy generator gives the same numbers in every release.
            noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(min(65537, shapes[name].size))
            scale = self.plan.model.width**-0.5 if shapes[name].ndim > 1 else 0.1
            values = np.resize(np.float32(scale * noise + (self.roles[name] == "norm")), shapes[name].shape)
            params[name] = devices.place(values, shapes[name].sharding, shapes[name].dtype)
        return params

    @functools.cached_property
    def _forward_flops(self) -> tuple[float, float]:
        config = replace(self.plan.model, dtype="float32", plain=True)

        def loss(params: Params, batch: Batch) -> object:
            model, positions = assemble(config, params, self.plan.own.model), jnp.arange(batch.inputs.shape[1])[None]
            return self.objective.loss(model, model.forward(batch.inputs, positions)[0], batch, batch)

        return flops_per_token(lambda length: jax.make_jaxpr(loss)(params_of(self.model), batch_shapes(1, length)))

    def _flops(self, length: int) -> int:
        """Return the training FLOPs per token, for sequences of this length.

        The backward pass costs twice as much as the forward pass. With a frozen trunk, it costs 4 FLOPs per trained
        weight instead.
        """
        forward = self._forward_flops[0] + self._forward_flops[1] * length
        trained = sum(x.size for name, x in self.shapes.params.items() if self.roles[name] in ("matrix", "zero_init"))
        return round(3 * forward if self.objective.trains_trunk else forward + 4 * trained)

    def __call__(self, state: TrainState, batch: Batch, rng: Array, lr: float) -> tuple[TrainState, Metrics]:
        """Start one step, without waiting for the devices. `state` is donated, so it must not be used again."""
        self.latest, metrics = self.compile(batch.loss_weights.shape[1])(state, batch, rng, np.float32(lr))
        return self.latest, metrics

    def free(self) -> None:
        """Free the state's device memory. In a notebook, the traceback of an interrupted cell would keep it alive."""
        for array in jax.tree.leaves(self.latest):
            array.delete()
        self.latest = None

    def counts(self, length: int) -> list[int]:
        """Return the numbers of micro-batches to try, in order.

        A small model trains fastest when each micro-batch fits in the CPU's cache.
        """
        plan, rows = self.plan, self.plan.batch_size // hardware.device_count()
        if plan.accumulate:
            return [plan.accumulate]
        counts = [n for n in range(1, rows + 1) if rows % n == 0]
        if self.can_microbatch:
            tokens = hardware.tokens_in_cache(plan.model.vocab_size, self.fixed_bytes - self.state_bytes)
            return [n for n in counts if rows // n * length <= tokens] or counts[-1:]
        return counts

    def compile(self, length: int) -> jax.stages.Compiled:
        """Compile the step for sequences of `length` targets, using the first of `counts` that fits in memory."""
        if length in self.fitted:
            return self.fitted[length]
        began, given, free = time.perf_counter(), self.plan.accumulate, devices.memory_free(self.latest)
        counts = self.counts(length)
        first = counts[0]
        while (needed := devices.memory_needed(self.begin_compiling(length, counts[0]).result)) > free:
            what = f"With --accumulate {given}, a step" if given else "Even with one sequence at a time, a step"
            remedy = "Raise or drop --accumulate, or add" if given else "Lower --context, or add"
            sizes = devices.describe_memory_shortage(needed, free)
            require(counts[1:], f"{what} {sizes}. {remedy} --remat, or on several devices --shard fsdp.")
            # More micro-batches shrink only the activations. Skip the counts that are unlikely to shrink them enough.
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
            partial(run_step, self.objective, count, self.can_microbatch),
            out_shardings=(self.shardings, whole),
            donate_argnums=0,
            compiler_options=hardware.compiler_options(self.plan.remat),
        )
        return self._program(step, self.placed, batch, rng, lr)

    def _program(self, function: Any, *shapes: Any) -> Future[jax.stages.Compiled]:
        """Start compiling the function in a background thread, or reuse an identical program."""
        with jax.default_matmul_precision("highest" if self.plan.model.dtype == "float32" else None):
            traced = function.trace(*shapes)
            lowered = traced.lower()
        key = hash(lowered.as_text()), lowered.in_tree, lowered.out_tree, fingerprint(traced.jaxpr)
        if key not in _PROGRAMS:
            _PROGRAMS[key] = ThreadPoolExecutor(1).submit(lowered.compile)
        return _PROGRAMS[key]

    def random_params(self, names: Iterable[str], seed: int) -> Params:
        """Return the named weights of a randomly initialized model. Each device creates only its own shard."""
        everything = by_name(self.shardings)
        shardings = {name: everything[name] for name in names}

        def initialize(seed: Array) -> Params:
            params = params_of(construct(self.plan.own.model, self.plan.model, jax.random.key(seed)))
            return {name: params[name] for name in shardings}

        if not shardings:
            return {}
        function = jax.jit(initialize, out_shardings=shardings, compiler_options=hardware.quick_compilation())
        return self._program(function, Shape((), "uint32")).result()(np.uint32(seed))

    def make_state(self, given: Params, step: int = 0) -> TrainState:
        """Build the training state on the devices from host arrays.

        Weights that are missing from `given` are randomly initialized, and missing optimizer state starts from scratch.
        """
        self.free()
        shapes = by_name(self.placed)
        arrays = {name: devices.place(x, shapes[name].sharding, shapes[name].dtype) for name, x in given.items()}
        arrays |= self.random_params([name for name in self.roles if name not in given], self.plan.seed)
        params, frozen = ({name: arrays[name] for name in part} for part in self.shapes[:2])
        if shapes.keys() - arrays.keys():
            begin = jax.jit(optimizer_for(self.plan, 1.0).init, out_shardings=self.shardings.opt_state)
            arrays = named_leaves(self._program(begin, self.placed.params).result()(params)) | arrays
        leaves = [arrays[name] for name in named_leaves(self.shapes.opt_state)]
        opt_state = jax.tree.unflatten(jax.tree.structure(self.shapes.opt_state), leaves)
        self.latest = TrainState(
            params, frozen, opt_state, devices.place(np.array(step, np.int32), self.shardings.step)
        )
        return self.latest


def require_memory(needed: int) -> None:
    room = hardware.memory_per_device()
    require(
        needed <= room,
        f"The weights, gradients and optimizer state need at least {needed / 1e9:,.1f} GB on each device, which has "
        f"{room / 1e9:,.1f}. Lower --width or --layers, or shard the model across more devices with --shard fsdp.",
    )
