"""The one place that asks what the machine is, and chooses kernels and sizes from the answer."""

import contextlib
import itertools
import math
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import jax
import psutil

from minillm.errors import require

_IS_ONE_CPU = ContextVar("is one CPU", default=False)
_PER_PROCESS: ContextVar[int | None] = ContextVar("devices in use per process", default=None)


@contextlib.contextmanager
def as_one_cpu() -> Iterator[None]:
    """What is traced meanwhile is the same program on every machine."""
    token = _IS_ONE_CPU.set(True)
    try:
        yield
    finally:
        _IS_ONE_CPU.reset(token)


def platform() -> str:
    """cpu, gpu or tpu."""
    return "cpu" if _IS_ONE_CPU.get() else jax.default_backend()


def devices() -> list:
    """The devices that work is spread over."""
    hosts = itertools.groupby(sorted(jax.devices(), key=lambda x: x.process_index), lambda x: x.process_index)
    in_use = {device for _, own in hosts for device in itertools.islice(own, _PER_PROCESS.get())}
    return [device for device in jax.devices() if device in in_use][: 1 if _IS_ONE_CPU.get() else None]


def device_count() -> int:
    return len(devices())


def use_devices_that_divide(rows: int) -> None:
    """Leave as few devices idle as possible, until the enclosing `restoring_devices` ends."""
    hosts = jax.process_count()
    require(rows % hosts == 0, f"This run's batch of {rows} cannot be split among {hosts} processes. Use fewer.")
    _PER_PROCESS.set(max(n for n in range(1, jax.local_device_count() + 1) if rows % (n * hosts) == 0))


@contextlib.contextmanager
def restoring_devices() -> Iterator[None]:
    token = _PER_PROCESS.set(None)
    try:
        yield
    finally:
        _PER_PROCESS.reset(token)


def exact_device() -> Any:
    """For checks of a few millionths. A TPU's pow, exp and tanh are too rough for those, so there it is the host."""
    with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS may leave the CPU out
        return jax.local_devices(backend="cpu")[0] if platform() == "tpu" else None
    return None


def describe() -> str:
    return f"{device_count()} × {jax.local_devices()[0].device_kind}"


def overlooks_a_gpu() -> bool:
    """Whether JAX has fallen back to the CPU, unasked, on a machine with an NVIDIA card."""
    if platform() != "cpu" or jax.config.values["jax_platforms"] == "cpu" or not shutil.which("nvidia-smi"):
        return False
    return subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout.startswith(b"GPU")


def gpu_remedy() -> str:
    if sys.platform == "win32":
        return "JAX has no GPU build for Windows. Install minillm inside WSL2, with the cuda extra."
    return "Run `pip install -e '.[cuda]'` in the checkout, or '.[cuda12]' for a driver before 580."


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def memory_per_device() -> int:
    """In bytes. CPU devices share the host's memory, or what a container or a ulimit leaves of it."""
    if given := os.environ.get("MINILLM_MEMORY"):
        require(given.replace(".", "", 1).isdecimal(), f"MINILLM_MEMORY must be a number of gigabytes, not {given!r}.")
        return int(float(given) * 1e9)
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    allowed = Path("/sys/fs/cgroup/memory.max")
    limits = [int(word) for word in allowed.read_bytes().split() if word.isdigit()] if allowed.exists() else []
    if hasattr(process := psutil.Process(), "rlimit") and (most := process.rlimit(psutil.RLIMIT_AS)[0]) >= 0:
        limits.append(max(0, most - process.memory_info().vms))  # ulimit -v counts all that is mapped, used or not
    return min([psutil.virtual_memory().total, *limits]) // jax.local_device_count()


def _modern_gpu() -> bool:
    """Ampere or later."""
    capability = str(getattr(jax.local_devices()[0], "compute_capability", "0"))
    return capability.replace(".", "").isdigit() and float(capability) >= 8


def multiplies_bfloat16() -> bool:
    if platform() == "gpu":
        return not str(getattr(jax.local_devices()[0], "compute_capability", "")).startswith(("5.", "6.", "7."))
    info = Path("/proc/cpuinfo")
    cpu = set(info.read_bytes().split()) if info.exists() else set()
    return platform() == "tpu" or b"amx_bf16" in cpu or {b"AuthenticAMD", b"avx512_bf16"} <= cpu


def fastest_dtype(width: int) -> str:
    """bfloat16 where the hardware multiplies it natively. On a CPU, only wide matrices repay the conversions."""
    return "bfloat16" if multiplies_bfloat16() and (platform() != "cpu" or width >= 512) else "float32"


def activation_dtype(dtype: str) -> str:
    """A CPU widens bfloat16 for all but the products, so narrow activations would only add conversions."""
    return "bfloat16" if dtype == "bfloat16" and platform() != "cpu" else "float32"


def has_flash_attention(dtype: str, head_dim: int, time: int) -> bool:
    """cuDNN's flash attention wants 16-bit inputs and certain head sizes, and its backward pass more than one token."""
    return _modern_gpu() and dtype == "bfloat16" and head_dim in range(8, 129, 8) and time > 1


def prefers_matrix_on_the_left(rows: int) -> bool:
    """In a product of so many rows with a large matrix.

    A CPU copies the right-hand one into blocks each time, which takes longer than a few rows' sums. A GPU's tensor
    cores want a result's rows aligned in memory, which rows of 50,257 logits are not.
    """
    return rows <= 64 if platform() == "cpu" else platform() == "gpu" and rows >= 1024


def fewest_rows() -> int:
    """Of a product. For a single row, a GPU would store every term before it adds them up."""
    return 8 if platform() == "gpu" else 1


def logits_at_once() -> int:
    """On one device."""
    return 2**24 if platform() == "cpu" else 2**31


def tokens_in_cache(vocab_size: int, gradient_bytes: int) -> float:
    """Of a micro-batch on a CPU, whose logits then stay in its cache. It pays only beside a small gradient."""
    return max(256, 2**20 // vocab_size) if platform() == "cpu" and gradient_bytes <= 2**23 else math.inf


def tokens_at_once(width: int) -> int:
    """For one device to score."""
    return 1024 if platform() == "cpu" else 2**24 // width


def steps_between_checks() -> int:
    """A GPU's host must wait for the device each time it tests a loop's condition."""
    return 16 if platform() == "gpu" else 1


def quick_compilation() -> dict[str, int] | None:
    """Compiler options for a program that runs only once or twice."""
    return {"xla_backend_optimization_level": 1} if platform() == "cpu" else None


def compiler_options(remat: bool) -> dict[str, str] | None:
    """XLA's CPU compiler drops remat's barriers early. It then recomputes all blocks at once, and saves nothing."""
    return {"xla_disable_hlo_passes": "cse_barrier_expander"} if remat and platform() == "cpu" else None
