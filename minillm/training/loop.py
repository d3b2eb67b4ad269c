"""The steps of a run, with validating and saving between them."""

import math
import threading
import time
from dataclasses import dataclass

import jax
import numpy as np

from minillm.errors import RunError
from minillm.evaluation.spans import NotFinite
from minillm.storage import runs
from minillm.storage.checkpoint import Checkpoint
from minillm.system import devices
from minillm.system.progress import Progress, Reporter, log, quiet
from minillm.training import drafting
from minillm.training.opening import Job
from minillm.training.run import Row
from minillm.training.step import Metrics
from minillm.training.trainer import Trainer


@dataclass
class Loop:
    job: Job
    trainer: Trainer
    progress: Reporter
    rising: bool = False  # validation loss is above its best

    def steps(self, stop: threading.Event) -> float:
        """Train to the end or the pause, and return the tokens per second."""
        config, recipe, run, trainer = self.job.config, self.job.recipe, self.job.run, self.trainer
        eval_every = config.eval_every or min(1000, math.ceil(recipe.steps / 5))
        first, last, first_tokens = run.step, config.pause_at or recipe.steps, trainer.tokens
        began, paused, speed = time.perf_counter(), 0.0, 0.0
        waiting: list[tuple[Row, Metrics]] = []
        for step in range(first + 1, last + 1):
            metrics = trainer.advance(step - 1)
            waiting.append(({"step": step, "learning_rate": recipe.rate(step - 1), "tokens": trainer.tokens}, metrics))
            # Hosts must agree on the step to stop at, which costs a round trip: they ask every tenth.
            stopping = (jax.process_count() == 1 or step % 10 == 0) and devices.on_any_host(stop.is_set())
            validating = step % eval_every == 0 or step == recipe.steps
            decays_next = step == recipe.level_steps < recipe.steps
            saving = step % (config.save_every or eval_every) == 0 or step == last or stopping
            saving = saving or (decays_next and run.held_rows is not None)
            # Metrics are fetched a step late, so that the device never waits for the host.
            while len(waiting) > (0 if validating or saving or decays_next else 1):
                row, now = self.fetch(*waiting.pop(0)), time.perf_counter()
                speed = (row["tokens"] - first_tokens) / (now - began - paused - trainer.compile_seconds)
                run.record(row := row | (self.validate(step) if validating and not waiting else {}))
                detail = f"loss {row['loss']:.3f}, {speed:,.0f} tokens/s"
                self.progress(Progress("Training", int(row["step"]), recipe.steps, detail, row))
                if not waiting:
                    self.save(step, [runs.STEP] * (saving or run.best_step == step) + [runs.BEFORE_DECAY] * decays_next)
                    paused += time.perf_counter() - now
            if stopping:
                break
        if devices.on_any_host(stop.is_set()):
            log.info(f"Interrupted, and saved at step {run.step}. The same command carries on.")
            raise KeyboardInterrupt
        return speed

    def not_finite(self, what: str, step: float) -> RunError:
        saved = self.job.run.step
        kept = f"The checkpoint of step {saved} is untouched" if saved else "Nothing was saved"
        return RunError(f"{what} not finite at step {step}. {kept}. Start a run with a lower --learning-rate.")

    def fetch(self, known: Row, metrics: Metrics) -> Row:
        row = known | {name: float(value) for name, value in jax.device_get(metrics).items()}
        if not all(map(math.isfinite, row.values())):
            raise self.not_finite("The loss is", row["step"])
        return row

    def validation_loss(self) -> float:
        """On a fixed sample of the validation text."""
        job, model = self.job, self.trainer.model()
        every = math.ceil(len(job.val_store) / job.recipe.val_tokens)
        if model.config.drafts_only:
            return drafting.assess(model, job.val_store, job.batches.context, every).loss
        try:
            sample = [scored.logprobs for scored in job.protocol.score(model, job.val_store, quiet, every)]
        except NotFinite:
            return math.nan
        return -float(np.concatenate(sample).mean(dtype=np.float64))

    def validate(self, step: int) -> Row:
        run, loss = self.job.run, self.validation_loss()
        if not math.isfinite(loss):
            raise self.not_finite("The validation loss is", step)
        whose = "the heads' " if self.job.config.drafts_only else ""
        log.info(f"Step {step}: {whose}validation loss {loss:.4f}.")
        if run.best_loss is None or loss < run.best_loss:
            run.best_step, run.best_loss, self.rising = step, loss, False
        elif loss > run.best_loss and not self.rising:
            self.rising = True
            log.warning(
                f"Validation loss has turned upward from {run.best_loss:.4f} at step {run.best_step}, which stays the "
                "best checkpoint. A lasting rise means overfitting: use more text, --dropout or fewer --steps."
            )
        return {"val_loss": loss}

    def save(self, step: int, kinds: list[str]) -> None:
        if not kinds:
            return
        model, moments = jax.tree.map(devices.to_host, (self.trainer.model(), self.trainer.state.optimizer))
        if not all(np.isfinite(x).all() for x in jax.tree.leaves((model, moments))):
            raise self.not_finite("Weights are", step)
        for kind in kinds:
            self.job.run.save(Checkpoint(model, self.job.val_store.tokenizer, step, self.trainer.tokens), moments, kind)
