"""Does multi-token prediction help a model to plan? python examples/planning.py [OUT_FOLDER [STEPS]]

A path-star graph (Bachmann and Nagarajan, 2024) has arms of equal length that start from one center. Each node is a
letter. The prompt lists the edges in random order, then the center, and then a goal at the end of one arm. The answer
is the path to the goal. For example, with the two arms a-b-c-d and a-e-f-g:

    ef cd ab fg ae bc  a d  ->  bcd    (without the spaces)

Only the first step needs planning. Each later step just follows an edge from the previous node.
"""

import random
import sys
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import minillm

out = Path(sys.argv[1] if sys.argv[1:] else "checkpoints/planning")
steps = int(sys.argv[2]) if sys.argv[2:] else 2200
NODES, ARMS, BATCH = "abcdefghijkl", 3, 48
SEEDS = 3, 4, 5  # the learning rate was chosen on other seeds


def graphs(count: int) -> list[dict[str, str]]:
    """Return distinct graphs. No graph is repeated, even with its edges in another order or with another goal."""
    rng = random.Random(0)
    rows: dict[frozenset[str], dict[str, str]] = {}
    while len(rows) < count:
        center, *others = rng.sample(NODES, 1 + 3 * ARMS)
        arms = ["".join(others[n : n + 3]) for n in range(0, len(others), 3)]
        edges = [a + b for arm in arms for a, b in pairwise(center + arm)]
        rng.shuffle(edges)
        rows[frozenset(edges)] = {"prompt": "".join(edges) + center + arms[0][-1], "completion": arms[0]}
    return list(rows.values())


rows = graphs(1200 + steps * BATCH)
test, validation, training = rows[:1000], rows[1000:1200], rows[1200:]
config = minillm.TrainConfig(
    data=minillm.Corpus.from_rows(training),
    val_data=minillm.Corpus.from_rows(validation),
    tokenizer="bytes",
    context=6 * ARMS + 6,
    positions="learned",
    layers=3,
    heads=3,
    width=48,
    mlp_width=96,
    steps=steps,
    batch_size=BATCH,
    learning_rate=0.003,
    warm_up=0.08,
    decay=0.2,
)


def accuracy(lookahead: int, seed: int) -> float:
    """Return the exact match of greedy decoding, on graphs that were not trained on."""
    run = minillm.train(replace(config, lookahead=lookahead, seed=seed, out=out / f"{lookahead}-{seed}"), progress=True)
    prompts = [row["prompt"] for row in test]
    answers = minillm.generate(minillm.load(run.run), prompts, strategy=minillm.Greedy(), max_new_tokens=4)
    return sum(answer.text == row["completion"] for answer, row in zip(answers, test, strict=True)) / len(test)


with_heads = [accuracy(3, seed) for seed in SEEDS]
without = [accuracy(1, seed) for seed in SEEDS]
print(f"Exact match for each seed. Guessing the first step gives {1 / ARMS:.2f}:")
print("next token", *(f"{x:.2f}" for x in without))
print("look-ahead", *(f"{x:.2f}" for x in with_heads))
