"""Whether a model is the stock one, whose code nobody has edited, patched or subclassed."""

from pathlib import Path

from flax import nnx

from minillm.system import edits

FOLDER = Path(__file__).parent
AS_IMPORTED = {file.name: file.read_bytes() for file in sorted(FOLDER.glob("*.py"))}  # a run keeps a copy
PARTS = tuple(f"minillm.model.{name}" for name in ("gpt", "layers", "future", "heads"))


def is_stock(model: nnx.Module) -> bool:
    for _, part in nnx.iter_modules(model):
        if type(part) is not nnx.List and (type(part).__module__ not in PARTS or _is_patched(part)):
            return False
    return edits.are_none(edits.MODEL)


def _is_patched(part: nnx.Module) -> bool:
    """Our modules hold other modules, weights and settings, and nothing else that can be called."""
    return any(callable(x) and not isinstance(x, nnx.Module | nnx.Variable) for x in vars(part).values())
