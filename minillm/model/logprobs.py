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
    # Tensor cores want a multiple of 128 rows, which 50,257 is not.
    matrix = jnp.pad(model.output_matrix, ((0, 0 if hardware == "cpu" else -config.vocab_size % 128), (0, 0)))
    needed = batch * time * len(matrix) * config.lookahead / (LOGITS_AT_ONCE[hardware] * jax.device_count())
    chunks = next((n for n in range(1, time) if n >= needed and time % n == 0), time)

    def score(chunk: tuple) -> tuple:
        # A column per position: a CPU sums down columns faster, and the large matrix needs no transposing.
        columns, wanted = chunk
        logits = matmul(matrix, columns, config.dtype)[: config.vocab_size]
        logprobs = jnp.take_along_axis(logits, wanted[None], 0)[0] - jax.nn.logsumexp(logits, 0)
        return logprobs, logits.argmax(0) == wanted

    columns = features.reshape(batch, chunks, -1, config.width).transpose(1, 3, 0, 2).reshape(chunks, config.width, -1)
    wanted = targets.reshape(batch, chunks, -1).swapaxes(0, 1).reshape(chunks, -1)
    # With many chunks of time, the backward pass recomputes each one's logits instead of keeping them all.
    scored = jax.lax.map(jax.checkpoint(score) if chunks > 4 else score, (columns, wanted))
    logprobs, correct = (x.reshape(chunks, batch, -1).swapaxes(0, 1).reshape(batch, time) for x in scored)
    return logprobs, correct
