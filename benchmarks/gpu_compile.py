"""Compile minillm's programs with XLA's CUDA compiler, without needing a GPU. The programs are not run or timed."""

import contextlib
import json
import sys
from collections.abc import Iterator
from dataclasses import fields, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax._src import xla_bridge
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from benchmarks.common import table
from benchmarks.steps import plan_for
from benchmarks.traffic import kernels
from minillm import GPT, ModelConfig, TrainConfig, UsageError
from minillm.cli.arguments import Parser, add_settings, given
from minillm.cli.parser import MODEL_FLAGS
from minillm.core import decode
from minillm.core.parameters import MATRICES, params_of, roles_of
from minillm.core.sampling import DecodingConfig
from minillm.errors import check_range, flag, require
from minillm.evaluation import spans
from minillm.experiments.model_class import abstract_model, assemble
from minillm.system import devices, hardware
from minillm.training.compiled_step import CompiledStep

STEP_FLAGS = ("accumulate", "optimizer", "shard", "remat", "weight_decay", "clip")
# For each GPU: compute capability, number of streaming multiprocessors (SMs), clock rate in GHz, memory in bytes,
# memory bandwidth in bytes per second, L2 cache in bytes, shared memory per SM in bytes, and threads per SM.
CARDS = {
    "h100": ((9, 0), 132, 1.98, 80 * 2**30, 3.352e12, 50 * 2**20, 228 * 2**10, 2048),
    "t4": ((7, 5), 40, 1.59, 15 * 2**30, 3.2e11, 4 * 2**20, 64 * 2**10, 1024),
}


@contextlib.contextmanager
def absent_gpus(card: str, count: int) -> Iterator[None]:
    """Patch JAX so that minillm sees `count` compile-only GPUs of the given type as its devices."""
    (major, minor), cores, clock, memory, bandwidth, cache, shared, threads = CARDS[card]
    description = f"""
        platform_name: "CUDA" device_description_str: "{card}" dnn_version_info {{ major: 9 minor: 12 }}
        gpu_device_info {{
            cuda_compute_capability {{ major: {major} minor: {minor} }}
            core_count: {cores} fpus_per_core: {threads // 16} clock_rate_ghz: {clock}
            device_memory_size: {memory} memory_bandwidth: {bandwidth:.0f} l2_cache_size: {cache}
            shared_memory_per_core: {shared} shared_memory_per_block_optin: {shared - 1024}
            threads_per_core_limit: {threads} threads_per_block_limit: 1024 threads_per_warp: 32
            shared_memory_per_block: 49152
            registers_per_core_limit: 65536 registers_per_block_limit: 65536
            block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
        }}"""
    jax.devices()
    xla_bridge._discover_and_register_pjrt_plugins()
    topology = xla_bridge._topology_factories["cuda"]("", target_config=description, topology=f"1x1x{count}")
    gpus = topology._make_compile_only_devices()
    stats = {"bytes_limit": memory * 3 // 4}  # by default, JAX preallocates 75% of GPU memory
    local = SimpleNamespace(compute_capability=f"{major}.{minor}", device_kind=card, memory_stats=lambda: stats)
    answers = dict(devices=gpus, device_count=count, local_devices=[local] * count, default_backend="gpu")
    with (
        mock.patch.multiple(jax, **{name: mock.Mock(return_value=value) for name, value in answers.items()}),
        mock.patch.multiple(
            cudnn,
            create=True,
            cuda_versions=SimpleNamespace(cudnn_get_version=lambda: 91200),
            check_compute_capability=lambda _: True,
            is_cuda_compute_capability_equal=lambda _: True,
        ),
    ):
        yield


def shaped(tree: Any, axis: int | None = None) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=devices.split_along(axis)), tree)


def as_loaded(config: ModelConfig) -> GPT:
    model = abstract_model(config)
    roles, weights = roles_of(model), params_of(model)
    rounded = {name: x.update(dtype=config.dtype) for name, x in weights.items() if roles[name] in MATRICES}
    return shaped(assemble(config, weights | rounded))


def size(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def scoring(config: ModelConfig, rows: int) -> list[jax.stages.Compiled]:
    model, tokens = as_loaded(config), shaped(np.zeros((rows, config.context), np.int32), 0)
    trunk = spans.final_hidden_states.lower(model, tokens)
    return [trunk.compile(), spans.losses_at.lower(model, shaped(trunk.out_info, 0), tokens, tokens, False).compile()]


def decoding(config: ModelConfig, rows: int, top_p: float) -> tuple[jax.stages.Compiled, int]:
    """Compile the decoding loop with a full KV cache. Also return the total bytes of the weights and the cache."""
    model, tokens, each = as_loaded(config), np.zeros((rows, config.context), np.int32), np.zeros(rows, np.int32)
    caches = decode.fill_caches.eval_shape(model, tokens[:, :32], config.context)
    state = decode.State(tokens, np.float32(tokens), each, each, each, caches)
    strategy = jax.tree.map(np.float32, DecodingConfig(greedy=top_p == 1, top_p=top_p, end_tokens=(0,)))
    strategy = replace(strategy, seed=np.uint32(0), first_index=np.int32(0))
    return decode.run_steps.lower(model, *shaped((strategy, state))).compile(), size((model, caches))


def measure(args: Any) -> tuple[dict[str, Any], str]:
    asked = TrainConfig(**given(args, [field.name for field in fields(TrainConfig) if field.name in args]))
    plan = plan_for(**asked.given())
    model, turns = plan.model, 1
    if args.work == "train":
        step_fn = CompiledStep(plan)
        step_fn.can_microbatch = plan.shard == "data" and not model.plain  # the real check needs a real device
        programs = [step_fn.compile(model.context)]
        more = {"state_bytes": step_fn.state_bytes, "accumulate": step_fn.accumulate}
    else:
        for name in given(args, STEP_FLAGS):
            require(False, f"{flag(name)} applies only to training. Remove it, or use --work train.")
        if args.work == "score":
            rows = asked.batch_size or args.devices * max(1, hardware.tokens_at_once(model.width) // model.context)
            programs, more = scoring(model, rows), {"rows": rows}
        else:
            program, needed = decoding(model, asked.batch_size or 1, 0.9 if args.work == "sample" else 1)
            programs, turns, more = [program], hardware.steps_between_checks(), {"weights_and_cache_bytes": needed}
    texts = [program.as_text() for program in programs]
    found = sorted((kernel for text in texts for kernel in kernels(text)), reverse=True)
    if not args.json:
        table(
            ["MB", "Kernel", "Output shape", "Source operation"],
            ([x.bytes // turns // 10**6, x.name, x.shape[:50], x.source[-60:]] for x in found[:10]),
        )
    scratch = max(program.memory_analysis().temp_size_in_bytes for program in programs)
    return {
        "dtype": model.dtype,
        "scratch_bytes": scratch,
        "bytes_moved": sum(x.bytes for x in found) // turns,
    } | more, "\n".join(texts)


def main() -> None:
    parser = Parser(prog="make gpu-compile", description=__doc__)
    add_settings(parser, [*MODEL_FLAGS, *STEP_FLAGS, "batch_size", "dtype", "plain"])
    add = parser.add_argument
    add(
        "--work",
        choices=["train", "score", "greedy", "sample"],
        default="train",
        help="what to compile: a training step, scoring one batch, or decoding one token (greedy or sample)",
    )
    add("--gpu", choices=CARDS, default="h100")
    add("--devices", type=int, default=1, metavar="N", help="number of GPUs; results are per device")
    add("--program", type=Path, metavar="FILE", help="write the compiled program's HLO text to FILE")
    add("--json", action="store_true", help="print the result as one JSON object")
    args = parser.parse_args()
    check_range("devices", args.devices, 1, 64)
    with absent_gpus(args.gpu, args.devices):
        result, text = measure(args)
    if args.program:
        args.program.write_text(text, "utf-8")
    if args.json:
        print(json.dumps(result))
    else:
        table(["Compiled, not run", ""], ([k, f"{v / 1e9:,.3f} GB" if "bytes" in k else v] for k, v in result.items()))


if __name__ == "__main__":
    try:
        main()
    except UsageError as error:
        sys.exit(f"Error: {error}")
