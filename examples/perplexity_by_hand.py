"""Perplexity with one window at a time: python examples/perplexity_by_hand.py MODEL TEXT_FILE"""

import sys
from pathlib import Path

import jax
import numpy as np

import minillm

checkpoint = minillm.load(sys.argv[1])
text = Path(sys.argv[2]).read_text("utf-8")
tokens = np.array([checkpoint.tokenizer.start, *checkpoint.tokenizer.encode(text)])
window = checkpoint.model.config.context
stride = window // 2
forward = jax.jit(lambda model, inputs: jax.nn.log_softmax(model(inputs)))

nats = 0.0
scored = 1  # up to here; nothing predicts the start token
for begin in range(0, len(tokens), stride):
    span = tokens[begin : begin + window + 1]
    inputs, targets = span[:-1], span[1:]
    logprobs = np.array(forward(checkpoint.model, inputs[None]), float)[0]  # [time, vocab]
    of_targets = logprobs[np.arange(len(targets)), targets]

    new = begin + len(span) - scored  # the targets before these were scored by the last window
    nats -= of_targets[-new:].sum()
    scored += new
    if scored == len(tokens):
        break

loss = nats / (len(tokens) - 1)
bits_per_byte = nats / np.log(2) / len(text.encode())
print(f"Perplexity {np.exp(loss):.2f}, loss {loss:.4f}, bits per byte {bits_per_byte:.4f}")
