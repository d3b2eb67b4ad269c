"""Shared benchmark utilities: common flags, cached results for resuming, and Markdown tables."""

import argparse
import hashlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any


class Study:
    """Stores a benchmark's runs and measurements on disk.

    The folder's name includes a hash of the flags, so repeating a command resumes the benchmark.
    """

    def __init__(self, name: str, parser: argparse.ArgumentParser):
        parser.add_argument(
            "--quick", action="store_true", help="run a short smoke test; the results are not meaningful"
        )
        parser.add_argument("--results", type=Path, default=Path("benchmarks/results"), help="output folder")
        self.args = parser.parse_args()
        self.folder = self.args.results / f"{name}-{hashlib.sha256(repr(self.args).encode()).hexdigest()[:6]}"
        self.folder.mkdir(parents=True, exist_ok=True)

    def once(self, name: str, measure: Callable[..., Any], *arguments: Any) -> Any:
        file = self.folder / f"{name}.json"
        if not file.exists():
            print(f"Measuring {name}", file=sys.stderr, flush=True)
            file.with_suffix(".partial").write_text(json.dumps(measure(*arguments)))
            file.with_suffix(".partial").replace(file)
        return json.loads(file.read_text())


def command(*arguments: object, module: str = "minillm", **environment: str) -> dict[str, Any]:
    """Run a command in a subprocess, and wait for it to finish.

    Return its JSON output, if `--json` was passed, plus the process's wall-clock time (`seconds`) and peak memory
    (`peak_mb`).
    """
    began = time.perf_counter()
    line = [sys.executable, "-m", module, *map(str, arguments)]
    process = subprocess.Popen(line, stdout=subprocess.PIPE, env=os.environ | environment)
    assert process.stdout
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(line)} failed.")
    result = json.loads(output) if "--json" in arguments else {}
    return result | {"seconds": time.perf_counter() - began, "peak_mb": usage.ru_maxrss / 1024}


def spread(values: Sequence[float], digits: int = 3) -> str:
    """Format the values as mean ± sample standard deviation."""
    deviation = f" ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.{digits}f}{deviation}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print()
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
