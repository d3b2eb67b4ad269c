"""The training state on the devices, and the compiled step that advances it."""

import functools
import math
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from minillm.errors import require
from minillm.model.config import ModelConfig
from minillm.model.gpt import GPT
from minillm.model.weights import Params, abstract_model, assemble, flops_per_token, params_of, roles_of
from minillm.system import devices, hardware
from minillm.system.progress import log
from minillm.text.batches import Batches
from minillm.training.config import Resolved
from minillm.training.optimizer import learning_rate, muon_or_adamw, users_own
from minillm.training.programs import programs_for
from minillm.training.step import Batch, Loss, Metrics, Optimizer, State, by_name, named_values

Shape = jax.ShapeDtypeStruct


class Trainer:
    """Until `start`, it holds only shapes, so what cannot work is refused before any memory is taken."""

    def __init__(
        self,
        config: Resolved,
        model: ModelConfig,
        model_class: type[GPT] = GPT,
        loss: Loss | None = None,
        optimizer: Optimizer | None = None,
    ):
        abstract_model.cache_clear()  # the class may have been edited since
        self.config, self.abstract, self.loss = config, abstract_model(model, model_class), loss
        shapes, roles = params_of(self.abstract), roles_of(self.abstract)
        self.own_optimizer, self.optimizer = optimizer, functools.partial(muon_or_adamw, config, roles, model.width)
        if optimizer is not None:
            self.optimizer = functools.partial(users_own, optimizer)
        trained = "future." if config.freeze_trunk or model.drafts_only else ""
        frozen = {name: x for name, x in shapes.items() if roles[name] == "constant" or not name.startswith(trained)}
        trainable = {name: x for name, x in shapes.items() if name not in frozen}
        self.shapes = State(trainable, frozen, jax.eval_shape(self.optimizer(1.0).init, trainable))
        self.shardings = devices.state_sharding(self.shapes, config.shard)
        self.compiled: dict[int, tuple[int, jax.stages.Compiled]] = {}
        self.futures: dict[tuple[int, int], Future[jax.stages.Compiled]] = {}
        self.compile_seconds = 0.0
        self.flops: dict[int, int] = {}  # for each token, by the length of a sequence
        self.own_metrics: Metrics = {}
        self._check()
        self.programs = programs_for(self)

    def _check(self) -> None:
        config, count = self.config, self.config.accumulate or 1
        rows = config.batch_size // count
        split = f" / --accumulate {count} = {rows} rows" if count > 1 else ""
        devices.check_divides(rows, f"--batch-size {config.batch_size}{split}")
        require_room(self._state_and_gradient_bytes())
        whole = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self.shapes))
        if config.shard == "fsdp" and self.bytes_per_device() > 1.5 * whole / jax.device_count():
            log.warning(f"Much of the state cannot be split. Make --width a multiple of {jax.device_count()}.")
        if self.loss:
            require(not config.drafts_only, "drafts_only has its own loss, on the model's predictions. Drop loss=.")
            logits, targets = Shape((2, 3, self.abstract.config.vocab_size), "float32"), Shape((2, 3), "int32")
            self.own_metrics = named_values(jax.eval_shape(self.loss, logits, targets))
            for name, value in self.own_metrics.items():
                shape = getattr(value, "shape", None)
                require(
                    shape == (2, 3),
                    f"For targets of shape (2, 3), the {name} had {shape}. Return a {name} for each target.",
                )

    def bytes_per_device(self, parts: slice = slice(None)) -> int:
        placed = zip(jax.tree.leaves(self.shapes[parts]), jax.tree.leaves(self.shardings[parts]), strict=True)
        return sum(math.prod(sharding.shard_shape(x.shape)) * x.dtype.itemsize for x, sharding in placed)

    def _state_and_gradient_bytes(self) -> int:
        return self.bytes_per_device() + self.bytes_per_device(slice(1))

    def start(self, batches: Batches, given: Params, tokens: int = 0) -> None:
        """From the given host arrays, and newly made ones where they lack any. `tokens` were trained on before."""
        self.batches, self.tokens, self.state = batches, tokens, State({}, {}, {})
        placement = by_name(self.shardings)
        missing = tuple(name for name in placement if name not in given)
        arrays = self.programs.initialise(np.uint32(self.config.seed), missing) if missing else {}
        shapes = by_name(self.shapes)
        arrays |= {name: devices.place(x, placement[name], shapes[name].dtype) for name, x in given.items()}
        self.state = jax.tree.unflatten(jax.tree.structure(self.shapes), [arrays[name] for name in shapes])

    def snapshot(self, parts: slice = slice(None)) -> Params:
        """The state as host arrays, which `start` takes back. Every process must call this together."""
        return {name: devices.to_host(x) for name, x in by_name(self.state[parts]).items()}

    def misfit(self, given: Params) -> str | None:
        """How a stored state differs from this one's shapes, if it does."""
        wanted = {name: jax.eval_shape(devices.numbers_of, x).shape for name, x in by_name(self.shapes).items()}
        for name in wanted | given:
            if (stored := given[name].shape if name in given else "absent") != (needed := wanted.get(name, "absent")):
                return f"its {name} is {stored}, and would now be {needed}"
        return None

    def compile(self, length: int) -> tuple[int, jax.stages.Compiled]:
        """The fewest micro-batches that fit in memory, and their step, for sequences of this many targets."""
        if length not in self.compiled:
            began, given = time.perf_counter(), self.config.accumulate
            rows = self.config.batch_size // jax.device_count()
            counts, free = [given] if given else [n for n in range(1, rows + 1) if rows % n == 0], devices.memory_free()
            fixed = self._state_and_gradient_bytes()
            while (needed := devices.memory_needed(step := self._compiling(counts[0], length).result())) > free:
                what = f"With --accumulate {given}, a step" if given else "Even with one row at a time, a step"
                remedy = "Raise or drop --accumulate, or add" if given else "Lower --context, or add"
                sizes = devices.shortfall(needed, free)
                require(counts[1:], f"{what} {sizes}. {remedy} --remat, or on several devices --shard fsdp.")
                likely = counts[0] * (needed - fixed) / max(1, free - fixed)  # the rest shrinks with the rows
                counts = [n for n in counts[1:] if n >= likely] or counts[-1:]
            if counts[0] > 1 and not given:
                log.info(f"A whole batch does not fit in memory, so it is split: --accumulate {counts[0]}.")
            self.compiled[length] = counts[0], step
            self.flops[length] = flops_per_token(self.abstract, self.shapes.trainable, length)
            self.compile_seconds += time.perf_counter() - began
        return self.compiled[length]

    def begin_compiling(self, length: int) -> None:
        """Beside the other programs of a run's start. Not on a GPU, whose compiler times its kernels."""
        if hardware.platform() == "cpu":
            self._compiling(self.config.accumulate or 1, length)

    def _compiling(self, count: int, length: int) -> Future[jax.stages.Compiled]:
        if (count, length) not in self.futures:
            self.futures[count, length] = ThreadPoolExecutor(1).submit(self._lower(count, length).compile)
        return self.futures[count, length]

    def _lower(self, count: int, length: int) -> jax.stages.Lowered:
        state = jax.tree.map(lambda x, to: Shape(x.shape, x.dtype, sharding=to), self.shapes, self.shardings)
        rows = count, self.config.batch_size // count
        tokens: Any = Shape((*rows, length + 1), "int32", sharding=devices.split_along(1))
        weights: Any = Shape((*rows, length), "float32", sharding=devices.split_along(None))
        scalars = (Shape((), dtype) for dtype in ("int32", "uint32", "float32"))
        return self.programs.step.lower(state, Batch(tokens, weights), *scalars)

    def advance(self, step: int, rate: float | None = None) -> Metrics:
        """Start the update that follows `step` finished ones. Its metrics arrive when it is done."""
        begins, weights = self.batches.at(step)
        count, program = self.compile(length := weights.shape[1])
        read = functools.partial(self.batches.store.tokens, length=length + 1)
        tokens = devices.load_rows(begins.reshape(count, -1), length + 1, read)
        batch = Batch(tokens, devices.place(weights.reshape(count, -1, length), devices.split_along(None)))
        scalars = np.int32(step), np.uint32(self.config.seed), np.float32(rate or learning_rate(self.config, step))
        self.state, metrics = program(self.state, batch, *scalars)
        self.tokens += int(weights.sum())
        self.last_flops = weights.size * self.flops[length]
        return metrics

    def model(self) -> GPT:
        """The current weights with float32 arithmetic, as `load` would give them."""
        config = replace(self.abstract.config, dtype="float32", remat=False)
        return assemble(config, self.state.trainable | self.state.frozen, type(self.abstract))


def require_room(needed: int) -> None:
    room = hardware.memory_per_device()
    require(
        needed <= room,
        f"Weights, gradients and the optimizer need at least {needed / 1e9:,.1f} GB on each device, which has "
        f"{room / 1e9:,.1f}. Lower --width or --layers, or split them among more devices with --shard fsdp.",
    )
