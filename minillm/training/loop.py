"""A training run from beginning to end: open or resume, step, validate, save, report."""

import contextlib
import hashlib
import math
import signal
import threading
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from minillm import devices
from minillm.checkpoint import Checkpoint
from minillm.errors import RunError, UsageError, require
from minillm.evaluation import Evaluation, Protocol, evaluate, total_nats
from minillm.model.weights import count_parameters, weights_of
from minillm.progress import Progress, Reporter, log, quiet
from minillm.storage import native, sources
from minillm.text.store import TokenStore
from minillm.training.config import TrainConfig, deciding_settings, model_config, resolve
from minillm.training.data import make_tokenizer, open_corpora, training_tokens
from minillm.training.run import Run, read_result
from minillm.training.step import Metrics
from minillm.training.trainer import Trainer

MEMORY_REMEDY = "Raise --accumulate or lower --batch-size or --context; or add --remat, or --shard fsdp."


@dataclass(frozen=True)
class TrainResult:
    run: str  # the folder
    step: int
    best_step: int
    resumed_from: int  # 0 for a new run
    parameters: int
    devices: int
    state_bytes_per_device: int  # weights and optimizer
    tokens_per_second: float  # without compiling, validating and saving; 0 if no step was taken
    validation: Evaluation  # of the model at `step`, on all the validation text


def train(config: TrainConfig, *, progress: Reporter = quiet) -> TrainResult:
    """Train, or resume the run in `config.out`. Ctrl-C and SIGTERM save, then raise KeyboardInterrupt."""
    return _train(resolve(config), progress)


def _train(config: Any, progress: Reporter) -> TrainResult:
    rows = config.batch_size // config.accumulate
    devices.check_divides(rows, f"--batch-size {config.batch_size} / --accumulate {config.accumulate} = {rows} rows")
    (text, val_text), start = open_corpora(config), _initial_model(config)
    settings = deciding_settings(config) | {"data": text.survey.digest, "val_data": val_text.survey.digest}
    settings["init"] = start and _digest(start)
    run = Run(Path(config.out or _default_folder(config, settings)).expanduser(), settings, jax.process_index() == 0)
    with run.claimed(), devices.explain_memory(MEMORY_REMEDY):
        start, moments = run.resume() or (start, {})
        # This also holds the writer back until every process has read the folder.
        agreed = devices.same_on_all_hosts(
            (run.settings, run.step, config.pause_at, config.eval_every, config.save_every)
        )
        require(agreed, "The processes differ in flags, text or step. Give them one command and one shared --out.")
        resumed_from = run.step
        if resumed_from == config.steps and (stored := read_result(run.path)):
            log.info(f"{run.path} has already finished.")
            stored |= dict(run=str(run.path), resumed_from=resumed_from, validation=Evaluation(**stored["validation"]))
            return TrainResult(**stored)
        ahead = (config.pause_at or config.steps) >= resumed_from
        require(ahead, f"{run.path} is already at step {resumed_from}. Raise or drop --pause-at.")

        tokenizer = start.tokenizer if start else make_tokenizer(config.tokenizer, text)
        model = model_config(config, tokenizer.vocab_size, start.model.config if start else None)
        run.settings["dtype"] = run.settings["dtype"] or devices.fastest_dtype(model.width)
        model = replace(model, dtype=run.settings["dtype"])
        store = training_tokens(text, tokenizer, config.context or model.context, progress)
        val_store = TokenStore.cached(val_text, tokenizer, progress)
        parameters = count_parameters(model).total
        log.info(
            f"{f'Resuming from step {resumed_from} in' if resumed_from else 'Training in'} {run.path}: "
            f"{parameters:,} parameters, {len(store):,} tokens of text, "
            f"{model.dtype} on {jax.device_count()} × {jax.local_devices()[0].device_kind}."
        )
        run.rewind()
        with _stop_requests() as stop:
            trainer = Trainer(config, model, store, weights_of(start.model) if start else {}, moments)
            del start, moments
            speed = _Loop(trainer, run, val_store, progress).steps(stop)
        result = TrainResult(
            run=str(run.path),
            step=run.step,
            best_step=run.best_step or run.step,
            resumed_from=resumed_from,
            parameters=parameters,
            devices=jax.device_count(),
            state_bytes_per_device=trainer.bytes_per_device(),
            tokens_per_second=speed,
            validation=evaluate(trainer.model(), val_text, val_store, Protocol.choose(model), progress),
        )
        if run.step == config.steps:
            run.finish(asdict(result))
        return result


def _initial_model(config: Any) -> Checkpoint | None:
    try:
        return sources.read(config.init) if config.init else None
    except UsageError as error:
        if not (config.out and native.saved_steps(Path(config.out).expanduser())):
            raise
        log.warning(f"--init does not open, so {config.out} goes on from its own checkpoint. ({error})")
        return None


def _digest(checkpoint: Checkpoint) -> str:
    digest = hashlib.sha256()
    for array in weights_of(checkpoint.model).values():
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def _default_folder(config: Any, settings: dict[str, Any]) -> Path:
    """The same command finds the same folder, and any other command a new one."""
    data = Path(config.data[0]).resolve().stem if config.data else "pydoc"
    return Path("checkpoints", f"{data}-{hashlib.sha256(repr(settings).encode()).hexdigest()[:6]}")


@contextlib.contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Turn Ctrl-C and SIGTERM into a request, which the loop grants between two steps."""
    stop = threading.Event()
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, lambda *_: stop.set()) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@dataclass
class _Loop:
    trainer: Trainer
    run: Run
    val_store: TokenStore
    progress: Reporter
    rising: bool = False  # validation loss is above its best

    def steps(self, stop: threading.Event) -> float:
        """Train to the end or the pause, and return the tokens per second."""
        config, first = self.trainer.config, self.run.step
        eval_every = config.eval_every or min(1000, math.ceil(config.steps / 5))
        last, tokens = config.pause_at or config.steps, config.batch_size * self.trainer.context
        if first == last:
            return 0.0
        self.trainer.compile()  # before the clock starts
        waiting: tuple[int, Metrics] | None = None
        seconds, clock = 0.0, time.perf_counter()
        for step in range(first + 1, last + 1):
            metrics = self.trainer.advance(step - 1)
            if waiting:  # metrics are fetched a step late, so the device never waits for the host
                self.run.record(row := self.fetch(*waiting))
                speed = (step - 1 - first) * tokens / (seconds + time.perf_counter() - clock)
                detail = f"loss {row['loss']:.3f}, {speed:,.0f} tokens/s"
                self.progress(Progress("Training", step, config.steps, detail))
            waiting = step, metrics
            # Hosts must agree on the step to stop at, which costs a round trip: they ask every tenth.
            stopping = (jax.process_count() == 1 or step % 10 == 0) and devices.on_any_host(stop.is_set())
            validating = step % eval_every == 0 or step == config.steps
            saving = step % (config.save_every or eval_every) == 0 or step == last or stopping
            if validating or saving:
                row, waiting = self.fetch(step, metrics), None
                seconds += time.perf_counter() - clock
                self.run.record(row | (self.validate(step) if validating else {}))
                if saving or self.run.best_step == step:
                    self.save(step, step * tokens)
                clock = time.perf_counter()
            if stopping:
                break
        if devices.on_any_host(stop.is_set()):
            log.info(f"Interrupted, and saved at step {self.run.step}. The same command carries on.")
            raise KeyboardInterrupt
        return (last - first) * tokens / seconds

    def require_finite(self, finite: bool, what: str, step: int) -> None:
        if not finite:
            kept = f"The checkpoint of step {self.run.step} is untouched" if self.run.step else "Nothing was saved"
            raise RunError(f"{what} not finite at step {step}. {kept}. Start a run with a lower --learning-rate.")

    def fetch(self, step: int, metrics: Metrics) -> dict[str, float]:
        row = {name: float(value) for name, value in metrics.items()}
        self.require_finite(all(map(math.isfinite, row.values())), "The loss is", step)
        return {"step": step} | row

    def validate(self, step: int) -> dict[str, float]:
        model, run = self.trainer.model(), self.run
        every = math.ceil(len(self.val_store) / self.trainer.config.val_tokens)
        nats, tokens = total_nats(model, self.val_store, Protocol.choose(model.config), quiet, every=every)
        self.require_finite(math.isfinite(loss := nats / tokens), "The validation loss is", step)
        log.info(f"Step {step}: validation loss {loss:.4f}.")
        if run.best_loss is None or loss < run.best_loss:
            run.best_step, run.best_loss, self.rising = step, loss, False
        elif loss > run.best_loss and not self.rising:
            self.rising = True
            log.warning(
                f"Validation loss has turned upward from {run.best_loss:.4f} at step {run.best_step}, which stays the "
                "best checkpoint. A lasting rise means overfitting: use more text, --dropout or fewer --steps."
            )
        return {"val_loss": loss}

    def save(self, step: int, tokens_trained: int) -> None:
        model, moments = jax.tree.map(devices.to_host, (self.trainer.model(), self.trainer.state.optimizer))
        self.require_finite(all(np.isfinite(x).all() for x in jax.tree.leaves((model, moments))), "Weights are", step)
        self.run.save(Checkpoint(model, self.val_store.tokenizer, step, tokens_trained), moments)
