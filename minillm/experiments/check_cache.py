"""A disk cache for the results of the checks on a model's code.

The same checks run on all code, edited or not. A result is stored under the hash of the traced program that was
checked, so repeating a check costs one trace and no compilation. An edit to a comment does not change that hash.
"""

import contextlib
import json
from collections.abc import Callable
from typing import Any

import jax

from minillm.errors import RunError
from minillm.experiments.fingerprint import digest, fingerprint
from minillm.system import disk, hardware

VERSION = 1  # increase it when a check's inputs or tolerance change


def trace_check(jitted: Any, *arguments: Any) -> Any:
    """Trace a jitted function at full precision. Otherwise a GPU would round any matmul that a user has added.

    Use the same `jax.jit` object for a check that is repeated. JAX keeps a cache entry for each new one, for as long as
    the underlying function exists.
    """
    with jax.default_matmul_precision("highest"):
        return jitted.trace(*arguments)


def compile_check(traced: Any) -> Callable:
    return traced.lower().compile(hardware.quick_compilation())


def cached_check(traced: Any, run: Callable[[Callable], Any], *key: object) -> Any:
    """Return run(compiled program), or its stored result. `key` identifies anything else that the result depends on."""
    return cached_result(lambda: run(compile_check(traced)), fingerprint(traced.jaxpr), *key)


def cached_result(compute: Callable[[], Any], *key: object) -> Any:
    """Return compute(), which must be JSON-serializable, or the cached result for the same key."""
    if jax.process_count() > 1:  # if only some processes found a stored result, the others would wait for them
        return compute()
    file = disk.cache_folder() / "checks" / digest(VERSION, hardware.platform(), *key)
    with contextlib.suppress(OSError, ValueError):
        return json.loads(file.read_bytes())
    result = compute()
    with contextlib.suppress(OSError, RunError):
        disk.replace_text(file, json.dumps(result))
    return result


def weights_key(model: Any) -> str:
    """Identify a model's weights cheaply, by its norms and biases. Any training step changes them."""
    return digest(*(x.tobytes() for x in jax.device_get([x for x in jax.tree.leaves(model) if x.ndim < 2])))
