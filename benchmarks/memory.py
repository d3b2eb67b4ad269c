"""Memory: of the training state under each sharding, of rematerialisation, and of growing corpora."""

import argparse
import json
import tempfile
from pathlib import Path

import jax

from benchmarks.common import command, table
from minillm import Corpus, TrainConfig, count_parameters
from minillm.progress import quiet
from minillm.text.store import TokenStore
from minillm.text.tokenizer import Tokenizer
from minillm.training.config import model_config, resolve
from minillm.training.trainer import Trainer


def state() -> None:
    """The state is measured on the devices. A step's scratch space is what XLA reserves for it."""
    jax.config.update("jax_num_cpu_devices", 4)
    store, rows = TokenStore.cached(Corpus.embedded(), Tokenizer.from_merged(), quiet), []
    for optimizer, shard, remat in [
        ("adamw", "data", False),
        ("muon", "data", False),
        ("muon", "data", True),
        ("adamw", "fsdp", False),
        ("muon", "fsdp", False),
        ("muon", "fsdp", True),
    ]:
        config = resolve(TrainConfig(preset="small", optimizer=optimizer, shard=shard, remat=remat))
        model = model_config(config, 1024)
        trainer = Trainer(config, model, store, {}, {})
        each = trainer.bytes_per_device() / count_parameters(model).total
        scratch = trainer.compile().memory_analysis().temp_size_in_bytes / 2**20  # type: ignore[union-attr]
        rows.append([optimizer, shard + " --remat" * remat, f"{each:.2f}", f"{scratch:,.0f}"])
    table(["Optimizer", "--shard", "State, bytes per parameter per device", "Scratch MB per device"], rows)


def corpora(source: Path, scratch: Path) -> None:
    files = sorted(source.glob("*.txt"))
    (scratch / "ten").mkdir()
    with (scratch / "ten.txt").open("wb") as whole, (scratch / "rows.jsonl").open("w") as rows:
        for copy in range(10):
            for file in files:
                whole.write(file.read_bytes())
                (scratch / "ten" / f"{copy}-{file.name}").symlink_to(file.resolve())
        lines = (line for file in files for line in file.read_text("utf-8").splitlines() if line)
        rows.writelines(json.dumps({"text": line[:80]}) + "\n" for line, _ in zip(lines, range(100_000), strict=False))
    results, train = {}, ["train", "--preset", "micro", "--steps", "20", "--data"]
    sources = {"the folder": source, "ten times, as a folder": "ten", "ten times, as one file": "ten.txt"}
    for name, data in (sources | {"100,000 rows": "rows.jsonl"}).items():
        data = source if data == source else scratch / data
        results[f"train, {name}"] = command(
            *train, data, "--out", scratch / name, MINILLM_CACHE=f"{scratch}/{name}-cache"
        )
    results["eval, 100,000 rows"] = command("eval", scratch / "the folder", "--data", scratch / "rows.jsonl")
    table(
        ["Command", "Seconds", "Peak MB"],
        [[k, f"{v['seconds']:.0f}", f"{v['peak_mb']:.0f}"] for k, v in results.items()],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, help="a folder of .txt files: measure corpora instead of the state")
    if corpus := parser.parse_args().corpus:
        with tempfile.TemporaryDirectory() as scratch:
            corpora(corpus, Path(scratch))
    else:
        state()


if __name__ == "__main__":
    main()
