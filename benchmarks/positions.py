"""Train a model with each of the three positional encodings, and evaluate it within and beyond its context length.

All other hyperparameters are the same for every model.
"""

import argparse

import numpy as np
from matplotlib.figure import Figure

import minillm
from benchmarks.common import Study, spread, table
from minillm.cli import runtime
from minillm.core.config import POSITIONS

CONTEXT = 64
WINDOWS = CONTEXT, 2 * CONTEXT, 4 * CONTEXT


def measure(study: Study, positions: str, seed: int) -> dict[str, list[float]]:
    args, out = study.args, str(study.folder / f"{positions}-{seed}")
    steps = 10 if args.quick else 300
    config = minillm.TrainConfig(
        data=args.data, val_data=args.val_data, out=out, positions=positions, seed=seed, steps=steps, eval_every=steps
    )
    checkpoint, text = minillm.load(minillm.train(config).run), minillm.Corpus.from_files(args.val_data)
    bits = []
    for window in WINDOWS[: 1 if positions == "learned" else None]:
        scores: list = []
        bits.append(minillm.perplexity(checkpoint, text, window=window, stride=window, on_token=scores.append))
    places, losses = np.array([(score.position % window, -score.logprob) for score in scores]).T
    by_place = np.bincount(places.astype(int) // 8, losses) / np.bincount(places.astype(int) // 8)
    return {"bits": [result.bits_per_byte for result in bits], "by_place": by_place.tolist()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--val-data", required=True)
    study = Study("positions", parser)
    runtime.cache_compilations()
    runtime.split_cpu(16)
    figure, rows = Figure(figsize=(8, 4), layout="constrained"), []
    axes = figure.subplots()
    for positions in POSITIONS:
        seeds = range(1 if study.args.quick else 3)
        runs = [study.once(f"{positions}-{seed}", measure, study, positions, seed) for seed in seeds]
        cells = [spread(values) for values in zip(*(run["bits"] for run in runs), strict=True)]
        rows.append([positions, *cells, *["not possible"] * (len(WINDOWS) - len(cells))])
        curves = np.array([run["by_place"] for run in runs])
        places = np.arange(curves.shape[1]) * 8 + 4
        axes.plot(places, curves.mean(0), label=positions)
        axes.fill_between(places, curves.min(0), curves.max(0), alpha=0.2)
    axes.axvline(CONTEXT, color="grey", linestyle=":", label="training context")
    axes.set(xlabel="position in the window", ylabel="loss (nats per token)")
    axes.legend()
    figure.savefig(study.folder / "positions.png", dpi=110)
    table(["Bits per byte", *(f"Window {window}" for window in WINDOWS)], rows)
    print(f"\nSaved the plot to {study.folder / 'positions.png'}.")


if __name__ == "__main__":
    main()
