"""How many tokens a speculative pass yields, and whether that is faster than plain decoding."""

import argparse
import statistics
import time
from pathlib import Path

import minillm
from benchmarks.common import Study, command, table

# The default preset, and a model whose 90 MB of weights do not fit a processor's cache.
SHAPES = {
    "default": "",
    "large": "--layers 6 --width 512 --heads 8 --batch-size 8 --steps 150 --optimizer adamw --learning-rate 1e-3",
}


def measure(run: str, prompts: list[str]) -> dict[str, float]:
    checkpoint, seconds, results = minillm.load(run), {False: [], True: []}, {}  # type: ignore[var-annotated]
    rates = []
    for prompt in prompts[0], *prompts:  # the first round compiles
        for speculative, times in seconds.items():
            began = time.perf_counter()
            options = dict(strategy=minillm.Greedy(), max_new_tokens=48, speculative=speculative)
            [results[speculative]] = minillm.generate(checkpoint, prompt, **options)
            times.append(time.perf_counter() - began)
        assert results[True].tokens == results[False].tokens
        rates.append(results[True].tokens_per_pass)
    ratios = [plain / fast for plain, fast in zip(seconds[False][1:], seconds[True][1:], strict=True)]
    low, median, high = statistics.quantiles(ratios)
    return {"rate": statistics.harmonic_mean(rates[1:]), "low": low, "median": median, "high": high}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--val-data", type=Path, required=True, help="also the source of the prompts")
    study, rows = Study("speculation", parser), []
    args, text = study.args, study.args.val_data.read_text("utf-8")
    (study.folder / "val.txt").write_text(text[:4000], "utf-8")
    prompts = [text[at : at + 16] for at in range(0, len(text), len(text) // (2 if args.quick else 20) + 1)]
    for name, shape in SHAPES.items():
        flags = f"--tokenizer bytes --future-layers 1 --lookahead 3 --json {shape} {'--steps 5' * args.quick}".split()
        paths = "--data", args.data, "--val-data", study.folder / "val.txt", "--out", study.folder / name
        run = study.once(name, command, "train", *paths, *flags)
        found = study.once(f"{name}-speed", measure, run["run"], prompts)
        speed = "{median:.2f} ({low:.2f} to {high:.2f})".format(**found)
        rows.append(
            [name, f"{run['parameters']:,}", f"{run['validation']['bits_per_byte']:.2f}", f"{found['rate']:.2f}", speed]
        )
    table(["Model", "Parameters", "Bits per byte", "Tokens a pass", "Speed against plain (quartiles)"], rows)


if __name__ == "__main__":
    main()
