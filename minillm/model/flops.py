"""How many FLOPs a traced program takes, counted from its matrix products."""

import math
from typing import Any

from jax.extend.core import jaxprs_in_params


def count_flops(jaxpr: Any) -> float:
    """A product for each row and each head is attention, of which the causal mask needs half."""
    total = 0.0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            (summed, _), (batch_axes, _) = equation.params["dimension_numbers"]
            terms = math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
            share = 0.5 if len(batch_axes) >= 2 else 1
            total += share * 2 * terms * equation.outvars[0].aval.size
        turns = equation.params.get("length", 1)  # of a loop
        total += sum(turns * count_flops(inner) for inner in jaxprs_in_params(equation.params))
    return total
