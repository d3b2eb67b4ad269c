"""Everything around the training steps: finding the run folder, logging, validating, saving and handling signals."""

import contextlib
import json
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from minillm.checkpoint import Checkpoint, describe_shape_mismatch
from minillm.core.parameters import Params, named_leaves
from minillm.core.train import Batch, TrainState
from minillm.errors import RunError, require
from minillm.evaluation.parameter_count import count_parameters
from minillm.evaluation.perplexity import Evaluation
from minillm.experiments.model_class import assemble
from minillm.experiments.model_outputs import record_outputs
from minillm.experiments.same_code import ACROSS_VERSIONS, CodeRecord, code_difference, version_changes
from minillm.legacy.resuming import require_same_targets, traced_dtype
from minillm.storage import best, compatibility, runs
from minillm.storage.loading import on_device
from minillm.system import devices, hardware
from minillm.system.progress import Progress, Reporter, log
from minillm.training import find_run
from minillm.training.code_record import hash_schedule, hash_traces, record_code
from minillm.training.compiled_step import CompiledStep, by_name
from minillm.training.dataset import Data, coverage
from minillm.training.objectives import BUILT_IN_METRICS, Drafts, Report
from minillm.training.plan import Plan
from minillm.training.run_folder import RunFolder

OnValidation = Callable[[Checkpoint], Mapping[str, Any] | None]  # returns more metrics, or None


@dataclass(frozen=True)
class TrainResult:
    run: str  # the run folder
    step: int
    best_step: int
    resumed_from: int  # 0 for a new run
    parameters: int
    devices: int
    state_bytes_per_device: int  # weights and optimizer
    tokens_per_second: float  # excluding compilation, validation and saving; 0 if no step was taken
    validation: Evaluation  # the evaluation of the model at `step`, on all the validation text
    steps: int  # the total number of steps in the run
    epochs: float  # epochs of the training text, up to `step`
    tokens: int  # the number of target tokens trained on
    flops: int
    flags: list[str] = field(hash=False)  # flags that reproduce the run, including every automatic choice
    drafts: Drafts | None = field(default=None, hash=False)  # only for a model with look-ahead heads
    source_epochs: dict[str, float] = field(default_factory=dict, hash=False)  # epochs of each --data
    val_exact: float | None = None  # exact match of greedy decoding on the held-out prompt-completion examples
    example: dict[str, str] | None = field(default=None, hash=False)  # a held-out `prompt` and its `completion`


@dataclass
class Run:
    folder: RunFolder
    plan: Plan
    data: Data
    step_fn: CompiledStep
    code: CodeRecord
    on_validation: OnValidation | None
    progress: Reporter
    signals: contextlib.ExitStack  # restores the previous signal handlers

    @classmethod
    @contextlib.contextmanager
    def open(
        cls, plan: Plan, data: Data, step_fn: CompiledStep, on_validation: OnValidation | None, progress: Reporter
    ) -> Iterator["Run"]:
        """Open the run in --out, or else the first stored run with the same settings and code, or else a new run."""

        def has_other_code(path: Path) -> bool:
            return not (saved := find_run.latest(path)) or bool(code_difference(saved.training["program"], code))

        out, code = plan.out, record_code(plan, data, step_fn)
        paths = [Path(out).expanduser()] if out else find_run.default_folders(plan.settings, plan.name)
        if plan.allow_changed_code and not out:
            paths = sorted(paths, key=has_other_code)
        for path in paths:
            with RunFolder(path).claimed() as folder, contextlib.ExitStack() as signals:
                run = cls(folder, plan, data, step_fn, code, on_validation, progress, signals)
                if not (cause := run._resume()):
                    try:
                        yield run
                    finally:
                        step_fn.free()
                    return
            cause = f"{path} holds a run trained with different code: {cause}"
            require(not out, f"{cause} To start a separate run, choose another out (--out).")
            log.warning(f"{cause} This run will use another folder. To choose it, set out (--out).")

    def __post_init__(self) -> None:
        self.earlier_code: list[str] = []  # the code that trained earlier steps, before --allow-changed-code
        self.stored_result: TrainResult | None = None  # set if the run has already finished
        self.step = self.resumed_from = self.saved_step = 0
        self.tokens = self.flops = 0
        self.best = best.Best()
        self.keep, self.chosen = self.plan.keep, self.plan.chosen
        self.is_longer = False  # whether this run extends a shorter stored run
        self.arrays: Params = self.data.init  # the host arrays that initialize the state
        self.row: dict[str, Any] = {}  # the latest step's metrics, until they are written
        self.seconds = self.speed = 0.0  # the time and throughput of the training steps alone
        self.rising = self.stopping = False
        self.stop = threading.Event()

    def _resume(self) -> str | None:
        """Resume from the folder's checkpoint, if there is one. If the code differs, return the reason instead."""
        plan, path = self.plan, self.folder.path
        saved, params, opt_state = find_run.read_latest(path, plan.settings)
        if saved:
            self.step = self.resumed_from = self.saved_step = saved.step
        # This is also a barrier: the writing process waits until every process has read the folder.
        agreed = devices.same_on_all_hosts((plan.settings, self.step, plan.pause_at, plan.eval_every, plan.save_every))
        require(agreed, "The processes differ in flags, data or step. Run the same command with a shared --out.")
        require(plan.last_step >= self.step, f"{path} is already at step {self.step}. Raise or drop --pause-at.")
        if not saved:
            return None
        if not runs.read_result(path):
            require_same_targets(path, saved.header, self.data.batches)
        if cause := self._code_change(saved, params, opt_state):
            return cause

        latest = find_run.latest(path) or saved
        self.arrays, self.tokens = params | opt_state, saved.header["tokens_trained"] or 0
        self.keep = plan.keep or latest.training["keep"]  # so that omitting --keep deletes no checkpoints
        self.chosen = saved.training["chosen"]
        self.is_longer = latest.settings["steps"] < plan.steps
        self.best = best.best_intact(saved.folder, saved.step, announce=not self.is_longer)
        self.seconds = runs.progress_along(path, "seconds").get(self.step, 0.0)
        recorded = runs.progress_along(path, "flops") if (path / runs.METRICS).is_file() else {}
        self.flops = int(recorded.get(self.step, 0)) or self.step * self._flops_of(self.data.batch(1))
        if self.step == plan.steps and (stored := runs.read_result(path)):
            self.stored_result = self._load_result(stored)
        return None

    def _code_change(self, saved: find_run.Saved, params: Params, opt_state: Params) -> str | None:
        """Describe the code change that prevents resuming from `saved`, or return None if the run can resume.

        --allow-changed-code lets an unfinished run resume despite a change. With --init, the flag may be meant for the
        base model, so it applies to a run only if --out names that run.
        """
        plan, step_fn, before = self.plan, self.step_fn, saved.training["program"]
        self.earlier_code = before["earlier"]
        wanted = jax.eval_shape(lambda x: jax.tree.map(devices.unwrap_rng_key, x), by_name(step_fn.shapes))
        if cause := describe_shape_mismatch(params | opt_state, wanted):
            return compatibility.explained(cause, saved.folder)
        now = self.code | {"schedule": hash_schedule(plan, saved.settings["steps"])}
        if dtype := traced_dtype(saved.header):
            now |= hash_traces(plan, step_fn, dtype)
        cause = code_difference(before, now)
        if (changes := version_changes(before, self.code)) and not cause:
            config, tokenizer = replace(plan.model, dtype="float32"), self.data.batches.store.tokenizer
            if not (cause := compatibility.difference(saved.folder, config, params, tokenizer, plan.own.model)):
                log.warning(f"{saved.run} and this command have different versions: {changes}. {ACROSS_VERSIONS}")
        if not cause:
            return None
        if not before["versions"]:
            cause += " (an upgrade of JAX or Flax can also cause this, and that run did not record their versions)"
        cause = compatibility.explained(cause, saved.folder)
        if saved.step == plan.steps:
            return cause
        if not (plan.config.allow_changed_code and (plan.config.out or not plan.config.init)):
            return f"{cause} To resume anyway, add --allow-changed-code{' and --out' * (not plan.config.out)}."
        log.warning(f"{saved.run} is resuming with different code: {cause}")
        self.earlier_code = [*self.earlier_code, f"{before.get('step')} up to step {saved.step}"]
        return None

    def _load_result(self, stored: dict[str, Any]) -> TrainResult:
        path = self.folder.path
        log.info(f"{path} has already finished.")
        if unrecorded := self.step_fn.objective.own_metrics.difference(*runs.read_metrics(path)[-1:]):
            log.warning(f"It did not record {', '.join(sorted(unrecorded))}. To train again, change out (--out).")
        if self.plan.tensorboard:
            self.folder.write_events()
        stored["validation"] = Evaluation.from_json(stored["validation"])
        stored["drafts"] = Drafts(**stored["drafts"]) if stored.get("drafts") else None
        return TrainResult(**stored | self._status())

    def restore(self) -> TrainState:
        """Return the initial or resumed state, on the devices. The run starts writing to its folder here."""
        plan, data = self.plan, self.data
        self._compile()  # first, so that a step that does not fit in memory fails before anything is written
        self.folder.begin(self.step, plan.settings, self.chosen, self.is_longer, plan.tensorboard)
        state = self.step_fn.make_state(self.arrays, self.step)
        self.arrays.clear()
        data.init.clear()
        log.info(
            f"{f'Resuming from step {self.step} in' if self.step else 'Training in'} {self.folder.path}: "
            f"{count_parameters(self.step_fn.model).total:,} parameters, {plan.model.dtype} on {hardware.describe()}. "
            f"{plan.steps:,} steps = {coverage(data.epochs(plan.steps))} of {len(data.batches.store):,} tokens."
        )
        self._save_before_stopping()
        self.began, self.mark = (self.tokens, self.seconds), self._clock()
        return state

    def _compile(self) -> None:
        length = self.data.batch(self.step + 1).loss_weights.shape[1]
        self.step_fn.begin_compiling(length, self.step_fn.counts(length)[0])
        self.step_fn.flops(length)
        self.step_fn.compile(length)

    def _save_before_stopping(self) -> None:
        """Make Ctrl-C and SIGTERM only set a flag, which the training loop checks between steps."""
        if self.step < self.plan.last_step and threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM:
                previous = signal.signal(number, lambda *_: self.stop.set())
                self.signals.callback(signal.signal, number, previous)

    def _clock(self) -> float:
        return time.perf_counter() - self.step_fn.compile_seconds

    def _flops_of(self, batch: Batch) -> int:
        return batch.loss_weights.size * self.step_fn.flops(batch.loss_weights.shape[1])

    def log(self, batch: Batch, metrics: dict[str, Any]) -> None:
        """Log a step. Its metrics are fetched one step later, so that the device never waits for the host."""
        self._write_row()
        self.step = step = metrics["step"]
        self.tokens += int(batch.loss_weights.sum())
        self.flops += self._flops_of(batch)
        self.row = {"step": step, "tokens": self.tokens, "flops": self.flops} | metrics
        if jax.process_count() == 1 or step % 10 == 0:  # hosts must agree, which costs a round trip
            self.stopping = devices.on_any_host(self.stop.is_set())
        if self.plan.validates_at(step):
            self._fetch()

    def _fetch(self) -> None:
        self.row = {name: float(x) if isinstance(x, jax.Array) else x for name, x in self.row.items()}
        for name in "loss", *self.row:
            self._require_finite(self.row[name], f"The {name} is")
        self.seconds += self._clock() - self.mark
        self.mark = self._clock()

    def _write_row(self, measured: Mapping[str, Any] = {}) -> None:
        if self.row:
            self._fetch()
            row, self.row = {**self.row, **measured}, {}
            self.speed = (row["tokens"] - self.began[0]) / max(1e-9, self.seconds - self.began[1])
            self.folder.record(row, self.seconds)
            detail = f"loss {row['loss']:.3f}, {self.speed:,.0f} tokens/s"
            self.progress(Progress("Training", row["step"], self.plan.steps, detail, row))

    def _require_finite(self, value: float, what: str) -> None:
        if not math.isfinite(value):
            kept = f"The checkpoint of step {self.saved_step} is untouched" if self.saved_step else "Nothing was saved"
            raise RunError(f"{what} not finite at step {self.step}. {kept}. Start a run with a lower --learning-rate.")

    def validate(self, state: TrainState) -> None:
        validation = self.step_fn.objective.validate(state, self.data)
        self._require_finite(loss := validation.loss, "The validation loss is")
        measured = {"val_loss": loss} | self.step_fn.objective.exact_matches(state, self.data)
        exact = measured.get("val_exact")
        right = "" if exact is None else f", exact match {exact:.1%}"
        log.info(f"Step {self.step}: {self.step_fn.objective.measures} {loss:.4f}{right}.")
        now, was_rising = best.Best(self.step, loss, exact if self.data.by_exact_match else None), self.rising
        self.best = min(self.best, now, key=lambda candidate: candidate.rank)
        # When exact match ranks the checkpoints, a rising loss is normal: the model becomes confident in its errors.
        self.rising = (
            self.best != now and now.exact is None and (was_rising or loss > (self.best.loss or 0) + validation.noise)
        )
        if self.rising and not was_rising:
            log.warning(
                f"Validation loss has risen from {self.best.loss:.4f} at step {self.best.step}, which remains "
                "the best checkpoint. A lasting rise means overfitting: use more text, --dropout or fewer --steps."
            )
        if self.on_validation:
            measured |= self._user_metrics(self.on_validation(on_device(self._checkpoint(state))))
        self.mark = self._clock()
        self._write_row(measured)

    def _user_metrics(self, returned: Any) -> dict[str, Any]:
        """Convert the metrics from `on_validation` to JSON values. NaN and infinity become null."""
        require(isinstance(returned, Mapping | None), "on_validation must return a dictionary or None.")
        for name in returned or ():
            is_free = isinstance(name, str) and name not in self.row and not BUILT_IN_METRICS.fullmatch(name)
            require(is_free, f"The metric {name!r} needs another name: it must be a string, and not a built-in metric.")
        text = json.dumps(dict(returned or {}), default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x))
        return json.loads(text, parse_constant=lambda _: None)

    def _checkpoint(self, state: TrainState) -> Checkpoint:
        """Return a checkpoint with copies of the weights, because the next step reuses the state's buffers."""
        params = {name: x.copy() for name, x in devices.to_host_arrays(state.params | state.frozen).items()}
        model, tokenizer = assemble(self.plan.model, params, self.plan.own.model), self.data.batches.store.tokenizer
        return Checkpoint(model, tokenizer, self.step, self.tokens, None, self.data.split.seen)

    def _checkpoints_due(self) -> list[str]:
        plan, step = self.plan, self.step
        regular = step % (plan.save_every or plan.validation_interval) == 0
        due = [runs.STEP] if regular or self.stopping or step in (plan.last_step, self.best.step) else []
        return due + [runs.BEFORE_DECAY] * (step == find_run.steps_before_decay(plan.settings) < plan.steps)

    def should_save(self) -> bool:
        return bool(self._checkpoints_due())

    def save(self, state: TrainState) -> None:
        self._write_row()
        plan, arrays = self.plan, devices.to_host_arrays(by_name(state))
        self._require_finite(0 if all(np.isfinite(x).all() for x in arrays.values()) else math.nan, "Weights are")
        model = assemble(plan.model, arrays, plan.own.model)
        tokenizer = self.data.batches.store.tokenizer
        checkpoint = Checkpoint(model, tokenizer, self.step, self.tokens, None, self.data.split.seen)
        predictions = record_outputs(self.step_fn.objective.trained_model(state), tokenizer)
        opt_state = {name: arrays[name] for name in named_leaves(state.opt_state)}
        training = {
            "settings": plan.identifying,
            "chosen": self.chosen,
            "tail": self.data.split.tail,
            "first_format": self.data.first_format,
            "order": self.data.batches.seed,
            "keep": self.keep,
            "best_step": self.best.step,
            "best_loss": self.best.loss,
            "best_exact": self.best.exact,
            "program": self.code | {"earlier": self.earlier_code},
        }
        for kind in self._checkpoints_due():
            self.folder.save(kind, checkpoint, predictions, opt_state, training)
        self.saved_step, self.mark = self.step, self._clock()

    def stop_if_asked(self) -> None:
        if self.step == self.plan.last_step:  # nothing is left to save, so from here on Ctrl-C acts at once
            self.signals.close()
            self.stopping = devices.on_any_host(self.stop.is_set())
        if self.stopping:
            log.info(f"Interrupted, and saved at step {self.step}. Run the same command to resume.")
            raise KeyboardInterrupt

    def _status(self) -> dict[str, Any]:
        path, best_step = self.folder.path, self.best.step or self.step
        if self.folder.writer and runs.earlier_runs(path):
            best_step = runs.read_header(best.best_checkpoint(path, weights=False))["step"]
        pair = next(self.data.split.val.documents()) if self.data.val_store.has_pairs else None
        return dict(
            example=pair and {"prompt": pair.prompt, "completion": "".join(pair.blocks)},
            run=str(path),
            step=self.step,
            steps=self.plan.steps,
            best_step=best_step,
            resumed_from=self.resumed_from,
            epochs=self.data.epochs(self.step),
            source_epochs=self.data.batches.epochs_of_sources(self.step),
            tokens=self.tokens,
            flops=self.flops,
            flags=self.plan.flags,
        )

    def finish(self, report: Report) -> TrainResult:
        result = TrainResult(
            **self._status(),
            parameters=count_parameters(self.step_fn.model).total,
            devices=hardware.device_count(),
            state_bytes_per_device=self.step_fn.state_bytes,
            tokens_per_second=self.speed,
            validation=report[0],
            drafts=report[1],
            val_exact=report[2],
        )
        if self.step == self.plan.steps:
            self.folder.finish(asdict(result) | {"example": None})  # never store the run's data
        return result
