"""The core's exact parameter counts, next to the usual estimate."""

from dataclasses import dataclass
from typing import Any

from minillm.core import config, gpt
from minillm.core.parameters import TABLES, count_by_group, empty_model
from minillm.errors import require


@dataclass(frozen=True)
class ParameterCount:
    total: int
    non_embedding: int  # the total without the token embedding, the position embedding and the LM head
    future: int  # the parameters of the future encoder and the look-ahead heads
    estimate: int  # 12 · layers · width² + 2 · vocab_size · width, which assumes an untied LM head
    groups: dict[str, int]  # the exact count for each kind of parameter
    estimate_groups: dict[str, int]  # the estimate for each kind, which shows where it is off


def count_parameters(model: Any) -> ParameterCount:
    """Count the parameters of a Checkpoint, a GPT or a ModelConfig. For a config, no memory is allocated."""
    model = empty_model(model) if isinstance(model, config.ModelConfig) else getattr(model, "model", model)
    require(isinstance(model, gpt.GPT), "count_parameters takes a Checkpoint, a GPT or a ModelConfig.")
    # In each block, attention has four matrices of width × width, and the MLP has two of width × 4 · width.
    table, squares = model.config.vocab_size * model.config.width, model.config.layers * model.config.width**2
    estimate = {"token embedding": table, "output matrix": table, "attention": 4 * squares, "mlp": 8 * squares}
    groups = count_by_group(model)
    total, tables = sum(groups.values()), sum(groups[name] for name in TABLES.values())
    return ParameterCount(total, total - tables, groups["future encoder"], sum(estimate.values()), groups, estimate)
