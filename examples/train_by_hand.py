"""A whole training loop in plain JAX and optax: python examples/train_by_hand.py TEXT_FILE [STEPS]"""

import sys
from pathlib import Path

import jax
import numpy as np
import optax

import minillm

text = Path(sys.argv[1]).read_text("utf-8")
steps = int(sys.argv[2]) if sys.argv[2:] else 300
cut = len(text) * 9 // 10

tokenizer = minillm.load_tokenizer("bytes")
tokens = np.array(tokenizer.encode(text[:cut]))
config = minillm.ModelConfig(vocab_size=tokenizer.vocab_size, context=32, layers=1, heads=2, width=32)
model = minillm.GPT(config, key=jax.random.key(0))  # a pytree, so JAX and optax take it as it is

optimizer = optax.adamw(optax.linear_schedule(0.01, 0, steps))
state = optimizer.init(model)


def mean_loss(model: minillm.GPT, rows: jax.Array) -> jax.Array:
    """Each position predicts the token after it."""
    logits = model(rows[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:]).mean()


@jax.jit
def train_step(model: minillm.GPT, state: optax.OptState, rows: jax.Array) -> tuple:
    loss, grads = jax.value_and_grad(mean_loss)(model, rows)
    updates, state = optimizer.update(grads, state, model)
    return optax.apply_updates(model, updates), state, loss


random = np.random.default_rng(0)
for step in range(steps):
    begins = random.integers(len(tokens) - config.context, size=(16, 1))
    model, state, loss = train_step(model, state, tokens[begins + np.arange(config.context + 1)])
    if step % 50 == 0:
        print(f"Step {step}: loss {loss:.3f}")

checkpoint = minillm.Checkpoint(model, tokenizer)  # minillm.save(checkpoint, "folder") would keep it
result = minillm.perplexity(checkpoint, text[cut:])
print(f"Held-out loss {result.loss:.3f}")
