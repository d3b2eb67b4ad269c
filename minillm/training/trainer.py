"""The training state on the devices, and the compiled step that advances it."""

import functools
import math
import time
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from minillm.errors import require
from minillm.model.gpt import GPT
from minillm.model.weights import Weights, assemble, construct, roles_of, skeleton, weights_of
from minillm.system import devices, hardware
from minillm.system.progress import log
from minillm.text.batches import Batches
from minillm.training.config import Recipe
from minillm.training.optimizer import Optimizer
from minillm.training.step import Batch, Design, Metrics, State, train_step


class Plan:
    """The shapes and places of the state. Nothing is allocated yet, so what cannot work is refused here."""

    def __init__(self, design: Design, recipe: Recipe):
        model, config = skeleton(design.config, design.kind), design.config
        shapes, roles = weights_of(model), roles_of(model)
        plain = config.plain or recipe.shard == "fsdp"  # Muon's twin needs every matrix on every device
        self.design = design
        self.optimizer = Optimizer(recipe.optimizer, roles, config.width, recipe.weight_decay, recipe.clip, plain)
        trained = "future." if recipe.freeze_trunk or config.drafts_only else ""
        frozen = {name: x for name, x in shapes.items() if roles[name] == "constant" or not name.startswith(trained)}
        trainable = {name: x for name, x in shapes.items() if name not in frozen}
        self.layout = State(trainable, frozen, jax.eval_shape(self.optimizer.init, trainable))
        self.shardings = devices.state_sharding(self.layout, recipe.shard)
        self.compiled: dict[tuple[int, ...], jax.stages.Compiled] = {}  # by the batch's shape
        rows = recipe.batch_size // recipe.accumulate
        devices.check_divides(
            rows, f"--batch-size {recipe.batch_size} / --accumulate {recipe.accumulate} = {rows} rows"
        )
        self._check_memory()
        if design.loss:
            require(not config.drafts_only, "drafts_only has its own loss, on the model's predictions. Drop loss=.")
            logits, targets = jax.ShapeDtypeStruct((2, 3, config.vocab_size), "float32"), jnp.zeros((2, 3), int)
            shape = getattr(jax.eval_shape(design.loss, logits, targets), "shape", None)
            require(
                shape == (2, 3), f"For targets of shape (2, 3), the loss gave {shape}. Return a loss for each target."
            )

    def bytes_per_device(self, parts: slice = slice(None)) -> int:
        placed = zip(jax.tree.leaves(self.layout[parts]), jax.tree.leaves(self.shardings[parts]), strict=True)
        return sum(math.prod(sharding.shard_shape(x.shape)) * x.dtype.itemsize for x, sharding in placed)

    def _check_memory(self) -> None:
        needed, room = self.bytes_per_device() + self.bytes_per_device(slice(1)), hardware.memory_per_device()
        require(
            needed <= room,
            f"Weights, gradients and the optimizer need {needed / 1e9:,.1f} GB on each device, which has "
            f"{room / 1e9:,.1f}. Lower --width or --layers, or split them among more devices with --shard fsdp.",
        )

    def initial_state(self, given: Weights, seed: int) -> State:
        """From the given host arrays, and newly made where they lack any."""
        placement = {name: sharding for part in self.shardings for name, sharding in part.items()}
        missing = {name: sharding for name, sharding in placement.items() if name not in given}

        @functools.partial(jax.jit, out_shardings=missing)  # each device makes only its own part
        def initialise(seed: jax.Array) -> Weights:
            model = construct(self.design.kind, self.design.config, jax.random.key(seed))
            fresh = weights_of(model) | self.optimizer.init(self.layout.trainable)
            return {name: fresh[name] for name in missing}

        arrays = devices.place(given, {name: placement[name] for name in given})
        arrays |= initialise(np.uint32(seed)) if missing else {}
        return State(*({name: arrays[name] for name in part} for part in self.layout))

    def compile(self, *arguments: object) -> jax.stages.Compiled:
        return (
            jax.jit(
                functools.partial(train_step, self.design, self.optimizer),
                out_shardings=(self.shardings, devices.split_along(None)),
                donate_argnums=0,
                compiler_options=hardware.compiler_options(self.design.config.remat),
            )
            .lower(*arguments)
            .compile()
        )


class Trainer:
    def __init__(self, plan: Plan, recipe: Recipe, batches: Batches, given: Weights, tokens: int = 0):
        self.plan, self.recipe, self.batches = plan, recipe, batches
        self.state = plan.initial_state(given, recipe.seed)
        self.tokens = tokens  # targets trained on
        self.compile_seconds = 0.0
        whole = sum(array.nbytes for array in jax.tree.leaves(self.state))
        if recipe.shard == "fsdp" and plan.bytes_per_device() > 1.5 * whole / jax.device_count():
            log.warning(f"Much of the state cannot be split. Make --width a multiple of {jax.device_count()}.")

    def advance(self, step: int) -> Metrics:
        """Start the update that follows `step` finished ones. Its metrics arrive when it is done."""
        (begins, weights), passes = self.batches.at(step), self.recipe.accumulate
        length = weights.shape[1] + 1
        batch = Batch(
            devices.load_rows(begins.reshape(passes, -1), length, lambda own: self.batches.store.tokens(own, length)),
            devices.place(weights.reshape(passes, -1, length - 1), devices.split_along(None)),  # so each has their sum
        )
        arguments = self.state, batch, np.int32(step), np.uint32(self.recipe.seed), np.float32(self.recipe.rate(step))
        if batch.tokens.shape not in self.plan.compiled:
            began = time.perf_counter()
            self.plan.compiled[batch.tokens.shape] = self.plan.compile(*arguments)
            self.compile_seconds += time.perf_counter() - began
        self.state, metrics = self.plan.compiled[batch.tokens.shape](*arguments)
        self.tokens += int(weights.sum())
        return metrics

    def model(self) -> GPT:
        """The current weights with float32 arithmetic, as `load` would give them."""
        config = replace(self.plan.design.config, dtype="float32", remat=False)
        return assemble(config, self.state.trainable | self.state.frozen, self.plan.design.kind)
