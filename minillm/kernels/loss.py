"""Cross-entropy without ever holding a large batch's logits at once."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from minillm import hardware
from minillm.kernels import Arithmetic
from minillm.kernels.products import matmul


def token_losses(config: Arithmetic, model: Any, features: Array, targets: Array) -> tuple[Array, Array]:
    (batch, time), vocab = targets.shape, len(model.output_matrix)
    matrix = jnp.pad(model.output_matrix, ((0, -vocab % hardware.vocabulary_multiple()), (0, 0)))
    needed = batch * time * len(matrix) * config.lookahead / (hardware.logits_at_once() * jax.device_count())
    chunks = next((n for n in range(1, time) if n >= needed and time % n == 0), time)

    def score(chunk: tuple[Array, Array]) -> tuple[Array, Array]:
        # A column per position: a CPU sums down columns faster, and the large matrix needs no transposing.
        columns, wanted = chunk
        logits = matmul(matrix, columns, config.dtype)[:vocab]
        losses = jax.nn.logsumexp(logits, 0) - jnp.take_along_axis(logits, wanted[None], 0)[0]
        return losses, logits.argmax(0) == wanted

    columns = features.reshape(batch, chunks, -1, config.width).transpose(1, 3, 0, 2).reshape(chunks, config.width, -1)
    wanted = targets.reshape(batch, chunks, -1).swapaxes(0, 1).reshape(chunks, -1)
    # With many chunks of time, the backward pass recomputes each one's logits instead of keeping them all.
    scored = jax.lax.map(jax.checkpoint(score) if chunks > 4 else score, (columns, wanted))
    losses, correct = (x.reshape(chunks, batch, -1).swapaxes(0, 1).reshape(batch, time) for x in scored)
    return losses, correct
