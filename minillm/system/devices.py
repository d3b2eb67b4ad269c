"""Spreading work over devices and hosts: one mesh axis, with XLA inserting the communication."""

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
    """An array divided among all devices along one axis, or with None, copied to each."""
    mesh = Mesh(np.array(hardware.devices()), (AXIS,), (AxisType.Auto,))  # jax.make_mesh refuses GPUs on several hosts
    return NamedSharding(mesh, PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, AXIS))


def sharing() -> int:
    """How many devices share the arrays that are being traced. Inside `summed`, each has its own."""
    return 1 if jax.sharding.get_abstract_mesh().manual_axes else hardware.device_count()


def constrain(tree: Any, axis: int | None) -> Any:
    """Tells the compiler that these arrays are to be `split_along(axis)`."""
    return jax.lax.with_sharding_constraint(tree, split_along(axis)) if sharing() > 1 else tree


def summed(function: Callable[..., Any], whole: Any, *rows: Any) -> Any:
    """function(whole, *rows), where each device takes its own rows alone, and only the results are added up."""
    split, copied = split_along(0), PartitionSpec()

    @jax.shard_map(mesh=split.mesh, in_specs=(copied, split.spec), out_specs=copied, check_vma=False)
    def total(whole: Any, rows: tuple) -> Any:
        return jax.lax.psum(function(whole, *rows), AXIS)

    return total(whole, rows)


def state_sharding(shapes: Any, shard: str) -> Any:
    """`data` copies every array to every device. `fsdp` splits each along its first axis that divides evenly."""

    def choose(array: jax.ShapeDtypeStruct) -> NamedSharding:
        even = (axis for axis, size in enumerate(array.shape) if size % hardware.device_count() == 0)
        return split_along(next(even, None) if shard == "fsdp" else None)

    return jax.tree.map(choose, shapes)


def check_divides(rows: int, what: str) -> None:
    count = hardware.device_count()
    require(rows % count == 0, f"{what} cannot be split evenly among {count} devices. Use a multiple of {count}.")


def place(array: np.ndarray, sharding: NamedSharding, dtype: Any = None) -> jax.Array:
    """A host array onto the devices, each of which receives only its own part. With a `dtype`, undoes `to_host`."""
    if dtype is not None and _is_rng(dtype):
        return jax.random.wrap_key_data(place(array, sharding))
    return jax.make_array_from_callback(array.shape, sharding, np.asarray(array, dtype).__getitem__)


def _is_rng(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def numbers_of(array: jax.Array) -> jax.Array:
    """A random key has no form on the host but the numbers inside it."""
    return jax.random.key_data(array) if _is_rng(array.dtype) else array


def load_rows(names: np.ndarray, load: Callable[[np.ndarray], np.ndarray]) -> jax.Array:
    """load(names), split by rows. A process loads its own devices' rows only."""
    return jax.make_array_from_callback(names.shape, split_along(0), lambda index: load(names[index]))


def to_host(array: jax.Array) -> np.ndarray:
    """The whole array. Every process must call this together."""
    array = numbers_of(array)
    return np.asarray(array if array.is_fully_addressable else multihost_utils.process_allgather(array, tiled=True))


def on_any_host(condition: bool) -> bool:
    """Every process must call this together."""
    return bool(multihost_utils.process_allgather(np.array(condition)).any()) if jax.process_count() > 1 else condition


def same_on_all_hosts(value: object) -> bool:
    digest = np.frombuffer(hashlib.sha256(repr(value).encode()).digest(), np.uint8)
    return jax.process_count() == 1 or bool((multihost_utils.process_allgather(digest) == digest).all())


def from_first_host(value: float) -> float:
    """Every process must call this together."""
    return float(multihost_utils.broadcast_one_to_all(np.float32(value))) if jax.process_count() > 1 else value


def memory_needed(compile: Callable[[], jax.stages.Compiled]) -> float:
    """On each device, by the compiler's own figures. A TPU's compiler, or a GPU's autotuner, may give up instead."""
    try:
        sizes: Any = compile().memory_analysis()
    except (RuntimeError, ValueError, MemoryError) as error:
        if _is_out_of_memory(error):
            return math.inf
        raise
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return held + sizes.temp_size_in_bytes


def memory_free(arguments: Any = None) -> float:
    """What a program may take with these `arguments`, beside other arrays. Every process must call this together."""
    own, device = set(map(id, jax.tree.leaves(arguments))), jax.local_devices()[0]
    others = [x for x in jax.live_arrays() if id(x) not in own and device in x.sharding.device_set]
    return from_first_host(max(0, 0.9 * hardware.memory_per_device() - bytes_per_device(others)))


def bytes_per_device(placed: Any) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(placed))


def shortfall(needed: float, free: float) -> str:
    size = "too much" if needed == math.inf else f"{needed / 1e9:,.3g} GB"
    return f"needs {size} on each device, which can spare {free / 1e9:,.3g}"


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)


@contextlib.contextmanager
def explain_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, MemoryError) as error:  # XLA's error arrives as any of these
        if _is_out_of_memory(error):
            raise RunError(f"The device ran out of memory. {remedy}") from error
        raise
