"""Compare inputs and training data for the draft heads that speculative decoding uses.

The heads read either all layers or only the last layer. They train either on novels or on text that the model
generated. The frozen model's hidden states are computed once, and every head trains on them with the `--drafts-only`
objective.
"""

import argparse
import functools
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx
from matplotlib.figure import Figure

import minillm
from benchmarks import novels
from benchmarks.common import Study, spread, table
from benchmarks.steps import plan_for
from minillm.cli import runtime
from minillm.core.future import DepthMix, RepeatedLastLayer
from minillm.core.heads import Drafter
from minillm.core.parameters import params_of
from minillm.core.train import Batch, learning_rate
from minillm.experiments.model_class import assemble
from minillm.training.objectives import Distillation, guesses
from minillm.training.presets import DRAFT_LOOKAHEAD, DRAFTING

ROWS, CONTEXT, PROMPT = 2, 128, 32  # sequences per batch, tokens per sequence, and tokens per prompt
HEADS, SEEDS = DRAFT_LOOKAHEAD - 1, (1, 2, 3)


def passages(checkpoint: minillm.Checkpoint, folder: Path, count: int) -> np.ndarray:
    """Return `count` evenly spaced passages of the text, tokenized and in random order."""
    text = "".join(file.read_text("utf-8") for file in sorted(folder.iterdir()))
    starts = np.random.default_rng(0).permutation(count) * (len(text) // count)
    return np.array([checkpoint.tokenizer.encode(text[at : at + 1500])[: CONTEXT + 1] for at in starts])


def continued(checkpoint: minillm.Checkpoint, rows: np.ndarray) -> list[list[int]]:
    """Keep the first PROMPT tokens of each sequence, and replace the rest with a continuation sampled from the model.

    If a continuation ends early, it is padded with tokens from the original sequence.
    """
    options = dict(strategy=minillm.Sample(temperature=0.7), max_new_tokens=CONTEXT + 1 - PROMPT)
    written = []
    for seed, batch in enumerate(np.array_split(rows, -(-len(rows) // 32))):
        prompts = [checkpoint.tokenizer.decode(row[:PROMPT].tolist()) for row in batch]
        samples = minillm.generate(checkpoint, prompts, seed=seed, **options)
        for row, sample in zip(batch.tolist(), samples, strict=True):
            written.append((row[:PROMPT] + sample.tokens + row)[: CONTEXT + 1])
    return written


@functools.partial(jax.jit, static_argnames="judged")
def read(model: minillm.GPT, tokens: np.ndarray, judged: bool) -> tuple:
    trunk = model.forward(tokens[:, :-1])[0]
    return trunk, tokens[:, 1:], model.logits(trunk.features).argmax(-1) if judged else None


@jax.jit
def judge(model: minillm.GPT, trunk: minillm.Activations, targets: jax.Array, chosen: jax.Array) -> tuple:
    """Return which draft tokens match the model's greedy prediction, and each head's mean weight on each layer."""
    best, times = guesses(model, trunk, targets)[1], slice(PROMPT, CONTEXT - HEADS)
    right = [best[head, :, times] == chosen[:, 1 + head :][:, times] for head in range(HEADS)]
    return right, [head.mix(trunk.hidden_states)[1].mean((0, 1)) for head in model.future.heads]


def trained(base: minillm.GPT, reads: str, seed: int, batches: list[tuple]) -> minillm.GPT:
    future = minillm.FutureConfig(layers=0, input=reads, lookahead=DRAFT_LOOKAHEAD, drafts_only=True)
    config = replace(base.config, future=future)
    plan = plan_for(config, steps=len(batches), learning_rate=DRAFTING.learning_rate)
    rates = jax.numpy.array([learning_rate(plan, step + 1) for step in range(plan.steps)])
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adam(lambda step: rates[step], b2=0.95))
    objective = Distillation(plan)

    @functools.partial(jax.jit, donate_argnums=(1, 2))
    def step(frozen: dict, heads: dict, state: optax.OptState, trunk: minillm.Activations, targets: jax.Array) -> tuple:
        batch = Batch(jax.numpy.pad(targets, ((0, 0), (1, 0))), np.ones((ROWS, CONTEXT)))
        grads = jax.grad(lambda x: objective.loss(assemble(config, frozen | x), trunk, batch, batch)[0])(heads)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(heads, updates), state

    heads = {
        f"future.{name}": x
        for name, x in params_of(
            Drafter(config, nnx.Rngs(seed), DepthMix if config.future.input == "all" else RepeatedLastLayer)
        ).items()
    }
    frozen, state = params_of(base), optimizer.init(heads)
    for index in np.random.default_rng(seed).permutation(len(batches)):
        heads, state = step(frozen, heads, state, *batches[index][:2])
    return assemble(config, frozen | heads)


def draw(weights: np.ndarray, out: Path) -> None:
    """Plot each head's mean weight on each layer. `weights` has the shape [seeds, heads, layers + 1]."""
    figure = Figure(figsize=(8, 3.5), layout="constrained")
    axes, depths = figure.subplots(), range(weights.shape[2])
    for offset, head in enumerate(weights.swapaxes(0, 1), 2):
        axes.plot(depths, head.mean(0), "o-", label=f"token t + {offset}")
        axes.fill_between(depths, head.min(0), head.max(0), alpha=0.2)
    axes.set(xticks=depths, xlabel="layer (0 is the embedding)", ylabel="mean weight", title="Layer weights by head")
    axes.legend()
    figure.savefig(out, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--novels", type=Path, required=True, help="a folder of .txt files; see benchmarks/novels.py")
    study = Study("draft-layers", parser)
    texts, checkpoint = novels.prepare(study.args.novels, study.folder), minillm.load("openai-community/gpt2")
    runtime.reuse_memory()

    @functools.cache
    def batches(text: str, own: bool) -> list[tuple]:
        rows = passages(checkpoint, texts[text], 4 if study.args.quick else 256 if text == "all" else 48)
        rows = np.array(study.once(f"{text}-written", continued, checkpoint, rows)) if own else rows
        return [read(checkpoint.model, batch, text == "test") for batch in np.split(rows, len(rows) // ROWS)]

    def measure(reads: str, own_text: bool, seed: int) -> dict:
        model, found = trained(checkpoint.model, reads, seed, batches("all", own_text)), {}
        for name, own in ("novels", False), ("its own", True):
            right, weights = map(np.array, zip(*(judge(model, *batch) for batch in batches("test", own)), strict=True))
            hits = right.swapaxes(0, 1).reshape(HEADS, -1)
            found[name] = [*(100 * hits.mean(1)), 1 + hits.cumprod(0).sum(0).mean()]
        return found | {"weights": weights.mean(0).tolist()}

    arms = {"The last layer": ("last", False, SEEDS), "All layers": ("all", False, SEEDS)}
    arms["All layers, trained on its own text"] = "all", True, SEEDS[:1]
    runs = {
        name: [study.once(f"{name}-{seed}", measure, reads, own, seed) for seed in seeds]
        for name, (reads, own, seeds) in arms.items()
    }
    rows = []
    for text in "novels", "its own":
        for name, results in runs.items():
            *accuracies, tokens = np.array([result[text] for result in results]).T.tolist()
            rows.append([text, name, *(spread(x, 1) for x in accuracies), spread(tokens)])
    table(["Test text", "Head input", *(f"t + {n + 2}, %" for n in range(HEADS)), "Tokens per forward pass"], rows)
    draw(np.array([result["weights"] for result in runs["All layers"]]), study.folder / "layers.png")
    print(f"\nSaved the plot to {study.folder / 'layers.png'}.")


if __name__ == "__main__":
    main()
