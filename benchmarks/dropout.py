"""Compare dropout with and without attention dropout, on small datasets and over three seeds."""

import argparse
from pathlib import Path

import minillm
from benchmarks import novels
from benchmarks.common import Study, spread, table
from minillm.cli import runtime

TEXTS = {
    "100KB": dict(tokenizer="bpe:512", layers=2, heads=2, width=64, epochs=20, learning_rate=0.02),
    "1MB": dict(tokenizer="bpe:1024", layers=2, heads=2, width=64, epochs=5, learning_rate=0.02),
}
VARIANTS = {"100KB": [(0.1, True), (0.1, False), (0.15, False)], "1MB": [(0.1, True), (0.1, False)]}


def measure(study: Study, texts: dict[str, Path], name: str, rate: float, attention: bool, seed: int) -> list[float]:
    """Train a model, and return its bits per byte on the validation passages and on the test passages."""
    settings = TEXTS[name] | ({"epochs": 0.05} if study.args.quick else {})
    settings |= dict(dropout=rate, attention_dropout=attention, seed=seed, batch_size=32, eval_every=10**6)
    out = study.folder / f"{name}-{rate}-{attention}-{seed}"
    result = minillm.train(minillm.TrainConfig(data=texts[name], val_data=texts["tune"], out=out, **settings))
    test = minillm.perplexity(minillm.load(out), minillm.Corpus.from_files(texts["test"]))
    return [result.validation.bits_per_byte, test.bits_per_byte]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--novels", type=Path, required=True, help="a folder of .txt files; see benchmarks/novels.py")
    study = Study("dropout", parser)
    texts, rows = novels.prepare(study.args.novels, study.folder), []
    runtime.split_cpu(32)
    runtime.reuse_memory()
    for name in TEXTS:
        for rate, attention in VARIANTS[name]:
            cases = [(name, rate, attention, seed) for seed in range(3)]
            runs = [study.once("-".join(map(str, case)), measure, study, texts, *case) for case in cases]
            rows.append([name, rate, "yes" if attention else "no", *(spread(x, 3) for x in zip(*runs, strict=True))])
    table(["Text", "Dropout rate", "Attention dropout", "Validation bits per byte", "Test bits per byte"], rows)


if __name__ == "__main__":
    main()
