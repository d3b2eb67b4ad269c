"""Sharding over devices and hosts. The mesh has a single axis, and XLA inserts the communication."""

import contextlib
import hashlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from minillm.errors import RunError, require
from minillm.system import hardware

AXIS = "devices"


def split_along(axis: int | None) -> NamedSharding:
    """Return a sharding that splits an array over all devices along `axis`, or replicates it if `axis` is None."""
    mesh = Mesh(np.array(hardware.devices()), (AXIS,), (AxisType.Auto,))  # jax.make_mesh fails on multi-host GPUs
    return NamedSharding(mesh, PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, AXIS))


def sharing() -> int:
    """Return the number of devices that the traced arrays are sharded over. Inside a `shard_map`, this is 1."""
    return 1 if jax.sharding.get_abstract_mesh().manual_axes else hardware.device_count()


def constrain(tree: Any, axis: int | None) -> Any:
    """Tell the compiler to shard these arrays as `split_along(axis)`."""
    return jax.lax.with_sharding_constraint(tree, split_along(axis)) if sharing() > 1 else tree


def summed(function: Callable[..., Any], whole: Any, *rows: Any) -> Any:
    """Run `function(whole, *rows)` on each device's shard of `rows`, and sum the results. `whole` is replicated."""
    split, copied = split_along(0), PartitionSpec()

    @jax.shard_map(mesh=split.mesh, in_specs=(copied, split.spec), out_specs=copied, check_vma=False)
    def total(whole: Any, rows: tuple) -> Any:
        return jax.lax.psum(function(whole, *rows), AXIS)

    return total(whole, rows)


def state_sharding(shapes: Any, shard: str) -> Any:
    """Return each array's sharding. `data` replicates it, and `fsdp` splits its first axis that divides evenly."""

    def choose(array: jax.ShapeDtypeStruct) -> NamedSharding:
        even = (axis for axis, size in enumerate(array.shape) if size % hardware.device_count() == 0)
        return split_along(next(even, None) if shard == "fsdp" else None)

    return jax.tree.map(choose, shapes)


def check_divides(rows: int, what: str) -> None:
    count = hardware.device_count()
    require(rows % count == 0, f"{what} cannot be split evenly among {count} devices. Use a multiple of {count}.")


def place(array: np.ndarray, sharding: NamedSharding, dtype: Any = None) -> jax.Array:
    """Copy a host array to the devices. Each device receives only its shard. With a `dtype`, this undoes `to_host`."""
    if dtype is not None and _is_rng(dtype):
        return jax.random.wrap_key_data(place(array, sharding))
    return jax.make_array_from_callback(array.shape, sharding, np.asarray(array, dtype).__getitem__)


def _is_rng(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def unwrap_rng_key(array: jax.Array) -> jax.Array:
    """Return a random key's integer data, which NumPy can represent. Any other array is returned unchanged."""
    return jax.random.key_data(array) if _is_rng(array.dtype) else array


def load_rows(names: np.ndarray, load: Callable[[np.ndarray], np.ndarray]) -> jax.Array:
    """Return `load(names)`, sharded along the batch axis. Each process loads only the shards of its own devices."""
    return jax.make_array_from_callback(names.shape, split_along(0), lambda index: load(names[index]))


def to_host(array: jax.Array) -> np.ndarray:
    """Gather the full array on the host. All processes must call this together."""
    array = unwrap_rng_key(array)
    is_local = not isinstance(array, jax.Array) or array.is_fully_addressable
    return np.asarray(array if is_local else multihost_utils.process_allgather(array, tiled=True))


def to_host_arrays(arrays: dict[str, Any]) -> dict[str, np.ndarray]:
    """Apply `to_host` to each array. All processes must call this together."""
    return {name: to_host(x) for name, x in arrays.items()}


def on_any_host(condition: bool) -> bool:
    """Return whether `condition` is true in any process. All processes must call this together."""
    return bool(multihost_utils.process_allgather(np.array(condition)).any()) if jax.process_count() > 1 else condition


def same_on_all_hosts(value: object) -> bool:
    digest = np.frombuffer(hashlib.sha256(repr(value).encode()).digest(), np.uint8)
    return jax.process_count() == 1 or bool((multihost_utils.process_allgather(digest) == digest).all())


def from_first_host(value: float) -> float:
    """Return process 0's `value`. All processes must call this together."""
    return float(multihost_utils.broadcast_one_to_all(np.float32(value))) if jax.process_count() > 1 else value


def memory_needed(compile: Callable[[], jax.stages.Compiled]) -> float:
    """Return the bytes that a program needs on each device, as reported by the compiler.

    Return infinity if compilation itself runs out of memory, as a TPU's compiler or a GPU's autotuner can.
    """
    try:
        sizes: Any = compile().memory_analysis()
    except (RuntimeError, ValueError, MemoryError) as error:
        if _is_out_of_memory(error):
            return math.inf
        raise
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return held + sizes.temp_size_in_bytes


def memory_free(arguments: Any = None) -> float:
    """Return the bytes per device that are available to a program and its `arguments`.

    This is 90% of the device's memory, minus all other live arrays. All processes must call this together.
    """
    own, device = set(map(id, jax.tree.leaves(arguments))), jax.local_devices()[0]
    others = [x for x in jax.live_arrays() if id(x) not in own and device in x.sharding.device_set]
    return from_first_host(max(0, 0.9 * hardware.memory_per_device() - bytes_per_device(others)))


def bytes_per_device(placed: Any) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(placed))


def describe_memory_shortage(needed: float, free: float) -> str:
    size = "too much memory" if needed == math.inf else f"{needed / 1e9:,.3g} GB"
    return f"needs {size} on each device, but only {free / 1e9:,.3g} GB is available"


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)


@contextlib.contextmanager
def explain_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, MemoryError) as error:  # XLA may raise any of these types
        if _is_out_of_memory(error):
            raise RunError(f"The device ran out of memory. {remedy}") from error
        raise
