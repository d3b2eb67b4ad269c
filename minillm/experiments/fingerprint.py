"""A hash of a traced program. Names, comments, the order of lines and unused values do not change it."""

import hashlib
import re
import weakref
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from minillm.system import devices

_IGNORED_PARAMS = re.compile(r"^name$|sharding|layout|mesh")  # parameters that do not affect an operation's result
_HASHES: Any = weakref.WeakKeyDictionary()  # a function such as softmax is traced once, but occurs in every layer


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def fingerprint(traced: Any) -> str:
    """Hash the result of `jax.make_jaxpr`. The hash of a value combines its operation with the hashes of its inputs."""
    if traced in _HASHES:
        return _HASHES[traced]
    program = getattr(traced, "jaxpr", traced)
    known = {
        x: digest(number, getattr(x.aval, "shape", None))
        for number, x in enumerate([*program.constvars, *program.invars])
    }
    known.update(zip(program.constvars, map(_describe, getattr(traced, "consts", ())), strict=False))

    def value(x: Any) -> str:
        return _describe(np.asarray(x.val)) if isinstance(x, Literal) else known[x]

    for step in program.eqns:
        settings = [(name, _describe(x)) for name, x in sorted(step.params.items()) if not _IGNORED_PARAMS.search(name)]
        result = digest(step.primitive.name, settings, *map(value, step.invars))
        known |= {x: f"{result} {number}" for number, x in enumerate(step.outvars)}
    return _HASHES.setdefault(traced, digest(*map(value, program.outvars)))


def _describe(value: Any) -> str:
    if hasattr(value, "eqns"):  # the body of a loop or a branch
        return fingerprint(value)
    if isinstance(value, tuple | list):
        return digest(*map(_describe, value))
    if isinstance(value, jax.Array) or (hasattr(value, "__array__") and not isinstance(value, type)):
        numbers = np.asarray(devices.unwrap_rng_key(value))
        return digest(numbers.dtype, numbers.shape, hashlib.sha256(numbers.tobytes()).digest())
    is_function = hasattr(value, "call_wrapped") or (callable(value) and not isinstance(value, type))
    # Functions, such as custom gradient rules, are skipped. Their operations appear in the trace when they are used.
    return "" if is_function else re.sub(r" at 0x\w+", "", repr(value))
