"""Hardware detection. This is the only module that queries the hardware to choose kernels and sizes."""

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
    """Report a single CPU device inside this context, so that tracing gives the same program on every machine."""
    token = _IS_ONE_CPU.set(True)
    try:
        yield
    finally:
        _IS_ONE_CPU.reset(token)


def platform() -> str:
    """Return "cpu", "gpu" or "tpu"."""
    return "cpu" if _IS_ONE_CPU.get() else jax.default_backend()


def devices() -> list:
    """Return the devices that are in use."""
    hosts = itertools.groupby(sorted(jax.devices(), key=lambda x: x.process_index), lambda x: x.process_index)
    in_use = {device for _, own in hosts for device in itertools.islice(own, _PER_PROCESS.get())}
    return [device for device in jax.devices() if device in in_use][: 1 if _IS_ONE_CPU.get() else None]


def device_count() -> int:
    return len(devices())


def use_devices_that_divide(rows: int) -> None:
    """Use the largest number of devices that divides `rows`, until the enclosing `restoring_devices` exits."""
    hosts = jax.process_count()
    require(rows % hosts == 0, f"A batch of {rows} cannot be split among {hosts} processes. Use fewer processes.")
    _PER_PROCESS.set(max(n for n in range(1, jax.local_device_count() + 1) if rows % (n * hosts) == 0))


@contextlib.contextmanager
def restoring_devices() -> Iterator[None]:
    token = _PER_PROCESS.set(None)
    try:
        yield
    finally:
        _PER_PROCESS.reset(token)


def exact_device() -> Any:
    """Return the device for checks with a tolerance of a few millionths, or None for the default device.

    A TPU's pow, exp and tanh are not accurate enough for these checks, so the host's CPU is used instead.
    """
    with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS may exclude the CPU
        return jax.local_devices(backend="cpu")[0] if platform() == "tpu" else None
    return None


def describe() -> str:
    return f"{device_count()} × {jax.local_devices()[0].device_kind}"


def has_unused_gpu() -> bool:
    """Return whether JAX has fallen back to the CPU on a machine with an NVIDIA GPU, without being asked to."""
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
    """Return each device's memory in bytes. CPU devices share the host's memory, within any container or ulimit."""
    if given := os.environ.get("MINILLM_MEMORY"):
        require(given.replace(".", "", 1).isdecimal(), f"MINILLM_MEMORY must be a number of gigabytes, not {given!r}.")
        return int(float(given) * 1e9)
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    allowed = Path("/sys/fs/cgroup/memory.max")
    limits = [int(word) for word in allowed.read_bytes().split() if word.isdigit()] if allowed.exists() else []
    if hasattr(process := psutil.Process(), "rlimit") and (most := process.rlimit(psutil.RLIMIT_AS)[0]) >= 0:
        limits.append(max(0, most - process.memory_info().vms))  # ulimit -v counts mapped memory, even if unused
    return min([psutil.virtual_memory().total, *limits]) // jax.local_device_count()


def _modern_gpu() -> bool:
    """Return whether the device is an NVIDIA GPU of the Ampere generation or later."""
    capability = str(getattr(jax.local_devices()[0], "compute_capability", "0"))
    return capability.replace(".", "").isdigit() and float(capability) >= 8


def has_bfloat16_matmul() -> bool:
    if platform() == "gpu":
        return not str(getattr(jax.local_devices()[0], "compute_capability", "")).startswith(("5.", "6.", "7."))
    info = Path("/proc/cpuinfo")
    cpu = set(info.read_bytes().split()) if info.exists() else set()
    return platform() == "tpu" or b"amx_bf16" in cpu or {b"AuthenticAMD", b"avx512_bf16"} <= cpu


def fastest_dtype(width: int) -> str:
    """Return bfloat16 if the hardware has native bfloat16 matmuls, and otherwise float32.

    On a CPU, bfloat16 is chosen only for wide models, where the faster matmuls outweigh the cost of conversions.
    """
    return "bfloat16" if has_bfloat16_matmul() and (platform() != "cpu" or width >= 512) else "float32"


def activation_dtype(dtype: str) -> str:
    """Return the dtype of the activations.

    A CPU converts bfloat16 to float32 for everything except matmuls, so bfloat16 would only add conversions there.
    """
    return "bfloat16" if dtype == "bfloat16" and platform() != "cpu" else "float32"


def has_flash_attention(dtype: str, head_dim: int, time: int) -> bool:
    """Return whether cuDNN's flash attention can be used.

    It requires 16-bit inputs and certain head dimensions, and its backward pass requires more than one token.
    """
    return _modern_gpu() and dtype == "bfloat16" and head_dim in range(8, 129, 8) and time > 1


def prefers_weights_as_left_operand(rows: int) -> bool:
    """Return whether a matmul of `rows` rows with a large matrix is faster with that matrix as the left operand.

    A CPU repacks the right operand into blocks on every call, which takes longer than multiplying a few rows. A GPU's
    tensor cores need the rows of the result to be aligned in memory, and rows of 50,257 logits are not aligned.
    """
    return rows <= 64 if platform() == "cpu" else platform() == "gpu" and rows >= 1024


def min_matmul_rows() -> int:
    """Return the minimum number of rows in a matmul. With one row, a GPU would store every term before summing them."""
    return 8 if platform() == "gpu" else 1


def logits_at_once() -> int:
    """Return the maximum number of logits to compute at once on one device."""
    return 2**24 if platform() == "cpu" else 2**31


def tokens_in_cache(vocab_size: int, gradient_bytes: int) -> float:
    """Return the maximum number of tokens in a micro-batch whose logits should stay in the CPU's cache.

    Small micro-batches are faster only if the gradient is small. Otherwise, and on other devices, return infinity.
    """
    return max(256, 2**20 // vocab_size) if platform() == "cpu" and gradient_bytes <= 2**23 else math.inf


def tokens_at_once(width: int) -> int:
    """Return the number of tokens that one device scores per batch."""
    return 1024 if platform() == "cpu" else 2**24 // width


def steps_between_checks() -> int:
    """Return the number of decoding steps to run between checks of the loop's condition.

    On a GPU, each check makes the host wait for the device.
    """
    return 16 if platform() == "gpu" else 1


def quick_compilation() -> dict[str, int] | None:
    """Return options that shorten compilation, for a program that runs only once or twice."""
    return {"xla_backend_optimization_level": 1} if platform() == "cpu" else None


def compiler_options(remat: bool) -> dict[str, str] | None:
    """Return the compiler options for the training step.

    By default, XLA's CPU compiler removes the barriers of gradient checkpointing (remat) too early. It then recomputes
    all blocks at once, which saves no memory.
    """
    return {"xla_disable_hlo_passes": "cse_barrier_expander"} if remat and platform() == "cpu" else None
