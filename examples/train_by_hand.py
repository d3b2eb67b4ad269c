"""Train, save, score and sample a small GPT with the core alone: python examples/train_by_hand.py [TEXT_FILE] [STEPS]

Without a file, the text is Python's own documentation. Each byte is one token, so no tokenizer is needed.
"""

import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import jax
import numpy as np

from minillm.core import checkpoint
from minillm.core.beam import beam_search
from minillm.core.config import Hyperparameters, ModelConfig
from minillm.core.decode import Sequence, generate
from minillm.core.gpt import GPT
from minillm.core.parameters import count_by_group
from minillm.core.perplexity import perplexity
from minillm.core.sampling import DecodingConfig
from minillm.core.train import Batch, train

text = Path(sys.argv[1]).read_bytes() if sys.argv[1:] else "\n".join(topics.values()).encode()
steps = int(sys.argv[2]) if sys.argv[2:] else 600
tokens = np.frombuffer(text, np.uint8).astype(np.int32)
train_tokens, val_tokens = np.split(tokens, [len(tokens) * 9 // 10])  # hold out the last tenth

config = ModelConfig(vocab_size=256, context=64, layers=2, heads=4, width=64)
untrained = GPT(config, key=jax.random.key(0))
print(f"{sum(count_by_group(untrained).values()):,} parameters")


def get_batch(step: int) -> Batch:
    """Return 16 random windows of the text. Each has one token more than the context: the last target."""
    starts = np.random.default_rng(step).integers(len(train_tokens) - config.context, size=(16, 1))
    windows = train_tokens[starts + np.arange(config.context + 1)]
    return Batch(windows, loss_weights=np.ones((16, config.context), np.float32))


model = untrained
for model, metrics in train(untrained, get_batch, Hyperparameters(steps=steps)):  # noqa: B007
    if metrics["step"] % 100 == 0:
        print(f"Step {metrics['step']}: loss {metrics['loss']:.3f}")

with tempfile.TemporaryDirectory() as folder:  # name a folder of your own to keep the model
    checkpoint.save(model, Path(folder, "model"))
    model = checkpoint.load(Path(folder, "model"))

val_perplexity = perplexity(model, val_tokens.tolist())
print(f"Held-out loss {np.log(val_perplexity):.3f}, perplexity {val_perplexity:.2f} per byte")

prompt = list(b"The ")
[sampled] = generate(model, [prompt], 100, DecodingConfig(temperature=0.8, top_p=0.9, seed=0))
print("Sampled:", bytes(prompt + sampled).decode(errors="replace"))

best = Sequence(prompt, max_new_tokens=40)
beam_search(model, [best], DecodingConfig(no_repeat_ngram=4), num_beams=4)
print("Beam search:", bytes(prompt + best.tokens).decode(errors="replace"))
