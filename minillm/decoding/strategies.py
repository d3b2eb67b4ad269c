"""The ways to choose each next token."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import ParamSpec, TypeVar

from minillm.errors import UsageError, check_range, require

MAX_BEAMS = 256
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Greedy:
    """Always the likeliest token."""


@dataclass(frozen=True, kw_only=True)
class Sample:
    """A draw from the model's distribution, after these filters in this order. Temperature 0 is greedy."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None

    def __post_init__(self) -> None:
        check_range("temperature", self.temperature, 0.0, 1e9)
        check_range("top_k", self.top_k, 1, 10**18)
        check_range("top_p", self.top_p, 0.0, 1.0)
        check_range("min_p", self.min_p, 0.0, 1.0)
        require(self.top_p != 0, "top_p (--top-p) must be above 0. For the likeliest token alone, use --greedy.")


@dataclass(frozen=True, kw_only=True)
class Beam:
    """The best of `width` hypotheses grown side by side, by logprob / length^length_penalty."""

    width: int = 5
    length_penalty: float = 1.0

    def __post_init__(self) -> None:
        check_range("beams", self.width, 1, MAX_BEAMS, label="The beam width (--beams)")
        check_range("length_penalty", self.length_penalty, -10.0, 10.0)


Strategy = Greedy | Sample | Beam


class MisplacedKeyword(UsageError, TypeError):
    """Also a TypeError, as Python's own complaint would be."""


def explains_strategy_keywords(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Other libraries take these directly, so people try that here."""
    homes = {name: f"Sample({name}=...)" for name in ("temperature", "top_k", "top_p", "min_p")}
    homes |= dict.fromkeys(["beams", "num_beams", "length_penalty"], "Beam(width=..., length_penalty=...)")
    homes |= {"greedy": "Greedy()", "do_sample": "Sample() or Greedy()"}

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        for name in homes.keys() & keywords.keys():
            raise MisplacedKeyword(f"{name} belongs to a strategy. Write strategy={homes[name]}.")
        return function(*arguments, **keywords)

    return call
