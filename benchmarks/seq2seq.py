"""Train on pronunciation (grapheme-to-phoneme), inflection and SCAN with `--minutes`, and measure exact match.

    python -m benchmarks.seq2seq --data FOLDER [--minutes 2] [--split validation] [--tasks dut german]

FOLDER contains the published files in g2p/LANGUAGE/ (SIGMORPHON 2021, task 1), inflection/ (CoNLL-SIGMORPHON 2017, task
1) and scan/ (the simple split). Every run starts with an empty compilation cache. Use --split validation when tuning
hyperparameters.
"""

import argparse
import statistics
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.common import Study, command, table

# The accuracy of each shared task's baseline, in percent.
PRONUNCIATION = {"dut": 85.3, "fre": 91.5, "kor": 83.7, "bul": 81.7, "hun": 98.2, "vie_hanoi": 97.5}
PUBLISHED = PRONUNCIATION | {"english": 94.7, "german": 82.4, "scan": 100}


def files_of(task: str, data: Path) -> tuple[Path, Path | None, Path]:
    """Return the training, validation and test files. SCAN has no validation file."""
    if task in PRONUNCIATION:
        train, validation, test = (data / f"g2p/{task}/{task}_{x}.tsv" for x in ("train", "dev", "test"))
    elif task == "scan":
        return data / "scan/train.tsv.gz", None, data / "scan/test.tsv.gz"
    else:
        train, validation, test = (data / f"inflection/{task}-{x}" for x in ("train-high", "dev", "uncovered-test"))
    return train, validation, test


def measure(task: str, args: argparse.Namespace, out: Path) -> dict[str, Any]:
    train, validation, test = files_of(task, args.data)
    fields = "--prompt-field", *([1, 3] if task in ("english", "german") else [1]), "--text-field", 2
    data = "--data", train, *(("--val-data", validation) if validation else ())
    length = ("--steps", 5) if args.quick else ("--minutes", args.minutes)
    with tempfile.TemporaryDirectory() as cache:
        run = command(
            "train", *data, *fields, *length, "--seed", args.seed, "--out", out, "--json", MINILLM_CACHE=cache
        )
    scored = test if args.split == "test" else validation
    accuracy = command("task", out, "--data", scored, *fields, "--json")["accuracy"] if scored else run["val_exact"]
    return {"accuracy": 100 * accuracy, "steps": run["steps"], "seconds": run["seconds"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=2)
    parser.add_argument("--split", choices=["validation", "test"], default="test")
    parser.add_argument("--tasks", nargs="+", choices=PUBLISHED, default=list(PUBLISHED))
    parser.add_argument("--seed", type=int, default=0)
    study = Study("seq2seq", parser)
    results = {task: study.once(task, measure, task, study.args, study.folder / task) for task in study.args.tasks}
    table(
        ["Task", "Accuracy", "Published baseline", "Steps", "Seconds"],
        (
            [task, f"{x['accuracy']:.1f}", PUBLISHED[task], x["steps"], round(x["seconds"])]
            for task, x in results.items()
        ),
    )
    if results.keys() >= PRONUNCIATION.keys():
        error = statistics.mean(100 - results[task]["accuracy"] for task in PRONUNCIATION)
        print(f"\nMean word error rate of the six languages: {error:.2f}")


if __name__ == "__main__":
    main()
