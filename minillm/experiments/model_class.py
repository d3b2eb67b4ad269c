"""A model is a class, a config and a flat dictionary of named arrays. Files and optimizers use that view."""

import functools
from dataclasses import replace
from typing import Any

import jax
from flax import nnx

from minillm.core.config import ModelConfig
from minillm.core.gpt import GPT
from minillm.errors import require
from minillm.experiments import source
from minillm.experiments.aux_loss import ignore_sowing
from minillm.experiments.fingerprint import fingerprint
from minillm.experiments.intervention import interventions

Params = dict[str, Any]  # arrays on a device or on the host, or only their shapes
MATRICES = ("table", "matrix", "zero_init")  # the roles that decay in training, and that bfloat16 rounds


def named_arrays(tree: Any) -> dict[str, Any]:
    """The leaves of any tree by their paths. A Flax variable counts as one, unless it only holds what was sown."""
    leaves = jax.tree.leaves_with_path(tree, is_leaf=lambda x: isinstance(x, nnx.Variable))
    kept = ((path, leaf) for path, leaf in leaves if not isinstance(leaf, nnx.Intermediate))
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in kept}


def params_of(model: GPT) -> Params:
    """Names and shapes are GPT-2's, such as `h.0.attn.c_attn.weight` of [inputs, outputs]."""
    return {name: x.get_value() if isinstance(x, nnx.Variable) else x for name, x in named_arrays(model).items()}


def roles_of(model: GPT) -> dict[str, str]:
    """What each array is for: a table, matrix, zero_init (a matrix that starts at zero), norm, bias or constant.

    A parameter that names no role is a matrix if it has two axes or more. What is not a parameter is never trained.
    """

    def role(variable: Any) -> str:
        if not isinstance(variable, nnx.Param):
            return "constant"
        return variable.get_metadata().get("role") or ("matrix" if variable.get_value().ndim >= 2 else "bias")

    return {name: role(variable) for name, variable in named_arrays(model).items()}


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
    """`model_class(config, key=key)`. While it is being traced, Flax would take a bare array for a fixed setting."""
    model = model_class(config, key=key)
    for _, module in nnx.iter_modules(model):
        for name, value in list(vars(module).items()):
            if isinstance(value, jax.core.Tracer):
                setattr(module, name, nnx.data(value))
    if not source.is_stock(model):
        ignore_sowing(model)
    return model


@functools.cache
def abstract_model(config: ModelConfig, model_class: type[GPT] = GPT) -> GPT:
    """A model with shapes in place of arrays, which takes no memory. It refuses a class that would go wrong."""
    require_model_class(model_class)

    def build() -> GPT:
        model, seen = construct(model_class, config, jax.random.key(0)), {}  # type: ignore[var-annotated]
        require(model.config == config, f"{model_class.__name__} must pass its config to GPT.__init__ unchanged.")
        for name, variable in named_arrays(model).items():
            place = f"{model_class.__name__}'s {name}"
            require(not isinstance(variable, nnx.RngState), f"{place} is a stored RNG, whose draws would never change.")
            if isinstance(variable, nnx.Param):
                first = seen.setdefault(id(variable), name)
                require(first == name, f"{place} is also {first}, and the two would train apart. Keep it in one place.")
        return model

    return jax.eval_shape(build)


def assemble(config: ModelConfig, params: Params, model_class: type[GPT] = GPT) -> GPT:
    model = abstract_model(config, model_class)
    return jax.tree.unflatten(jax.tree.structure(model), [params[name] for name in params_of(model)])


def without_heads(model: GPT) -> GPT:
    """The ordinary model under look-ahead heads. An encoder with blocks stays, since it changes the next token."""
    future = model.config.future
    if future is None or future.layers:
        return model
    return assemble(replace(model.config, future=None), params_of(model), type(model))


def require_rebuildable(model: GPT) -> None:
    """Files hold arrays and no code, so a part that was swapped in after construction would be lost."""

    def parts(model: GPT) -> dict[str, object]:
        found: dict[str, object] = {}
        for path, module in nnx.iter_modules(model):
            for name, x in vars(module).items():
                if not name.startswith("_"):
                    is_setting = isinstance(x, int | float | str | ModelConfig)
                    found[".".join(map(str, [*path, name]))] = x if is_setting else type(x).__qualname__
        return found | {name: array.shape for name, array in params_of(model).items()}

    require(not interventions(model), "No file can hold an intervention. Use the checkpoint from before intervene.")
    have, built = parts(model), parts(abstract_model(model.config, type(model)))
    changed = sorted(name for name in have | built if have.get(name) != built.get(name))
    remedy = "Make that change in the __init__ of a subclass of GPT."
    require(not changed, f"This model's {''.join(changed[:1])} is not what {type(model).__name__} builds. {remedy}")


_LAST_SEEN: dict[object, str] = {}


def notice_edits(config: ModelConfig, model_class: type[GPT]) -> str:
    """The model's fingerprint. After an edit in this process, JAX would go on running the programs from before it."""
    config = replace(config, dtype="float32", plain=False)

    def logits(tokens: jax.Array) -> jax.Array:
        key = jax.random.key(0)
        return construct(model_class, replace(config, plain=True), key)(tokens, key=key)

    tokens = jax.ShapeDtypeStruct((1, config.context), "int32")
    stock = source.is_stock(abstract_model(config, model_class))
    now = "stock" if stock else fingerprint(jax.make_jaxpr(logits)(tokens))
    if _LAST_SEEN.setdefault((config, model_class), now) != now:
        _LAST_SEEN[config, model_class] = now
        abstract_model.cache_clear()
        jax.clear_caches()
    return now
