"""Tricks for speed. Each is the twin of a plain function, and the tests hold the two equal in values and gradients.

Without any of them, as under `--plain`, the program is correct and slower.
"""

import functools
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


class Arithmetic(Protocol):
    """What a twin needs to know of a model's config."""

    @property
    def dtype(self) -> str: ...
    @property
    def width(self) -> int: ...
    @property
    def lookahead(self) -> int: ...


def twin(fast: Callable[..., Any], where: Callable[..., bool] = lambda *_: True) -> Callable[[Function], Function]:
    """Run `fast` in place of the decorated function, unless its first argument says `plain` or `where` declines."""

    def decorate(plain: Function) -> Function:
        @functools.wraps(plain)
        def either(settings: Any, *arguments: Any) -> Any:
            chosen = fast if not settings.plain and where(*arguments) else plain
            return chosen(settings, *arguments)

        return cast(Function, either)

    return decorate
