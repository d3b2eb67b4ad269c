"""A model is a class, a config and a flat dictionary of named arrays. Files and optimizers use that view."""

import functools
from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Any

import jax
from flax import nnx

from minillm.errors import require
from minillm.model.config import ModelConfig
from minillm.model.gpt import GPT
from minillm.model.intervention import interventions

Params = dict[str, Any]  # arrays on a device or on the host, or only their shapes
MATRICES = ("table", "matrix", "zero_init")  # the roles that decay in training, and that bfloat16 rounds


def named_arrays(tree: Any) -> dict[str, Any]:
    """The leaves of any tree by their paths. A Flax variable counts as one."""
    leaves = jax.tree.leaves_with_path(tree, is_leaf=lambda x: isinstance(x, nnx.Variable))
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def params_of(model: GPT) -> Params:
    """Names and shapes are GPT-2's, such as `h.0.attn.c_attn.weight` of [inputs, outputs]."""
    return dict(zip(named_arrays(model), jax.tree.leaves(model), strict=True))


def roles_of(model: GPT) -> dict[str, str]:
    """What each array is for: a table, matrix, zero_init (a matrix that starts at zero), norm, bias or constant.

    A parameter that names no role is a matrix if it has two axes or more. What is not a parameter is never trained.
    """

    def role(variable: Any) -> str:
        if not isinstance(variable, nnx.Param):
            return "constant"
        return variable.get_metadata().get("role", "matrix" if variable.get_value().ndim >= 2 else "bias")

    return {name: role(variable) for name, variable in named_arrays(model).items()}


def require_model_class(model_class: Any) -> None:
    require(
        isinstance(model_class, type) and issubclass(model_class, GPT),
        "model= takes a subclass of GPT: the class, not an instance.",
    )
    for method in ["__call__"]:
        require(
            getattr(model_class, method) is getattr(GPT, method),
            f"{model_class.__name__} overrides {method}, which training never calls. Override forward or logits.",
        )


def construct(model_class: type[GPT], config: ModelConfig, key: jax.Array) -> GPT:
    """`model_class(config, key=key)`. While it is being traced, Flax would take a bare array for a fixed setting."""
    model = model_class(config, key=key)
    for _, module in nnx.iter_modules(model):
        for name, value in list(vars(module).items()):
            if isinstance(value, jax.core.Tracer):
                setattr(module, name, nnx.data(value))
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


def assemble(config: ModelConfig, weights: Params, model_class: type[GPT] = GPT) -> GPT:
    model = abstract_model(config, model_class)
    return jax.tree.unflatten(jax.tree.structure(model), [weights[name] for name in params_of(model)])


def without_drafter(model: GPT) -> GPT:
    """The model that a drafter was attached to."""
    config = model.config
    return assemble(replace(config, future=None), params_of(model), type(model)) if config.drafts_only else model


def require_rebuildable(model: GPT) -> None:
    """Files hold arrays and no code, so a part that was swapped in after construction would be lost."""

    def parts(model: GPT) -> dict[str, object]:
        modules = {".".join(map(str, path)): type(module).__qualname__ for path, module in nnx.iter_modules(model)}
        return modules | {name: array.shape for name, array in params_of(model).items()}

    require(not interventions(model), "No file can hold an intervention. Use the checkpoint from before intervene.")
    have, built = parts(model), parts(abstract_model(model.config, type(model)))
    changed = sorted(name for name in have | built if have.get(name) != built.get(name))
    remedy = "Make that change in the __init__ of a subclass of GPT."
    require(not changed, f"This model's {''.join(changed[:1])} is not what {type(model).__name__} builds. {remedy}")


def has_own_parts(model: GPT) -> bool:
    """Whether a user wrote any of it."""
    classes = {type(module) for _, module in nnx.iter_modules(model)} - {nnx.List}
    return bool(interventions(model)) or any(not part.__module__.startswith("minillm.") for part in classes)


TABLES = {"wte": "token embedding", "wpe": "position embedding", "lm_head": "output matrix"}


@dataclass(frozen=True)
class ParameterCount:
    total: int
    non_embedding: int  # without the token, position and output tables
    future: int
    estimate: int  # 12·L·D² + 2·V·D
    groups: dict[str, int]
    estimate_groups: dict[str, int]  # the estimate's share of each group, to show where the two differ


def _group(path: list[str], role: str) -> str:
    by_owner = TABLES | {"future": "future encoder"}
    by_role = {"norm": "layer norms", "bias": "biases"}
    by_place = "attention" if "attn" in path else "mlp" if "mlp" in path else "other"
    return by_owner.get(path[0]) or by_role.get(role) or by_place


def count_parameters(model: GPT | ModelConfig) -> ParameterCount:
    """Count a model's parameters exactly. Given a config, nothing is allocated."""
    model = abstract_model(model) if isinstance(model, ModelConfig) else model
    table = model.config.vocab_size * model.config.width
    squares = model.config.layers * model.config.width**2
    estimate = {"token embedding": table, "output matrix": table, "attention": 4 * squares, "mlp": 8 * squares}
    groups = dict.fromkeys([*TABLES.values(), "attention", "mlp", "biases", "layer norms", "future encoder"], 0)
    weights = params_of(model)
    for name, role in roles_of(model).items():
        if role != "constant":
            group = _group(name.split("."), role)
            groups[group] = groups.get(group, 0) + weights[name].size
    total = sum(groups.values())
    non_embedding = total - sum(groups[name] for name in TABLES.values())
    return ParameterCount(total, non_embedding, groups["future encoder"], sum(estimate.values()), groups, estimate)


def flops_per_token(model: GPT, trained: Container[str], length: int) -> int:
    """Of training on sequences of this length: 2 for each weight of each product, and 4 more for its gradients."""
    config, roles = model.config, roles_of(model)
    sizes = {name: x.size for name, x in params_of(model).items() if roles[name] in ("matrix", "zero_init")}
    lm_head, attention = config.lookahead * config.vocab_size * config.width, config.blocks * length * config.width
    sizes["wte.weight"] = lm_head + attention  # these are trained if the trunk is
    return sum((6 if name in trained else 2) * size for name, size in sizes.items())
