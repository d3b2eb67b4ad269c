"""Train draft heads for GPT-2 on novels, and compare speculative decoding with ordinary decoding and llama.cpp."""

import argparse
import shutil
import statistics
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import minillm
from benchmarks import engines, novels
from benchmarks.common import Study, command, table
from minillm.core.parameters import params_of
from minillm.experiments.model_class import assemble

PROMPT, NEW = 32, 64  # the numbers of prompt tokens and generated tokens
GREEDY = {"strategy": minillm.Greedy()}


def prompts_from(checkpoint: minillm.Checkpoint, files: list[Path], count: int) -> list[str]:
    """Return `count` evenly spaced prompts from the files. Each prompt starts at a word boundary."""
    text = "".join(file.read_text("utf-8") for file in files)
    starts = (text.index(" ", len(text) * (2 * number + 1) // (2 * count)) + 1 for number in range(count))
    return [checkpoint.tokenizer.decode(checkpoint.tokenizer.encode(text[at : at + 400])[:PROMPT]) for at in starts]


def with_heads(checkpoint: minillm.Checkpoint, heads: int) -> minillm.Checkpoint:
    config = checkpoint.model.config
    config = replace(config, future=replace(config.future, lookahead=heads + 1))
    return replace(checkpoint, model=assemble(config, params_of(checkpoint.model)))


def race(entrants: list[minillm.Checkpoint], prompts: list[str], options: dict, peer: Any = None) -> list[list[str]]:
    """Time ordinary decoding, and speculative decoding with each checkpoint in `entrants`.

    The decoders take turns on every prompt. The first round is a warm-up that includes compilation, and is not counted.
    """
    rounds = []
    for seed, prompt in enumerate([prompts[0], *prompts]):
        timed = []
        for checkpoint, speculative in [(entrants[0], False), *((entrant, True) for entrant in entrants)]:
            began = time.perf_counter()
            [result] = minillm.generate(
                checkpoint, prompt, max_new_tokens=NEW, seed=seed, speculative=speculative, **options
            )
            timed.append((time.perf_counter() - began, result))
        assert all(result.tokens == timed[0][1].tokens for _, result in timed)
        rounds.append((timed, peer()[0] if peer else 0))
    tokens, plain = (sum(f(timed[0]) for timed, _ in rounds[1:]) for f in (lambda x: len(x[1].tokens), lambda x: x[0]))
    rows = []
    for index in range(1, len(entrants) + 1):
        seconds = sum(timed[index][0] for timed, _ in rounds[1:])
        rate = statistics.harmonic_mean([timed[index][1].tokens_per_pass for timed, _ in rounds[1:]])
        ratios = [timed[0][0] / timed[index][0] for timed, _ in rounds[1:]]
        rows.append([f"{rate:.2f}", f"{tokens / plain:.1f}", f"{tokens / seconds:.1f}"])
        rows[-1].append(f"{plain / seconds:.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
        rows[-1].append(f"{NEW * len(prompts) / sum(other for _, other in rounds[1:]):.1f}" if peer else "")
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--novels", type=Path, required=True, help="a folder of .txt files; see benchmarks/novels.py")
    parser.add_argument("--wikitext", type=Path, required=True, help="WikiText-2's test split, as a text file")
    parser.add_argument("--model", default="openai-community/gpt2")
    study = Study("drafts", parser)
    args, texts = study.args, novels.prepare(study.args.novels, study.folder)
    line = "train", "--init", args.model, "--drafts-only", "--data", texts["all"], "--out", study.folder / "run"
    run = study.once("run", command, *line, "--json", *["--steps", 2] * args.quick)
    print(f"Training took {run['seconds'] / 60:.1f} minutes. Draft metrics on the validation text: {run['drafts']}")

    checkpoint, count = minillm.load(run["run"]), 2 if args.quick else 9
    tune, test = (prompts_from(checkpoint, sorted(texts[name].iterdir()), count) for name in ("tune", "test"))
    header = [
        "Tokens per forward pass",
        "Ordinary tokens/s",
        "Speculative tokens/s",
        "Speedup (range over prompts)",
        "llama.cpp q8_0 tokens/s",
    ]
    fewer = [with_heads(checkpoint, heads) for heads in range(1, checkpoint.model.config.lookahead)]
    rows = study.once("heads", race, fewer, tune[::2], GREEDY)
    table(
        ["Draft heads (validation passages)", *header[:-1]], ([heads, *row[:-1]] for heads, row in enumerate(rows, 1))
    )
    peer = engines.llama_cpp(args.model, "q8_0", PROMPT, NEW) if shutil.which("llama-bench") else None
    cases = {
        "Greedy": (test, GREEDY, peer),
        "Greedy, no repeated 3-grams": (test, GREEDY | {"no_repeat_ngram": 3}),
        "Temperature 0.7": (test, {"strategy": minillm.Sample(temperature=0.7)}),
        "Greedy, on WikiText-2": (prompts_from(checkpoint, [args.wikitext], count), GREEDY),
    }
    table(["", *header], ([name, *study.once(name, race, [checkpoint], *case)[0]] for name, case in cases.items()))


if __name__ == "__main__":
    main()
