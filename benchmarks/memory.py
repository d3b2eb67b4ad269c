"""Measure how memory use depends on the sharding strategy, on rematerialization and on the size of the corpus."""

import argparse
import gzip
import json
import shutil
import tempfile
from itertools import islice
from pathlib import Path

import jax

from benchmarks.common import command, table
from benchmarks.steps import plan_for
from minillm import count_parameters
from minillm.training.compiled_step import CompiledStep


def step(**settings: object) -> tuple[str, str]:
    """Return the training state's bytes per parameter, and the scratch MB that XLA reserves for a step, per device."""
    step_fn = CompiledStep(plan := plan_for(**settings))
    scratch = step_fn.compile(plan.context).memory_analysis().temp_size_in_bytes / 2**20
    return f"{step_fn.state_bytes / count_parameters(plan.model).total:.2f}", f"{scratch:,.0f}"


def state() -> None:
    jax.config.update("jax_num_cpu_devices", 4)
    kinds = [
        (name, shard, remat) for shard in ("data", "fsdp") for name, remat in [("adamw", 0), ("muon", 0), ("muon", 1)]
    ]
    table(
        ["Optimizer", "--shard", "State, bytes per parameter per device", "Scratch MB per device"],
        (
            [name, shard + " --remat" * remat, *step(preset="small", optimizer=name, shard=shard, remat=bool(remat))]
            for name, shard, remat in kinds
        ),
    )


def corpora(source: Path, scratch: Path) -> None:
    files = sorted(source.glob("*.txt"))
    with (scratch / "ten.txt").open("wb") as whole, (scratch / "rows.jsonl").open("w") as rows:
        whole.writelines(file.read_bytes() for file in 10 * files)
        lines = (line for file in files for line in file.read_text("utf-8").splitlines() if line)
        rows.writelines(json.dumps({"text": line[:80]}) + "\n" for line, _ in zip(lines, range(50_000), strict=False))
    for name, parts in ("one.txt.gz", files), ("ten.txt.gz", [scratch / "ten.txt"]):
        with gzip.open(scratch / name, "wb", compresslevel=1) as archive:
            for file in parts:
                with file.open("rb") as part:
                    shutil.copyfileobj(part, archive)
    results, train = {}, ["train", "--preset", "micro", "--steps", "20", "--data"]
    for name, data in ("the novels", "one.txt.gz"), ("ten copies", "ten.txt.gz"):
        line = *train, scratch / data, "--out", scratch / name
        results[f"train, {name} in one .gz file"] = command(*line, MINILLM_CACHE=f"{scratch}/{name}-cache")
    for count in 5_000, 50_000:
        with (scratch / "rows.jsonl").open() as rows, (scratch / "task.jsonl").open("w") as task:
            for line in islice(rows, count):
                task.write(json.dumps({"context": json.loads(line)["text"], "continuation": " and"}) + "\n")
        results[f"task, {count:,} examples"] = command("task", scratch / "the novels", "--data", scratch / "task.jsonl")
    table(
        ["Command", "Seconds", "Peak MB"],
        [[k, f"{v['seconds']:.0f}", f"{v['peak_mb']:.0f}"] for k, v in results.items()],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--corpus",
        type=Path,
        help="a folder of .txt files; measure memory against corpus size instead of measuring the training state",
    )
    args = parser.parse_args()
    if corpus := args.corpus:
        with tempfile.TemporaryDirectory() as scratch:
            corpora(corpus, Path(scratch))
    else:
        state()


if __name__ == "__main__":
    main()
