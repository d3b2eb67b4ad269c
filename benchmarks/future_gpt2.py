"""Train a future encoder on frozen GPT-2, tune its learning rate on held-out text, and evaluate on test text once."""

import argparse
from pathlib import Path

from benchmarks.common import Study, command, table

PROTOCOL = ["--window", 1024, "--stride", 1024, "--no-start-token", "--json"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", type=Path, required=True, help="WikiText-2's validation split, as a text file")
    parser.add_argument("--test", type=Path, required=True, help="WikiText-2's test split, as a text file")
    parser.add_argument("--novel", type=Path, required=True, help="out-of-domain text; only its beginning is scored")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument(
        "--rates", type=float, nargs="+", default=[3e-4], help="learning rates to try; held-out loss selects the best"
    )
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
    table(["Encoder input", "Learning rate", "Held-out perplexity"], rows)

    def perplexity(label: str, model: str, text: str) -> str:
        line = "eval", model, "--data", folder / f"{text}.txt", *PROTOCOL
        return f"{study.once(f'{text}-{label}', command, *line)['perplexity']:.2f}"

    models = {"No encoder": args.model, "On all layers": chosen["all"], "On the last layer": chosen["last"]}
    rows = [[label, *(perplexity(label, model, text) for text in ("test", "novel"))] for label, model in models.items()]
    table(["Perplexity", "Test", "Novel"], rows)


if __name__ == "__main__":
    main()
