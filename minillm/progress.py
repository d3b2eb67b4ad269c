"""How long-running calls report. The library never prints: notes go to the `minillm` logger, progress to a callback."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

log = logging.getLogger("minillm")


@dataclass(frozen=True)
class Progress:
    task: str
    done: int
    total: int
    detail: str = ""


Reporter = Callable[[Progress], None]


def quiet(progress: Progress) -> None:
    """The default reporter."""
