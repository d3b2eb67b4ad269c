"""Compare look-ahead objectives on path-star graphs with paths of five nodes.

The base model is the same as in examples/planning.py.
"""

import argparse
import random
from itertools import pairwise
from string import ascii_lowercase

import jax
import jax.numpy as jnp
from flax import nnx

import minillm
from benchmarks.common import Study, table
from minillm.core.heads import Head, LookAhead
from minillm.core.layers import Embedding

ANSWER, BATCH = 4, 48


class HeadsAlone(minillm.GPT):
    """A GPT with look-ahead heads, but without the token order loss."""

    def __init__(self, config, *, key):
        super().__init__(config, key=key)
        heads, self.future = self.future.heads, LookAhead(config, nnx.Rngs(key), mix_class=None)
        self.future.heads = heads


class UntoldHead(Head):
    def __call__(self, hidden, embedding, states):
        return super().__call__(hidden, jnp.zeros_like(embedding), states)


class Untold(HeadsAlone):
    """Look-ahead heads without teacher forcing.

    A head does not receive the token before its target, so it cannot predict the target by following an edge from that
    token.
    """

    def __init__(self, config, *, key):
        super().__init__(config, key=key)
        rngs = nnx.Rngs(jax.random.fold_in(key, 1))
        self.future.heads = nnx.List([UntoldHead(config, rngs, mix_class=None) for _ in self.future.heads])


class TokenOrder(minillm.GPT):
    """Token order prediction (arXiv 2508.19228).

    A second LM head ranks the remaining tokens of the answer by how soon they appear.
    """

    def __init__(self, config, *, key):
        super().__init__(config, key=key)
        self.ranker = Embedding(config.vocab_size, config.width, nnx.Rngs(jax.random.fold_in(key, 1)))

    def forward(self, tokens, positions=None, caches=None, rng=None):
        activations, caches = super().forward(tokens, positions, caches, rng)
        if rng is not None:  # only in training, where every sequence ends with the answer
            logprobs = jax.nn.log_softmax(activations.features[:, -ANSWER - 1 : -1] @ self.ranker.weight[...].T)
            of_answer = jnp.take_along_axis(logprobs, tokens[:, None, -ANSWER:], axis=2)  # [batch, from, to]
            wanted = jax.nn.softmax(-jnp.arange(ANSWER, dtype=float) + jnp.log(jnp.tri(ANSWER).T))
            self.sow(minillm.AuxLoss, "order", -(wanted * of_answer).sum(-1).mean())
        return activations, caches


OBJECTIVES = {
    "next token": (minillm.GPT, {}),
    "--lookahead": (minillm.GPT, {"lookahead": ANSWER}),
    "--lookahead, on all layers": (minillm.GPT, {"lookahead": ANSWER, "future_input": "all"}),
    "heads alone": (HeadsAlone, {"lookahead": ANSWER}),
    "heads alone, on all layers": (HeadsAlone, {"lookahead": ANSWER, "future_input": "all"}),
    "heads alone, told nothing": (Untold, {"lookahead": ANSWER}),
    "token order alone": (TokenOrder, {}),
}


def graphs(count: int, arms: int) -> list[dict[str, str]]:
    rng, rows = random.Random(0), {}
    while len(rows) < count:
        centre, *others = rng.sample(ascii_lowercase[: 3 + ANSWER * arms], 1 + ANSWER * arms)
        paths = ["".join(others[n : n + ANSWER]) for n in range(0, len(others), ANSWER)]
        edges = [a + b for path in paths for a, b in pairwise(centre + path)]
        rng.shuffle(edges)
        rows[frozenset(edges)] = {"prompt": "".join(edges) + centre + paths[0][-1], "completion": paths[0]}
    return list(rows.values())


def cost_on_text(study: Study, seeds: list[int]) -> None:
    """Train the default preset on text with three of the objectives, and print the next-token validation losses."""

    def loss(name: str, seed: int) -> str:
        model, settings = OBJECTIVES[name]
        config = minillm.TrainConfig(data=study.args.text, seed=seed, out=study.folder / f"{name}-{seed}", **settings)
        return f"{minillm.train(config, model=model).validation.loss:.4f}"

    names = "next token", "heads alone", "--lookahead"
    table(["Objective", *map(str, seeds)], ([name, *(loss(name, seed) for seed in seeds)] for name in names))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arms", type=int, default=2)
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--text", help="skip the graphs, and measure how look-ahead affects the loss on this text")
    study = Study("paths", parser)
    args = study.args
    steps, seeds = (4, [0]) if args.quick else (args.steps, args.seeds)
    if args.text:
        return cost_on_text(study, seeds)
    rows = graphs(1200 + steps * BATCH, args.arms)
    test, prompts = rows[:1000], [row["prompt"] for row in rows[:1000]]
    common = dict(data=minillm.Corpus.from_rows(rows[1200:]), val_data=minillm.Corpus.from_rows(rows[1000:1200]))
    common |= dict(tokenizer="bytes", context=len(prompts[0]) + ANSWER, positions="learned", layers=3, heads=3)
    common |= dict(width=48, mlp_width=96, steps=steps, batch_size=BATCH, learning_rate=0.006, warm_up=0.08, decay=0.2)

    def accuracy(name: str, seed: int) -> str:
        model, settings = OBJECTIVES[name]
        config = minillm.TrainConfig(**common, **settings, seed=seed, out=study.folder / f"{name}-{seed}")
        checkpoint = minillm.load(minillm.train(config, model=model).run, model=model)
        answers = minillm.generate(checkpoint, prompts, strategy=minillm.Greedy(), max_new_tokens=ANSWER)
        return f"{sum(x.text == row['completion'] for x, row in zip(answers, test, strict=True)) / len(test):.2f}"

    header = ["Objective", *(f"Seed {seed}" for seed in seeds)]
    table(header, ([name, *(accuracy(name, seed) for seed in seeds)] for name in OBJECTIVES))


if __name__ == "__main__":
    main()
