"""Train with `--minutes 2` and no tuning flags on short examples: addition, sorting letters, and a list of names."""

import argparse
import json
import random
import string
from pathlib import Path

from benchmarks.common import Study, command, table


def sums(rng: random.Random) -> tuple[str, str]:
    a, b = rng.randint(100, 999), rng.randint(100, 999)
    return f"{a}+{b}=", str(a + b)


def sorting(rng: random.Random) -> tuple[str, str]:
    letters = rng.choices(string.ascii_lowercase, k=rng.randint(4, 8))
    return "".join(letters) + ">", "".join(sorted(letters))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--names", type=Path, help="a text file with one name per line")
    parser.add_argument("--seeds", type=int, default=3, help="number of seeds for addition; the other tasks use one")
    study = Study("samples", parser)
    budget = "--minutes", 0.1 if study.args.quick else 2

    def pairs(make, seed: int) -> list[object]:
        """Train on 20,000 prompt-completion examples, and measure exact match on 1,000 held-out examples."""
        rng, rows, run = random.Random(0), {}, study.folder / f"{make.__name__}-{seed}"
        while len(rows) < 21_000:
            rows.update([make(rng)])
        lines = [json.dumps({"prompt": prompt, "completion": answer}) + "\n" for prompt, answer in rows.items()]
        (known := study.folder / "known.jsonl").write_text("".join(lines[:20_000]))
        (new := study.folder / "new.jsonl").write_text("".join(lines[20_000:]))
        result = command("train", "--data", known, *budget, "--seed", seed, "--out", run, "--json")
        right = command("task", run, "--data", new, "--json")["accuracy"]
        return [make.__name__, seed, result["steps"], f"{result['seconds']:.0f}", f"{right:.1%} exact match"]

    def names() -> list[object]:
        run = study.folder / "names"
        result = command("train", "--data", study.args.names, "--lines", *budget, "--out", run, "--json")
        known = set(study.args.names.read_text("utf-8").split())
        samples = command("generate", run, "--prompt", "", "--samples", 1000, "--seed", 0, "--json")["completions"]
        listed = sum(sample["text"] in known for sample in samples) / 1000
        outcome = f"{result['validation']['loss']:.3f} nats per letter; {listed:.1%} of samples are in the list"
        return ["names", 0, result["steps"], f"{result['seconds']:.0f}", outcome]

    jobs = [*((sums, seed) for seed in range(study.args.seeds)), (sorting, 0)]
    rows = [study.once(f"{make.__name__}-{seed}", pairs, make, seed) for make, seed in jobs]
    rows += [study.once("names", names)] if study.args.names else []
    table(["Task", "Seed", "Steps", "Seconds", "Result"], rows)


if __name__ == "__main__":
    main()
