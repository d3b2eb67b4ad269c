"""Process-wide JAX settings. Only the command line sets them: the library never changes its caller's settings."""

import argparse
import contextlib
import ctypes
import functools
import logging
import os
import platform
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax._src.clusters import ClusterEnv

from minillm.cli.arguments import given
from minillm.data.files import with_lf
from minillm.errors import UsageError, check_range, require
from minillm.system import hardware
from minillm.system.disk import cache_folder
from minillm.system.progress import log

MAX_CPU_DEVICES = 8
MAX_REPLICA_BYTES = 2 * 10**9  # the memory for all copies of the weights, since each CPU device has its own


def piped_text() -> str:
    """Return the text piped to standard input, without the final newline that `echo` and editors add."""
    if not sys.stdin or sys.stdin.isatty():
        return ""
    try:
        return with_lf(sys.stdin.buffer.read().decode("utf-8-sig")).removesuffix("\n")
    except UnicodeError:
        raise UsageError("The piped text is not UTF-8. Convert it, or give --prompt.") from None


def cache_compilations() -> None:
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # cuDNN attention puts a memory address in the program, which would change the cache key on every run.
    jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)


@contextlib.contextmanager
def remove_broken_cache_entries() -> Iterator[None]:
    """Delete the compilation cache entries that JAX fails to read or write.

    JAX never replaces an entry that was truncated by a full disk. It only issues a warning that names the program.
    """
    show, warn_once = warnings.showwarning, functools.cache(log.warning)

    def remove_or_show(message: Warning | str, *details: Any, **more: Any) -> None:
        found = re.match(r"Error (reading|writing) persistent compilation cache entry for '([^']*)'", str(message))
        if not found:
            return show(message, *details, **more)
        folder = Path(jax.config.values["jax_compilation_cache_dir"])
        with contextlib.suppress(OSError):
            for file in folder.glob(f"{found[2]}-*"):
                file.unlink(missing_ok=True)
        if found[1] == "writing":
            warn_once(f"Compiled programs cannot be cached in {folder}. Free some space, or set MINILLM_CACHE.")

    with warnings.catch_warnings():
        warnings.filterwarnings("always", "Error (reading|writing) persistent compilation cache")
        warnings.showwarning = remove_or_show  # type: ignore[assignment]
        yield


def split_cpu(rows: int | None, copy_bytes: int = 1) -> None:
    """Create one CPU device per core, unless the user has set a device count. The count must divide `rows`.

    XLA parallelizes small operations poorly, so it is much faster to give each core its own part of the batch.
    """
    if jax.config.values["jax_num_cpu_devices"] < 0 and "device_count" not in os.getenv("XLA_FLAGS", ""):
        counts = range(1, min(hardware.cores(), MAX_CPU_DEVICES, max(1, MAX_REPLICA_BYTES // copy_bytes)) + 1)
        jax.config.update("jax_num_cpu_devices", max(count for count in counts if not rows or rows % count == 0))


def reuse_memory() -> None:
    """Make glibc keep freed memory for reuse.

    By default, glibc returns a step's scratch memory to the system, which must then zero every page for the next step.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD, in malloc.h
        mallopt(-4, 0)  # M_MMAP_MAX


def _local_gpu_ids() -> list[int] | None:
    """Return the IDs of this process's GPUs, or None to let JAX choose.

    On Slurm, JAX gives each process one GPU. If a host has only one process, that process should get all its GPUs.
    """
    tasks = os.getenv("SLURM_NTASKS")
    hosts = os.getenv("SLURM_STEP_NUM_NODES") or os.getenv("SLURM_NNODES")
    if given_ids := os.getenv("JAX_LOCAL_DEVICE_IDS"):
        return list(map(int, given_ids.split(",")))
    if not tasks or tasks != hosts:
        return None
    mask = os.getenv("CUDA_VISIBLE_DEVICES")
    return list(range(len(mask.split(",")) if mask else int(os.getenv("SLURM_GPUS_ON_NODE", 0)))) or None


def join_hosts(args: argparse.Namespace) -> bool:
    """Start JAX's distributed runtime if the flags ask for it, and return whether it was started."""
    manual = given(args, ["coordinator", "processes", "process_index"])
    if not (manual or args.distributed):
        return False
    if manual:
        require(
            not args.distributed,
            "--distributed detects --coordinator, --processes and --process-index. Remove those flags.",
        )
        require(len(manual) == 3, "--coordinator, --processes and --process-index are needed together. Give all three.")
        host, _, port = args.coordinator.rpartition(":")
        require(host and port.isdecimal() and 0 < int(port) < 2**16, "--coordinator must have the form HOST:PORT.")
        check_range("processes", args.processes, 1, 2**16)
        check_range("process_index", args.process_index, 0, args.processes - 1)
        cluster: Any = *manual.values(), None
    else:  # JAX could detect the cluster itself, but it would then listen on every network interface
        named = os.getenv("JAX_COORDINATOR_ADDRESS")
        cluster = ClusterEnv.auto_detect_unset_distributed_params(named, None, None, _local_gpu_ids(), None, 300)
        require(None not in cluster[:3], "No cluster found. Give --coordinator, --processes and --process-index.")
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        # Turn off the cache, which only process 0 writes. If process 0 alone skipped compilation, the other processes
        # would wait for its part of the autotuning.
        jax.config.update("jax_compilation_cache_dir", None)
    address, processes, index, gpus = cluster
    jax.distributed.initialize(
        address,
        processes,
        index,
        gpus,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=30,
        shutdown_timeout_seconds=30,
    )
    # Gloo prints to file descriptor 1, so redirect that descriptor to stderr. Results are printed to a copy of the
    # original descriptor, by process 0 only.
    results = os.dup(1)
    os.dup2(2, 1)
    sys.stdout = open(results if jax.process_index() == 0 else os.devnull, "w", encoding="utf-8")  # noqa: SIM115
    if jax.process_index():
        log.setLevel(logging.ERROR)
    return True


@contextlib.contextmanager
def exit_on_lost_host() -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if not (jax.distributed.is_initialized() and re.search("gloo|nccl|connection|heartbeat", str(error), re.I)):
            raise
        log.error(f"Lost another process ({str(error).splitlines()[0]}). Restart all processes with the same commands.")
        os._exit(1)  # a normal exit would wait for the lost process
