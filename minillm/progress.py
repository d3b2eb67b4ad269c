"""How long-running calls report. Notes go to the `minillm` logger, and progress to a callback or, if asked, a bar."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

log = logging.getLogger("minillm")


@dataclass(frozen=True)
class Progress:
    task: str
    done: int
    total: int
    detail: str = ""
    metrics: Mapping[str, float] = field(default_factory=dict, hash=False)  # in training, a row of metrics.jsonl


Reporter = Callable[[Progress], object]


def quiet(progress: Progress) -> None:
    """The default reporter."""


@contextlib.contextmanager
def reporting(progress: Reporter | bool) -> Iterator[Reporter]:
    """True is the command's bar."""
    if progress is True:
        from minillm.terminal import bar

        with bar() as report:
            yield report
    else:
        yield progress or quiet
