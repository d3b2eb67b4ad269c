"""The files of --per-token, --per-word, --per-document and --per-example: the user's own fields, and then ours."""

import contextlib
import csv
import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from minillm.data.files import COLUMNAR, COMPRESSED
from minillm.data.formulas import escape
from minillm.data.rows import plain
from minillm.errors import require
from minillm.system import disk


def columns_of(score: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The user's, and ours. One of theirs that has a name of ours gets `input_` before it."""
    ours = {name: value for name, value in vars(score).items() if name != "fields"}
    if "id" in ours and (ours["id"] is None or "id" in score.fields):
        del ours["id"]
    theirs = {}
    for name, value in plain(score.fields).items():
        if name in ours:
            while name in ours or name in score.fields:
                name = f"input_{name}"
        theirs[name] = value
    return theirs, ours


def cell(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if not isinstance(value, str):
        value = "" if value in (None, []) else json.dumps(value, ensure_ascii=False)
    return escape(value)


@contextlib.contextmanager
def writer(flag: str, path: Path) -> Iterator[Callable[[Any], None]]:
    """Yields a function that takes a score. The file is CSV if its name says so, and otherwise JSON Lines."""
    require(path.is_file() or not path.exists(), f"{flag} {path} must name an ordinary file.")
    is_other = path.suffix.lower() in (".tsv", ".xls", ".xlsx", *COLUMNAR, *COMPRESSED)
    require(not is_other, f"{flag} cannot write {path.suffix}. End the name in .csv or .jsonl.")
    is_csv, their_names, our_names = path.suffix.lower() == ".csv", dict[str, None](), dict[str, None]()

    def write(score: Any) -> None:
        theirs, ours = columns_of(score)
        their_names.update(dict.fromkeys(theirs))
        our_names.update(dict.fromkeys(ours))
        lines.write(json.dumps(theirs | ours, default=str) + "\n")

    # A later row may bring a new column, so a CSV's rows wait on disk until its header is known.
    with (
        disk.new_file(path) as aside,
        tempfile.TemporaryFile("w+", dir=path.parent) if is_csv else disk.open_text(aside) as lines,
    ):
        yield write
        if is_csv:
            lines.seek(0)
            names = list(their_names | our_names)
            # Without a byte-order mark, Excel does not read UTF-8.
            with open(aside, "w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
                table = csv.writer(file)
                table.writerow(map(cell, names))
                table.writerows([cell(row.get(name)) for name in names] for row in map(json.loads, lines))
