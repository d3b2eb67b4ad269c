"""Decoding options: the strategies, and the keyword arguments that `generate`, `stream` and `chat` share."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ParamSpec, TypedDict, TypeVar

from minillm.errors import UsageError, check_range, require
from minillm.system.progress import log

MAX_BEAMS, MAX_NEW_TOKENS = 256, 2**20
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Greedy:
    """Greedy decoding: always choose the most likely token."""


@dataclass(frozen=True, kw_only=True)
class Sample:
    """Sample from the model's distribution, after applying these settings in order. Temperature 0 is greedy."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None

    def __post_init__(self) -> None:
        check_range("temperature", self.temperature, 0.0, 1e9)
        check_range("top_k", self.top_k, 1, 10**18)
        check_range("top_p", self.top_p, 0.0, 1.0)
        check_range("min_p", self.min_p, 0.0, 1.0)
        require(self.top_p != 0, "top_p (--top-p) must be above 0. For greedy decoding, use --greedy.")


@dataclass(frozen=True, kw_only=True)
class Beam:
    """Beam search with `width` beams. The result is the hypothesis with the best logprob / length^length_penalty."""

    width: int = 5
    length_penalty: float = 1.0

    def __post_init__(self) -> None:
        check_range("beams", self.width, 1, MAX_BEAMS, label="The beam width (--beams)")
        check_range("length_penalty", self.length_penalty, -10.0, 10.0)


Strategy = Greedy | Sample | Beam


class Keywords(TypedDict, total=False):
    """The keyword arguments of `generate`, for type checkers. Their defaults are in `Options`."""

    strategy: Strategy
    max_new_tokens: int | None
    seed: int | None
    no_repeat_ngram: int
    repetition_penalty: float
    stop: str | Sequence[str]
    speculative: bool


@dataclass(frozen=True)
class Options:
    strategy: Strategy = Sample()
    # None means the rest of the context for a model trained on rows, lines or prompts, and otherwise 100.
    max_new_tokens: int | None = None
    seed: int | None = None  # None picks a random seed for each call
    no_repeat_ngram: int = 0
    repetition_penalty: float = 1.0
    stop: str | Sequence[str] = ()
    speculative: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop))
        require(isinstance(self.strategy, Strategy), "strategy must be Greedy(), Sample(...) or Beam(...).")
        check_range("max_new_tokens", self.max_new_tokens, 0, MAX_NEW_TOKENS)
        check_range("seed", self.seed, 0, 2**32 - 1)
        check_range("no_repeat_ngram", self.no_repeat_ngram, 0, 256)
        check_range("repetition_penalty", self.repetition_penalty, 1e-6, 1e6)
        require(all(self.stop), "--stop cannot be empty.")
        for stop in self.stop:
            if "\\n" in stop:
                log.info(f"--stop {stop} has a literal backslash and n. For a newline, type $'\\n' in bash or zsh.")
        require(
            not (self.speculative and self.beams), "--speculative does not work with beam search (--beams). Remove one."
        )

    @property
    def beams(self) -> int:
        return self.strategy.width if isinstance(self.strategy, Beam) else 0


class MisplacedKeyword(UsageError, TypeError):
    """A strategy's option was passed directly. This is also a TypeError, like any unexpected keyword argument."""


def explains_strategy_keywords(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorate a function so that keywords such as `temperature` raise an error that shows the correct call.

    Other libraries accept these keywords directly, so users are likely to try them.
    """
    homes = {name: f"Sample({name}=...)" for name in ("temperature", "top_k", "top_p", "min_p")}
    homes |= dict.fromkeys(["beams", "num_beams", "length_penalty"], "Beam(width=..., length_penalty=...)")
    homes |= {"greedy": "Greedy()", "do_sample": "Sample() or Greedy()"}

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        for name in homes.keys() & keywords.keys():
            raise MisplacedKeyword(f"{name} is set through the decoding strategy. Write strategy={homes[name]}.")
        return function(*arguments, **keywords)

    return call
