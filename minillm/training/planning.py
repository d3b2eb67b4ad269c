"""From what a user asked for to a plan. What that leaves open, an earlier run of the same command has settled."""

import functools
import hashlib
import math
import os
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from minillm.errors import UsageError, flag, require
from minillm.evaluation.perplexity import SlidingWindow
from minillm.model.config import ModelConfig
from minillm.model.counts import count_parameters
from minillm.model.weights import Params, abstract_model, params_of, require_model_class, without_heads
from minillm.runs import resuming
from minillm.runs.events import tensorboardx
from minillm.runs.resuming import Saved, Settings
from minillm.storage import native, runs, sources
from minillm.storage.checkpoint import Checkpoint, require_checkpoint, require_unrounded
from minillm.system import hardware
from minillm.system.progress import Reporter, log
from minillm.text.batches import Batches
from minillm.text.corpus import Corpus
from minillm.text.hold_out import HOLD_OUT
from minillm.text.store import TokenStore
from minillm.training import minutes
from minillm.training.compiled import CompiledStep, require_room
from minillm.training.config import (
    TUNING_EPOCHS,
    TUNING_STEPS,
    TrainConfig,
    as_flags,
    fill,
    model_config,
    with_defaults,
)
from minillm.training.data import Data, choose_context, make_tokenizer
from minillm.training.plan import OwnCode, Plan
from minillm.training.texts import Sides, Texts


def make_plan(
    asked: TrainConfig, own: OwnCode, compile_step: Callable[[Plan], CompiledStep], progress: Reporter
) -> tuple[Plan, Data]:
    _check_call(asked, own)
    deadline = minutes.deadline(asked)
    config = minutes.with_hold_out(asked)
    preset = config if config.minutes else with_defaults(config)
    _refuse_a_huge_model(preset)
    start = _initial_model(config, own)
    texts = Texts(preset)
    init = _digest(params_of(start.model)) if start else None
    by_content = functools.cache(lambda: texts.split(preset.hold_out, start, config.drafts_only))

    def sides_for(earlier: Saved | None) -> Sides:
        """A run goes on with the hold-out that it began with."""
        if earlier and earlier.training["tail"]:
            most = preset.hold_out or HOLD_OUT
            return texts.with_a_tail(min(most, earlier.training["tail"]) if config.init else most)
        return texts.split_as(earlier.folder) if earlier and config.init and not start else by_content()

    def draft(config: TrainConfig, earlier: Saved | None = None) -> Plan:
        if config.init and earlier and not start:  # a run holds all that it needs
            base, digest = native.config_of(earlier.header), earlier.settings["init"]
            return draft_plan(config, own, sides_for(earlier), texts.name, base, digest)
        return draft_plan(config, own, sides_for(earlier), texts.name, start.model.config if start else None, init)

    config, earlier = _recall_an_earlier_run(config, texts, draft)
    sides = sides_for(earlier)
    if config.minutes and not earlier:
        config = minutes.choose(config, sides.train, start.model.config if start else None, deadline)
    plan = draft(config, earlier)

    tokenizer = native.read_tokenizer(earlier.folder) if earlier else make_tokenizer(plan.tokenizer, sides.train, start)
    store, val_store = (TokenStore.cached(text, tokenizer, progress) for text in (sides.train, sides.val))
    context, window = choose_context(plan, store, val_store, sides.train.name)
    model = plan.model if plan.init else replace(plan.model, vocab_size=tokenizer.vocab_size, context=context)
    # A model that is tuned on the text that it was trained on must not meet the same batches again.
    data_seed = earlier.training["order"] if earlier else plan.seed ^ int((plan.init or "0")[:8], 16)
    batches = Batches(store, context, plan.batch_size, data_seed, plan.weights)
    plan = replace(plan, model=model, context=context)
    data = Data(batches, sides, val_store, SlidingWindow.choose(model, window), _usable_params(start, plan))

    if config.epochs:
        steps = math.ceil(config.epochs * batches.per_epoch / batches.size)
    elif config.flops:
        step_fn, lengths = compile_step(plan), [batches.at(step)[1].shape[1] for step in range(32)]
        each = batches.size * np.mean([n * step_fn.flops(n) for n in lengths])
        steps = round(config.flops / each)
        require(steps, f"One step takes {each:.3g} FLOPs. Raise --flops, or make the model or the batch smaller.")
    elif config.minutes:
        steps = plan.steps or minutes.steps_that_fit(compile_step(plan), data, config.minutes, deadline)
    else:
        steps = plan.steps or min(TUNING_STEPS, math.ceil(TUNING_EPOCHS * batches.per_epoch / batches.size))
    config = replace(config, steps=steps, epochs=None, flops=None, context=context, dtype=plan.dtype)
    plan = replace(plan, steps=steps, chosen=_chosen(asked, config), flags=_flags(with_defaults(config), own))
    if config.minutes and not earlier:
        log.info(f"--minutes {config.minutes:g} chose: {' '.join(as_flags(plan.chosen | {'minutes': False}))}")
    return plan, data


def _check_call(config: TrainConfig, own: OwnCode) -> None:
    require(isinstance(config, TrainConfig), "train takes its settings as TrainConfig(data=..., ...).")
    require_model_class(own.model)
    for name in "optimizer", "weight_decay":
        require(not own.optimizer or getattr(config, name) is None, f"optimizer= replaces {flag(name)}. Drop one.")
    has_rate = config.minutes or with_defaults(config).dropout
    require(has_rate or not config.attention_dropout, "--attention-dropout needs a rate. Add --dropout.")
    if config.tensorboard:
        tensorboardx()
    if hardware.overlooks_a_gpu():
        remedy = "Run `pip install -e '.[cuda]'` in the checkout, or '.[cuda12]' for a driver before 580."
        log.warning(f"This machine has a GPU, but JAX is using the CPU. {remedy}")


def _refuse_a_huge_model(config: TrainConfig) -> None:
    """From one block, before any text is read. Even tracing a great many would take a minute."""
    if config.layers and config.width and config.heads and config.tokenizer:
        model, shares = model_config(config), jax.device_count() if config.shard == "fsdp" else 1
        if 1000 * model.layers * model.width**2 > hardware.memory_per_device():
            require_room(12 * model.layers * count_parameters(replace(model, layers=1)).non_embedding // shares)


def _initial_model(config: TrainConfig, own: OwnCode) -> Checkpoint | None:
    start: Any = config.init
    if not start:
        return None
    if isinstance(start, str | os.PathLike):
        try:
            start = sources.read_checkpoint(start, sources.class_for(start, own.model), config.allow_changed_code)
        except UsageError as error:
            if not (config.out and runs.saved_steps(Path(config.out).expanduser())):
                raise
            log.warning(f"--init does not open, so {config.out} goes on from its own checkpoint. ({error})")
            return None
    require_checkpoint(start)
    require_unrounded(params_of(start.model))
    future = start.model.config.future
    if future and not future.layers and future.drafts_only != config.drafts_only:
        log.info("--init's look-ahead heads are left behind: they were trained for another purpose.")
        return replace(start, model=without_heads(start.model))
    return start


def _digest(params: Params) -> str:
    digest = hashlib.sha256()
    for array in params.values():
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def _name_of(function: object) -> str | None:
    function = getattr(function, "func", function)  # of a functools.partial
    return None if function is None else getattr(function, "__name__", type(function).__name__)


def draft_plan(
    config: TrainConfig, own: OwnCode, texts: Sides, name: str, base: ModelConfig | None, init: str | None
) -> Plan:
    """All that can be said before the text is tokenized. Its steps and its context may still be 0, for open."""
    is_open = not config.context and (config.init or texts.train.stats.has_loss_mask)
    config = with_defaults(config)
    model = model_config(config, base)
    dtype = config.dtype or hardware.fastest_dtype(model.width)
    values = {field.name: getattr(config, field.name, None) for field in fields(Plan)}
    values |= dict(
        model=replace(model, dtype=dtype),
        model_class=native.class_name(own.model),
        loss=_name_of(own.loss),
        optimizer=f"{_name_of(own.optimizer)}()" if own.optimizer else config.optimizer,
        init=init,
        data=texts.train.stats.digest,
        val_data=texts.val.stats.digest,
        context=0 if is_open else config.context,
        steps=config.steps or 0,
        dtype=dtype,
        own=own,
        out=config.out and Path(config.out).expanduser(),
        name=name,
        weights=_shares(config, texts.train),
        accumulate=config.accumulate or 0,
    )
    return Plan(**values)  # type: ignore[arg-type]


def _shares(config: TrainConfig, text: Corpus) -> list[float] | None:
    """Of the sources that have training text."""
    if not config.weights:
        return None
    names: Any = config.data
    weights = dict.fromkeys(text.sources, 0.0)
    for name, weight in zip(names if isinstance(names, tuple) else names.origin[0], config.weights, strict=True):
        if weight:
            require(text.stats.documents.get(name), f"{name} adds no text to train on. Give it a weight of 0.")
            weights[name] += weight / sum(config.weights)
    return list(weights.values())


def _recall_an_earlier_run(
    config: TrainConfig, texts: Texts, draft: Callable[[TrainConfig, Saved], Plan]
) -> tuple[TrainConfig, Saved | None]:
    """The run in --out must be this command's. Without --out, it is any under checkpoints/ that is."""
    for saved in resuming.stored_runs(Path(config.out).expanduser() if config.out else None):
        chosen = dict(saved.training["chosen"])
        timed = chosen.pop("minutes", None)
        if timed != config.minutes:
            chosen = {"attention_dropout": chosen.get("attention_dropout")}
        elif not (timed or config.init or texts.text.stats.has_loss_mask):
            chosen.pop("context", None)  # it is the preset's
        if config.out:
            chosen["dtype"] = saved.settings["dtype"]
        try:
            before = f"--minutes {timed:g}" if timed else "no --minutes"
            remedy = "Repeat its command, carry it on with its flags and more --steps, or choose another --out."
            require(config.minutes in (None, timed), f"{saved.run} holds a run that had {before}. {remedy}")
            recalled = fill(config, chosen)
            resuming.require_same_run(saved, draft(recalled, saved).settings, may_be_longer=bool(config.out))
            return recalled, saved
        except UsageError as error:
            # Other text means another folder, so an unfinished run would be started again in silence.
            is_ours = saved.run.name.startswith(f"{texts.name}-") and not runs.read_result(saved.run)
            if config.out or (is_ours and isinstance(error, resuming.ReadOtherwise)):
                raise
    return config, None


def _chosen(asked: TrainConfig, config: TrainConfig) -> Settings:
    """Without --minutes, a preset's values do not count: they are as if given."""
    if asked.minutes:
        values = with_defaults(config).given()
        return {name: x for name, x in values.items() if getattr(asked, name) is None} | {"minutes": asked.minutes}
    preset = with_defaults(asked)
    names = ["dtype"] * (not asked.dtype) + ["context"] * (not asked.context)
    names += ["steps"] * (not (preset.steps or asked.epochs or asked.flops))
    return {name: getattr(config, name) for name in names}


def _flags(config: TrainConfig, own: OwnCode) -> list[str]:
    left_out = "out", "minutes", "pause_at", *(("optimizer", "weight_decay") if own.optimizer else ())
    return as_flags({name: x for name, x in config.given().items() if name not in left_out})


def _usable_params(start: Checkpoint | None, plan: Plan) -> Params:
    """A user's class may replace parts of the model that it starts from."""
    if not start:
        return {}
    params, wanted = params_of(start.model), params_of(abstract_model(plan.model, plan.own.model))
    usable = {name: np.asarray(x) for name, x in params.items() if name in wanted and x.shape == wanted[name].shape}
    if unused := [name for name in params if name not in usable]:
        log.warning(
            f"{plan.own.model.__name__} has no place for {len(unused)} of --init's weights, such as {unused[0]}."
        )
    return usable
