"""Reading files of rows (JSON Lines, JSON arrays, CSV, FASTA, Parquet and Arrow) as numbered dictionaries."""

import functools
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minillm.data.files import COLUMNAR, FASTA, JSON, ReadOptions, check_length, format_of, read_blocks, read_lines
from minillm.data.formulas import is_our_header, unescape
from minillm.data.tables import data_rows, find_table, read_table
from minillm.errors import UsageError, import_extra, reject_table, require

LONGEST_ARRAY = 2**28  # the maximum length, in characters, of JSON that must be parsed in one piece
Names = tuple[str, ...]


class Record(NamedTuple):
    path: Path
    number: int
    unit: str  # "line" or "row"
    fields: Any  # a dictionary, in which the names of the wanted fields are normalized to our spelling
    given: Callable[[], Mapping[str, Any]] = dict  # returns the original row, to be output next to its score
    is_from_table: bool = False  # whether it comes from a CSV or TSV table

    @property
    def place(self) -> str:
        return f"{self.path}, {self.unit} {self.number}"


def read_rows(path: Path, reading: ReadOptions, wanted: Names) -> Iterator[Record]:
    """Return an iterator over the rows of a file.

    `wanted` lists the fields that the caller needs. They are matched case-insensitively, and are renamed to their
    spelling in `wanted`.
    """
    kind = format_of(path)
    if kind in COLUMNAR:
        return _columnar_rows(path, wanted)
    if kind in JSON:
        return _unwrapped(_json_rows(path, reading, wanted), wanted)
    return _fasta_rows(path, reading) if kind in FASTA else _table_rows(path, reading, wanted)


def listed_rows(rows: Iterable[Any], path: Path, wanted: Names) -> Iterator[Record]:
    return (_record(path, number, "row", row, wanted) for number, row in enumerate(rows, 1))


def python_rows(rows: Iterable[Any], path: Path, wanted: Names) -> list[Record]:
    reject_table(rows, 'Give a list of rows, such as table.to_dict("records").')
    return list(listed_rows(map(plain, rows), path, wanted))


def plain(value: Any) -> Any:
    """Recursively convert pandas values to Python values: NaN (an empty cell) to None, and arrays to lists."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {name: plain(x) for name, x in value.items()}
    return list(map(plain, value)) if isinstance(value, list | tuple) else _or_none(value)


def _or_none(value: Any) -> Any:
    return None if isinstance(value, float) and math.isnan(value) else value


@functools.lru_cache(64)
def _normalize_names(path: Path, names: Names, wanted: Names) -> list[str]:
    """Return the column names, respelled as in `wanted`. An exact match is preferred to a match in another case."""
    fields = {field.casefold(): field for field in reversed([*wanted, "id"])}
    alike = (fields.get(str(name).strip().casefold(), name) for name in names)
    spelled = [name if field in names else field for name, field in zip(names, alike, strict=True)]
    for field in wanted:
        require(spelled.count(field) < 2, f"{path}: several columns are named {field!r}. Rename all but one.")
    return spelled


def _record(path: Path, number: int, unit: str, fields: Any, wanted: Names) -> Record:
    if isinstance(fields, list) and any(map(str.isdecimal, wanted)):
        fields = {str(number): x for number, x in enumerate(fields, 1)}
    if not isinstance(fields, Mapping):
        remedy = 'Write rows as {"text": "..."} or, for strings in Python, use Corpus.from_texts.'
        raise BadJSON(f"{path}, {unit} {number}: the row is not an object. {remedy}")
    names = _normalize_names(path, tuple(fields), wanted)
    return Record(path, number, unit, dict(zip(names, map(_or_none, fields.values()), strict=True)), lambda: fields)


def _unwrapped(rows: Iterator[Record], wanted: Names) -> Iterator[Record]:
    """If a file holds a single object that only wraps a list of rows under one key, return the rows in that list."""
    top = list(islice(rows, 2))
    fields = top[0].fields if len(top) == 1 else {}
    keys = [key for key, value in fields.items() if isinstance(value, list) and set(map(type, value)) == {dict}]
    if len(keys) == 1 and fields.keys() & wanted <= set(keys):
        inner = list(listed_rows(fields[keys[0]], top[0].path, wanted))
        are_turns = any(str(name).lower() in ("role", "from") for name in inner[0].fields)
        if keys[0] not in wanted or inner[0].fields.keys() & wanted or not are_turns:
            top = inner
    return chain(top, rows)


class BadJSON(UsageError):
    """A file is not valid JSON, or its rows are not objects."""


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        cause = re.sub(r"line \d+ | \(char.*", "", str(error))
        raise BadJSON(f"{path}, line {line}: not valid JSON ({cause}). Fix it, or export it again.") from None


def _json_rows(path: Path, reading: ReadOptions, wanted: Names) -> Iterator[Record]:
    """Read JSON that has one row per line, an array of rows, or a single object that spans several lines."""
    start = next(filter(str.strip, read_blocks(path, reading)), "")
    # An array begins with a bracket. An object that spans several lines is not closed on its first line.
    if not re.match(r"\s*(\[|\{(.*[^}\s])?[ \t]*\n)" if format_of(path) == ".json" else r"\s*\[\s*\{", start):
        lines = enumerate(map(str.rstrip, read_lines(path, reading)), 1)
        return (_record(path, number, "line", _parse(line, path, number), wanted) for number, line in lines if line)
    text = ""
    for block in read_blocks(path, reading):
        text += block
        limit = f"{path}: a JSON array is loaded into memory, so it is limited to {LONGEST_ARRAY:,} characters."
        require(len(text) <= LONGEST_ARRAY, f"{limit} Save it as JSON Lines (one row per line), which has no limit.")
    whole = _parse(text, path, 1)
    return listed_rows(whole if isinstance(whole, list) else [whole], path, wanted)


def _fasta_rows(path: Path, reading: ReadOptions) -> Iterator[Record]:
    """Read FASTA records. Each is a header line that begins with ">", then a sequence on any number of lines."""
    header, parts = None, list[str]()
    for number, line in enumerate(chain(read_lines(path, reading), ">"), 1):
        if not line.startswith(">"):
            require(header or not line.strip(), f"{path}, line {number}: a FASTA record must begin with a > line.")
            parts += line.split()
            continue
        if header:
            fields = {"id": header[1], "text": "".join(parts) or None}
            yield Record(path, header[0], "line", fields, fields.copy)
        header, parts = (number, line[1:].strip()), []


def _table_rows(path: Path, reading: ReadOptions, wanted: Names) -> Iterator[Record]:
    """Read a CSV or TSV table. Empty cells become None, as do all cells of a totals row or a repeated header."""
    delimiter, header_line, headings = table = find_table(path, reading, wanted)
    if reading.numbered:
        table, headings = table._replace(line=1), [str(number) for number in range(1, len(headings) + 1)]
    if is_ours := is_our_header(headings):
        headings = list(map(unescape, headings))
    names = _normalize_names(path, tuple(map(str.strip, headings)), wanted)
    if names and set(names).isdisjoint(wanted):  # no wanted column, so stop here: the file may not even be a table
        yield Record(path, header_line, "line", dict.fromkeys(names, ""))
        return
    own_names = _unique(headings)
    rows = islice(read_table(path, reading, table, empty_too=True), not reading.numbered, None)
    for line, cells, is_data in data_rows(rows, None if reading.numbered else headings):
        if names[1:] and not cells:
            continue
        cause = f"{path}, line {line}: {len(cells)} cells in a table of {len(names)} columns."
        require(not "".join(cells[len(names) :]).strip(), f"{cause} Quote any cell that contains {delimiter!r}.")
        cells = list(map(unescape, cells)) if is_ours else cells
        values = [cell if cell.strip() and is_data else None for cell in cells[: len(names)]]
        yield Record(
            path, line, "line", dict(zip_longest(names, values)), functools.partial(_cells, own_names, cells), True
        )


def _unique(names: list[str]) -> list[str]:
    """Make column names unique by appending the column number to a repeated name, more than once if necessary."""
    result, taken = list[str](), set(names)
    for number, name in enumerate(names, 1):
        if name in result:
            while name in taken:
                name = f"{name} {number}"
        taken.add(name)
        result.append(name)
    return result


def _cells(names: list[str], cells: list[str]) -> dict[str, str | None]:
    return {name: cell or None for name, cell in zip_longest(names, cells[: len(names)])}


def _wanted_cells(batch: Any, wanted: Names) -> Iterator[tuple[dict[str, Any], Callable]]:
    """Yield each row's wanted cells, and a function that returns the whole row.

    Other columns may hold large values such as images, so their cells are None until that function is called.
    """
    batch = batch.rename_columns(names := _unique(batch.schema.names))
    read = [name for name in names if name.strip().casefold() in map(str.casefold, [*wanted, "id"])]
    for index, row in enumerate(batch.select(read).to_pylist()):
        yield dict.fromkeys(names) | row, lambda index=index: batch.slice(index, 1).to_pylist()[0]


def _columnar_rows(path: Path, wanted: Names) -> Iterator[Record]:
    arrow, kind = import_extra("pyarrow", "parquet", "Parquet and Arrow files need"), format_of(path)[1:].title()
    from pyarrow import ipc, parquet

    try:
        with path.open("rb") as stream:
            if kind == "Parquet":
                batches = parquet.ParquetFile(stream).iter_batches(256)
            elif stream.peek(6).startswith(b"ARROW1"):
                file = ipc.open_file(stream)
                batches = map(file.get_batch, range(file.num_record_batches))
            else:
                batches = ipc.open_stream(stream)
            for number, (fields, given) in enumerate((x for batch in batches for x in _wanted_cells(batch, wanted)), 1):
                yield _record(path, number, "row", fields, wanted)._replace(given=given)
    except (arrow.ArrowException, OSError) as error:
        raise UsageError(f"{path} is not a valid {kind} file ({error}). Download or write it again.") from None


def text_of(row: Record, field: str) -> str:
    """Return the text in a field of the row. Raise an error if it is missing or is not a valid string."""
    text = row.fields.get(field)
    if not isinstance(text, str):
        cause = f"field {field!r} is not a string" if field in row.fields else f"no field {field!r}"
        raise UsageError(f"{row.place}: {cause}. Fix the row, whose fields are {list(row.fields)}.")
    check_length(len(text), row.place)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UsageError(f"{row.place}: a \\u escape is an unpaired surrogate. Fix or remove the row.") from None
    return text
