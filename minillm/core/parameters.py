"""How many parameters a model has."""

from dataclasses import dataclass
from typing import Any

from minillm.core.config import ModelConfig
from minillm.core.gpt import GPT
from minillm.errors import require
from minillm.experiments.model_class import abstract_model, params_of, roles_of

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
