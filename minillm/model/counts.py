"""How many parameters a model has, and how many FLOPs it takes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from jax.extend.core import jaxprs_in_params

from minillm.errors import require
from minillm.model.config import ModelConfig
from minillm.model.gpt import GPT
from minillm.model.weights import abstract_model, params_of, roles_of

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


def count_parameters(model: Any) -> ParameterCount:
    """Of a GPT, a Checkpoint or a ModelConfig, exactly. Given a config, nothing is allocated."""
    model = abstract_model(model) if isinstance(model, ModelConfig) else getattr(model, "model", model)
    require(isinstance(model, GPT), "count_parameters takes a Checkpoint, a GPT or a ModelConfig.")
    table = model.config.vocab_size * model.config.width
    squares = model.config.layers * model.config.width**2
    estimate = {"token embedding": table, "output matrix": table, "attention": 4 * squares, "mlp": 8 * squares}
    groups = dict.fromkeys([*TABLES.values(), "attention", "mlp", "biases", "layer norms", "future encoder"], 0)
    params = params_of(model)
    for name, role in roles_of(model).items():
        if role != "constant":
            group = _group(name.split("."), role)
            groups[group] = groups.get(group, 0) + params[name].size
    total = sum(groups.values())
    non_embedding = total - sum(groups[name] for name in TABLES.values())
    return ParameterCount(total, non_embedding, groups["future encoder"], sum(estimate.values()), groups, estimate)


MARKED_LENGTH = 101  # a prime that no other size is a multiple of, so a product's FLOPs show how they grow with it


def forward_flops(jaxpr: Any, length: int) -> float:
    """For each token of a sequence of `length`, given the program for one of MARKED_LENGTH.

    A product that grows with the square of the length is attention, of which the causal mask needs half.
    """
    share = length / MARKED_LENGTH / 2
    return sum(x * share if x % MARKED_LENGTH**2 == 0 else x for x in _products(jaxpr)) / MARKED_LENGTH


def _products(jaxpr: Any) -> Iterator[int]:
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            (summed, _), _ = equation.params["dimension_numbers"]
            terms = math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
            yield 2 * terms * equation.outvars[0].aval.size
        for inner in jaxprs_in_params(equation.params):
            yield from (x * equation.params.get("length", 1) for x in _products(inner))
