"""Check that training, evaluation and every decoding strategy give the same results on a GPU or TPU as on the CPU.

The checks need no network access.
"""

import argparse
import math
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.common import command, table
from minillm.storage import runs

TEXT = " ".join(f"{n} and {n % 7} make {n + n % 7}." for n in range(1500))
# A head dimension of 32 allows cuDNN's fused attention. The batch size of 16 can be split across up to 16 devices.
SHAPE = "--tokenizer bytes --layers 2 --heads 4 --kv-heads 2 --width 128 --future-layers 1 --lookahead 3 --steps 30"
DECODERS = {
    "greedy": "--greedy",
    "top-k": "--top-k 5 --seed 0",
    "top-p": "--top-p 0.9 --seed 0",
    "beam": "--beams 3",
    "beam with a stop text": "--beams 3 --stop .",
    "speculative": "--greedy --speculative",
}
Check = tuple[str, object, object, bool]


def checks(folder: Path, platform: str) -> Iterator[Check]:
    (text := folder / "text.txt").write_text(TEXT, "utf-8")

    def run(cpu: bool, *arguments: object, flags: str) -> dict[str, Any]:
        """Run a minillm command on the CPU or on the accelerator, and return its JSON output.

        Accelerator runs have no CPU backend, so an unintended callback to the host raises an error.
        """
        return command(*arguments, *flags.split(), "--json", JAX_PLATFORMS="cpu" if cpu else platform)

    def close(name: str, ours: float, expected: float, tolerance: float) -> Check:
        return name, f"{ours:.5f}", f"{expected:.5f}", math.isclose(ours, expected, rel_tol=tolerance)

    def trained(name: str, flags: str, cpu: bool = False) -> float:
        """Train a model and return its mean loss over the first ten steps, before rounding errors grow large."""
        run(cpu, "train", "--data", text, "--out", folder / name, flags=f"{SHAPE} {flags}")
        return sum(row["loss"] for row in runs.read_metrics(folder / name)[:10]) / 10

    expected, model = trained("cpu", "--dtype float32 --plain", cpu=True), folder / "cpu"
    for number, flags in enumerate(["--dtype float32", "--dtype bfloat16", "--dtype bfloat16 --shard fsdp --remat"]):
        yield close(f"train {flags}", trained(str(number), flags), expected, 1e-3 if "32" in flags else 2e-2)
    expected = run(True, "eval", model, "--data", text, flags="--plain")["loss"]
    for dtype, tolerance in ("float32", 1e-4), ("bfloat16", 1e-2):
        loss = run(False, "eval", model, "--data", text, flags=f"--dtype {dtype}")["loss"]
        yield close(f"eval --dtype {dtype}", loss, expected, tolerance)
    pairs = [("12 and 5", ending) for ending in (" make 17.", " make 18.")]
    rows = "".join(f'{{"context": "{context}", "continuation": "{ending}"}}\n' for context, ending in pairs)
    (task := folder / "task.jsonl").write_text(rows, "utf-8")
    here, there = (
        run(cpu, "task", model, "--data", task, flags="--plain" * cpu)["perplexity"] for cpu in (False, True)
    )
    yield close("task", math.log(here), math.log(there), 1e-4)
    for name, flags in DECODERS.items():
        line, flags = ("generate", model, "--prompt", "12 and"), f"{flags} --max-new-tokens 20"
        [ours], [theirs] = (run(cpu, *line, flags=flags + " --plain" * cpu)["completions"] for cpu in (False, True))
        yield f"generate, {name}", repr(ours["text"]), repr(theirs["text"]), ours["tokens"] == theirs["tokens"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--cpu", action="store_true", help="if there is no accelerator, check the optimized CPU code paths instead"
    )
    args = parser.parse_args()
    # Query the hardware in a subprocess, because only one process at a time can use a TPU.
    ask = "import jax, minillm.system.hardware as h; print(h.platform(), f'jax {jax.__version__} on {h.describe()}')"
    platform, machine = subprocess.check_output([sys.executable, "-c", ask], encoding="utf-8").split(maxsplit=1)
    if platform == "cpu" and not args.cpu:
        sys.exit("JAX found no GPU or TPU. Run `.venv/bin/pip install -e '.[cuda]'`, or '.[tpu]', and try again.")
    with tempfile.TemporaryDirectory() as folder:
        results = list(checks(Path(folder), platform.replace("gpu", "cuda")))
    print(machine.strip())
    table(
        ["Check", "This device", "CPU with --plain", ""],
        [[*cells, "ok" if ok else "DIFFERS"] for *cells, ok in results],
    )
    if not all(ok for *_, ok in results):
        sys.exit("Some results differ from the CPU reference. Use --plain to disable the optimized code paths.")


if __name__ == "__main__":
    main()
