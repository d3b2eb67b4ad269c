"""Change the block, and see whether it helps: python examples/own_block.py TEXT_FILE OUT_FOLDER [STEPS]"""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
from flax import nnx

import minillm


class ParallelBlock(minillm.Block):
    """As in GPT-J and PaLM: the MLP reads the block's input, instead of waiting for attention."""

    def __call__(self, x: jax.Array, positions: jax.Array, cache: Any, keys: jax.Array | None) -> tuple:
        attended, cache = self.attn(self.ln_1(x), positions, cache, keys)
        return x + attended + self.mlp(self.ln_2(x)), cache


class ParallelGPT(minillm.GPT):
    def __init__(self, config: minillm.ModelConfig, *, key: jax.Array):
        super().__init__(config, key=key)
        rngs = nnx.Rngs(jax.random.fold_in(key, 1))
        self.h = nnx.List([ParallelBlock(config, rngs) for _ in range(config.layers)])


data, out = sys.argv[1], Path(sys.argv[2])
config = minillm.TrainConfig(data=data, preset="micro", steps=int(sys.argv[3]) if sys.argv[3:] else None)
for name, kind in {"stock": minillm.GPT, "parallel": ParallelGPT}.items():
    result = minillm.train(replace(config, out=out / name), model=kind, progress=True)
    checkpoint = minillm.load(result.run, model=kind)  # a run stores weights, never code
    [sample] = minillm.generate(checkpoint, "The", max_new_tokens=20, seed=0)
    print(f"{name}: {result.validation.bits_per_byte:.3f} bits per byte. {sample.prompt + sample.text!r}")

# One run of each says little: a second seed shows how much of the difference is chance.
print(minillm.compare([out / "stock", out / "parallel"]).reason)
