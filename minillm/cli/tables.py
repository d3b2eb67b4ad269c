"""The output files of --per-token, --per-word, --per-document and --per-example.

Each record has the fields of the user's input, followed by the results.
"""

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
    """Return the input columns and the result columns. An input column gets the prefix `input_` if its name clashes."""
    results = {name: value for name, value in vars(score).items() if name != "fields"}
    if "id" in results and (results["id"] is None or "id" in score.fields):
        del results["id"]
    inputs = {}
    for name, value in plain(score.fields).items():
        if name in results:
            while name in results or name in score.fields:
                name = f"input_{name}"
        inputs[name] = value
    return inputs, results


def cell(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if not isinstance(value, str):
        value = "" if value in (None, []) else json.dumps(value, ensure_ascii=False)
    return escape(value)


@contextlib.contextmanager
def writer(flag: str, path: Path) -> Iterator[Callable[[Any], None]]:
    """Yield a function that writes one score. The format is CSV if the name ends in .csv, and otherwise JSON Lines."""
    require(path.is_file() or not path.exists(), f"{flag} {path} must name an ordinary file.")
    is_other = path.suffix.lower() in (".tsv", ".xls", ".xlsx", *COLUMNAR, *COMPRESSED)
    require(not is_other, f"{flag} cannot write {path.suffix} files. Use a name that ends in .csv or .jsonl.")
    is_csv, input_names, result_names = path.suffix.lower() == ".csv", dict[str, None](), dict[str, None]()

    def write(score: Any) -> None:
        inputs, results = columns_of(score)
        input_names.update(dict.fromkeys(inputs))
        result_names.update(dict.fromkeys(results))
        lines.write(json.dumps(inputs | results, default=str) + "\n")

    # A later record may add a column, so CSV records are kept in a temporary file until the header is known.
    with (
        disk.new_file(path) as aside,
        tempfile.TemporaryFile("w+", dir=path.parent) if is_csv else disk.open_text(aside) as lines,
    ):
        yield write
        if is_csv:
            lines.seek(0)
            names = list(input_names | result_names)
            # Without a byte-order mark, Excel does not read UTF-8.
            with open(aside, "w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
                table = csv.writer(file)
                table.writerow(map(cell, names))
                table.writerows([cell(row.get(name)) for name in names] for row in map(json.loads, lines))
