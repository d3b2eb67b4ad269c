"""`--minutes`: the settings that make the most of a time, on this machine and with this much text.

The constants come from `benchmarks/sweep.py`. Past its range, size follows Chinchilla (Hoffmann et al., 2022):
parameters and tokens each grow as the square root of compute.
"""

import math
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from minillm import devices, hardware, runs
from minillm.errors import require
from minillm.model.config import ModelConfig
from minillm.progress import log
from minillm.text.corpus import Corpus
from minillm.training.config import TrainConfig, as_flags, vocab_size
from minillm.training.presets import COMMON, fill, resolve
from minillm.training.trainer import Trainer

EFFICIENCY = 0.5  # of a step, beside a bare matrix product
MOST_EPOCHS, MOST_EPOCHS_TUNING = 12, 3  # past these, more steps only memorise
WIDTHS = (64, 96, 128, 192, 256, 384, 512, 768, 1024, 1280, 1536, 2048, 3072, 4096)


def work_of_a_step(model: ModelConfig, batch_size: int) -> float:
    """FLOPs, weighted by a profile: the blocks' take twice as long as the output's, and an update as 700 tokens."""
    blocks = model.layers * model.width * (12 * model.width + 2 * model.context)
    return 6 * (2 * blocks + model.vocab_size * model.width) * (batch_size * model.context + 700)


def rule(flops: float, characters: int, given: TrainConfig) -> dict[str, object]:
    """A new model for this much arithmetic and text. What follows from a given setting follows from the user's value."""
    flops = min(flops, 4e7 * characters * max(1, characters / 1e6))  # about what the text can take
    vocabulary = 2 ** round(math.log2(min(32768, max(512, min(4096 * (flops / 1e13) ** 0.4, 2 * characters**0.5)))))
    parameters = 4e5 * (flops / 1e13) ** 0.5  # in the blocks
    width = given.width or min(WIDTHS, key=lambda width: abs(math.log(12 * _depth(width) * width**2 / parameters)))
    layers = given.layers or _depth(width)
    vocabulary = vocab_size(given.tokenizer) if given.tokenizer else vocabulary
    tokens = flops / (6 * (12 * layers * width**2 + vocabulary * width))
    context = given.context or min(1024, max(64, 2 ** round(math.log2(128 * (flops / 1e13) ** 0.2))))
    batch_tokens = 2048 * (tokens / 2e6) ** 0.5
    epochs = 3.5 * tokens / characters
    return {
        "tokenizer": f"bpe:{vocabulary}",
        "layers": layers,
        "width": width,
        "context": context,
        "batch_size": max(4, 2 ** round(math.log2(batch_tokens / context))),
        "learning_rate": float(f"{0.007 * (128 / width) ** 0.5 * min(1, (2e6 / tokens) ** 0.1):.2g}"),
        "dropout": 0.1 if epochs > 4 else 0.0,
    }


def _depth(width: int) -> int:
    return max(2, width // 64)


@dataclass
class Clock:
    """A program's time counts from `train`. The command's counts from the start of its process."""

    minutes: float | None
    began: float = field(default_factory=lambda: Clock.process_began or time.monotonic())
    process_began = 0.0

    def left(self) -> float:
        return devices.from_first_host(60 * (self.minutes or 0) - (time.monotonic() - self.began))


def _flops_per_second() -> float:
    size, dtype = 4096 if hardware.platform() != "cpu" else 512, hardware.fastest_dtype(128)
    product, seconds = jax.jit(lambda x: x @ x), []
    matrix = jnp.ones((size, size), dtype)
    for _ in range(20):
        began = time.perf_counter()
        product(matrix).block_until_ready()
        seconds.append(time.perf_counter() - began)
    count = jax.process_count() if hardware.platform() == "cpu" else jax.device_count()  # one product fills a CPU
    return devices.from_first_host(EFFICIENCY * count * 2 * size**3 / min(seconds))


def with_hold_out(request: TrainConfig) -> TrainConfig:
    """No more text is held out than can be scored in a small part of the time."""
    characters = int((request.minutes or 0) * (2_000 if request.init else 40_000))
    return request if request.val_data else fill(request, {"hold_out": min(characters, 10**6)})


def choose(request: TrainConfig, text: Corpus, base: ModelConfig | None, clock: Clock) -> TrainConfig:
    """All but the steps, which are counted once real ones have been timed."""
    flops = _flops_per_second() * max(3, clock.left() - 15)
    if base:  # at least a hundred steps, of at least 256 tokens
        tokens = flops / (6 * (12 * base.layers * base.width**2 + base.vocab_size * base.width)) / 100
        context = request.context or min(base.context, 1024, max(64, 2 ** int(math.log2(max(1, tokens) / 4))))
        chosen: dict[str, object] = {"context": context, "batch_size": 4 if base.width >= 512 else 16}
        chosen["learning_rate"] = float(f"{min(1e-3, 1e-4 * (768 / base.width) ** 1.5):.1g}")
        chosen |= {"val_tokens": 2**9 if base.width >= 512 and flops < 1e15 else 2**12}
    elif request.preset:
        chosen = {}
    else:
        chosen = COMMON.given() | rule(flops, text.survey.characters, request)
        chosen |= _fitting_heads(int(str(chosen["width"])), request)
        if not text.survey.pairs and not request.context:
            chosen["context"] = max(1, min(int(str(chosen["context"])), text.survey.characters // 64))
    config = replace(resolve(fill(request, chosen)), steps=request.steps)
    if not request.batch_size:
        unit = jax.device_count() * config.accumulate
        config = replace(config, batch_size=math.ceil((config.batch_size or 1) / unit) * unit)
    return config


def _fitting_heads(width: int, request: TrainConfig) -> dict[str, object]:
    """Heads of about 64, or of 32 in a narrow model, that agree with what the user gave."""
    if request.heads:
        return {} if request.width else {"width": math.ceil(width / (2 * request.heads)) * 2 * request.heads}
    group, wanted = request.kv_heads or 1, max(2, width // 64)
    fitting = [n for n in range(group, width + 1, group) if width % (2 * n) == 0] or [group]
    return {"heads": min(fitting, key=lambda n: abs(n - wanted))}


def steps_that_fit(config: TrainConfig, trainer: Trainer, val_tokens: int, clock: Clock) -> int:
    """Time real steps, on a state that is then thrown away, and leave room for validating and saving."""
    float(trainer.advance(0)["loss"])  # it compiles
    began, compiling, tokens, steps = time.perf_counter(), trainer.compile_seconds, trainer.tokens, 0
    while steps < 2 or devices.from_first_host(time.perf_counter() - began) < min(10, 1 + (config.minutes or 0) / 2):
        float(trainer.advance(steps := steps + 1)["loss"])
    each = devices.from_first_host((time.perf_counter() - began - trainer.compile_seconds + compiling) / steps)
    # Scoring takes a third of training's arithmetic, and reads each token twice.
    scored = val_tokens + 5 * min(val_tokens, trainer.recipe.val_tokens)
    per_token = each * steps / (trainer.tokens - tokens)
    other = 0.5 * scored * per_token + 0.5 * compiling + 6 * trainer.plan.bytes_per_device() / 3e8 + 1
    fitting = int((clock.left() - other) / each)
    if fitting < 10:
        log.warning(f"--minutes {config.minutes:g} is too short for this model and text, so the run will take longer.")
    epochs = MOST_EPOCHS_TUNING if config.init else MOST_EPOCHS
    if (enough := max(10, epochs * trainer.batches.per_epoch // trainer.batches.size)) < fitting:
        log.info(f"This run ends early: it would overfit after reading the text {epochs} times. More text would help.")
    return max(min(max(10, fitting), enough), config.pause_at or 0)


def record(request: TrainConfig, config: TrainConfig) -> dict[str, Any] | None:
    """For run.json, so that the same command resumes without measuring."""
    if not request.minutes:
        return None
    chosen = {name: value for name, value in config.given().items() if getattr(request, name) is None}
    log.info(f"--minutes {request.minutes:g} chose: {' '.join(as_flags(chosen))}")
    return {"minutes": request.minutes, "chosen": chosen}


def recall(request: TrainConfig, run: Path) -> TrainConfig:
    stored = runs.read_marker(run).get("budget", {})
    remedy = "Repeat its command, carry it on with its flags and more --steps, or choose another --out."
    before = f"--minutes {stored['minutes']:g}" if stored else "no --minutes"
    require(stored.get("minutes") == request.minutes, f"{run} holds a run that had {before}. {remedy}")
    return fill(request, stored["chosen"])
