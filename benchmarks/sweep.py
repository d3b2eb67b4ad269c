"""The hyperparameter sweep from which the `--minutes` rule takes its constants.

For each compute budget and dataset size, each trial changes one or two hyperparameters of a base configuration. Compute
is estimated in weighted FLOPs instead of being timed, so the results do not depend on the machine and trials can run in
parallel.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import novels
from benchmarks.common import Study, command, table
from minillm import TrainConfig
from minillm.system import hardware
from minillm.training.config import as_flags, vocab_size
from minillm.training.minutes import step_cost
from minillm.training.presets import FAST_EMBEDDING

SMALL = dict(tokenizer="bpe:2048", layers=2, width=64, heads=2, context=64, batch_size=16, learning_rate=0.012)
MIDDLE = SMALL | dict(tokenizer="bpe:4096", batch_size=32, learning_rate=0.015)
LITTLE = SMALL | dict(tokenizer="bpe:1024", learning_rate=0.016, weight_decay=2.5, dropout=0.1)
TIED = MIDDLE | dict(width=96, learning_rate=0.012)
LARGE = TIED | FAST_EMBEDDING
# Each sweep is a tuple: (dataset, compute budget, base configuration, the overrides for each trial).
SWEEPS: list[tuple[str, float, dict, list[dict]]] = [
    ("all", 1e12, SMALL, [{}, {"block": "llama"}, {"tokenizer": "bpe:1024"}, {"layers": 1}, {"width": 96},
                          {"context": 32, "batch_size": 32}, {"learning_rate": 0.02}, {"decay": 0.9}]),
    ("all", 4e12, MIDDLE, [{}, {"layers": 1, "width": 96}, {"width": 96}, {"tokenizer": "bpe:2048"},
                           {"batch_size": 16}, {"context": 32, "batch_size": 64}, {"learning_rate": 0.025},
                           {"weight_decay": 0.03}]),
    ("100KB", 2e12, SMALL | {"weight_decay": 1.0}, [{}, {"weight_decay": 0.1}, {"weight_decay": 3.0}, {"dropout": 0.1},
                                                    {"tokenizer": "bpe:1024"}, {"tokenizer": "bpe:4096"}]),
    ("100KB", 2e12, LITTLE, [{}, {"dropout": 0.2}, {"weight_decay": 1.0}, {"layers": 1}]),
    ("1MB", 4e12, MIDDLE, [{}, {"weight_decay": 0.5}]),
    ("all", 1.6e13, TIED, [{}, {"width": 128, "learning_rate": 0.01}]),
    ("all", 1.6e13, LARGE, [{}, {"tokenizer": "bpe:2048"}, {"tokenizer": "bpe:8192"}, {"context": 32, "batch_size": 64},
                            {"context": 128, "batch_size": 16}]),
    ("1MB", 1.6e13, TIED, [{"weight_decay": 1.0, "dropout": 0.15}, {"weight_decay": 2.0}]),
    ("1MB", 1.6e13, LARGE, [{"weight_decay": 1.0, "dropout": 0.15}, {"weight_decay": 2.5}]),
]  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--novels", type=Path, required=True, help="a folder of .txt files; see benchmarks/novels.py")
    study = Study("sweep", parser)
    texts = novels.prepare(study.args.novels, study.folder)

    def trial(text: str, work: float, centre: dict, move: dict) -> list[object]:
        settings = centre | move
        config = TrainConfig(**settings)
        sizes = config.layers, config.width, vocab_size(config.tokenizer), config.context, config.batch_size
        steps = round(work / step_cost(*sizes))
        flags = as_flags(settings | dict.fromkeys(["steps", "eval_every"], 2 if study.args.quick else steps))
        name = "".join([text, *flags]).replace(":", "")
        line = "train", "--data", texts[text], "--val-data", texts["tune"], "--out", study.folder / name, "--json"
        result = study.once(name, lambda: command(*line, *flags, "--val-tokens", 1, JAX_NUM_CPU_DEVICES="1"))
        label = " ".join(as_flags(move or centre))
        return [
            text,
            f"{work:.2g}",
            label,
            steps,
            f"{result['epochs']:.2f}",
            f"{result['validation']['bits_per_byte']:.3f}",
        ]

    with ThreadPoolExecutor(hardware.cores()) as pool:
        rows = [pool.submit(trial, text, work, centre, move) for text, work, centre, moves in SWEEPS for move in moves]
        table(
            ["Text", "Compute", "Base settings or overrides", "Steps", "Epochs", "Bits per byte"],
            (row.result() for row in rows),
        )


if __name__ == "__main__":
    main()
