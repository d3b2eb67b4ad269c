"""Reading CSV and TSV files: detecting the delimiter and the table's first row. See docs/data.md for the rule."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from minillm.data.files import MAX_ROW_SIZE, ReadOptions, format_of, read_blocks, read_lines
from minillm.errors import UsageError

Cells = tuple[int, list[str]]  # the line number at which a row begins, and its cells
QUOTED, BARE = csv.QUOTE_MINIMAL, csv.QUOTE_NONE
# A placeholder delimiter for a single-column file, in which the real delimiter may appear in cells without quotes.
ONE_COLUMN = "\x1f"
_TOTAL = re.compile(r"\s*(grand |sub-?)?(totals?|sum):?\t[\W\d]*", re.IGNORECASE)  # a label, then only numbers


class Table(NamedTuple):
    delimiter: str
    line: int  # the line number of the first row
    first_row: list[str]


def _records(
    path: Path, lines: Iterable[str], delimiter: str, line: int = 1, empty_too: bool = False, **dialect: Any
) -> Iterator[Cells]:
    """Yield the rows from `line` on, without the empty ones unless `empty_too`. A blank line has no cells."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
    reader, first = csv.reader(islice(lines, line - 1, None), delimiter=delimiter, **dialect), line
    try:
        for cells in reader:
            if "".join(cells).strip() or empty_too:
                yield line, [] if len(cells) == 1 and cells[0].isspace() else cells
            line = first + reader.line_num
    except csv.Error as error:
        remedy = "If a cell contains quotes, double them and enclose the whole cell in quotes."
        raise UsageError(f"{path}, line {line}: a quote is not closed properly ({error}). {remedy}") from None


def find_table(path: Path, reading: ReadOptions, wanted: Sequence[str] = ()) -> Table:
    """Detect a table's delimiter and first row.

    The best delimiter is the one for which the fewest of the first 100 rows have an unusual number of cells.
    """
    lines = list(io.StringIO("".join(islice(read_blocks(path, reading), 4))))

    def top(delimiter: str, quoting: int = QUOTED) -> list[Cells]:
        return list(islice(_records(path, lines, delimiter, quoting=quoting), 100))

    def below_gap(line: int) -> bool:
        return line == 1 or not lines[line - 2].strip('\n\t ,;"')

    column = [Table(ONE_COLUMN, *record) for record in top(ONE_COLUMN)]
    tables = []
    for delimiter, quoting in (
        ("\t", QUOTED),
        ("\t", BARE),
        (";", QUOTED),
        (" " if format_of(path) == ".smi" else ",", QUOTED),
    ):
        records = top(delimiter, quoting)
        widths = Counter(len(cells) for _, cells in records)
        usual = max(widths, key=lambda width: (widths[width], width), default=1)
        if usual > 1:
            full = next((record for record in records if len(record[1]) == usual and record[1][-1].strip()), None)
            past_title = next((record for record in records if "".join(record[1][1:]).strip()), records[0])
            first = full if full and below_gap(full[0]) else past_title
            tables.append((len(records) - widths[usual], Table(delimiter, *first)))
    table = min(tables, key=lambda scored: scored[0])[1] if tables else None
    # In a single-column table, the header can be distinguished from a title only by its name.
    for heading in column:
        named = heading.first_row[0].strip().casefold() in map(str.casefold, wanted)
        if named and below_gap(heading.line) and (not table or heading.line < table.line):
            return heading
    return table or next(iter(column), Table(",", 1, []))


def _has_bare_quotes(path: Path, reading: ReadOptions, table: Table) -> bool:
    """Return whether quotes are literal text: each line is a complete row, and CSV quoting would break the rows."""

    def widths(**dialect: Any) -> Counter[int]:
        records = _records(path, read_lines(path, reading), "\t", table.line, **dialect)
        # A row of quoted empty cells is skipped either way.
        return Counter(len(cells) for _, cells in records if "strict" in dialect or set(cells) != {'""'})

    if len(by_line := widths(quoting=BARE)) > 1:
        return False
    try:
        return widths(strict=True) != by_line and table.delimiter == "\t"
    except UsageError:
        return True


def read_table(path: Path, reading: ReadOptions, table: Table, empty_too: bool = False) -> Iterator[Cells]:
    tabbed = table.delimiter == "\t" or (table.delimiter == ONE_COLUMN and format_of(path) == ".tsv")
    quoting = BARE if tabbed and _has_bare_quotes(path, reading, table) else QUOTED
    spaced = len(table.first_row) > 1 and all(cell.startswith(" ") for cell in table.first_row[1:])  # "id, text"
    dialect: dict[str, Any] = dict(quoting=quoting, skipinitialspace=spaced, strict=True)
    return _records(path, read_lines(path, reading), table.delimiter, table.line, empty_too, **dialect)


def data_rows(rows: Iterable[Cells], header: list[str] | None) -> Iterator[tuple[int, list[str], bool]]:
    """Yield each row, and whether it holds data.

    In a table with a header of several columns, a repeated header and a final totals row are not data. Blank lines
    count as rows only in a single-column table, and never at the end of the file.
    """
    names, pending = [name.strip() for name in header or ()], list[Cells]()

    def is_data(cells: list[str], is_last: bool) -> bool:
        is_total = is_last and _TOTAL.fullmatch("\t".join(cells))
        return not (names[1:] and (is_total or [cell.strip() for cell in cells] == names))

    for line, cells in rows:
        if "".join(cells).strip():  # this row is not blank, so no pending row is the last row
            yield from ((*row, is_data(row[1], False)) for row in pending)
            pending = []
        pending.append((line, cells))
    while pending and not pending[-1][1]:
        pending.pop()
    yield from ((*row, is_data(row[1], True)) for row in pending)
