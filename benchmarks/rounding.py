"""Measure how bfloat16 affects the validation loss, by simulating a GPU's rounding on the CPU.

The baseline is float32.
"""

import argparse
import os
from unittest import mock

import minillm
from benchmarks.common import Study, spread, table
from minillm.cli import runtime
from minillm.system import hardware


def measure(study: Study, dtype: str, seed: int) -> float:
    args, steps = study.args, 5 if study.args.quick else 650
    settings = dict(dtype=dtype, seed=seed, steps=steps, eval_every=steps, out=study.folder / f"{dtype}-{seed}")
    with mock.patch.object(hardware, "activation_dtype", lambda dtype: dtype):
        return minillm.train(minillm.TrainConfig(data=args.data, val_data=args.val_data, **settings)).validation.loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "--data", "--val-data":
        parser.add_argument(name, required=True)
    study, seeds = Study("rounding", parser), range(3)
    # Without this flag, XLA skips conversions to bfloat16 that give no speedup on a CPU.
    os.environ["XLA_FLAGS"] = "--xla_allow_excess_precision=false"
    runtime.split_cpu(16)
    runtime.reuse_memory()
    rows = []
    for dtype in "float32", "bfloat16":
        losses = [study.once(f"{dtype}-{seed}", measure, study, dtype, seed) for seed in seeds]
        rows.append([dtype, spread(losses, 4), ", ".join(f"{loss:.4f}" for loss in losses)])
    table(["Dtype", "Validation loss", "By seed"], rows)


if __name__ == "__main__":
    main()
