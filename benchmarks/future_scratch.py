"""Compare the future encoder with baselines, using small models that are trained from scratch.

Every model trains on the same number of tokens, with several seeds.
"""

import argparse
from typing import Any

import minillm
from benchmarks.common import Study, spread, table
from minillm.cli import runtime

TRUNK = dict(tokenizer="bytes", layers=3, width=64, heads=2)
MODELS: dict[str, dict[str, Any]] = {
    "No encoder": {},
    "Ordinary, one layer more": dict(layers=4),
    "Encoder on the last layer": dict(future_layers=1, future_input="last"),
    "Encoder on all layers": dict(future_layers=1),
    "All layers, look-ahead 3": dict(future_layers=1, lookahead=3),
}


def measure(study: Study, name: str, seed: int) -> dict[str, float]:
    args, steps = study.args, 5 if study.args.quick else 1000
    settings = TRUNK | MODELS[name] | dict(steps=steps, eval_every=steps, seed=seed)
    config = minillm.TrainConfig(
        data=args.data, val_data=args.val_data, out=f"{study.folder}/{name}-{seed}", **settings
    )
    result = minillm.train(config)
    seconds = steps * 16 * 64 / result.tokens_per_second
    return {"loss": result.validation.loss, "parameters": result.parameters, "seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs="+", required=True)
    parser.add_argument("--val-data", required=True, help="evaluation text that was not used for tuning")
    study = Study("future-scratch", parser)
    runtime.cache_compilations()
    runtime.split_cpu(16)
    names = list(MODELS)
    seeds = [0] if study.args.quick else [1, 2, 3]
    runs = {(name, seed): study.once(f"{name}-{seed}", measure, study, name, seed) for seed in seeds for name in names}
    rows = []
    for name in names:
        losses, seconds = ([runs[name, seed][field] for seed in seeds] for field in ("loss", "seconds"))
        each = ", ".join(f"{loss:.3f}" for loss in losses)
        rows.append([name, f"{runs[name, seeds[0]]['parameters']:,}", spread(losses), each, spread(seconds, 0)])
    table(["Model", "Parameters", "Loss", "By seed", "Seconds in training steps"], rows)


if __name__ == "__main__":
    main()
