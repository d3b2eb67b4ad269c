"""A model's parameters as a flat dictionary, like PyTorch's `state_dict`, and exact parameter counts.

The optimizer and the checkpoint files work on this dictionary. The model object only gives it structure.
"""

from typing import Any

import jax
from flax import nnx

from .config import ModelConfig
from .gpt import GPT

Params = dict[str, Any]  # from a name such as "h.0.attn.c_attn.weight" to an array
MATRICES = ("table", "matrix", "zero_init")  # the roles that get weight decay
TABLES = {"wte": "token embedding", "wpe": "position embedding", "lm_head": "output matrix"}


def params_of(model: GPT) -> Params:
    """Return the model's arrays by name."""
    return {name: x.get_value() if isinstance(x, nnx.Variable) else x for name, x in named_leaves(model).items()}


def with_params(model: GPT, params: Params) -> GPT:
    """Return a copy of the model that holds these arrays instead of its own."""
    return jax.tree.unflatten(jax.tree.structure(model), [params[name] for name in named_leaves(model)])


def roles_of(model: GPT) -> dict[str, str]:
    """Return the role of each array, which decides how the optimizer treats it.

    table       an embedding, or an untied LM head
    matrix      the weights of a linear layer
    zero_init   the weights of a linear layer that starts at zero
    norm        the gain or bias of a norm
    bias        the bias of a linear layer
    constant    an array that is not an `nnx.Param`, and is never trained
    """

    def role(leaf: Any) -> str:
        if not isinstance(leaf, nnx.Param):
            return "constant"
        # A parameter that you add without a role gets one from its shape.
        return leaf.get_metadata().get("role") or ("matrix" if leaf.get_value().ndim >= 2 else "bias")

    return {name: role(leaf) for name, leaf in named_leaves(model).items()}


def named_leaves(tree: Any) -> dict[str, Any]:
    """Flatten a model, or any nested container, into a dictionary of its parameters and arrays by their paths."""
    leaves = jax.tree.leaves_with_path(tree, is_leaf=lambda x: isinstance(x, nnx.Variable))
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in leaves
        if not isinstance(leaf, nnx.Intermediate)  # a value recorded during a forward pass is not a weight
    }


def empty_model(config: ModelConfig, model_class: type[GPT] = GPT) -> GPT:
    """Build a model that has shapes in place of arrays, like PyTorch's meta device. It takes no memory."""
    return jax.eval_shape(lambda: model_class(config, key=jax.random.key(0)))


def count_by_group(model: GPT) -> dict[str, int]:
    """Count the trainable parameters exactly, by kind. To count without allocating, pass `empty_model(config)`."""
    groups = dict.fromkeys([*TABLES.values(), "attention", "mlp", "biases", "layer norms", "future encoder"], 0)
    params = params_of(model)
    for name, role in roles_of(model).items():
        if role != "constant":
            group = _group(name.split("."), role)
            groups[group] = groups.get(group, 0) + params[name].size
    return groups


def _group(path: list[str], role: str) -> str:
    """Choose the group in which a parameter is counted. `path` is its name, split at the dots."""
    if path[0] in TABLES:
        return TABLES[path[0]]
    if path[0] == "future":
        return "future encoder"
    if role in ("norm", "bias"):
        return "layer norms" if role == "norm" else "biases"
    return "attention" if "attn" in path else "mlp" if "mlp" in path else "other"
