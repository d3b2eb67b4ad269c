"""The exceptions, and the argument checks that several modules share."""

import os
from collections.abc import Collection, Iterable, Mapping
from importlib import import_module
from numbers import Integral, Real
from types import ModuleType
from typing import Any

from minillm.core.errors import NotFinite as NotFinite
from minillm.core.errors import RunError as RunError
from minillm.core.errors import UsageError as UsageError
from minillm.core.errors import require as require


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_range(name: str, value: Any, low: float, high: float, label: str = "") -> None:
    """Raise a UsageError unless `value` is None or in [low, high]. If `low` is an int, `value` must be an integer."""
    kind, noun = (Integral, "a whole number") if isinstance(low, int) else (Real, "a number")
    label = label or (f"{name} ({flag(name)})" if "_" in name else flag(name))
    valid = value is None or (isinstance(value, kind) and low <= value <= high)  # type: ignore[operator]
    require(valid, f"{label} must be {noun} from {low:,} to {high:,}, not {value!r}.")


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    require(value is None or value in choices, f"{flag(name)} must be one of {', '.join(choices)}, not {value!r}.")


def reject_table(given: object, remedy: str) -> None:
    """Raise a UsageError for a data frame or a dictionary, since iterating over it yields only its column names."""
    is_table = isinstance(given, Mapping) or hasattr(given, "columns")
    require(not is_table, f"A {type(given).__name__} would be read as the names of its columns. {remedy}")


def as_strings(given: Any) -> list[str]:
    """Return a list of strings, given one string or an iterable of strings."""
    reject_table(given, 'Give one column, such as table["text"].')
    texts = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]
    for number, text in enumerate(texts, 1):
        if not isinstance(text, str):
            remedy = 'Give strings: for dictionaries use Corpus.from_rows, and for empty cells .fillna("").'
            if isinstance(text, os.PathLike):
                remedy = "Give its .read_text() or, to score or train on files, Corpus.from_files(paths)."
            raise UsageError(f"Text {number} is a {type(text).__name__}. {remedy}")
    return texts


def import_extra(module: str, extra: str, what_needs: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError:
        raise UsageError(
            f"{what_needs} an optional dependency: run `pip install -e '.[{extra}]'` in the checkout."
        ) from None
