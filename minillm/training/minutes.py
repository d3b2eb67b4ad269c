"""`--minutes`: the settings that make the most of a time, on this machine and with this much text."""

import itertools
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
from minillm.training.presets import DRAFTING, QUICK_EMBEDDING, TUNING_EPOCHS

EFFICIENCY = 0.6  # a step's work in a second, beside a bare matrix product's FLOPS
MOST_EPOCHS = 20  # past these, more steps only memorise
# A model may find the rule behind short prompt-completion examples long after it has memorized them.
PAIR_EPOCHS, FEWEST_FOR_A_RULE = 200, 2000  # the most epochs, and the fewest steps
PAIR_SHAPES, PAIR_STEPS = [(3, 64), (4, 96), (4, 128), (6, 192), (6, 256)], 8000  # a shape needs this many steps
WIDTHS = (64, 96, 128, 192, 256, 384, 512, 768, 1024, 1280, 1536, 2048, 3072, 4096)
SHAPES = [(1, 64), *((max(2, width // 64), width) for width in WIDTHS)]  # layers and width
COMMAND_BEGAN: ContextVar[float] = ContextVar("began")


def work_of_a_step(layers: int, width: int, vocabulary: int, context: int, batch_size: int) -> float:
    """FLOPs, weighted by a profile: the blocks' take twice as long as the output's, and an update as 700 tokens."""
    blocks = layers * width * (12 * width + 2 * context)
    return 6 * (2 * blocks + vocabulary * width) * (batch_size * context + 700)


def rule(work: float, characters: int, given: TrainConfig, vocabulary: int | None = None) -> dict[str, Any]:
    """A new model for this much work and text. What follows from a given setting follows from the user's value.

    The constants are the best of `benchmarks/sweep.py` at a scale of 1. docs/training.md names the exponents' sources.
    """
    scale = _scale(work, characters)
    layers, width = _shape(scale, given, SHAPES)
    vocabulary = vocabulary or _power_of_two(min(4900 * scale**0.25, 4.5 * characters**0.5), 512, 32768)
    context = given.context or _power_of_two(min(64 * scale**0.25, characters / 1000), 64, 1024)
    batch_size = given.batch_size or _power_of_two(2300 * scale**0.33 / context, 8, 4096)
    tokens = 4e12 * scale / work_of_a_step(layers, width, vocabulary, context, batch_size) * batch_size * context
    return {
        "tokenizer": f"bpe:{vocabulary}",
        "layers": layers,
        **_fitting_heads(width, given, size=64),
        "context": max(1, min(context, characters // 64)),
        "batch_size": batch_size,
        "learning_rate": float(f"{min(0.015 * scale**-0.125, 0.02 * (64 / width) ** 0.5):.2g}"),
        **_for_passes((3 if vocabulary > 257 else 1) * tokens / characters, given),
    }


def _for_passes(epochs: float, given: TrainConfig) -> dict[str, Any]:
    """The more often a text is read, the more the model must be kept from memorising it."""
    if epochs > 9:
        return {"weight_decay": 1.0, "dropout": 0.15}
    settings = {"weight_decay": round(min(1.5, max(0.1, epochs / 4)), 1), "dropout": 0.0}
    return settings | QUICK_EMBEDDING if given.untied is not False and given.positions in (None, "rope") else settings


def rule_for_pairs(work: float, kind: DataKind, given: TrainConfig) -> dict[str, Any]:
    """Scale the seq2seq preset to the largest shape that still gets enough steps."""
    batch_size = given.batch_size or _power_of_two(kind.stats.count / 32, 64, 64 if work < 1e15 else 512)

    def steps(layers: int, width: int) -> float:
        length = round(kind.length) + 2
        return work / work_of_a_step(given.layers or layers, given.width or width, 400, length, batch_size)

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
    """A small language has few words and exact rules, which suit many small heads and many small steps."""
    scale = _scale(work, kind.stats.characters) / 4
    layers, width = _shape(scale, given, SHAPES[1:])
    length = min(kind.length + 1, LONGEST_SAMPLE)
    batch_size = given.batch_size or _power_of_two(1400 * max(1, scale) ** 0.33 / length, 8, 4096)
    epochs = work / work_of_a_step(layers, width, 257, round(length), batch_size) * batch_size / kind.stats.count
    return {
        "layers": layers,
        **_fitting_heads(width, given, size=16),
        "batch_size": batch_size,
        "learning_rate": float(f"{0.005 * (64 / width) ** 0.5:.2g}"),
        "weight_decay": round(min(1.0, max(0.1, epochs / 8)), 1),
        "dropout": 0.15 if epochs > 6 else 0.0,
    }


def _scale(work: float, characters: int) -> float:
    return min(work, 200 * max(characters, 30_000) ** 2) / 4e12  # a short text cannot use more


def _shape(scale: float, given: TrainConfig, shapes: list[tuple[int, int]]) -> tuple[int, int]:
    layers, width = min(shapes, key=lambda shape: abs(math.log(12 * shape[0] * shape[1] ** 2 / (1e5 * scale**0.5))))
    return given.layers or layers, given.width or width


def _power_of_two(value: float, low: int, high: int) -> int:
    return 2 ** int(math.log2(min(high, max(low, value))))


def deadline(config: TrainConfig) -> float:
    """A program's time counts from `train`. The command's counts from before its imports."""
    return COMMAND_BEGAN.get(time.monotonic()) + 60 * (config.minutes or 0)


def _left(deadline: float) -> float:
    return devices.from_first_host(deadline - time.monotonic())


def _work_per_second(dtype: str) -> float:
    size = 4096 if hardware.platform() != "cpu" else 512
    product, seconds = jax.jit(lambda x: jnp.matmul(x, x, precision="highest" if dtype == "float32" else None)), []
    matrix = jnp.ones((size, size), dtype)
    for _ in range(20):
        began = time.perf_counter()
        product(matrix).block_until_ready()
        seconds.append(time.perf_counter() - began)
    count = jax.process_count() if hardware.platform() == "cpu" else jax.device_count()  # one product fills a CPU
    return devices.from_first_host(EFFICIENCY * count * 2 * size**3 / min(seconds))


def hold_out(request: TrainConfig) -> int | None:
    """No more text is held out than can be scored in a small part of the time."""
    characters = int((request.minutes or 0) * (2_000 if request.init else 40_000))
    return None if request.val_data else request.hold_out or min(characters, 10**6)


def choose(
    request: TrainConfig, kind: DataKind, base: ModelConfig | None, tokenizer: Tokenizer | None, deadline: float
) -> dict[str, Any]:
    """All but the steps, which are counted once real ones have been timed."""
    work = _work_per_second(request.dtype or hardware.fastest_dtype(128)) * max(3, _left(deadline) - 15)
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
    """Two or more heads of about this size, that agree with what the user gave."""
    group = request.heads or request.kv_heads or 1  # RoPE needs each head's size to be even
    width = request.width or math.ceil(width / (2 * group)) * 2 * group
    fitting = [n for n in range(group, width + 1, group) if width % (2 * n) == 0] or [group]
    return {"width": width, "heads": min(fitting, key=lambda n: abs(n - max(2, width // size)))}


def steps_that_fit(step_fn: CompiledStep, data: Data, deadline: float) -> int:
    """Time real steps and a real validation, on a state that is then thrown away, and leave room for saving."""
    plan, minutes = step_fn.plan, step_fn.plan.config.minutes or 0

    def seconds(work: Callable[[], object]) -> float:
        began = time.perf_counter() - step_fn.compile_seconds
        jax.block_until_ready(work())
        return devices.from_first_host(time.perf_counter() - step_fn.compile_seconds - began)

    def validate() -> object:
        return step_fn.objective.validate(state, data), step_fn.objective.exact_matches(state, data)

    lengths, times = data.batches.lengths, list[float]()
    for length in lengths:  # all are compiled now, so that none is once the steps have been counted
        step_fn.begin_compiling(length, step_fn.counts(length)[0])
    step_fn.flops(lengths[0])  # this, the state and the first validation are made while the compiler works
    state = step_fn.make_state(data.init)
    first_validation = seconds(validate)
    record = partial(record_outputs, tokenizer=data.batches.store.tokenizer)  # as each checkpoint will
    record(step_fn.objective.trained_model(state))
    check_model(plan, step_fn)
    for length in lengths:
        step_fn.compile(length)

    def take_steps(count: int) -> object:
        nonlocal state
        for step in itertools.islice(steps, count):
            state, metrics = step_fn(state, data.batch(step), rng, 1e-6)
        return metrics

    steps, rng = itertools.count(1), dropout_rng(np.uint32(0), 0, plan.batch_size)
    seconds(partial(take_steps, 1))  # the first is slower
    one_validation = seconds(validate)
    one_record = seconds(lambda: record(step_fn.objective.trained_model(state)))
    # Short steps are timed in groups, because in training the host prepares a step while the device runs the last.
    group = 1
    while len(times) < 2 or sum(times) < min(10, 1 + minutes / 2):
        times.append(seconds(partial(take_steps, group)))
        if len(times) == 1 and times[0] < 0.1:
            times, group = [], 2 * group

    each, left = sum(times) / len(times) / group, _left(deadline)
    validations = math.ceil(left / each / plan.eval_every) if plan.eval_every else max(5, left / each / 1000)
    final = max(1, len(data.val_store) / plan.val_tokens) * one_validation + first_validation / 2  # it compiles too
    saving = (validations + 1) * (step_fn.state_bytes / 2e8 + one_record)
    the_rest = 2 * each + 3  # opening the folder, and the report's sample
    fitting = int((left - validations * one_validation - final - saving - the_rest) / each)
    if fitting < 10:
        log.warning(f"--minutes {minutes:g} is too short for this model and text, so the run will take longer.")
    enough = max(10, (TUNING_EPOCHS if plan.init else MOST_EPOCHS) * data.batches.per_epoch // data.batches.size)
    if data.by_exact_match and not plan.init:
        enough = max(PAIR_EPOCHS * data.batches.per_epoch // data.batches.size, FEWEST_FOR_A_RULE)
    if enough < fitting:
        log.info("This run ends early: it would overfit with more passes over the text. More text would help.")
    return max(min(max(10, fitting), enough), plan.pause_at or 0)
