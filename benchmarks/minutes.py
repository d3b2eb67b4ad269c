"""Measure bits per byte after `--minutes 2` with an empty compilation cache, and compare with the PPMd compressor."""

import argparse
import tempfile
from pathlib import Path

import pyppmd

from benchmarks import novels
from benchmarks.common import Study, command, spread, table


def ppmd(training: Path, scored: Path) -> float:
    """Return PPMd's bits per byte on `scored`, after it has compressed `training`.

    PPMd is adaptive, so it continues to learn from `scored` while compressing it.
    """
    before, text = (b"".join(map(Path.read_bytes, sorted(folder.iterdir()))) for folder in (training, scored))
    alone, both = (len(pyppmd.compress(x, max_order=6, mem_size=2**30)) for x in (before, before + text))
    return 8 * (both - alone) / len(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--novels", type=Path, required=True, help="a folder of .txt files; see benchmarks/novels.py")
    parser.add_argument("--texts", nargs="+", default=["all", "1MB"], choices=["all", "1MB", "100KB"])
    parser.add_argument("--seeds", type=int, default=3)
    study = Study("minutes", parser)
    folder = study.folder.resolve()
    texts = novels.prepare(study.args.novels, folder)

    def train(text: str, seed: int) -> dict:
        """Return the run's result, with the bits per byte of its best checkpoint on the test text."""
        with tempfile.TemporaryDirectory() as cache:
            paths = "--data", texts[text], "--val-data", texts["tune"], "--out", folder / f"{text}-{seed}"
            flags = "--minutes", 0.1 if study.args.quick else 2, "--seed", seed, "--json"
            run = command("train", *paths, *flags, MINILLM_CACHE=cache)
            return run | {"bits": command("eval", run["run"], "--data", texts["test"], "--json")["bits_per_byte"]}

    def row(text: str) -> list[str]:
        runs = [study.once(f"{text}-{seed}", train, text, seed) for seed in range(study.args.seeds)]
        bits, seconds = ([run[name] for run in runs] for name in ("bits", "seconds"))
        return [
            text,
            spread(bits),
            f"{ppmd(texts[text], texts['test']):.3f}",
            f"{min(seconds):.0f} to {max(seconds):.0f}",
        ]

    table(["Text", "Bits per byte", "PPMd", "Seconds"], list(map(row, study.args.texts)))


if __name__ == "__main__":
    main()
