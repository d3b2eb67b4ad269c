"""`--minutes` against the default settings, given their wall time."""

import argparse
import tempfile
from pathlib import Path

from benchmarks import novels
from benchmarks.common import Study, command, table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--novels", type=Path, required=True, help="a folder of .txt files; see benchmarks/novels.py")
    study = Study("minutes", parser)
    texts = novels.prepare(study.args.novels, study.folder)

    def train(name: str, text: str, flags: str) -> dict:
        """With a cold cache. The figure is the best checkpoint's, which is the one that users get."""
        with tempfile.TemporaryDirectory() as cache:
            paths = "--data", texts[text], "--val-data", texts["tune"], "--out", study.folder / name
            run = command("train", *paths, *flags.split(), "--json", MINILLM_CACHE=cache)
        return run | {"bits": command("eval", run["run"], "--data", texts["test"], "--json")["bits_per_byte"]}

    def race(text: str) -> list[str]:
        theirs = study.once(f"{text}-rival", train, f"{text}-rival", text, "--steps 5" * study.args.quick)
        ours = study.once(text, train, f"{text}-minutes", text, f"--minutes {max(0.1, theirs['seconds'] / 60):.2f}")
        figures = [f"{run['bits']:.3f} in {run['seconds']:.0f} s" for run in (theirs, ours)]
        return [text, *figures, f"{ours['bits'] / theirs['bits'] - 1:+.1%}"]

    table(["Text", "The default's bits per byte", "--minutes", "Change"], map(race, ["1MB", "100KB"]))


if __name__ == "__main__":
    main()
