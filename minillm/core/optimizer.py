"""The optimizer: Muon for the matrices of the linear layers and AdamW for everything else, or AdamW alone.

Both move each parameter by −lr · (direction + weight_decay · parameter). They differ in the direction:

- AdamW divides a running mean of the gradient by the square root of a running mean of the squared gradient.
- Muon takes a running mean of a matrix's gradient and orthogonalizes it, which sets all its singular values near 1.
  The rare directions in the gradient are then learned as quickly as the common ones.

Here Muon works on square tiles of each matrix (see `to_tiles`). A matrix that starts at zero, of which only the future
encoder has any, uses AdamW, because Muon would give it a full-sized update however small its gradient is.

The optax library does the arithmetic. An optax optimizer is a pair of functions, `init` and `update`. It stores
nothing itself: the running averages are passed in and out as `opt_state`.
"""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from .config import Hyperparameters
from .parameters import MATRICES, Params


def make_optimizer(
    settings: Hyperparameters, roles: dict[str, str], width: int, lr: Any, orthogonalize_fn: Callable | None = None
) -> optax.GradientTransformationExtraArgs:
    """Return the optimizer for one step, whose learning rate is `lr`.

    `orthogonalize_fn` is a hook that replaces `orthogonalize_all`, so that several devices can share that work.
    """

    def uses_muon(name: str) -> bool:
        return settings.optimizer == "muon" and roles[name] == "matrix"

    def init(params: Params) -> Params:
        """The state is a flat dictionary, so it can be saved like the weights. Only AdamW needs a variance."""
        momentum = {f"momentum.{name}": jnp.zeros_like(x) for name, x in params.items()}
        variance = {f"variance.{name}": jnp.zeros_like(x) for name, x in params.items() if not uses_muon(name)}
        return momentum | variance

    def update(grads: Params, opt_state: Params, params: Params, *, step: Any) -> tuple[Params, Params]:
        """Return the change of each parameter, and the new state."""

        def stored(kind: str, names: Params) -> Params:
            return {name: opt_state[f"{kind}.{name}"] for name in names}

        # AdamW's direction, with β₁ = 0.9 and β₂ = 0.95. optax calls the momentum `mu` and the variance `nu`.
        others = {name: grad for name, grad in grads.items() if not uses_muon(name)}
        adam = optax.ScaleByAdamState(step, stored("momentum", others), stored("variance", others))
        directions, adam = optax.scale_by_adam(b2=0.95).update(others, adam)

        # Muon's direction: Nesterov momentum, which optax calls a `trace`, followed by orthogonalization.
        matrices = {name: grad for name, grad in grads.items() if uses_muon(name)}
        muon = optax.TraceState(stored("momentum", matrices))
        nesterov, muon = optax.trace(0.95, nesterov=True).update(matrices, muon)
        directions |= (orthogonalize_fn or orthogonalize_all)(nesterov, width)

        if "wte.weight" in directions:  # it is absent when the embedding is frozen
            directions["wte.weight"] *= settings.embedding_rate

        decay = {name: settings.weight_decay if roles[name] in MATRICES else 0.0 for name in params}
        updates = {name: -lr * (directions[name] + decay[name] * x) for name, x in params.items()}
        momentum = {f"momentum.{name}": x for name, x in (adam.mu | muon.trace).items()}
        variance = {f"variance.{name}": x for name, x in adam.nu.items()}
        return updates, momentum | variance

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


def orthogonalize(stack: Float[Array, "count rows columns"]) -> Float[Array, "count rows columns"]:
    """Approximate U·Vᵀ for each matrix U·S·Vᵀ in the stack, with a few Newton-Schulz iterations.

    The result is scaled to an RMS of 0.2, which is typical of AdamW's directions, so one learning rate suits both.
    """
    matrix_axes = optax.contrib.MuonDimensionNumbers(1, 2)
    # With beta=0, optax's Muon has no momentum of its own, and only runs the iterations.
    newton_schulz = optax.contrib.scale_by_muon(beta=0, weight_dimension_numbers=matrix_axes)
    orthogonal, _ = newton_schulz.update(stack, newton_schulz.init(stack))
    return orthogonal * 0.2 * max(stack.shape[1:]) ** 0.5


def orthogonalize_all(matrices: Params, width: int, orthogonalize_stack: Callable | None = None) -> Params:
    """Cut the matrices into tiles, orthogonalize each tile, and put the matrices back together.

    All the tiles of one shape are processed as a single stack, which compiles and runs faster than one at a time.
    """
    grids = {name: to_tiles(matrix, width) for name, matrix in matrices.items()}
    result = {}
    for shape in dict.fromkeys(grid.shape[2:] for grid in grids.values()):  # each distinct shape of tile
        tiles = {name: grid.reshape(-1, *shape) for name, grid in grids.items() if grid.shape[2:] == shape}
        stack = (orthogonalize_stack or orthogonalize)(jnp.concatenate(list(tiles.values())))
        ends = list(accumulate(map(len, tiles.values())))  # where each matrix's tiles end in the stack
        for name, own in zip(tiles, jnp.split(stack, ends), strict=False):
            # This is the inverse of `to_tiles`.
            result[name] = own.reshape(grids[name].shape).swapaxes(1, 2).reshape(matrices[name].shape)
    return result


def to_tiles(matrix: Array, width: int) -> Float[Array, "down across rows columns"]:
    """Cut a matrix into a grid of width × width tiles. A matrix that does not divide evenly stays as one tile.

    Standard Muon orthogonalizes whole matrices. Tiles are for speed: they give most matrices the same shape, so that
    they fit in one stack. Without grouped-query attention, they also separate the query, key and value projections.
    """
    rows, columns = matrix.shape[-2:]
    tile = (width, width) if rows % width == columns % width == 0 else (rows, columns)
    # [down, rows, across, columns] becomes [down, across, rows, columns].
    return matrix.reshape(-1, tile[0], columns // tile[1], tile[1]).swapaxes(1, 2)
