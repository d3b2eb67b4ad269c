"""Compare the throughput and memory use of minillm with baseline engines.

The engines take turns running the same workloads on the same cores, so background load affects them equally.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import engines
from benchmarks.common import command, table

HEADER = [
    "Workload",
    "Engine",
    "Tokens/s (range)",
    "minillm's speedup",
    "Peak MB",
    "Compile s",
    "% of hardware peak",
    "Loss or checksum",
]
QUICK_START = dict(vocab_size=257, context=64, layers=4, heads=4, width=128)
GPT2 = dict(vocab_size=50257, context=1024, layers=12, heads=12, width=768)
# Engines with modified settings. Like the baselines, each variant is timed against minillm's default settings.
VARIANTS: dict[str, dict] = {
    "minillm, top-p 0.95": {"top_p": 0.95},
    "minillm, bfloat16": {"dtype": "bfloat16"},
    "minillm, int8": {"dtype": "int8"},
    "llama.cpp, q8_0": {"dtype": "q8_0"},
}
LLAMA_CPP = ("llama.cpp", "llama.cpp, q8_0") if shutil.which("llama-bench") else ()
SMOL = "HuggingFaceTB/SmolLM2-135M"
WEIGHTS = {SMOL: (134.5e6, 106e6)}  # parameter counts: in total, and in the transformer blocks
BYTES = {"float32": 4, "bfloat16": 2, "int8": 1, "q8_0": 34 / 32}
PARTS = "training", "scoring", "tasks", "shots", "greedy", "decoding", "smollm2", "int8", "commands"
TASK_CHARACTERS = 16_000  # use about this many characters from the start of each task file
Pairs = list[tuple[str, str]]


def flops_per_token(vocab_size: int, context: int, layers: int, heads: int, width: int) -> int:
    """Return the FLOPs per token of a forward pass. A training step takes three times as many.

    On average, a token attends to half of the context.
    """
    return 2 * (12 * layers * width**2 + vocab_size * width + layers * context * width)


@dataclass
class Bench:
    device: str
    model: str
    rounds: int
    pools: dict[str, ProcessPoolExecutor]

    @contextlib.contextmanager
    def processes(self, *names: str, split: int = 0) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            spawn = multiprocessing.get_context("spawn")
            self.pools = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in names}
            for name in names:
                if split and name.startswith("minillm"):
                    self.pools[name].submit(engines.split_cpu, split).result()
            yield

    def race(self, work: str, settings: dict[str, Any], *names: str) -> dict[str, list]:
        """Return each engine's (seconds, check value, peak MB) for every round. Round 0 includes compilation."""
        results: dict[str, list] = {name: [] for name in names or self.pools}
        for _ in range(self.rounds + 1):
            for name, rounds in results.items():
                job = work, name.split(",")[0], self.device, settings | VARIANTS.get(name, {})
                rounds.append(self.pools[name].submit(engines.timed, *job).result())
        return results

    def rows(self, label: str, results: dict[str, list], tokens: int, at_limit: float | dict) -> list[list[str]]:
        """Format the results as table rows.

        `at_limit` is the time in seconds that the workload would take at the machine's measured peak performance. It is
        either one number for all engines, or a dict with a number for each engine.
        """
        at_limit = at_limit if isinstance(at_limit, dict) else dict.fromkeys(results, at_limit)
        times = {name: [seconds for seconds, _, _ in rounds[1:]] for name, rounds in results.items()}
        return [
            [
                label * (name == "minillm"),
                name,
                f"{tokens / median(own):,.1f} ({tokens / max(own):,.0f} to {tokens / min(own):,.0f})",
                f"{median(theirs / ours for theirs, ours in zip(own, times['minillm'], strict=True)):.2f}",
                f"{results[name][-1][2]:,.0f}",
                f"{max(0, results[name][0][0] - median(own)):.1f}",
                f"{at_limit[name] / median(own):.0%}",
                f"{results[name][-1][1]:.10g}" if results[name][-1][1] > 1000 else f"{results[name][-1][1]:.5f}",
            ]
            for name, own in times.items()
        ]

    def limits(self) -> dict[str, float]:
        """Measure peak memory bandwidth in bytes per second, and peak FLOPS for each dtype.

        Each value is the best that JAX or PyTorch reaches on a single matmul.
        """
        side, large = 8192 if self.device == "cuda" else 2048, 12288

        def fastest(rows: int, size: int, columns: int, dtype: str = "float32") -> float:
            results = self.race("limit", dict(rows=rows, size=size, columns=columns, dtype=dtype))
            return min(seconds for rounds in results.values() for seconds, _, _ in rounds) / 3

        with self.processes("minillm", "pytorch"):
            found = {"memory": 4 * large**2 / min(fastest(1, large, large), fastest(large, large, 1))}
            return found | {dtype: 2 * side**3 / fastest(side, side, side, dtype) for dtype in ("float32", "bfloat16")}

    def decoding(self, label: str, limits: dict[str, float], *names: str, **changes: Any) -> list[list[str]]:
        dtype = "bfloat16" if self.device == "cuda" else "float32"
        settings = dict(model=self.model, dtype=dtype, batch=1, prompt=32, new=64, beams=1, top_p=None) | changes
        batch, new, (weights, blocks) = (
            settings["batch"],
            settings["new"],
            WEIGHTS.get(settings["model"], (124e6, 85e6)),
        )
        arithmetic = 2 * batch * (settings["prompt"] * blocks + settings["beams"] * new * weights) / limits[dtype]
        sizes = {name: BYTES[VARIANTS.get(name, {}).get("dtype", dtype)] for name in names}
        at_limit = {name: max(new * size * weights / limits["memory"], arithmetic) for name, size in sizes.items()}
        return self.rows(label, self.race("decode", settings, *names), batch * new, at_limit)

    def task(self, label: str, pairs: Pairs, limits: dict[str, float], shots: str = "") -> list[list[str]]:
        """Time a task. Few-shot tokens are left out of the token count, so their cost shows as lower throughput."""
        tokens = self.pools["minillm"].submit(engines.count_tokens, self.model, pairs).result()
        pairs = [(shots + context, ending) for context, ending in pairs]
        results = self.race("task", dict(model=self.model, dtype="float32", pairs=pairs))
        return self.rows(label, results, tokens, 2 * 85e6 * tokens / limits["float32"])

    def scoring(self, limits: dict[str, float]) -> list[list[str]]:
        results = self.race("score", dict(model=self.model, dtype="float32", window=1024, tokens=2048))
        work = 2048 * flops_per_token(**GPT2)
        at_limit = {name: work / limits[VARIANTS.get(name, {}).get("dtype", "float32")] for name in results}
        return self.rows("Scoring, window 1024", results, 2048, at_limit)


def task_pairs(file: Path | None) -> Pairs:
    if file is None:
        passages = [engines.text()[at : at + 320].split()[1:-1] for at in range(0, TASK_CHARACTERS, 320)]
        return [(" ".join(words[:-1]), " " + words[-1]) for words in passages]
    pairs: Pairs = []
    for row in map(json.loads, file.read_text("utf-8").splitlines()):
        if sum(len(context + ending) for context, ending in pairs) < TASK_CHARACTERS:
            pairs += [(row["context"], ending) for ending in row.get("choices") or [row["continuation"]]]
    return pairs


def multiple_choice(questions: int = 16, shots: int = 5) -> tuple[Pairs, str]:
    """Return synthetic multiple-choice questions, and a few-shot prefix of solved examples.

    The questions are about as long as ARC's, and are made of words from Python's help topics.
    """
    words = iter(word for word in engines.text().split() if word.isalpha())
    pairs = []
    for _ in range(shots + questions):
        context = f"Question: {' '.join(islice(words, 20))}?\nAnswer:"
        pairs += [(context, " " + " ".join(islice(words, 5))) for _ in range(4)]
    return pairs[4 * shots :], "".join(f"{context}{ending}\n\n" for context, ending in pairs[: 4 * shots : 4])


def side_by_side(bench: Bench, limits: dict[str, float], parts: list[str], tasks: list[Path]) -> Iterator[list[str]]:
    gpu = bench.device == "cuda"
    peers, llama_cpp = (("transformers",), ()) if gpu else (("transformers", "ctranslate2"), LLAMA_CPP)
    if "training" in parts:
        shape, batch = (GPT2, 16) if gpu else (QUICK_START, 12)
        tokens = engines.STEPS * batch * shape["context"]
        at_limit = 3 * tokens * flops_per_token(**shape) / limits["bfloat16" if gpu else "float32"]
        with bench.processes("minillm", "pytorch", split=batch):
            yield from bench.rows("Training", bench.race("train", shape | {"batch": batch}), tokens, at_limit)
    if "scoring" in parts:
        with bench.processes("minillm", "minillm, bfloat16", "transformers", split=2):
            yield from bench.scoring(limits)
    if "tasks" in parts:
        with bench.processes("minillm", "harness", split=2):
            for file in tasks or [None]:
                yield from bench.task(f"Task, {file.stem if file else 'last words'}", task_pairs(file), limits)
    if "shots" in parts:
        with bench.processes("minillm", "harness", split=2):
            pairs, shots = multiple_choice()
            yield from bench.task("Task, 4 choices", pairs, limits)
            yield from bench.task("Task, 4 choices, 5 shots", pairs, limits, shots)
    if "greedy" in parts:
        names = "minillm", "minillm, top-p 0.95", *["minillm, bfloat16"] * (not gpu), *peers, *llama_cpp
        with bench.processes(*names):
            yield from bench.decoding("Greedy", limits, *names)
    if "decoding" in parts:
        with bench.processes("minillm", *peers):
            yield from bench.decoding("5 beams", limits, "minillm", *peers, beams=5)
            yield from bench.decoding("Greedy, batch of 16", limits, "minillm", *peers, batch=16)
            yield from bench.decoding("Greedy, batch of 4", limits, "minillm", batch=4)
            yield from bench.decoding("Greedy, 512-token prompt", limits, "minillm", prompt=512)
            yield from bench.decoding("Greedy, 256 new tokens", limits, "minillm", new=256)
    if "smollm2" in parts and not gpu:
        with bench.processes(*(names := ("minillm", "transformers", *llama_cpp))):
            yield from bench.decoding("SmolLM2, greedy", limits, *names, model=SMOL)
    if "int8" in parts and not gpu:
        for label, model in ("8 bits", bench.model), ("SmolLM2, 8 bits", SMOL):
            with bench.processes(*(names := ("minillm", "minillm, int8", *llama_cpp[1:]))):
                yield from bench.decoding(label, limits, *names, model=model)


def whole_commands(args: argparse.Namespace, scratch: Path) -> None:
    """Time complete commands from process start to exit. Training starts with empty compilation and token caches."""
    if not args.data:
        cut = len(text := engines.text()) * 9 // 10
        args.data, args.val_data = scratch / "train.txt", scratch / "val.txt"
        args.data.write_text(text[:cut])
        args.val_data.write_text(text[cut:])

    def ours(name: str) -> dict[str, Any]:
        data = "--data", args.data, "--val-data", args.val_data
        run, cache = scratch / name, str(scratch / f"{name}-cache")
        trained = command(
            "train", "--preset", "small" if args.gpu else "micro", *data, "--out", run, MINILLM_CACHE=cache
        )
        window = 256 if args.gpu else 64
        return command("eval", run, "--data", args.val_data, "--stride", window, "--json") | trained

    def row(label: str, runs: list[dict[str, Any]]) -> list[str]:
        times = [run["seconds"] for run in runs]
        bits = f"{runs[0]['bits_per_byte']:.3f}" if "bits_per_byte" in runs[0] else ""
        return [
            label,
            f"{median(times):.2f} ({min(times):.2f} to {max(times):.2f})",
            f"{runs[0]['peak_mb']:,.0f}",
            bits,
        ]

    runs, rows = [ours("first")], []
    if args.gpu:
        score = "eval", scratch / "first", "--data", args.val_data, "--json"
        print("float32 loss on GPU and CPU:", command(*score)["loss"], command(*score, JAX_PLATFORMS="cpu")["loss"])
    else:
        steps = "--steps", 20 if args.quick else 2000, "--json"
        rows.append(
            row("PyTorch, quick start", [command(args.data, args.val_data, *steps, module="benchmarks.torch_gpt")])
        )
    rows.append(row("minillm train", runs + [ours(name) for name in ("second", "third") if not args.quick]))
    rows.append(row("minillm generate, warm cache", [command("generate", scratch / "first") for _ in range(4)][1:]))
    rows.append(row("minillm --help", [command("--help") for _ in range(3)]))
    table(["Whole command", "Seconds (range)", "Peak MB", "Bits per byte"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="text for the end-to-end training benchmark (default: Python's help topics)")
    parser.add_argument("--val-data")
    parser.add_argument(
        "--tasks", nargs="+", type=Path, help="task files (default: examples made from Python's help topics)"
    )
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--gpu", action="store_true", help="run on a GPU, using GPT-2's architecture in bfloat16 with random weights"
    )
    parser.add_argument(
        "--quick", action="store_true", help="time only one round, and shorten the end-to-end benchmark"
    )
    args = parser.parse_args()
    if bool(args.data) != bool(args.val_data):
        parser.error("--data and --val-data must be given together")
    os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | ({} if args.gpu else {"JAX_PLATFORMS": "cpu"})
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench("cuda" if args.gpu else "cpu", "openai-community/gpt2", 1 if args.quick else 3, {})
        if args.gpu:
            bench.model = f"{scratch}/gpt2"
            with bench.processes("minillm"):
                bench.pools["minillm"].submit(engines.write_random_gpt2, bench.model).result()
        limits = bench.limits()
        table(["Memory GB/s", "float32 GFLOPS", "bfloat16 GFLOPS"], [[f"{x / 1e9:,.0f}" for x in limits.values()]])
        rows = side_by_side(bench, limits, args.only, args.tasks)
        table(HEADER, ([cell.replace("nan", "") for cell in row] for row in rows))
        if "commands" in args.only:
            whole_commands(args, Path(scratch))


if __name__ == "__main__":
    main()
