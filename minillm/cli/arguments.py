"""Helpers for argparse: short errors that suggest a remedy, and flags that are declared in one line."""

import argparse
import difflib
from collections.abc import Iterable
from dataclasses import fields
from typing import Any, NoReturn, get_args

from minillm.errors import UsageError, flag
from minillm.training.config import CORE_DEFAULTS, TrainConfig


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any):
        # This formatter does not wrap the epilog, so its example command can be copied.
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        parsed, unknown = super().parse_known_args(args, namespace)
        if unknown:  # raise the error in the subcommand's parser, which can suggest one of its own flags
            flags, typed = self._option_string_actions, unknown[0].split("=")[0]
            if not typed.startswith("-"):
                before = "".join(f", such as {name}" for name in ("--data", "--prompt") if name in flags)
                self.error(f"{unknown[0]!r} needs a flag before it{before}")
            close = difflib.get_close_matches({"--lr": "--learning-rate"}.get(typed, typed), flags, n=1)
            self.error(f"Unknown argument {unknown[0]}" + (f"; the closest flag is {close[0]}" if close else ""))
        return parsed, unknown


class Once(argparse.Action):
    """Reject a repeated flag. By default, argparse keeps the last value, which would silently drop part of the data."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, name: str | None = None) -> None:
        if getattr(namespace, self.dest) is not None:
            parser.error(
                f"{name} is given twice. Give it once; --prompt-field takes several fields, separated by spaces"
            )
        setattr(namespace, self.dest, value)


def text(argument: str) -> str:
    """Decode an argument as UTF-8 in any locale. Python stores bytes that the locale cannot decode as surrogates."""
    return argument.encode(errors="surrogateescape").decode()


text.__name__ = "UTF-8 text"  # argparse uses this name in its error message
TYPES = {"N": int, "K": int, "X": float, "T": float, "P": float, "TEXT": text}


def add(parser: Any, usage: str, explanation: str, **options: Any) -> None:
    """Add an argument from its usage, such as "--top-k K". The placeholder gives the type. A flag alone is a switch."""
    name, _, placeholder = usage.partition(" ")
    if placeholder:
        options |= {"metavar": placeholder, "type": TYPES.get(placeholder)}
    elif "choices" not in options:
        options.setdefault("action", "store_true")
    parser.add_argument(name, help=explanation, **options)


def add_settings(parser: Parser, names: Iterable[str], **explanations: str) -> None:
    """Add a flag for each named field of TrainConfig. `explanations` overrides the fields' help texts."""
    known = {field.name: field for field in fields(TrainConfig)}
    for name in names:
        kind: Any = (get_args(known[name].type) or [known[name].type])[0]
        options: dict[str, Any] = {"type": kind, "metavar": {int: "N", float: "X"}.get(kind)}
        options |= {"metavar": "FRACTION"} if name in ("warm_up", "decay") else {}
        if name == "untied":
            options = {"action": argparse.BooleanOptionalAction}
        elif kind is bool:
            options = {"action": "store_true", "default": None}
        elif name == "keep":
            options = {"metavar": "N|all"}
        elif name in ("out", "init"):
            options = {"metavar": "FOLDER" if name == "out" else "MODEL"}
        elif name in ("text_field", "prompt_field"):
            options = {"action": Once, "metavar": "FIELD", "nargs": "+" if name == "prompt_field" else None}
        elif choices := known[name].metadata["choices"]:
            options = {"choices": choices}
        elif name == "tokenizer":
            options = {}
        elif name == "weights":
            options = {"nargs": "+", "action": "extend", "type": float, "metavar": "W"}
        elif name in ("data", "val_data"):
            options = {"nargs": "+", "action": "extend", "metavar": "DATA"}
        explanation = explanations.get(name, known[name].metadata["help"])
        if name in CORE_DEFAULTS and "default:" not in explanation:
            explanation += f" (default: {CORE_DEFAULTS[name]})"
        parser.add_argument(flag(name), help=explanation, **options)


def given(args: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    """Return the flags among `names` that the user set, with their values."""
    return {name: value for name in names if (value := getattr(args, name)) is not None}
