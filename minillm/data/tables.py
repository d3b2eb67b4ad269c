"""CSV and TSV: where a file's table begins, and what parts its cells. docs/data.md states the rule."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from minillm.data.files import LONGEST_RUN, ReadOptions, format_of, read_blocks, read_lines
from minillm.errors import UsageError

Cells = tuple[int, list[str]]  # a row's first line, and its cells
QUOTED, BARE = csv.QUOTE_MINIMAL, csv.QUOTE_NONE
ONE_COLUMN = "\x1f"  # as the delimiter: a sheet of one column does not show which one its program would have quoted
_TOTAL = re.compile(r"(grand |sub-?)?(totals?|sum):?(\t[\W\d]*)?", re.IGNORECASE)  # the word, then cells of figures


class Table(NamedTuple):
    delimiter: str
    line: int  # of its first row
    first_row: list[str]


def _records(
    path: Path, lines: Iterable[str], delimiter: str, line: int = 1, empty_too: bool = False, **dialect: Any
) -> Iterator[Cells]:
    """The rows from `line` on. A blank line is none, and a row of empty cells only if `empty_too`."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_RUN))
    reader, first = csv.reader(islice(lines, line - 1, None), delimiter=delimiter, **dialect), line
    try:
        for cells in reader:
            if "".join(cells).strip() or (empty_too and (cells[1:] or cells == [""])):
                yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        remedy = "Put a cell that holds a quote in quotes, and double those inside it."
        raise UsageError(f"{path}, line {line}: a quote is not closed, or too late ({error}). {remedy}") from None


def find_table(path: Path, reading: ReadOptions, wanted: Sequence[str] = ()) -> Table:
    """The delimiter is the one that leaves the fewest of the top rows with an odd number of cells."""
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
    # One column has no shape, so only its heading can tell it from a title.
    for heading in column:
        named = heading.first_row[0].strip().casefold() in map(str.casefold, wanted)
        if named and below_gap(heading.line) and (not table or heading.line < table.line):
            return heading
    return table or next(iter(column), Table(",", 1, []))


def _has_bare_quotes(path: Path, reading: ReadOptions, table: Table) -> bool:
    """Whether each line is a whole row, which reading its quotes as a spreadsheet's would break."""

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


def is_no_data(cells: list[str], headings: list[str]) -> bool:
    """Whether a row is the header again, as where sheets were joined, or a total."""
    line = "\t".join(cells).strip("\ufeff\t ")
    return line == "\t".join(headings).strip() or bool(_TOTAL.fullmatch(line))
