"""`--minutes 2` with a cold cache, in turns with another checkout, and beside the compressor PPMd."""

import argparse
import contextlib
import statistics
import tempfile
from pathlib import Path

import pyppmd

from benchmarks import novels
from benchmarks.common import Study, command, spread, table


def ppmd(training: Path, scored: Path) -> float:
    """The bits per byte that `scored` adds to `training`. PPMd goes on learning from the text that it codes."""
    before, text = (b"".join(map(Path.read_bytes, sorted(folder.iterdir()))) for folder in (training, scored))
    alone, both = (len(pyppmd.compress(x, max_order=6, mem_size=2**30)) for x in (before, before + text))
    return 8 * (both - alone) / len(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="a clone at the commit to compare with")
    parser.add_argument("--novels", type=Path, required=True, help="a folder of .txt files; see benchmarks/novels.py")
    parser.add_argument("--texts", nargs="+", default=["all", "1MB"], choices=["all", "1MB", "100KB"])
    parser.add_argument("--seeds", type=int, default=3)
    study = Study("minutes", parser)
    folder = study.folder.resolve()
    texts, checkouts = novels.prepare(study.args.novels, folder), {"ours": Path.cwd(), "theirs": study.args.checkout}

    def train(name: str, checkout: Path, text: str, seed: int) -> dict:
        """The figure is the best checkpoint's, which is the one that users get."""
        with tempfile.TemporaryDirectory() as cache, contextlib.chdir(checkout):
            paths = "--data", texts[text], "--val-data", texts["tune"], "--out", folder / name
            flags = "--minutes", 0.1 if study.args.quick else 2, "--seed", seed, "--json"
            run = command("train", *paths, *flags, MINILLM_CACHE=cache)
            return run | {"bits": command("eval", run["run"], "--data", texts["test"], "--json")["bits_per_byte"]}

    runs: dict[tuple[str, str], list[dict]] = {}
    for seed in range(study.args.seeds):
        for text in study.args.texts:
            for side, checkout in checkouts.items():
                name = f"{text}-{side}-{seed}"
                runs.setdefault((text, side), []).append(study.once(name, train, name, checkout, text, seed))

    def row(text: str) -> list[str]:
        bits, seconds = ([[run[x] for run in runs[text, side]] for side in checkouts] for x in ("bits", "seconds"))
        change = f"{statistics.mean(bits[0]) / statistics.mean(bits[1]) - 1:+.1%}"
        times = [f"{min(x):.0f} to {max(x):.0f}" for x in seconds]
        return [text, *map(spread, bits), change, f"{ppmd(texts[text], texts['test']):.3f}", *times]

    table(["Text", "Bits per byte", "Theirs", "Change", "PPMd", "Seconds", "Theirs"], map(row, study.args.texts))


if __name__ == "__main__":
    main()
