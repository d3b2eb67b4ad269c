"""`--minutes` against settings picked by hand and against the default, each given the other's wall time."""

import argparse
import subprocess
import tempfile
from pathlib import Path

from benchmarks import novels
from benchmarks.common import Study, command, table

BY_HAND = "--tokenizer bpe:4096 --steps 710 --batch-size 32 --learning-rate 0.007"
FIRST_RELEASE = "1803ce6"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--novels", type=Path, required=True, help="a folder of .txt files; see benchmarks/novels.py")
    study = Study("minutes", parser)
    texts, release = novels.prepare(study.args.novels, study.folder), study.folder.resolve() / "release"
    release.mkdir(exist_ok=True)
    archive = subprocess.check_output(["git", "archive", FIRST_RELEASE, "minillm"])
    subprocess.run(["tar", "-x", "-C", release], input=archive, check=True)

    def train(name: str, text: str, flags: str, code: Path = Path()) -> dict:
        """With a cold cache. The figure is the best checkpoint's, which is the one that users get."""
        with tempfile.TemporaryDirectory() as cache:
            paths = "--data", texts[text], "--val-data", texts["tune"], "--out", study.folder / name
            environment = dict(MINILLM_CACHE=cache, PYTHONPATH=str(code), PYTHONSAFEPATH="1")
            run = command("train", *paths, *flags.split(), "--json", **environment)
        return run | {"bits": command("eval", run["run"], "--data", texts["test"], "--json")["bits_per_byte"]}

    def race(text: str, label: str, flags: str, *code: Path) -> list[str]:
        theirs = study.once(
            f"{text}-rival", train, f"{text}-rival", text, flags + " --steps 5" * study.args.quick, *code
        )
        ours = study.once(text, train, f"{text}-minutes", text, f"--minutes {max(0.1, theirs['seconds'] / 60):.2f}")
        figures = [f"{run['bits']:.3f} in {run['seconds']:.0f} s" for run in (theirs, ours)]
        return [text, label, *figures, f"{ours['bits'] / theirs['bits'] - 1:+.1%}"]

    rivals = ("all", f"by hand, at {FIRST_RELEASE}", BY_HAND, release), ("1MB", "default", ""), ("100KB", "default", "")
    table(["Text", "Rival", "Its bits per byte", "--minutes", "Change"], (race(*rival) for rival in rivals))


if __name__ == "__main__":
    main()
