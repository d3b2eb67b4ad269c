"""Compare the speed, memory use and results of this checkout with another checkout, such as the last release.

The two checkouts take turns running the same workloads on the same cores.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.common import table

# Each checkout runs in a separate worker process, which imports that checkout's benchmarks/engines.py.
WORKER = """
import json, sys
from benchmarks import engines
if int(sys.argv[1]):
    engines.split_cpu(int(sys.argv[1]))
for line in sys.stdin:
    work, settings = json.loads(line)
    print(json.dumps(engines.timed(work, "minillm", "cpu", settings)), flush=True)
"""
SMALL = dict(vocab_size=4096, context=64, layers=2, heads=2, width=96)
NANO = dict(vocab_size=257, context=64, layers=4, heads=4, width=128, batch=12)
TEXT = dict(model="openai-community/gpt2", dtype="float32", batch=1, prompt=32, new=64, beams=1, top_p=None)
# Each workload is a tuple: (label, number of cores, name of a function in engines.py, settings).
PARTS = {
    "steps": [
        ("2 layers, width 96, batch 32, one core", 1, "train", SMALL | {"batch": 32}),
        ("2 layers, width 96, batch 64, two cores", 2, "train", SMALL | {"batch": 64}),
        ("nanoGPT's CPU configuration", 2, "train", NANO),
    ],
    "decoding": [
        ("Greedy", 2, "decode", TEXT),
        ("Top-p 0.95", 2, "decode", TEXT | {"top_p": 0.95}),
        ("5 beams", 2, "decode", TEXT | {"beams": 5}),
        ("Batch of 4", 2, "decode", TEXT | {"batch": 4}),
        ("Batch of 16", 2, "decode", TEXT | {"batch": 16}),
        ("512-token prompt", 2, "decode", TEXT | {"prompt": 512}),
        ("256 new tokens", 2, "decode", TEXT | {"new": 256}),
        ("bfloat16", 2, "decode", TEXT | {"dtype": "bfloat16"}),
        ("int8", 2, "decode", TEXT | {"dtype": "int8"}),
        ("SmolLM2", 2, "decode", TEXT | {"model": "HuggingFaceTB/SmolLM2-135M"}),
    ],
    "scoring": [("Scoring", 2, "score", dict(model=TEXT["model"], dtype="float32", window=1024, tokens=2048))],
}


def start(checkout: Path, cores: int, work: str) -> subprocess.Popen:
    chosen = sorted(os.sched_getaffinity(0))[:cores]
    return subprocess.Popen(
        [sys.executable, "-c", WORKER, str(0 if work == "decode" else 2)],
        cwd=checkout,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: os.sched_setaffinity(0, chosen),
    )


def ask(worker: subprocess.Popen, work: str, settings: dict) -> list[float]:
    print(json.dumps([work, settings]), file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="path to a clone that is checked out at the baseline commit")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    def rows():
        workers, kind = [], None
        for label, cores, work, settings in (row for part in args.only for row in PARTS[part]):
            # Each training workload gets new processes, so that its peak memory is measured separately.
            if (cores, work, work == "train" and label) != kind:
                for worker in workers:
                    worker.communicate()
                workers = [start(checkout, cores, work) for checkout in (Path.cwd(), args.checkout)]
                kind = cores, work, work == "train" and label
            rounds = [[ask(worker, work, settings) for worker in workers] for _ in range(args.rounds + 1)][1:]
            ratios = [theirs[0] / ours[0] for ours, theirs in rounds]
            speed = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            ours, theirs = rounds[-1]
            yield label, speed, f"{ours[2]:,.0f}, {theirs[2]:,.0f}", f"{ours[1]:.8g}, {theirs[1]:.8g}"
        for worker in workers:
            worker.communicate()

    table(["Workload", "Speedup (range)", "Peak MB: this, baseline", "Loss or checksum: this, baseline"], rows())


if __name__ == "__main__":
    main()
