"""A model is a config and a flat dictionary of named arrays. Files, optimizers and counting all use that view."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
from flax import nnx

from minillm.model.config import ModelConfig
from minillm.model.gpt import GPT
from minillm.model.layers import Linear

Weights = dict[str, Any]


def weights_of(model: GPT) -> Weights:
    """Names and shapes are GPT-2's, such as `h.0.attn.c_attn.weight` of [inputs, outputs]."""
    weights = {
        jax.tree_util.keystr(path[:-1], simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(model)
    }
    return weights | {name: weights[name].T for name, linear in _linears(model).items() if linear.turned}


def turn(model: GPT) -> None:
    """Store the matrices as [outputs, inputs], with which a CPU decodes faster. Only rounding differs."""
    for linear in _linears(model).values():
        linear.weight, linear.turned = nnx.Param(linear.weight.get_value().T), not linear.turned


def _linears(model: GPT) -> dict[str, Linear]:
    return {".".join(map(str, (*path, "weight"))): x for path, x in nnx.iter_modules(model) if isinstance(x, Linear)}


@functools.cache
def skeleton(config: ModelConfig) -> GPT:
    """A model with shapes in place of arrays, which takes no memory."""
    return jax.eval_shape(lambda: GPT(config, key=jax.random.key(0)))


def assemble(config: ModelConfig, weights: Weights) -> GPT:
    model = skeleton(config)
    return jax.tree.unflatten(jax.tree.structure(model), [weights[name] for name in weights_of(model)])


@dataclass(frozen=True)
class ParameterCount:
    total: int
    non_embedding: int  # without the token, position and output tables
    future: int
    estimate: int  # 12·L·D² + 2·V·D
    groups: dict[str, int]
    estimate_groups: dict[str, int]  # the estimate's share of each group, to show where the two differ


TABLES = {"wte": "token embedding", "wpe": "position embedding", "lm_head": "output matrix"}


def _group(name: str) -> str:
    owner = name.split(".")[0]
    if owner in TABLES:
        return TABLES[owner]
    if owner == "future":
        return "future encoder"
    if "ln_" in name:
        return "layer norms"
    return "biases" if name.endswith("bias") else "attention" if ".attn." in name else "mlp"


def count_parameters(model: GPT | ModelConfig) -> ParameterCount:
    """Count a model's parameters exactly. Given a config, nothing is allocated."""
    model = skeleton(model) if isinstance(model, ModelConfig) else model
    table, squares = model.config.vocab_size * model.config.width, model.config.layers * model.config.width**2
    estimate = {"token embedding": table, "output matrix": table, "attention": 4 * squares, "mlp": 8 * squares}
    groups = dict.fromkeys([*TABLES.values(), "attention", "mlp", "biases", "layer norms", "future encoder"], 0)
    for name, array in weights_of(model).items():
        groups[_group(name)] += array.size
    total = sum(groups.values())
    non_embedding = total - sum(groups[name] for name in TABLES.values())
    return ParameterCount(total, non_embedding, groups["future encoder"], sum(estimate.values()), groups, estimate)
