"""An ablation of ALiBi against RoPE, over three seeds: python examples/own_block.py TEXT_FILE OUT_FOLDER [STEPS]"""

import sys
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
from flax import nnx

import minillm


class ALiBi(minillm.Attention):
    """ALiBi (Press et al., 2021): subtract slope × distance from each attention score, with one slope per head."""

    def score_mod(self, scores: jax.Array, q_idx: jax.Array, kv_idx: jax.Array) -> jax.Array:
        slopes = 2 ** (-8 * jnp.arange(1, self.config.heads + 1) / self.config.heads)
        return scores - slopes[:, None, None] * (q_idx - kv_idx)


class ALiBiGPT(minillm.GPT):
    def __init__(self, config: minillm.ModelConfig, *, key: jax.Array):
        super().__init__(config, key=key)
        # RoPE is applied inside attention, so giving attention a config with other positions turns RoPE off.
        without_rope = replace(config, positions="learned")
        for block in self.h:
            stock, block.attn = block.attn, ALiBi(without_rope, nnx.Rngs(0))
            nnx.update(block.attn, nnx.state(stock))  # so that a seed gives both variants the same initial weights


data, out, steps = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else 300
config = minillm.TrainConfig(data=data, preset="micro", layers=2, heads=4, steps=steps, eval_every=steps)
variants = {"rope": minillm.GPT, "alibi": ALiBiGPT}

classes = {}  # maps each run's folder to its model class, because checkpoints store weights but no code
for name, model in variants.items():
    for seed in range(3):
        run = minillm.train(replace(config, seed=seed, out=out / f"{name}-{seed}"), model=model, progress=True).run
        classes[run] = model

comparison = minillm.compare(list(classes), model=list(classes.values()))  # pass data= to evaluate on other text
print(f"{'':8}{'loss':>8}{'spread':>8}  from the best, with a 95% interval")
for group in comparison.groups:
    behind = group.difference  # the difference from the best group, with runs paired by seed
    interval = f"{behind.value:+.4f} ({behind.low:+.4f} to {behind.high:+.4f})" if behind else ""
    print(f"{Path(group.models[0]).name[:-2]:8}{group.mean:8.4f}{group.spread:8.4f}  {interval}")
print(comparison.reason)
