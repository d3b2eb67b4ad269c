"""The training state on the devices, and the compiled functions that advance and score it."""

import functools
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from minillm import devices
from minillm.model.config import ModelConfig
from minillm.model.gpt import GPT
from minillm.model.weights import Weights, assemble, skeleton, weights_of
from minillm.progress import log
from minillm.text.store import TokenStore
from minillm.training.optimizer import Optimizer
from minillm.training.step import Metrics, State, train_step


class Trainer:
    def __init__(self, config: Any, model: ModelConfig, store: TokenStore, weights: Weights, moments: Weights):
        """Start from the given host arrays, and initialise whatever they lack."""
        self.config, self.model_config, self.store = config, model, store
        self.context = config.context or model.context
        self.seed = np.uint32(config.seed)
        optimizer = Optimizer(config.optimizer, config.learning_rate, config.steps, config.shard)

        shapes = weights_of(skeleton(model))
        trains = {name: not config.freeze_trunk or name.startswith("future.") for name in shapes}
        trainable, frozen = ({n: x for n, x in shapes.items() if trains[n] == wanted} for wanted in (True, False))
        layout = State(trainable, frozen, jax.eval_shape(optimizer.init, trainable))
        self.shardings = devices.state_sharding(layout, config.shard)
        placement = {name: sharding for part in self.shardings for name, sharding in part.items()}
        given = weights | moments
        missing = {name: sharding for name, sharding in placement.items() if name not in given}

        @functools.partial(jax.jit, out_shardings=missing)  # each device makes only its own part
        def initialise(seed: jax.Array) -> Weights:
            fresh = weights_of(GPT(model, key=jax.random.key(seed))) | optimizer.init(trainable)
            return {name: fresh[name] for name in missing}

        arrays = devices.place(given, {name: placement[name] for name in given})
        arrays |= initialise(self.seed) if missing else {}
        self.state = State(*({name: arrays[name] for name in part} for part in layout))
        whole = sum(array.nbytes for array in arrays.values())
        if config.shard == "fsdp" and self.bytes_per_device() > 1.5 * whole / jax.device_count():
            log.warning(f"Much of the state cannot be split. Make --width a multiple of {jax.device_count()}.")
        # XLA's CPU compiler drops remat's barriers early. It then recomputes all blocks at once, and saves nothing.
        keep_barriers = model.remat and jax.default_backend() == "cpu"
        self.step_function: Any = jax.jit(
            functools.partial(train_step, model, optimizer),
            out_shardings=(self.shardings, devices.split_along(None)),
            donate_argnums=0,
            compiler_options={"xla_disable_hlo_passes": "cse_barrier_expander"} if keep_barriers else None,
        )

    def batch(self, step: int) -> jax.Array:
        """A function of the seed and the step alone."""
        size, passes = self.config.batch_size, self.config.accumulate
        numbers = (step * size + np.arange(size)).reshape(passes, -1)
        seed, context = self.config.seed, self.context
        return devices.load_rows(numbers, context + 1, lambda own: self.store.sequences(own, context, seed))

    def compile(self) -> jax.stages.Compiled:
        self.step_function = self.step_function.lower(self.state, self.batch(0), np.int32(0), self.seed).compile()
        return self.step_function

    def advance(self, step: int) -> Metrics:
        """Start the update that follows `step` finished ones. Its metrics arrive when it is done."""
        self.state, metrics = self.step_function(self.state, self.batch(step), np.int32(step), self.seed)
        return metrics

    def model(self) -> GPT:
        """The current weights with float32 arithmetic, as `load` would give them."""
        config = replace(self.model_config, dtype="float32", remat=False)
        return assemble(config, self.state.trainable | self.state.frozen)

    def bytes_per_device(self) -> int:
        return sum(array.addressable_shards[0].data.nbytes for array in jax.tree.leaves(self.state))
