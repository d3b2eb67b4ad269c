"""Files of rows: JSON Lines, JSON arrays, CSV, Parquet and Arrow. Each gives the same numbered dictionaries."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from minillm.errors import UsageError, import_extra, require
from minillm.text.files import (
    COLUMNAR,
    JSON_LINES,
    LONGEST_RUN,
    SHEETS,
    ReadOptions,
    check_length,
    format_of,
    read_blocks,
    read_lines,
)
from minillm.text.sheets import Cells, find_table, read_table

ALWAYS_ROWS = (*JSON_LINES, *COLUMNAR)
MAYBE_ROWS = (".json", *SHEETS)  # these may also be a program's settings, or a table of numbers
LONGEST_ARRAY = 2**28  # characters of JSON that must be parsed whole


class Record(NamedTuple):
    path: Path
    number: int
    unit: str  # "line" or "row"
    fields: Any  # a dictionary, unless the file is wrong

    @property
    def place(self) -> str:
        return f"{self.path}, {self.unit} {self.number}"


def read_rows(path: Path, reading: ReadOptions, wanted: Sequence[str]) -> Iterator[Record]:
    """`wanted` names the fields that matter, in any letter case in a sheet. With none, every column is read."""
    kind = format_of(path)
    if kind in COLUMNAR:
        return _columnar_rows(path, wanted)
    return _sheet_rows(path, reading, wanted) if kind in SHEETS else _json_rows(path, reading)


class NotJSON(UsageError):
    def __init__(self, path: Path, first_line: int, error: Exception, remedy: str):
        line = first_line + getattr(error, "lineno", 1) - 1
        cause = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        super().__init__(f"{path}, line {line}: not valid JSON ({cause}). {remedy}")


def _json_lines(path: Path, reading: ReadOptions) -> Iterator[Record]:
    for number, line in enumerate(read_lines(path, reading), 1):
        if line.strip():
            try:
                yield Record(path, number, "line", json.loads(line.rstrip("\n")))
            except (ValueError, RecursionError) as error:
                check_length(len(line), f"{path}, line {number}")
                raise NotJSON(path, number, error, "Each line must be one whole object.") from None


def _json_rows(path: Path, reading: ReadOptions) -> Iterator[Record]:
    """An array of rows, one row a line, or a single row over several lines."""
    start = next((block.lstrip() for block in read_blocks(path, reading) if block.strip()), "")
    if format_of(path) in JSON_LINES and not re.match(r"\[\s*\{", start):
        yield from _json_lines(path, reading)
        return
    if start.startswith("{"):
        try:
            next(_json_lines(path, reading))
        except NotJSON:
            pass
        else:
            yield from _json_lines(path, reading)
            return
    blocks, length = [], 0
    for block in read_blocks(path, reading):
        blocks.append(block)
        length += len(block)
        limit = f"{path}: an array is held whole, and may have {LONGEST_ARRAY:,} characters."
        require(length <= LONGEST_ARRAY, f"{limit} Save it with one row a line, which has no limit.")
    try:
        whole = json.loads("".join(blocks))
    except (ValueError, RecursionError) as error:
        raise NotJSON(path, 1, error, "Mend it, or save it again.") from None
    for number, fields in enumerate(whole if isinstance(whole, list) else [whole], 1):
        yield Record(path, number, "row", fields)


def sheet_records(path: Path, reading: ReadOptions) -> Iterator[Cells]:
    """Every row of a sheet's table, the first included, for a table that has no header."""
    return read_table(path, reading, find_table(path, reading))


def _sheet_rows(path: Path, reading: ReadOptions, wanted: Sequence[str]) -> Iterator[Record]:
    delimiter, header_line, headings = table = find_table(path, reading, wanted)
    names = [name.strip() for name in headings]
    for field in *wanted, "id":
        alike = [name for name in names if name.casefold() == field.casefold()]
        if len(alike) == 1:
            names[names.index(alike[0])] = field
        unclear = len(alike) > 1 and names.count(field) != 1 and field != "id"
        require(not unclear, f"{path}, line {header_line}: several columns are named {field!r}. Rename all but one.")
    if wanted and not set(names) & set(wanted):  # the rest need not be a table at all
        yield Record(path, header_line, "line", dict.fromkeys(names, ""))
        return
    for line, cells in islice(read_table(path, reading, table), 1, None):
        cause = f"{path}, line {line}: {len(cells)} cells under {len(names)} headings."
        require(not "".join(cells[len(names) :]).strip(), f"{cause} Put a cell that holds {delimiter!r} in quotes.")
        yield Record(path, line, "line", dict(zip(names, cells, strict=False)))


def pyarrow() -> ModuleType:
    import_extra("pyarrow.parquet", "parquet", "Parquet and Arrow files need")
    return import_extra("pyarrow", "parquet", "Parquet and Arrow files need")


def _columnar_rows(path: Path, wanted: Sequence[str]) -> Iterator[Record]:
    """A column that is not wanted may hold images, so it is named but not read."""
    arrow, kind = pyarrow(), format_of(path)[1:].title()
    try:
        with path.open("rb") as stream:
            if kind == "Arrow" and stream.peek(6).startswith(b"ARROW1"):  # the file format wraps the stream format
                stream.seek(8)
            file = arrow.ipc.open_stream(stream) if kind == "Arrow" else arrow.parquet.ParquetFile(stream)
            names = (file.schema if kind == "Arrow" else file.schema_arrow).names
            columns = [name for name in names if name in (*wanted, "id")] if set(names) & set(wanted) else names
            batches = (x.select(columns) for x in file) if kind == "Arrow" else file.iter_batches(256, columns=columns)
            rows = (dict.fromkeys(names) | row for batch in batches for row in batch.to_pylist())
            yield from (Record(path, number, "row", fields) for number, fields in enumerate(rows, 1))
    except (arrow.ArrowException, OSError) as error:
        raise UsageError(f"{path} is not a whole {kind} file ({error}). Download or write it again.") from None


def text_of(row: Record, field: str, flag: str = "") -> str:
    """A field that must hold text. `flag` is how the user could have chosen another."""
    if not isinstance(row.fields, dict):
        raise UsageError(f'{row.place}: the row is not an object. Write rows as {{"{field}": "..."}}.')
    if field not in row.fields:
        remedy = f"Choose one of {list(row.fields)} with {flag}." if flag else f"It has {list(row.fields)}."
        raise UsageError(f"{row.place}: no field {field!r}. {remedy}")
    if not isinstance(text := row.fields[field], str):
        raise UsageError(f"{row.place}: field {field!r} is not a string. Mend the row{flag and f' or change {flag}'}.")
    if len(text) > LONGEST_RUN:
        check_length(len(text), row.place)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UsageError(f"{row.place}: a \\u escape holds half a character. Mend or remove the row.") from None
    return text
