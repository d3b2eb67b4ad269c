"""Log-probabilities of given tokens, without ever holding a large batch's logits at once."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from minillm.model.arithmetic import matmul
from minillm.model.gpt import GPT

LOGITS_AT_ONCE = {"cpu": 2**25, "accelerator": 2**29}  # per device


def target_logprobs(
    model: GPT, features: Float[Array, "batch time width"], targets: Int[Array, "batch time"]
) -> tuple[Float[Array, "batch time"], Bool[Array, "batch time"]]:
    """log p(target) at each position, and whether the target was the likeliest token."""
    config, (batch, time) = model.config, targets.shape
    hardware = "cpu" if jax.default_backend() == "cpu" else "accelerator"
    # Tensor cores want a multiple of 128 rows, which 50,257 is not. The padding gets no probability.
    matrix = jnp.pad(model.output_matrix, ((0, 0 if hardware == "cpu" else -config.vocab_size % 128), (0, 0)))
    ids = jnp.arange(len(matrix))

    def score(chunk: tuple) -> tuple:
        rows, wanted = chunk[0].reshape(-1, config.width), chunk[1].reshape(-1, 1)
        logits = jnp.where(ids < config.vocab_size, matmul(rows, matrix.T, config.dtype), -jnp.inf)
        logprobs = jnp.take_along_axis(logits, wanted, -1)[:, 0] - jax.nn.logsumexp(logits, -1)
        return logprobs.reshape(batch, -1), (logits.argmax(-1) == wanted[:, 0]).reshape(batch, -1)

    needed = batch * time * len(matrix) * config.lookahead / (LOGITS_AT_ONCE[hardware] * jax.device_count())
    if needed <= 1:
        return score((features, targets))
    # Go through time in chunks. The backward pass recomputes each chunk's logits instead of keeping them all.
    chunks = next((n for n in range(1, time) if n >= needed and time % n == 0), time)
    split = tuple(x.reshape(batch, chunks, -1, *x.shape[2:]).swapaxes(0, 1) for x in (features, targets))
    logprobs, correct = (x.swapaxes(0, 1).reshape(batch, time) for x in jax.lax.map(jax.checkpoint(score), split))
    return logprobs, correct
