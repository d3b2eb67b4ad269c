"""Trains under fsdp on eight CPU devices, through cuDNN attention's real partitioner and a stand-in for its kernels."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
from helpers import first_step, random_model
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.interpreters import mlir

from minillm.cli import runtime
from minillm.system import hardware
from minillm.training import compiled_step

rows_seen = set()


def attend(q, k, v, scale, mask_type):
    rows_seen.add(len(q))
    wide = (x.astype(jnp.float32) for x in (q, k, v))
    return jax.nn.dot_product_attention(*wide, scale=scale, is_causal=mask_type == cudnn.MaskType.CAUSAL).astype(
        q.dtype
    )


def forward(q, k, v, *_, scale, mask_type, is_training, **__):
    statistics = jnp.zeros((len(q), q.shape[2], q.shape[1]))
    return [attend(q, k, v, scale, mask_type), statistics][: 1 + is_training]


def backward(q, k, v, *rest, scale, mask_type, **_):
    return jax.vjp(lambda *qkv: attend(*qkv, scale, mask_type), q, k, v)[1](rest[-1])


def step(plain):
    model = random_model(layers=1, width=64, context=16, dtype="bfloat16", plain=plain)
    compiled_step._PROGRAMS.clear()  # as in a new process
    return first_step(model, np.random.default_rng(0).integers(257, size=(16, 17)), shard="fsdp")[0]


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    jax.config.update("jax_compilation_cache_dir", sys.argv[1])
    runtime.cache_compilations()
    hardware._modern_gpu = lambda: True
    cudnn.cuda_versions = SimpleNamespace(cudnn_get_version=lambda: 91500)
    cudnn.check_compute_capability = cudnn.is_cuda_compute_capability_equal = lambda _: True
    mlir.register_lowering(cudnn._dot_product_attention_fwd_p, mlir.lower_fun(forward), platform="cpu")
    mlir.register_lowering(cudnn._dot_product_attention_bwd_p, mlir.lower_fun(backward), platform="cpu")
    fused, _ = step(plain=False), step(plain=False)
    cached = len(list(Path(sys.argv[1]).glob("*run_step*")) or list(Path(sys.argv[1]).glob("*unknown*")))
    print(json.dumps({"rows": sorted(rows_seen), "fused": fused, "cached_programs": cached, "plain": step(True)}))
