"""From what a user asked for to a plan, in one direction: read the text, recall an earlier run, choose, and measure."""

import math
from dataclasses import fields, replace
from typing import Any

import jax
import numpy as np

from minillm.checkpoint import Checkpoint
from minillm.core.config import ModelConfig
from minillm.core.parameters import count_parameters
from minillm.data.batches import Batches
from minillm.data.corpus import Corpus
from minillm.data.store import TokenStore
from minillm.errors import flag, require
from minillm.evaluation.perplexity import SlidingWindow
from minillm.experiments.model_class import Params, abstract_model, params_of, require_model_class
from minillm.storage import native
from minillm.system import hardware
from minillm.system.progress import Reporter, log
from minillm.training import minutes
from minillm.training.compiled_step import CompiledStep, require_room
from minillm.training.config import (
    OUR_OPTIMIZERS,
    TUNING_EPOCHS,
    TUNING_STEPS,
    TrainConfig,
    as_flags,
    model_config,
    with_defaults,
)
from minillm.training.dataset import Data, choose_context, make_tokenizer, unspaced
from minillm.training.find_run import Settings
from minillm.training.plan import OwnCode, Plan, Recipe
from minillm.training.request import Request
from minillm.training.tensorboard import tensorboardx


def prepare(asked: TrainConfig, own: OwnCode, progress: Reporter) -> tuple[Recipe, Data]:
    _check_call(asked, own)
    deadline = minutes.deadline(asked)

    request = Request(asked, own)  # opens --init's model, and reads the text
    earlier = request.earlier_run()
    sides = request.sides(earlier)
    chosen = request.recalled(earlier) if earlier else _choose(request, sides.train, deadline)
    config = request.filled(chosen)
    model, deciding = request.model(config, earlier), request.deciding(chosen, earlier)

    if earlier:
        tokenizer = native.read_tokenizer(earlier.folder)
    else:
        tokenizer = make_tokenizer(config.tokenizer, sides.train, request.base, request.tokenizer)
    is_older = bool(earlier and earlier.training["older_batches"])  # it keeps the tokens and padding that it began with
    store, val_store = (TokenStore.cached(text, tokenizer, progress, is_older) for text in (sides.train, sides.val))
    if not earlier:
        tokenizer.unspaced = unspaced(store, is_tuned=bool(config.init))
    context, window = choose_context(deciding["context"], model, bool(config.init), store, val_store, sides.train.name)
    if not config.init:
        model = replace(model, vocab_size=tokenizer.vocab_size, context=context)
    # A model that is tuned on the text that it was trained on must not meet the same batches again.
    order = earlier.training["order"] if earlier else config.seed ^ int((deciding["init"] or "0")[:8], 16)
    least_time = 32 if is_older else min(32, int(store.lengths.max()))
    batches = Batches(store, context, deciding["batch_size"], order, deciding["weights"], least_time)
    data = Data(
        batches, sides, val_store, SlidingWindow.choose(model, window), _usable_params(request.base, model, own)
    )

    measured = {"context": context, "dtype": model.dtype}
    recipe = make_recipe(
        replace(config, context=context, dtype=model.dtype),
        model=model,
        own=own,
        deciding=deciding | measured,
        chosen=chosen | {name: value for name, value in measured.items() if getattr(asked, name) is None},
        name=request.texts.name,
        deadline=deadline,
    )
    return recipe, data


def make_recipe(config: TrainConfig, **others: Any) -> Recipe:
    own_fields = {field.name: getattr(config, field.name, None) for field in fields(Recipe)}
    return Recipe(**own_fields | {"config": config} | others)  # type: ignore[arg-type]


def make_plan(recipe: Recipe, step_fn: CompiledStep, data: Data) -> Plan:
    """The recipe with its number of steps."""
    config, batches, chosen = recipe.config, data.batches, recipe.chosen
    if config.steps:
        steps = config.steps
    elif config.epochs:
        steps = math.ceil(config.epochs * batches.per_epoch / batches.size)
    elif config.flops:
        lengths = [batches.at(step)[1].shape[1] for step in range(32)]
        each = batches.size * np.mean([length * step_fn.flops(length) for length in lengths])
        steps = round(config.flops / each)
        require(steps, f"One step takes {each:.3g} FLOPs. Raise --flops, or make the model or the batch smaller.")
    elif config.minutes:
        steps = minutes.steps_that_fit(step_fn, data)
        chosen = chosen | {"steps": steps}
    else:
        steps = min(TUNING_STEPS, math.ceil(TUNING_EPOCHS * batches.per_epoch / batches.size))
        chosen = chosen | {"steps": steps}
    if config.minutes:
        log.info(f"--minutes {config.minutes:g} chose: {' '.join(as_flags(chosen))}")
        chosen = chosen | {"minutes": config.minutes}
    return Plan(**vars(replace(recipe, chosen=chosen, deciding=recipe.deciding | {"steps": steps})), steps=steps)


def _choose(request: Request, text: Corpus, deadline: float) -> Settings:
    """What a new run takes from the clock and the devices. A preset's values do not count: they are as if given."""
    asked, chosen = request.asked, {}
    if asked.minutes:
        base = request.base.model.config if request.base else None
        rule = minutes.choose(asked, text, base, request.tokenizer, deadline)
        values = request.filled(rule).given()
        chosen = {name: value for name, value in values.items() if getattr(asked, name) is None}
        if "context" not in rule:  # the preset's may yet grow to fit the text
            chosen.pop("context", None)
    usual, unit = request.filled(chosen).batch_size or 1, jax.device_count() * (asked.accumulate or 1)
    if usual % unit and not asked.batch_size:
        chosen["batch_size"] = math.ceil(usual / unit) * unit
    return chosen


def _check_call(config: TrainConfig, own: OwnCode) -> None:
    require(isinstance(config, TrainConfig), "train takes its settings as TrainConfig(data=..., ...).")
    require_model_class(own.model)
    for name in OUR_OPTIMIZERS:
        require(not own.optimizer or getattr(config, name) is None, f"optimizer= replaces {flag(name)}. Drop one.")
    if not config.minutes:
        config = with_defaults(config)
        require(config.dropout or not config.attention_dropout, "--attention-dropout needs a rate. Add --dropout.")
    if config.tensorboard:
        tensorboardx()
    if hardware.overlooks_a_gpu():
        log.warning(f"This machine has a GPU, but JAX is using the CPU. {hardware.gpu_remedy()}")
    # A huge model is refused from the size of one block. Even tracing a great many would take a minute.
    if config.layers and config.width and config.heads and config.tokenizer:
        model, shares = model_config(config), jax.device_count() if config.shard == "fsdp" else 1
        if 1000 * model.layers * model.width**2 > hardware.memory_per_device():
            require_room(12 * model.layers * count_parameters(replace(model, layers=1)).non_embedding // shares)


def _usable_params(base: Checkpoint | None, model: ModelConfig, own: OwnCode) -> Params:
    """A user's class may replace parts of the model that it starts from."""
    if not base:
        return {}
    params, wanted = params_of(base.model), params_of(abstract_model(model, own.model))
    usable = {name: np.asarray(x) for name, x in params.items() if name in wanted and x.shape == wanted[name].shape}
    if unused := [name for name in params if name not in usable]:
        log.warning(f"{own.model.__name__} has no place for {len(unused)} of --init's weights, such as {unused[0]}.")
    return usable
