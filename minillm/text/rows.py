"""Files of rows: JSON Lines, JSON arrays, CSV and Parquet. Each gives the same numbered dictionaries."""

import csv
import json
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from minillm.errors import UsageError, import_extra, require
from minillm.text.files import LONGEST_RUN, Reading, format_of, read_blocks

JSON_LINES, SHEETS = (".jsonl", ".ndjson"), (".csv", ".tsv")
ALWAYS_ROWS = (*JSON_LINES, ".parquet")
MAYBE_ROWS = (".json", *SHEETS)  # these may also be a program's settings, or a table of numbers
LONGEST_ARRAY = 2**28  # characters of JSON that must be parsed whole
HEADER_WITHIN = 30  # rows from the top of a sheet
ONE_COLUMN = "\x1f"  # as the delimiter: a sheet of one column does not show which one its program would have quoted


class Row(NamedTuple):
    path: Path
    number: int
    unit: str  # "line" or "row"
    fields: Any  # a dictionary, unless the file is wrong

    @property
    def place(self) -> str:
        return f"{self.path}, {self.unit} {self.number}"


def read_rows(path: Path, reading: Reading, wanted: Sequence[str]) -> Iterator[Row]:
    """`wanted` names the fields that matter: a sheet's header is found by them."""
    kind = format_of(path)
    if kind == ".parquet":
        return _parquet_rows(path, wanted)
    if kind in SHEETS:
        return _sheet_rows(path, reading, wanted)
    return _json_rows(path, reading) if kind == ".json" else _json_lines(path, reading)


def check_length(length: int, place: str) -> None:
    require(length <= LONGEST_RUN, f"{place}: a row may hold {LONGEST_RUN:,} characters. Split it, or save it as text.")


def _lines(path: Path, reading: Reading) -> Iterator[str]:
    """With their line ends. A line may be as long as the longest row with every character escaped twice over."""
    held: list[str] = []
    length, number = 0, 1
    for block in read_blocks(path, reading):
        *whole, rest = block.split("\n")
        for end in whole:
            yield "".join([*held, end, "\n"])
            held, length, number = [], 0, number + 1
        held.append(rest)
        length += len(rest)
        check_length(length // 13, f"{path}, line {number}")
    yield "".join(held)


class NotJSON(UsageError):
    def __init__(self, path: Path, first_line: int, error: Exception, remedy: str):
        line = first_line + getattr(error, "lineno", 1) - 1
        cause = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        super().__init__(f"{path}, line {line}: not valid JSON ({cause}). {remedy}")


def _json_lines(path: Path, reading: Reading) -> Iterator[Row]:
    for number, line in enumerate(_lines(path, reading), 1):
        if line.strip():
            try:
                yield Row(path, number, "line", json.loads(line.rstrip("\n")))
            except (ValueError, RecursionError) as error:
                check_length(len(line), f"{path}, line {number}")
                raise NotJSON(path, number, error, "Each line must be one whole object.") from None


def _json_rows(path: Path, reading: Reading) -> Iterator[Row]:
    """An array of rows, one row a line, or a single row over several lines."""
    start = next((block.lstrip() for block in read_blocks(path, reading) if block.strip()), "")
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
        yield Row(path, number, "row", fields)


def _records(path: Path, reading: Reading, delimiter: str, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold anything, each with its first line."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_RUN))
    reader, line = csv.reader(_lines(path, reading), delimiter=delimiter, **dialect), 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        check_length(LONGEST_RUN + ("field limit" in str(error)), f"{path}, line {line}")
        remedy = "Put a cell that holds a quote in quotes, and double those inside it."
        raise UsageError(f"{path}, line {line}: a quote is not closed properly ({error}). {remedy}") from None


def _header(path: Path, reading: Reading, wanted: Sequence[str]) -> tuple[str, int, list[str]]:
    """The delimiter, line and names of the widest row near the top that names a wanted field, or of the widest."""
    names, candidates = {name.casefold() for name in wanted}, []
    for delimiter in ONE_COLUMN, ",", ";", "\t":
        top = list(islice(_records(path, reading, delimiter, strict=False), HEADER_WITHIN))
        filled = [[cell.strip().casefold() for cell in cells if cell.strip()] for _, cells in top]
        for index, (line, cells) in enumerate(top):
            # A cell of data may happen to say "text". Then a row above is as wide, and it has numbers or twins.
            found, others = names.intersection(filled[index]), filled[:index] + filled[index + 1 :]
            below_header = any(len(row) >= len(filled[index]) for row in filled[:index])
            like_data = any(cell[0].isdigit() for cell in filled[index]) or any(map(found.intersection, others))
            if found and not (below_header and like_data):
                candidates.append(((True, len(cells), -line), delimiter, line, cells))
            elif index < 3:
                candidates.append(
                    ((False, len(filled[index]) * (index == 0 or len(filled[0]) == 1), -line), delimiter, line, cells)
                )
    _, delimiter, line, cells = max(candidates, key=lambda candidate: candidate[0], default=(None, ",", 0, []))
    return delimiter, line, cells


def _sheet_rows(path: Path, reading: Reading, wanted: Sequence[str]) -> Iterator[Row]:
    delimiter, header_line, headings = _header(path, reading, wanted)
    spaced = len(headings) > 1 and all(name.startswith(" ") for name in headings[1:])  # typed as "id, text"
    names = [name.strip() for name in headings]
    for field in *wanted, "id":
        alike = [name for name in names if name.casefold() == field.casefold()]
        if len(alike) == 1:
            names[names.index(alike[0])] = field
        unclear = len(alike) > 1 and names.count(field) != 1 and field != "id"
        require(not unclear, f"{path}, line {header_line}: several columns are named {field!r}. Rename all but one.")
    if not set(names) & set(wanted):  # the rest need not be a table at all
        yield Row(path, header_line, "line", dict.fromkeys(names, ""))
        return
    for line, cells in _records(path, reading, delimiter, strict=True, skipinitialspace=spaced):
        if line > header_line:
            cause = f"{path}, line {line}: {len(cells)} cells under {len(names)} headings."
            require(not "".join(cells[len(names) :]).strip(), f"{cause} Put a cell that holds {delimiter!r} in quotes.")
            yield Row(path, line, "line", dict(zip(names, cells, strict=False)))


def pyarrow() -> ModuleType:
    import_extra("pyarrow.parquet", "parquet", "Parquet files need")
    return import_extra("pyarrow", "parquet", "Parquet files need")


def _parquet_rows(path: Path, wanted: Sequence[str]) -> Iterator[Row]:
    arrow = pyarrow()
    try:
        with path.open("rb") as stream:
            file = arrow.parquet.ParquetFile(stream)
            names = file.schema_arrow.names
            columns = [name for name in names if name in (*wanted, "id")] if set(names) & set(wanted) else None
            rows = (row for batch in file.iter_batches(256, columns=columns) for row in batch.to_pylist())
            yield from (Row(path, number, "row", fields) for number, fields in enumerate(rows, 1))
    except (arrow.ArrowException, OSError) as error:
        raise UsageError(f"{path} is not a whole Parquet file ({error}). Download or write it again.") from None


def text_of(row: Row, field: str, flag: str = "") -> str:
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
