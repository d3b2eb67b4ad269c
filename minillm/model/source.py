"""Whether a model is the stock one, whose code nobody has edited, patched or subclassed.

The tests have checked that one, so it skips the checks that any other gets. This only saves time: an edit that changes
no result passes those checks.
"""

import hashlib
import inspect
import sys
from pathlib import Path

from flax import nnx

STOCK = "ecfd381e4f6edfb1"  # the `digest` of this folder as released; tests/model/test_source.py prints a new one
FOLDER = Path(__file__).parent
PARTS = ("minillm.model.gpt", "minillm.model.layers", "minillm.model.future")
LIBRARIES = {"minillm", "flax", "jax", "jaxtyping", *sys.stdlib_module_names}


def read() -> dict[str, bytes]:
    return {file.name: file.read_bytes() for file in sorted(FOLDER.glob("*.py"))}


AS_IMPORTED = read()  # a file that is edited later is not what this process runs


def digest(files: dict[str, bytes]) -> str:
    lines = [text.splitlines() for name, text in files.items() if name != "source.py"]
    return hashlib.sha256(repr(lines).encode()).hexdigest()[:16]


def is_stock(model: nnx.Module) -> bool:
    parts = [part for _, part in nnx.iter_modules(model) if type(part) is not nnx.List]
    classes = set(map(type, parts))
    if any(kind.__module__ not in PARTS for kind in classes):
        return False
    modules = [sys.modules[name] for name in (*PARTS, "minillm.model.arithmetic", "minillm.model.tiling")]
    if any(_is_patch(value) for owner in (*parts, *classes, *modules) for value in vars(owner).values()):
        return False
    return digest(AS_IMPORTED) == STOCK and read() == AS_IMPORTED  # a notebook may have reloaded them


def _is_patch(value: object) -> bool:
    if not (inspect.isfunction(value) or inspect.isclass(value)):
        return False
    made_by_exec = inspect.isfunction(value) and inspect.unwrap(value).__code__.co_filename == "<string>"
    return made_by_exec or str(value.__module__).partition(".")[0] not in LIBRARIES
