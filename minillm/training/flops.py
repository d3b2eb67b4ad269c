"""Counting the FLOPs of a traced program from its matmuls."""

import math
from collections.abc import Callable
from typing import Any

from jax.extend.core import jaxprs_in_params


def flops_per_token(trace: Callable[[int], Any]) -> tuple[float, float]:
    """Return (a, b) such that one token costs a + b · length FLOPs. `trace(length)` traces a single sequence.

    The term that grows with the length is attention. It is halved, because the causal mask hides half of the scores.
    """
    short, long = (_matmul_flops(trace(length).jaxpr) / length for length in (32, 64))
    growth = (long - short) / 32
    return short - 32 * growth, growth / 2


def _matmul_flops(jaxpr: Any) -> int:
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            (summed, _), _ = equation.params["dimension_numbers"]
            terms = math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
            total += 2 * terms * equation.outvars[0].aval.size
        iterations = equation.params.get("length", 1)  # the number of iterations, if this is a loop
        total += sum(iterations * _matmul_flops(inner) for inner in jaxprs_in_params(equation.params))
    return total
