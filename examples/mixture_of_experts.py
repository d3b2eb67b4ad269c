"""Train a mixture of experts, with and without a load-balancing loss.

Usage: python examples/mixture_of_experts.py TEXT_FILE OUT_FOLDER
"""

import json
import sys
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
from flax import nnx

import minillm

EXPERTS = 4


class Experts(nnx.Module):
    """A router sends each token to one of several MLPs, as in the Switch Transformer (Fedus et al., 2021).

    For clarity, every expert runs on every token here, so this saves no FLOPs.
    """

    def __init__(self, config: minillm.ModelConfig, rngs: nnx.Rngs, balance: float):
        self.router = nnx.Linear(config.width, EXPERTS, use_bias=False, rngs=rngs)
        self.experts = nnx.List([minillm.MLP(config, rngs) for _ in range(EXPERTS)])
        self.balance = balance

    def __call__(self, x: jax.Array) -> jax.Array:
        probs = jax.nn.softmax(self.router(x))
        chosen = jax.nn.one_hot(probs.argmax(-1), EXPERTS)
        # The imbalance is 1 when all experts get the same number of tokens. It is computed for each sequence, so it
        # does not depend on how the batch is split.
        imbalance = EXPERTS * (chosen.mean(1) * probs.mean(1)).sum(-1).mean()
        self.sow(minillm.AuxLoss, "balance", self.balance * imbalance)
        outputs = jnp.stack([expert(x) for expert in self.experts], axis=-1)
        return (outputs * (chosen * probs)[..., None, :]).sum(-1).astype(x.dtype)


class Balanced(minillm.GPT):
    balance = 0.1

    def __init__(self, config: minillm.ModelConfig, *, key: jax.Array):
        super().__init__(config, key=key)
        rngs = nnx.Rngs(jax.random.fold_in(key, 1000))
        for block in self.h:
            block.mlp = Experts(config, rngs, self.balance)  # type: ignore[assignment]


class Unbalanced(Balanced):
    balance = 1e-9  # too small to affect training, but the logged metric still shows the imbalance


config = minillm.TrainConfig(data=sys.argv[1], preset="micro")
imbalances = {}
for model in Balanced, Unbalanced:
    result = minillm.train(replace(config, out=Path(sys.argv[2], model.__name__)), model=model, progress=True)
    rows = Path(result.run, "metrics.jsonl").read_text().splitlines()
    imbalances[model.__name__] = json.loads(rows[-1])["balance"] / model.balance
    print(f"{model.__name__}: loss {result.validation.loss:.3f}, imbalance {imbalances[model.__name__]:.2f}")
