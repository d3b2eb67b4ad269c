"""A run's jitted functions. Runs in one process share them while their code is equal, so a sweep compiles once."""

import functools
import hashlib
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from minillm.model.weights import Params, construct, params_of
from minillm.system import devices, hardware
from minillm.training.step import State, by_name, objective, train_step

Shape = jax.ShapeDtypeStruct


class Programs(NamedTuple):
    step: Any
    initialise: Callable[[Any, tuple[str, ...]], Params]  # from a seed, the named arrays of a new state
    code: str  # a digest of what they compute, whatever the device and the seed


_PROGRAMS: dict[object, Programs] = {}
_MODEL_CODE: dict[object, str] = {}


def programs_for(trainer: Any) -> Programs:
    config, model, shardings = trainer.config, trainer.abstract, trainer.shardings
    loss, optimizer, (trainable, frozen, _) = trainer.loss, trainer.optimizer, trainer.shapes
    model_code, own_code = _trace(trainer)
    if _MODEL_CODE.setdefault(design := (model.config, type(model)), model_code) != model_code:
        _MODEL_CODE[design] = model_code
        jax.clear_caches()  # the model was edited in this process, and JAX would go on scoring and decoding the old one

    def initialise(seed: jax.Array, names: tuple[str, ...]) -> Params:
        weights = params_of(construct(type(model), model.config, jax.random.key(seed)))
        moments = optimizer(1.0).init({name: weights[name] for name in trainable})
        state = State({name: weights[name] for name in trainable}, {name: weights[name] for name in frozen}, moments)
        state = jax.lax.with_sharding_constraint(state, shardings)  # each device makes only its own part
        return {name: x for name, x in by_name(state).items() if name in names}

    step = jax.jit(
        functools.partial(train_step, model, loss, optimizer, config.clip),
        out_shardings=(shardings, devices.split_along(None)),
        donate_argnums=0,
        compiler_options=hardware.compiler_options(model.config.remat),
    )
    code = hashlib.sha256((model_code + own_code).encode()).hexdigest()[:12]
    settings = config.optimizer, config.weight_decay, config.clip, config.shard, config.freeze_trunk
    key = design, settings, code, id(loss), id(trainer.own_optimizer)
    return _PROGRAMS.setdefault(key, Programs(step, jax.jit(initialise, static_argnums=1), code))


def _trace(trainer: Any) -> tuple[str, str]:
    """Digests of the model, and of the user's own functions."""
    config = replace(trainer.abstract.config, dtype="float32", remat=False, plain=True)
    time, (weights, _, moments), own = trainer.config.context or config.context, trainer.shapes, ""
    if trainer.loss:
        own += _digest(trainer.loss, Shape((1, time, config.vocab_size), "float32"), Shape((1, time), "int32"))
    if trainer.own_optimizer:
        own += _digest(lambda rate, *x: trainer.optimizer(rate).update(*x, step=0), 1.0, weights, moments, weights)

    def new_model_on_a_batch(tokens: jax.Array, loss_weights: jax.Array) -> object:
        rng = jax.random.split(jax.random.key(0), 1)
        return objective(construct(type(trainer.abstract), config, rng[0]), None, tokens, loss_weights, rng)

    return _digest(new_model_on_a_batch, Shape((1, time + 1), "int32"), Shape((config.lookahead, 1, time), "f")), own


def _digest(function: Callable[..., Any], *shapes: Any) -> str:
    traced = jax.make_jaxpr(lambda *arguments: function(*arguments))(*shapes)  # a new function, so it is traced anew
    constants = [np.asarray(devices.numbers_of(x)).tobytes() for x in traced.consts]
    return hashlib.sha256(re.sub(r" at 0x\w+", "", str(traced)).encode() + b"".join(constants)).hexdigest()
