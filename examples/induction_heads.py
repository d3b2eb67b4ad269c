"""Find a model's induction heads, then ablate them: python examples/induction_heads.py [MODEL]

The input is a random sequence of tokens, repeated twice. The only way to predict the second half is to find the
previous occurrence of the current token, and copy the token after it. An induction head attends to exactly that token.
"""

import sys

import jax
import numpy as np

import minillm

checkpoint = minillm.load(sys.argv[1] if sys.argv[1:] else "openai-community/gpt2")
config, tokenizer, random = checkpoint.model.config, checkpoint.tokenizer, np.random.default_rng(0)
rows, length, count = 8, min(50, (config.context - 1) // 2), min(5, config.layers * config.heads // 2)
once = random.integers(tokenizer.vocab_size, size=(rows, length))
tokens = np.concatenate([np.full((rows, 1), tokenizer.start), once, once], axis=1)
repeat = np.arange(length + 1, 2 * length)  # the positions from which the next token can be copied

# The previous occurrence is `length` positions back, so the token after it is `length - 1` positions back.
weights = np.array(checkpoint.model.inspect(tokens).attention)  # [layers, rows, heads, queries, keys]
scores = weights[..., repeat, repeat - length + 1].mean(axis=(1, 3))
ranked = np.argsort(-scores, axis=None)  # a head's flat index is layer × heads + head
print("Weight on the token after the last occurrence:")
for number in ranked[: 2 * count]:
    print(f"  head {number // config.heads}.{number % config.heads:<3} {scores.flat[number]:.2f}")


def loss_on_the_repeat(silenced: np.ndarray) -> float:
    kept = np.ones(scores.shape)
    kept.flat[silenced] = 0
    # The activations at "h.N.heads" have the shape [batch, time, heads, head_dim].
    changes = {f"h.{layer}.heads": lambda x, keep=keep: x * keep[:, None] for layer, keep in enumerate(kept)}
    logits = minillm.intervene(checkpoint, changes).model(tokens)[:, repeat]
    return -float(jax.numpy.take_along_axis(jax.nn.log_softmax(logits), tokens[:, repeat + 1, None], axis=-1).mean())


print("Loss on the repeat, in nats:")
print(f"  all heads working: {loss_on_the_repeat(ranked[:0]):.2f}")
print(f"  the top {count} silenced: {loss_on_the_repeat(ranked[:count]):.2f}")
others = [loss_on_the_repeat(random.choice(ranked[count:], count, replace=False)) for _ in range(9)]
print(f"  {count} others silenced: {np.median(others):.2f} (median of 9 draws, {min(others):.2f} to {max(others):.2f})")
