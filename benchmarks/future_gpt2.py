"""Attach a future encoder to frozen GPT-2, choose its settings on held-out text, and score the test text once."""

import argparse
import math
from pathlib import Path

import jax
import numpy as np

import minillm
from benchmarks.common import Study, command, table
from minillm import devices, evaluation
from minillm.cli import runtime
from minillm.model.weights import Weights, assemble, weights_of

WINDOW = 1024


def score_together(runs: list[str], file: Path) -> list[float]:
    """Perplexities as `eval --window 1024 --stride 1024 --no-start-token` gives them, in about half the time.

    The runs share their trunk, so in one compiled function XLA computes it once.
    """
    checkpoints = list(map(minillm.load, runs))
    configs, weights = zip(*((c.model.config, weights_of(c.model)) for c in checkpoints), strict=True)
    trunk = {name: x for name, x in weights[0].items() if not name.startswith("future.")}
    assert all(np.array_equal(x, other[name]) for other in weights for name, x in trunk.items())
    encoders = [{name: x for name, x in named.items() if name not in trunk} for named in weights]
    trunk, encoders = jax.device_put((trunk, encoders), devices.split_along(None))

    @jax.jit
    def score(trunk: Weights, encoders: list[Weights], tokens: jax.Array) -> list[jax.Array]:
        models = (assemble(config, trunk | encoder) for config, encoder in zip(configs, encoders, strict=True))
        return [evaluation.score.__wrapped__(model, tokens).ravel() for model in models]  # type: ignore[attr-defined]

    ids, rows, logprobs = np.array(checkpoints[0].tokenizer.encode(file.read_text("utf-8"))), jax.device_count(), []
    for begin in range(0, len(ids) - 1, rows * WINDOW):
        tokens = ids.take(begin + WINDOW * np.arange(rows)[:, None] + np.arange(WINDOW + 1), mode="clip")
        logprobs.append(np.array(score(trunk, encoders, jax.device_put(tokens, devices.split_along(0))), np.float64))
    return [math.exp(-row[: len(ids) - 1].mean()) for row in np.hstack(logprobs)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", type=Path, required=True, help="WikiText-2's validation split, as a text file")
    parser.add_argument("--test", type=Path, required=True, help="its test split")
    parser.add_argument("--novel", type=Path, required=True, help="other prose, of which the start is scored")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--rates", type=float, nargs="+", default=[3e-4], help="the held-out text chooses among these")
    study = Study("future-gpt2", parser)
    args, folder = study.args, study.folder
    text, most = args.train.read_text("utf-8"), 3000 if args.quick else None
    cut = text.index("\n", len(text) * 97 // 100)
    parts = {"train": text[:cut], "held-out": text[cut:][:most], "test": args.test.read_text("utf-8")[:most]}
    for name, part in (parts | {"novel": args.novel.read_text("utf-8")[: most or 30_000]}).items():
        (folder / f"{name}.txt").write_text(part, "utf-8")

    steps, chosen, rows = 2 if args.quick else 180, {}, []
    for reads in "all", "last":
        runs = []
        for rate in args.rates:
            flags = f"--future-layers 1 --future-input {reads} --freeze-trunk --batch-size 1 --learning-rate {rate}"
            flags += f" --steps {steps} --eval-every {steps} --val-tokens 1 --json"
            paths = "--data", folder / "train.txt", "--val-data", folder / "held-out.txt"
            line = "train", "--init", args.model, *paths, "--out", folder / f"{reads}-{rate}", *flags.split()
            runs.append(study.once(f"{reads}-{rate}", command, *line))
            rows.append([reads, rate, f"{runs[-1]['validation']['perplexity']:.2f}"])
        chosen[reads] = min(runs, key=lambda run: run["validation"]["loss"])["run"]
    table(["Encoder reads", "Learning rate", "Held-out perplexity"], rows)

    runtime.split_cpu(None)
    protocol, columns = f"--window {WINDOW} --stride {WINDOW} --no-start-token --json".split(), []
    for name in "novel", "test":
        file = folder / f"{name}.txt"
        alone = study.once(f"{name}-alone", command, "eval", args.model, "--data", file, *protocol)["perplexity"]
        columns.append([alone, *study.once(f"{name}-encoders", score_together, list(chosen.values()), file)])
    names = "No encoder", "Encoder on all layers", "Encoder on the last layer"
    cells = zip(names, *columns, strict=True)
    table(["Perplexity", "Test", "Novel"], [[name, f"{test:.2f}", f"{novel:.2f}"] for name, novel, test in cells])


if __name__ == "__main__":
    main()
