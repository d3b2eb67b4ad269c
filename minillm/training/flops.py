"""How many FLOPs a traced program takes, counted from its matrix products."""

import math
from collections.abc import Callable
from typing import Any

from jax.extend.core import jaxprs_in_params


def flops_per_token(trace: Callable[[int], Any]) -> tuple[float, float]:
    """a and b in a + b · length, given the program for one sequence of any length.

    What grows with the length is attention, of which the causal mask needs half.
    """
    short, long = (_products(trace(length).jaxpr) / length for length in (32, 64))
    growth = (long - short) / 32
    return short - 32 * growth, growth / 2


def _products(jaxpr: Any) -> int:
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            (summed, _), _ = equation.params["dimension_numbers"]
            terms = math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
            total += 2 * terms * equation.outvars[0].aval.size
        turns = equation.params.get("length", 1)  # of a loop
        total += sum(turns * _products(inner) for inner in jaxprs_in_params(equation.params))
    return total
