"""Progress reporting. Messages go to the `minillm` logger, and progress goes to a callback or to a bar on stderr."""

import contextlib
import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import rich.progress
from rich.console import Console
from rich.table import Column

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
    """Ignore the progress. This is the default reporter."""


@contextlib.contextmanager
def reporting(progress: Reporter | bool) -> Iterator[Reporter]:
    """Yield the reporter for a `progress` argument: a progress bar for True, `quiet` for False, or the callback."""
    if progress is True:
        with bar() as report:
            yield report
    else:
        yield progress or quiet


# These characters are escaped before printing. Control characters could send commands to the terminal, and
# bidirectional overrides reorder the text that follows them.
# Surrogates represent the bytes of a file name that is not UTF-8. XML, and so SVG, forbids U+FFFE and U+FFFF.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def quoted(piece: str) -> str:
    """Return a token in quotes and on one line, so that its whitespace is visible."""
    return "'" + printable(piece).replace("\n", "\\n").replace("\t", "\\t") + "'"


def console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def _print_to_stderr(line: str) -> None:
    try:
        print(printable(line), file=sys.stderr, flush=True)
    except OSError:  # the pipe is closed (Ctrl-C ends `tee`, for example), but the work must still continue or be saved
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _print_to_stderr(
            (f"{record.levelname.title()}: " if record.levelno >= logging.WARNING else "") + record.getMessage()
        )


@contextlib.contextmanager
def notes() -> Iterator[None]:
    level = log.level
    log.setLevel(logging.INFO)
    log.addHandler(handler := _StderrHandler())
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = True


@contextlib.contextmanager
def bar() -> Iterator[Reporter]:
    """Yield a reporter that shows a bar in a terminal, one updating line in a notebook, or periodic lines in a pipe."""
    out = console(stderr=True)
    display = rich.progress.Progress(
        "{task.description}",
        rich.progress.BarColumn(bar_width=20),
        rich.progress.TextColumn("{task.fields[status]}", markup=False, table_column=Column()),  # allow wrapping
        console=out,
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
        disable=out.is_jupyter or not sys.stderr.isatty(),
    )
    row = display.add_task("Starting", total=None, status="")
    first, began, printed = Progress("", 0, 0), 0.0, 0.0

    def report(now: Progress) -> None:
        nonlocal first, began, printed
        clock = time.monotonic()
        if now.task != first.task or now.total != first.total or now.done < first.done:
            first, began, printed = now, clock, 0.0
        parts = [f"{now.done:,}/{now.total:,}", now.detail]
        if now.done > first.done:
            minutes, seconds = divmod(round((clock - began) / (now.done - first.done) * (now.total - now.done)), 60)
            parts.append(f"{minutes}:{seconds:02d} left")
        status = ", ".join(filter(None, parts))
        display.update(row, description=now.task, completed=now.done, total=now.total, status=status)
        if out.is_jupyter:
            if clock - printed >= 0.25 or now.done == now.total:
                print(f"\r{now.task} {status:60}", end="", flush=True)
                printed = clock
        elif display.disable and clock - printed >= 5 and now.done < now.total:
            _print_to_stderr(f"{now.task} {status}")
            printed = clock

    with contextlib.nullcontext() if display.disable else display:
        yield report
    if out.is_jupyter and printed:
        print()
