"""Training with a time budget (--minutes): choosing hyperparameters for the time, the hardware and the data size."""

import math
import time
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from minillm.core.train import dropout_rng
from minillm.experiments.model_outputs import record_outputs
from minillm.model import ModelConfig
from minillm.system import devices, hardware
from minillm.system.progress import log
from minillm.tokenization.tokenizer import Tokenizer
from minillm.training.code_record import check_model
from minillm.training.compiled_step import CompiledStep
from minillm.training.config import TrainConfig, vocab_size
from minillm.training.data_defaults import DataKind, regularization
from minillm.training.dataset import LONGEST_SAMPLE, Data
from minillm.training.presets import DRAFTING, FAST_EMBEDDING, TUNING_EPOCHS

EFFICIENCY = 0.6  # the work that training does per second, as a fraction of the FLOP/s of a bare matmul
MAX_EPOCHS = 20  # beyond this, more steps only overfit
# A model may learn the rule behind short prompt-completion examples long after it has memorized them (grokking).
PAIR_EPOCHS, GROKKING_STEPS = 200, 2000  # train for at most these epochs or these steps, whichever is longer
# The candidate (layers, width) for such examples, and the number of steps that a shape must get to be chosen.
PAIR_SHAPES, PAIR_STEPS = [(3, 64), (4, 96), (4, 128), (6, 192), (6, 256)], 8000
WIDTHS = (64, 96, 128, 192, 256, 384, 512, 768, 1024, 1280, 1536, 2048, 3072, 4096)
SHAPES = [(1, 64), *((max(2, width // 64), width) for width in WIDTHS)]  # layers and width
COMMAND_BEGAN: ContextVar[float] = ContextVar("began")


def step_cost(layers: int, width: int, vocabulary: int, context: int, batch_size: int) -> float:
    """Estimate the cost of a step, in FLOPs that are weighted by profiled time.

    A FLOP in the blocks takes twice as long as one in the LM head, and the optimizer update costs as much as 700
    tokens.
    """
    blocks = layers * width * (12 * width + 2 * context)
    return 6 * (2 * blocks + vocabulary * width) * (batch_size * context + 700)


def rule(work: float, characters: int, given: TrainConfig, vocabulary: int | None = None) -> dict[str, Any]:
    """Choose a new model's hyperparameters for this much compute and text.

    If the user gives a setting, the settings that depend on it are derived from the user's value. The constants are the
    best values that `benchmarks/sweep.py` found at a scale of 1. docs/training.md gives the sources of the exponents.
    """
    scale = _scale(work, characters)
    layers, width = _shape(scale, given, SHAPES)
    vocabulary = vocabulary or _power_of_two(min(4900 * scale**0.25, 4.5 * characters**0.5), 512, 32768)
    context = given.context or _power_of_two(min(64 * scale**0.25, characters / 1000), 64, 1024)
    batch_size = given.batch_size or _power_of_two(2300 * scale**0.33 / context, 8, 4096)
    tokens = 4e12 * scale / step_cost(layers, width, vocabulary, context, batch_size) * batch_size * context
    return {
        "tokenizer": f"bpe:{vocabulary}",
        "layers": layers,
        **_fitting_heads(width, given, size=64),
        "context": max(1, min(context, characters // 64)),
        "batch_size": batch_size,
        "learning_rate": float(f"{min(0.015 * scale**-0.125, 0.02 * (64 / width) ** 0.5):.2g}"),
        **_regularization_for_text((3 if vocabulary > 257 else 1) * tokens / characters, given),
    }


def _regularization_for_text(epochs: float, given: TrainConfig) -> dict[str, Any]:
    """Return the regularization for this number of epochs. More epochs need more, to prevent overfitting."""
    if epochs > 9:
        return {"weight_decay": 1.0, "dropout": 0.15}
    settings = {"weight_decay": round(min(1.5, max(0.1, epochs / 4)), 1), "dropout": 0.0}
    return settings | FAST_EMBEDDING if given.untied is not False and given.positions in (None, "rope") else settings


def rule_for_pairs(work: float, kind: DataKind, given: TrainConfig) -> dict[str, Any]:
    """Scale the seq2seq preset to the largest model that can still train for enough steps."""
    batch_size = given.batch_size or _power_of_two(kind.stats.count / 32, 64, 64 if work < 1e15 else 512)

    def steps(layers: int, width: int) -> float:
        length = round(kind.length) + 2
        return work / step_cost(given.layers or layers, given.width or width, 400, length, batch_size)

    layers, width = [PAIR_SHAPES[0], *(shape for shape in PAIR_SHAPES if steps(*shape) >= PAIR_STEPS)][-1]
    epochs = given.epochs or (given.steps or steps(layers, width)) * batch_size / kind.stats.count
    return {
        "layers": given.layers or layers,
        **_fitting_heads(width, given, size=16),
        "batch_size": batch_size,
        "learning_rate": float(f"{0.01 * (64 / (given.width or width)) ** 0.5:.2g}"),
        **regularization(epochs),
    }


def rule_for_lines(work: float, kind: DataKind, given: TrainConfig) -> dict[str, Any]:
    """Choose hyperparameters for short examples, such as the strings of a formal language.

    Such data has a small vocabulary and exact rules, so it suits many small heads and many steps with small batches.
    """
    scale = _scale(work, kind.stats.characters) / 4
    layers, width = _shape(scale, given, SHAPES[1:])
    length = min(kind.length + 1, LONGEST_SAMPLE)
    batch_size = given.batch_size or _power_of_two(1400 * max(1, scale) ** 0.33 / length, 8, 4096)
    epochs = work / step_cost(layers, width, 257, round(length), batch_size) * batch_size / kind.stats.count
    return {
        "layers": layers,
        **_fitting_heads(width, given, size=16),
        "batch_size": batch_size,
        "learning_rate": float(f"{0.005 * (64 / width) ** 0.5:.2g}"),
        "weight_decay": round(min(1.0, max(0.1, epochs / 8)), 1),
        "dropout": 0.15 if epochs > 6 else 0.0,
    }


def _scale(work: float, characters: int) -> float:
    return min(work, 200 * max(characters, 30_000) ** 2) / 4e12  # a short text cannot use more compute


def _shape(scale: float, given: TrainConfig, shapes: list[tuple[int, int]]) -> tuple[int, int]:
    layers, width = min(shapes, key=lambda shape: abs(math.log(12 * shape[0] * shape[1] ** 2 / (1e5 * scale**0.5))))
    return given.layers or layers, given.width or width


def _power_of_two(value: float, low: int, high: int) -> int:
    return 2 ** int(math.log2(min(high, max(low, value))))


def deadline(config: TrainConfig) -> float:
    """Return the time at which the budget ends.

    From Python, the budget starts at the call to `train`. On the command line, it starts before the imports.
    """
    return COMMAND_BEGAN.get(time.monotonic()) + 60 * (config.minutes or 0)


def _seconds_left(deadline: float) -> float:
    return devices.from_first_host(deadline - time.monotonic())


def _work_per_second(dtype: str) -> float:
    size = 4096 if hardware.platform() != "cpu" else 512
    matmul, seconds = jax.jit(lambda x: jnp.matmul(x, x, precision="highest" if dtype == "float32" else None)), []
    matrix = jnp.ones((size, size), dtype)
    for _ in range(20):
        began = time.perf_counter()
        matmul(matrix).block_until_ready()
        seconds.append(time.perf_counter() - began)
    count = jax.process_count() if hardware.platform() == "cpu" else jax.device_count()  # one matmul uses all cores
    return devices.from_first_host(EFFICIENCY * count * 2 * size**3 / min(seconds))


def hold_out(request: TrainConfig) -> int | None:
    """Return the number of characters to hold out: few enough to score in a small part of the time budget."""
    characters = int((request.minutes or 0) * (2_000 if request.init else 40_000))
    return None if request.val_data else request.hold_out or min(characters, 10**6)


def choose(
    request: TrainConfig, kind: DataKind, base: ModelConfig | None, tokenizer: Tokenizer | None, deadline: float
) -> dict[str, Any]:
    """Choose the hyperparameters, except the number of steps. `steps_that_fit` sets that by timing real steps."""
    work = _work_per_second(request.dtype or hardware.fastest_dtype(128)) * max(3, _seconds_left(deadline) - 15)
    if base and request.drafts_only:
        chosen: dict[str, Any] = {"batch_size": DRAFTING.batch_size}
    elif base:  # at least a hundred steps, of at least 256 tokens
        tokens = work / (6 * (24 * base.layers * base.width**2 + base.vocab_size * base.width)) / 100
        context = request.context or min(base.context, _power_of_two(tokens / 4, 64, 1024))
        chosen = {"context": context, "batch_size": 4 if base.width >= 512 else 16}
        chosen["learning_rate"] = float(f"{min(1e-3, 1e-4 * (768 / base.width) ** 1.5):.1g}")
        chosen |= {"val_tokens": 2**9 if base.width >= 512 and work < 1e15 else 2**12}
    elif request.preset:
        chosen = {}
    elif kind.has_short_pairs:
        chosen = rule_for_pairs(work, kind, request)
    elif kind.is_short or kind.has_whole_lines:
        chosen = rule_for_lines(work, kind, request)
    else:
        chosen = rule(
            work, kind.stats.characters, request, tokenizer.vocab_size if tokenizer else vocab_size(request.tokenizer)
        )
    if kind.stats.has_loss_mask or kind.has_whole_lines:  # the context will fit the longest example
        chosen.pop("context", None)
    if base and kind.has_whole_lines:  # a batch of lines needs more sequences, which `data_defaults` chooses
        del chosen["batch_size"]
    return chosen


def _fitting_heads(width: int, request: TrainConfig, size: int) -> dict[str, int]:
    """Return a width and a head count that fit the user's settings, aiming at two or more heads of this size."""
    group = request.heads or request.kv_heads or 1  # RoPE needs each head's size to be even
    width = request.width or math.ceil(width / (2 * group)) * 2 * group
    fitting = [n for n in range(group, width + 1, group) if width % (2 * n) == 0] or [group]
    return {"width": width, "heads": min(fitting, key=lambda n: abs(n - max(2, width // size)))}


def steps_that_fit(step_fn: CompiledStep, data: Data, deadline: float) -> int:
    """Return the number of steps that fit in the time budget, leaving time to validate and save.

    This times real steps and a real validation, on a state that is then discarded.
    """
    plan, minutes = step_fn.plan, step_fn.plan.config.minutes or 0

    def seconds(work: Callable[[], object]) -> float:
        began = time.perf_counter() - step_fn.compile_seconds
        jax.block_until_ready(work())
        return devices.from_first_host(time.perf_counter() - step_fn.compile_seconds - began)

    def validate() -> object:
        return step_fn.objective.validate(state, data), step_fn.objective.exact_matches(state, data)

    lengths, times = data.batches.lengths, list[float]()
    for length in lengths:  # compile every length now, so that no compilation follows the timing
        step_fn.begin_compiling(length, step_fn.counts(length)[0])
    step_fn.flops(lengths[0])  # this, the state and the first validation overlap with compilation
    state = step_fn.make_state(data.init)
    first_validation = seconds(validate)
    record = partial(record_outputs, tokenizer=data.batches.store.tokenizer)  # every checkpoint save does this too
    record(step_fn.objective.trained_model(state))
    check_model(plan, step_fn)
    for length in lengths:
        step_fn.compile(length)

    def take_a_step(step: int) -> object:
        nonlocal state
        state, metrics = step_fn(state, data.batch(step), dropout_rng(np.uint32(0), 0, plan.batch_size), 1e-6)
        return metrics

    seen_lengths, step = set(), 0
    while len(times) < 2 or sum(times) < min(10, 1 + minutes / 2):
        length, step = data.batches.at(step)[1].shape[1], step + 1
        elapsed = seconds(partial(take_a_step, step))
        times += [elapsed] * (length in seen_lengths)  # the first step of each length is much slower
        seen_lengths.add(length)
    one_validation = seconds(validate)
    one_record = seconds(lambda: record(step_fn.objective.trained_model(state)))

    each, left = sum(times) / len(times), _seconds_left(deadline)
    validations = math.ceil(left / each / plan.eval_every) if plan.eval_every else max(5, left / each / 1000)
    final = max(1, len(data.val_store) / plan.val_tokens) * one_validation + first_validation / 3  # plus compilation
    saving = (validations + 1) * (step_fn.state_bytes / 2e8 + one_record)
    the_rest = 2 * each + 3  # setting up the run folder, and generating the report's sample
    fitting = int((left - validations * one_validation - final - saving - the_rest) / each)
    enough = max(10, (TUNING_EPOCHS if plan.init else MAX_EPOCHS) * data.batches.per_epoch // data.batches.size)
    if data.by_exact_match and not plan.init:
        enough = max(PAIR_EPOCHS * data.batches.per_epoch // data.batches.size, GROKKING_STEPS)
    # Train for at least a tenth of the budget, even if the run is then late. Otherwise the model may learn nothing.
    fewest = min(enough, max(10, int(60 * minutes / 10 / each)))
    if fitting < fewest:
        log.warning(
            f"--minutes {minutes:g} is too short for this model and text, so the run will take longer. Compiling, "
            "validating and saving leave little time to train. For a better model, raise --minutes."
        )
    if enough < fitting:
        log.info("This run ends early: it would overfit with more epochs. More text would help.")
    return max(min(max(fewest, fitting), enough), plan.pause_at or 0)
