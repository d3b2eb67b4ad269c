"""Building a model of any subclass of GPT, and rejecting a subclass that would silently train incorrectly."""

import functools
from dataclasses import replace
from typing import Any, cast

import jax
from flax import nnx

from minillm.core.parameters import Params, named_leaves, params_of, with_params
from minillm.errors import require
from minillm.experiments.aux_loss import ignore_sowing
from minillm.experiments.fingerprint import fingerprint
from minillm.experiments.intervention import interventions
from minillm.model import GPT, ModelConfig
from minillm.system import hardware


def require_model_class(model_class: Any) -> None:
    require(
        isinstance(model_class, type) and issubclass(model_class, GPT),
        "model= takes a subclass of GPT: the class, not an instance.",
    )
    require(
        model_class.__call__ is GPT.__call__,
        f"{model_class.__name__} overrides __call__, which training never calls. Override forward or logits.",
    )


def construct(model_class: type[GPT], config: ModelConfig, key: jax.Array) -> GPT:
    """Return `model_class(config, key=key)`, with its bare arrays marked as data.

    During tracing, Flax would otherwise treat a bare array as a static attribute.
    """
    model = model_class(config, key=key)
    for _, module in nnx.iter_modules(model):
        for name, value in list(vars(module).items()):
            if isinstance(value, jax.core.Tracer):
                setattr(module, name, nnx.data(value))
    ignore_sowing(model)
    return model


@functools.cache
def abstract_model(config: ModelConfig, model_class: type[GPT] = GPT) -> GPT:
    """Return a model with shapes instead of arrays, which takes no memory. Raise an error if the class is invalid."""
    require_model_class(model_class)

    def build() -> GPT:
        model, seen = construct(model_class, config, jax.random.key(0)), {}  # type: ignore[var-annotated]
        require(model.config == config, f"{model_class.__name__} must pass its config to GPT.__init__ unchanged.")
        for name, variable in named_leaves(model).items():
            place = f"{model_class.__name__}'s {name}"
            require(not isinstance(variable, nnx.RngState), f"{place} is a stored RNG, which would repeat its numbers.")
            if isinstance(variable, nnx.Param):
                first = seen.setdefault(id(variable), name)
                require(first == name, f"{place} is also {first}, but training would untie them. Store it only once.")
        return model

    return jax.eval_shape(build)


def assemble(config: ModelConfig, params: Params, model_class: type[GPT] = GPT) -> GPT:
    return cast(GPT, with_params(abstract_model(config, model_class), params))


def without_heads(model: GPT) -> GPT:
    """Return the model without its look-ahead heads.

    A model whose future encoder has blocks is returned unchanged, because the encoder affects next-token prediction.
    """
    future = model.config.future
    if future is None or future.layers:
        return model
    return assemble(replace(model.config, future=None), params_of(model), type(model))


def require_rebuildable(model: GPT) -> None:
    """Raise an error if the model differs from what its class builds.

    A checkpoint stores arrays but no code, so a module that was replaced after construction would be lost.
    """

    def parts(model: GPT) -> dict[str, object]:
        found: dict[str, object] = {}
        for path, module in nnx.iter_modules(model):
            for name, x in vars(module).items():
                if not name.startswith("_"):
                    is_setting = isinstance(x, int | float | str | ModelConfig)
                    found[".".join(map(str, [*path, name]))] = x if is_setting else type(x).__qualname__
        return found | {name: array.shape for name, array in params_of(model).items()}

    require(not interventions(model), "Interventions cannot be saved. Use the checkpoint from before intervene.")
    have, built = parts(model), parts(abstract_model(model.config, type(model)))
    changed = sorted(name for name in have | built if have.get(name) != built.get(name))
    remedy = "Make that change in the __init__ of a subclass of GPT."
    require(not changed, f"This model's {''.join(changed[:1])} is not what {type(model).__name__} builds. {remedy}")


_LAST_SEEN: dict[object, str] = {}


def code_fingerprint(config: ModelConfig, model_class: type[GPT]) -> str:
    """Return the hash of the model's traced forward pass, and clear JAX's caches if it has changed in this process.

    Otherwise, after an edit in a notebook, JAX would keep running the programs that it compiled before the edit.
    """
    config = replace(config, dtype="float32", plain=True)

    def logits(tokens: jax.Array) -> jax.Array:
        return construct(model_class, config, jax.random.key(0))(tokens)

    with hardware.as_one_cpu():
        now = fingerprint(jax.make_jaxpr(logits)(jax.ShapeDtypeStruct((1, config.context), "int32")))
    if _LAST_SEEN.setdefault((config, model_class), now) != now:
        _LAST_SEEN[config, model_class] = now
        abstract_model.cache_clear()
        jax.clear_caches()
    return now
