"""Whether minillm's formulas are as released: neither edited in their files nor patched in this process.

The tests have checked the released ones, so those skip some checks and take some shortcuts. Any others are run and
judged as written. After a change to one of these files, `python -m minillm.system.edits` declares it released.
"""

import hashlib
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

PACKAGE = Path(__file__).parents[1]
RELEASED = PACKAGE / "released.txt"  # a line for each file: its digest and its name
MODEL = ("model/*.py",)
TRAINING = (*MODEL, "text/batches.py", *(f"training/{x}.py" for x in ("train", "objectives", "optimizer", "data")))
SAMPLING = ("decoding/sampling.py",)
LIBRARIES = "jax.nn", "jax.numpy", "jax.lax", "optax"
_BOOKKEEPING = "__warningregistry__", "__slotnames__", "__annotations__"  # Python adds these as it runs

_released = RELEASED.read_text("utf-8").splitlines()
_imported: dict[Path, tuple[str, dict[Any, dict]]] = {}  # each file's line, and what its module and classes held
_libraries: dict[ModuleType, dict] = {}


class Watched(ModuleType):
    """A package. Python makes each module an attribute of it as soon as that has run, before anyone can patch it."""

    def __setattr__(self, name: str, module: Any) -> None:
        super().__setattr__(name, module)
        if isinstance(module, ModuleType) and module.__name__ == f"{self.__name__}.{name}":
            file = Path(str(module.__file__))
            classes = [x for x in vars(module).values() if isinstance(x, type) and x.__module__ == module.__name__]
            _imported.setdefault(file, (_line(file), {owner: _attributes(owner) for owner in (module, *classes)}))
            for library in filter(None, map(sys.modules.get, LIBRARIES)):
                _libraries.setdefault(library, dict(vars(library)))


def watch(package: str) -> None:
    sys.modules[package].__class__ = Watched


def _line(file: Path) -> str:
    digest = hashlib.sha256(repr(file.read_bytes().splitlines()).encode()).hexdigest()
    return f"{digest[:16]} {file.parent.name}/{file.name}"


def _attributes(owner: Any) -> dict[tuple[str, int], object]:
    """Each by its name and identity, with the code and defaults of a function, which can be swapped in place."""
    held = ((name, x) for name, x in vars(owner).items() if name not in _BOOKKEEPING)
    parts = ((name, y) for name, x in held for y in (x, getattr(x, "__code__", 0), getattr(x, "__defaults__", 0)))
    return {(name, id(part)): part for name, part in parts}


def are_none(patterns: tuple[str, ...]) -> bool:
    """In those of these files that have been imported, and in the libraries' functions that they call."""
    for file, (line, owners) in list(_imported.items()):
        if any(map(file.match, patterns)):
            is_patched = any(_attributes(owner).keys() != before.keys() for owner, before in owners.items())
            if is_patched or line not in _released:
                return False
    return all(vars(library).get(name) is x for library, before in _libraries.items() for name, x in before.items())


def listing() -> str:
    files = sorted(file for pattern in TRAINING + SAMPLING for file in PACKAGE.glob(pattern))
    return "".join(f"{_line(file)}\n" for file in files)


if __name__ == "__main__":
    RELEASED.write_bytes(listing().encode())
