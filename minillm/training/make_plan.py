"""`make_plan` turns the user's settings into a `Plan`, and prepares its data and its training step."""

import functools
import hashlib
import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import jax
import numpy as np

from minillm.checkpoint import Checkpoint, require_checkpoint, require_full_precision
from minillm.core.parameters import Params, params_of
from minillm.data.example_batches import ExampleBatches
from minillm.errors import UsageError, flag, require
from minillm.evaluation.parameter_count import count_parameters
from minillm.evaluation.perplexity import SlidingWindow
from minillm.experiments.fingerprint import digest
from minillm.experiments.model_class import abstract_model, require_model_class, without_heads
from minillm.legacy.pipeline import pipeline_of_format
from minillm.model import ModelConfig
from minillm.storage import loading, native, runs
from minillm.system import hardware
from minillm.system.progress import Reporter, log
from minillm.tokenization.tokenizer import Tokenizer
from minillm.training import find_run, minutes
from minillm.training.compiled_step import CompiledStep, require_memory
from minillm.training.config import BUILTIN_OPTIMIZER_SETTINGS, CORE_DEFAULTS, TrainConfig, as_flags, vocab_size
from minillm.training.dataset import Data, choose_context, make_tokenizer, unspaced
from minillm.training.find_run import Saved, Settings
from minillm.training.pipeline import Pipeline
from minillm.training.plan import OwnCode, Plan
from minillm.training.presets import TUNING_EPOCHS, TUNING_STEPS, fill, model_config, with_defaults
from minillm.training.tensorboard import tensorboardx
from minillm.training.validation_split import Texts, TrainValSplit

# The values of these settings identify a run. The other settings belong to the model config, are identified by their
# content (such as the data), or may change when the run resumes.
IDENTIFYING = ("steps", *CORE_DEFAULTS, "batch_size", "freeze_trunk", "val_tokens")


def make_plan(asked: TrainConfig, own: OwnCode, progress: Reporter) -> tuple[Plan, Data, CompiledStep]:
    _check_arguments(asked, own)
    deadline = minutes.deadline(asked)

    # 1. Read the inputs.
    base, given_tokenizer, texts = _load_base(asked, own), _load_tokenizer(asked.tokenizer), Texts(asked)
    init, stats, kind = base and _hash(params_of(base.model)), texts.text.stats, texts.kind
    is_base_lost = asked.init and not base  # then the run in --out has everything that is needed to resume it
    context_fits_data = not asked.context and bool(asked.init or stats.has_loss_mask or kind.has_whole_lines)
    pipeline = Pipeline(asked, texts, base)
    pipeline_of = functools.cache(functools.partial(pipeline_of_format, pipeline))
    split_with = functools.cache(Pipeline.split)  # several stored runs may be compared with this command

    def split_of(saved: Saved) -> TrainValSplit:
        """A stored run keeps the validation split that it began with."""
        return split_with(
            pipeline_of(saved.first_format), saved.training["tail"], saved.folder if is_base_lost else None
        )

    def resolve(chosen: Settings, saved: Saved | None = None) -> Plan:
        """Build a plan. The user's settings override `chosen`, which overrides the preset.

        The context and the number of steps may remain None.
        """
        defaults = (pipeline_of(saved.first_format) if saved else pipeline).defaults
        config = with_defaults(fill(asked, {"hold_out": pipeline.hold_out} | defaults | chosen))
        lost = saved if is_base_lost else None
        model = model_config(config, native.config_of(lost.header) if lost else base.model.config if base else None)
        model = replace(model, dtype=config.dtype or hardware.fastest_dtype(model.width))
        identifying = {name: getattr(config, name, None) for name in IDENTIFYING} | dict(
            model_class=native.class_name(own.model),
            loss=_name_of(own.loss),
            optimizer=f"{_name_of(own.optimizer)}()" if own.optimizer else config.optimizer,
            tokenizer=digest(given_tokenizer.identity)[:12] if given_tokenizer else config.tokenizer,
            context=chosen.get("context") if context_fits_data else config.context,
            init=lost.settings["init"] if lost else init,
            dtype=model.dtype,
        )
        return Plan(config, model, own, identifying=identifying, chosen=chosen, name=texts.name)

    def resolve_as(saved: Saved) -> Plan:
        """Return the plan that continues a stored run. Raise a UsageError if the run has different settings or data."""
        plan = resolve(find_run.stored_choices(saved, asked, context_fits_data), saved)
        if not asked.out:  # compare the settings first, because splitting the data takes time
            find_run.require_same_run(saved, plan.settings, may_be_longer=False)
        find_run.require_same_run(saved, plan.settings | _data_settings(texts, split_of(saved)))
        return plan

    # 2. Take the automatically chosen settings from the stored run that this command refers to, or choose them now.
    saved, plan = find_run.find(asked.out, texts.name, resolve_as)
    pipeline = pipeline_of(saved.first_format) if saved else pipeline
    split = split_of(saved) if saved else split_with(pipeline, None, None)
    if plan is None:
        # Regularization depends on the number of steps, so it is stored for when the run is made longer.
        stored = [name for name in ("dropout", "weight_decay") if getattr(asked, name) is None]
        chosen = {name: x for name, x in pipeline.defaults.items() if name in stored}
        if asked.minutes:
            rule = minutes.choose(asked, kind, base.model.config if base else None, given_tokenizer, deadline)
            chosen = {name: x for name, x in resolve(rule).config.given().items() if getattr(asked, name) is None}
            if "context" not in rule:  # the preset's context may still grow to fit the data
                chosen.pop("context", None)
        batch_size, multiple = resolve(chosen).batch_size, jax.device_count() * (asked.accumulate or 1)
        if batch_size % multiple and not asked.batch_size:
            chosen["batch_size"] = math.ceil(batch_size / multiple) * multiple
        plan = resolve(chosen)
    elif (rows := plan.batch_size // (plan.accumulate or 1)) % jax.device_count():
        hardware.use_devices_that_divide(rows)
        count = f"{hardware.device_count()} of the {jax.device_count()} devices"
        log.info(f"The run keeps its batch size of {plan.batch_size}, so it uses {count}.")

    # 3. Tokenize the data, which fixes a new model's vocabulary size and context.
    tokenizer = (
        native.read_tokenizer(saved.folder)
        if saved
        else make_tokenizer(plan.tokenizer, texts.with_weight(split.train), base, given_tokenizer)
    )
    store, val_store = pipeline.tokenize(split, tokenizer, progress)
    if not saved:
        tokenizer.unspaced = unspaced(store, kind, is_fine_tuned=bool(asked.init))
    context, window = choose_context(
        plan.identifying["context"], plan.model, bool(asked.init), store, val_store, pipeline.whole_lines
    )
    model = plan.model if asked.init else replace(plan.model, vocab_size=tokenizer.vocab_size, context=context)
    # Fine-tuning a model on its own training text must not repeat the same batches, so the order depends on `init`.
    order = saved.training["order"] if saved else asked.seed ^ int((init or "0")[:8], 16)
    identifying = plan.identifying | _data_settings(texts, split)
    batch_class = pipeline.batch_class(store, split.train.stats)
    batches = batch_class(store, context, plan.batch_size, order, identifying["weights"], split.train.name)
    batches.check_size()
    sliding = SlidingWindow.choose(model, window)
    by_exact_match = pipeline.by_exact_match and not split.has_many_answers
    data = Data(
        batches, split, val_store, sliding, _usable_params(base, model, own), pipeline.first_format, by_exact_match
    )
    measured: Settings = {"context": context, "dtype": model.dtype}
    chosen = plan.chosen | {name: value for name, value in measured.items() if getattr(asked, name) is None}
    plan = replace(plan, config=replace(plan.config, **measured), model=model)
    if pipeline.whole_lines:
        plan = replace(plan, mean_targets=cast(ExampleBatches, batches).mean_targets)

    # 4. Build the training step, and choose the number of steps.
    step_fn = CompiledStep(plan)
    steps = _count_steps(step_fn, data, deadline)
    if not (plan.config.steps or asked.epochs or asked.flops):
        chosen["steps"] = steps
    if asked.minutes:
        in_use = {name: x for name, x in chosen.items() if name != "steps" or x == steps}
        log.info(f"--minutes {asked.minutes:g} chose: {' '.join(as_flags(in_use))}")
        chosen["minutes"] = asked.minutes
    return (
        replace(plan, steps=steps, chosen=chosen, identifying=identifying | measured | {"steps": steps}),
        data,
        step_fn,
    )


def _count_steps(step_fn: CompiledStep, data: Data, deadline: float) -> int:
    config, batches = step_fn.plan.config, data.batches
    if config.steps:
        return config.steps
    if config.epochs:
        return math.ceil(config.epochs * batches.per_epoch / batches.size)
    if config.flops:
        lengths = [batches.at(step)[1].shape[1] for step in range(32)]
        each = batches.size * np.mean([length * step_fn.flops(length) for length in lengths])
        require(
            config.flops > each / 2, f"One step takes {each:.3g} FLOPs. Raise --flops, or use a smaller model or batch."
        )
        return round(config.flops / each)
    if config.minutes:
        return minutes.steps_that_fit(step_fn, data, deadline)
    return min(TUNING_STEPS, math.ceil(TUNING_EPOCHS * batches.per_epoch / batches.size))


def _check_arguments(config: TrainConfig, own: OwnCode) -> None:
    require(isinstance(config, TrainConfig), "train takes its settings as TrainConfig(data=..., ...).")
    require_model_class(own.model)
    for name in BUILTIN_OPTIMIZER_SETTINGS:
        require(not own.optimizer or getattr(config, name) is None, f"optimizer= replaces {flag(name)}. Drop one.")
    if not config.minutes:
        config = with_defaults(config)
        require(config.dropout or not config.attention_dropout, "--attention-dropout needs a rate. Add --dropout.")
    if config.tensorboard:
        tensorboardx()
    if hardware.has_unused_gpu():
        log.warning(f"This machine has a GPU, but JAX is using the CPU. {hardware.gpu_remedy()}")
    # Reject a huge model early, from the size of one block. Just tracing a very deep model would take a minute.
    if config.layers and config.width and config.heads and config.tokenizer:
        model, shards = model_config(config), jax.device_count() if config.shard == "fsdp" else 1
        if 1000 * model.layers * model.width**2 > hardware.memory_per_device():
            require_memory(12 * model.layers * count_parameters(replace(model, layers=1)).non_embedding // shards)


def _load_base(asked: TrainConfig, own: OwnCode) -> Checkpoint | None:
    """Return the model that --init names."""
    base: Any = asked.init
    if not base:
        return None
    if isinstance(base, str | os.PathLike):
        try:
            base = loading.read_checkpoint(base, loading.class_for(base, own.model), asked.allow_changed_code)
        except UsageError as error:
            if not (asked.out and runs.saved_steps(Path(asked.out).expanduser())):
                raise
            log.warning(f"--init cannot be loaded, so {asked.out} resumes from its own checkpoint. ({error})")
            return None
    require_checkpoint(base)
    require_full_precision(params_of(base.model))
    future = base.model.config.future
    if future and not future.layers and future.drafts_only != asked.drafts_only:
        log.info("--init's look-ahead heads are dropped, because they were trained for a different purpose.")
        return replace(base, model=without_heads(base.model))
    return base


def _load_tokenizer(name: Any) -> Tokenizer | None:
    """Return the tokenizer that --tokenizer names, if it is read from files."""
    try:
        return None if name is None or vocab_size(name) else loading.load_tokenizer(name)
    except UsageError as error:
        raise UsageError(
            f"--tokenizer takes symbols, bytes, gpt2, bpe:SIZE, a tokenizer.json or a model. {error}"
        ) from None


def _hash(params: Params) -> str:
    result = hashlib.sha256()
    for array in params.values():
        result.update(np.ascontiguousarray(array).data)
    return result.hexdigest()


def _name_of(function: object) -> str | None:
    function = getattr(function, "func", function)  # unwrap a functools.partial
    return None if function is None else getattr(function, "__name__", type(function).__name__)


def _data_settings(texts: Texts, split: TrainValSplit) -> Settings:
    """Data is identified by its content, so the files may move. The weights are normalized to sum to 1."""
    text, given = split.train, texts.weights
    is_merged = split.tail and len(text.sources) < len(given)
    require(not is_merged, "That model's validation text is the end of its merged sources. --weights needs --val-data.")
    for name in filter(given.get, given):
        cause = f"{name} adds no text to train on: it is all held out, or is part of an earlier source."
        require(text.stats.documents.get(name), f"{cause} In that case put it first, with its weight.")
    weights = [given.get(name, 0.0) / sum(given.values()) for name in text.sources] if given else None
    return dict(data=text.stats.digest, val_data=split.val.stats.digest, weights=weights)


def _usable_params(base: Checkpoint | None, model: ModelConfig, own: OwnCode) -> Params:
    """Return the base model's weights that fit the new model. A user's class may have replaced some of its parts."""
    if not base:
        return {}
    params, wanted = params_of(base.model), params_of(abstract_model(model, own.model))
    usable = {name: np.asarray(x) for name, x in params.items() if name in wanted and x.shape == wanted[name].shape}
    if unused := [name for name in params if name not in usable]:
        log.warning(f"{own.model.__name__} does not use {len(unused)} of --init's weights, such as {unused[0]}.")
    return usable
