"""What today's training code computes, from made-up weights and a made-up batch. It touches no run's state."""

import functools
import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from minillm.errors import require
from minillm.model import source
from minillm.model.weights import Params, assemble, named_arrays
from minillm.runs.resuming import Saved
from minillm.storage import behaviour, compatibility
from minillm.storage.behaviour import Figures, first_difference
from minillm.storage.checkpoint import misfit
from minillm.system import devices, hardware
from minillm.training.compiled import CompiledStep, by_name, on_host
from minillm.training.data import Batch, Data, dropout_rng
from minillm.training.plan import Plan

LR = 0.1
PERIOD = 65537  # made-up numbers repeat after so many, and so many of each array are measured


@dataclass
class Probe:
    step_fn: CompiledStep
    data: Data
    compile_step: Callable[[Plan], CompiledStep]
    schedule: Callable[[Plan, int], float]

    @functools.cached_property
    def figures(self) -> Figures:
        """The same for any seed, length of run, device and way of splitting a batch."""
        plan, batches = self.step_fn.plan, replace(self.data.batches, seed=0)
        figures = {}
        for steps in 10, 1000, 100_000:
            longer = replace(plan, steps=steps, learning_rate=1.0)
            rates = np.array([self.schedule(longer, step) for step in range(1, steps + 1, math.ceil(steps / 1000))])
            figures[f"schedule:{steps}"] = float(rates @ (2 + _noise("schedule", rates.shape)))
        drawn = [batches.at(step)[0] for step in (0, 1, 1 + batches.per_epoch // batches.size)]
        figures["batches"] = zlib.crc32(np.array(drawn, "<i8").tobytes())
        return figures | self._one_step(batches.at(0)[1].shape[1])

    def _one_step(self, length: int) -> Figures:
        step_fn, plan = self.step_fn, self.step_fn.plan
        if plan.dtype != "float32":  # whose rounding would hide a change
            model = replace(plan.model, dtype="float32")
            plan = replace(plan, model=model, dtype="float32", batch_size=jax.device_count(), accumulate=0)
            step_fn, length = self.compile_step(plan), min(length, 256)
        if hardware.platform() == "cpu":  # beside the other programs; a GPU's compiler times its kernels
            step_fn.begin_compiling(length, plan.accumulate or 1)
            dropout_rng(plan, 1)  # which is compiled meanwhile

        params, figures = self._made_up_params()
        count = sum(x.size for x in step_fn.shapes.params.values())
        scale = 0.1 / count**0.5  # about a tenth of a clipped gradient
        moments = named_arrays(step_fn.shapes.opt_state)
        moments = {name: x for name, x in moments.items() if x.shape and jnp.issubdtype(x.dtype, jnp.floating)}
        state = step_fn.make_state(
            params | {name: scale * abs(_noise(name, x.shape)) for name, x in moments.items()}, 9
        )

        rows, row = plan.batch_size, np.int32(np.arange(length + 1) ** 2 * 31 // 7 % plan.model.vocab_size)
        tokens = devices.place(np.tile(row, (rows, 1)), devices.split_along(0))
        rng = jax.random.wrap_key_data(
            jax.device_put(np.zeros((rows, 2), np.uint32))
        )  # equal rows, so that their number cancels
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

    def _made_up_params(self) -> tuple[Params, Figures]:
        """A gate or a matrix may begin at zero, and hide what lies behind it. So every parameter gets noise."""
        step_fn, plan, shapes = self.step_fn, self.step_fn.plan, by_name(self.step_fn.shapes)
        noisy = {name for name, role in step_fn.roles.items() if role != "constant"}
        matrices = {name for name in noisy if len(shapes[name].shape) > 1}
        params = on_host(step_fn.random_params([x for x in step_fn.roles if not (plan.init and x in matrices)], 0))
        figures = {} if plan.init else {"initial weights": _total(params, step_fn)}
        for name in noisy:
            noise = _noise(name, shapes[name].shape)
            params[name] = noise / plan.model.width**0.5 if name in matrices else params[name] + noise / 10
        return params, figures

    def difference(self, saved: Saved, params: Params, opt_state: Params) -> str | None:
        """How today's code departs from that of a checkpoint."""
        plan, wanted = self.step_fn.plan, named_arrays(self.step_fn.shapes.opt_state)
        config = replace(plan.model, dtype="float32")
        cause = compatibility.difference(saved.folder, config, params, plan.own.model)
        cause = cause or misfit(opt_state, jax.eval_shape(lambda x: jax.tree.map(devices.numbers_of, x), wanted))
        if not cause and saved.training["behaviour"]:
            cause = first_difference(saved.training["behaviour"], self.figures)
        if not cause and saved.training.get("next_step"):
            cause = self._difference_from_format_3(saved, params | opt_state)
        return cause and compatibility.explained(cause, saved.folder)

    def _difference_from_format_3(self, saved: Saved, arrays: Params) -> str | None:
        """That stored the figures of one more real step, which a copy of its state takes here."""
        step_fn, plan, step = self.step_fn, self.step_fn.plan, saved.step + 1
        state = step_fn.make_state(arrays, saved.step)
        state, metrics = step_fn(state, self.data.batch(step), dropout_rng(plan, step), plan.learning_rate)
        update = sum(np.square(x - arrays[name]).sum(dtype=float) for name, x in on_host(state.params).items()) ** 0.5
        now = {"loss": float(metrics["loss"]), "gradient": float(metrics["gradient_norm"]), "update": update}
        if not plan.init:
            now["initial weights"] = _total(on_host(step_fn.random_params(step_fn.roles, plan.seed)), step_fn)
        exact = plan.dtype == "float32" and hardware.platform() == "cpu"
        tolerances = dict(gradient=1e-3, update=5e-3) if exact else dict(loss=1e-2, gradient=0.1, update=0.1)
        return first_difference(saved.training["next_step"], now, tolerances)

    def require_causal(self) -> None:
        """Changing a text's end must leave every prediction before it as it was."""
        plan = self.step_fn.plan
        if source.is_stock(self.step_fn.model):
            return
        shardings = by_name(self.step_fn.shardings)
        params = {name: devices.place(x, shardings[name]) for name, x in self._made_up_params()[0].items()}
        model, length = assemble(plan.model, params, plan.own.model), min(plan.context, behaviour.LONGEST)
        before = behaviour.predictions(model, length)
        for last in list(map(int, before))[:-1:5]:
            after = behaviour.predictions(model, length, changed_from=last + 1)
            require(
                not any(abs(after[place] - before[place]) > 1e-4 for place in before if int(place) <= last),
                f"{type(model).__name__} is not causal: a later token changes an earlier one's logits. It could copy "
                "the answer, so its loss would mean nothing. Check the mask, and all else that mixes positions.",
            )


def _noise(name: str, shape: tuple[int, ...]) -> np.ndarray:
    """From the legacy generator, whose numbers NumPy never changes."""
    numbers = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(min(PERIOD, math.prod(shape)))
    return np.resize(numbers.astype(np.float32), shape)


def _sample(arrays: Params) -> np.ndarray:
    return np.hstack([[], *(np.float32(arrays[name].ravel()[:PERIOD]) for name in sorted(arrays))])


def _total(params: Params, step_fn: CompiledStep) -> float:
    return float(sum(np.abs(params[name]).sum(dtype=float) for name in step_fn.shapes.params))
