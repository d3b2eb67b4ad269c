"""The steps of a run, with validating and saving between them."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

import jax
import numpy as np

from minillm.errors import RunError
from minillm.evaluation.perplexity import SlidingWindow
from minillm.evaluation.spans import NotFinite
from minillm.training.objectives import assess
from minillm.model.weights import assemble, named_arrays
from minillm.storage import runs
from minillm.storage.checkpoint import Checkpoint
from minillm.system import devices
from minillm.system.progress import Progress, Reporter, log, quiet
from minillm.text.corpus import Corpus
from minillm.text.store import TokenStore
from minillm.training import probe as checks
from minillm.training.optimizer import learning_rate, steps_before_decay
from minillm.runs.folder import Figures, Run
from minillm.training.step import Metrics
from minillm.training.compiled import Trainer


@dataclass
class Validation:
    text: Corpus
    store: TokenStore
    protocol: SlidingWindow
    rising: bool = False  # the loss is above its best

    def loss(self, trainer: Trainer) -> float:
        """On a fixed sample of the text."""
        model, every = trainer.model(), math.ceil(len(self.store) / trainer.config.val_tokens)
        if drafts := assess(model, self.store, trainer.batches.context, every):
            return drafts.loss
        try:
            sample = [scored.logprobs for scored in self.protocol.score(model, self.store, quiet, every)]
        except NotFinite:
            return math.nan
        return -float(np.concatenate(sample).mean(dtype=np.float64))


def take_steps(run: Run, trainer: Trainer, validation: Validation, progress: Reporter, stop: threading.Event) -> float:
    """Train to the end or the pause, and return the tokens per second."""
    config, first_tokens, first_compiling = trainer.config, trainer.tokens, trainer.compile_seconds
    eval_every, last = config.eval_every or min(1000, math.ceil(config.steps / 5)), config.pause_at or config.steps
    last_level = steps_before_decay(config.steps, config.decay)
    if 0 < run.step == last_level < config.steps and run.lacks_before_decay:
        _save(run, trainer, run.step, [runs.BEFORE_DECAY])  # a kill came between this and the other checkpoint
    began, paused, speed = time.perf_counter(), 0.0, 0.0
    flops = runs.progress_along(run.path, "flops").get(run.step) if run.step else 0
    seconds = runs.progress_along(run.path, "seconds").get(run.step, 0.0)
    waiting: list[tuple[Figures, Metrics]] = []
    for step in range(run.step + 1, last + 1):
        metrics = trainer.advance(step - 1)
        flops = step * trainer.last_flops if flops is None else flops + trainer.last_flops  # older runs stored none
        known = {
            "step": step,
            "learning_rate": learning_rate(config, step - 1),
            "tokens": trainer.tokens,
            "flops": flops,
        }
        waiting.append((known, metrics))
        # Hosts must agree on the step to stop at, which costs a round trip: they ask every tenth.
        stopping = (jax.process_count() == 1 or step % 10 == 0) and devices.on_any_host(stop.is_set())
        validating = step % eval_every == 0 or step == config.steps
        decays_next = step == last_level < config.steps
        saving = step % (config.save_every or eval_every) == 0 or step == last or stopping
        saving = saving or (decays_next and run.held_rows is not None)
        # Metrics are fetched a step late, so that the device never waits for the host.
        while len(waiting) > (0 if validating or saving or decays_next else 1):
            row, now, compiling = _fetch(run, *waiting.pop(0)), time.perf_counter(), trainer.compile_seconds
            stepping = now - began - paused - trainer.compile_seconds + first_compiling
            speed = (row["tokens"] - first_tokens) / stepping
            if validating and not waiting:
                row["val_loss"] = _validate(run, trainer, validation, step)
            run.record(row, seconds + stepping)
            progress(
                Progress(
                    "Training", int(row["step"]), config.steps, f"loss {row['loss']:.3f}, {speed:,.0f} tokens/s", row
                )
            )
            if not waiting:
                _save(
                    run,
                    trainer,
                    step,
                    [runs.STEP] * (saving or run.best_step == step) + [runs.BEFORE_DECAY] * decays_next,
                )
                paused += time.perf_counter() - now - trainer.compile_seconds + compiling
        if stopping:
            break
    if devices.on_any_host(stop.is_set()):
        log.info(f"Interrupted, and saved at step {run.step}. The same command carries on.")
        raise KeyboardInterrupt
    return speed


def _not_finite(run: Run, what: str, step: float) -> RunError:
    kept = f"The checkpoint of step {run.step} is untouched" if run.step else "Nothing was saved"
    return RunError(f"{what} not finite at step {step}. {kept}. Start a run with a lower --learning-rate.")


def _fetch(run: Run, known: Figures, metrics: Metrics) -> Figures:
    row = known | {name: float(value) for name, value in jax.device_get(metrics).items()}
    for name in "loss", *row:
        if not math.isfinite(row[name]):
            raise _not_finite(run, f"The {name} is", row["step"])
    return row


def _validate(run: Run, trainer: Trainer, validation: Validation, step: int) -> float:
    if not math.isfinite(loss := validation.loss(trainer)):
        raise _not_finite(run, "The validation loss is", step)
    whose = "the heads' " if trainer.config.drafts_only else ""
    log.info(f"Step {step}: {whose}validation loss {loss:.4f}.")
    if run.best_loss is None or loss < run.best_loss:
        run.best_step, run.best_loss, validation.rising = step, loss, False
    elif loss > run.best_loss and not validation.rising:
        validation.rising = True
        log.warning(
            f"Validation loss has turned upward from {run.best_loss:.4f} at step {run.best_step}, which stays the "
            "best checkpoint. A lasting rise means overfitting: use more text, --dropout or fewer --steps."
        )
    return loss


def _save(run: Run, trainer: Trainer, step: int, kinds: list[str]) -> None:
    if not kinds:
        return
    arrays, abstract = trainer.snapshot(), trainer.abstract
    if not all(np.isfinite(x).all() for x in arrays.values()):
        raise _not_finite(run, "Weights are", step)
    run.behaviour |= checks.next_step(trainer, step, arrays)
    model = assemble(abstract.config, arrays, type(abstract))
    moments = {name: arrays[name] for name in named_arrays(trainer.shapes.optimizer)}
    for kind in kinds:
        run.save(Checkpoint(model, trainer.batches.store.tokenizer, step, trainer.tokens), moments, kind)


@contextlib.contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """Ctrl-C and SIGTERM as a request, which the loop grants between two steps."""
    stop = threading.Event()
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, lambda *_: stop.set()) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
