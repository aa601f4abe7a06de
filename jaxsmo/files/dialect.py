"""Finds from its first lines how a table is laid out: the delimiter, the start, the header."""

import csv
import re
import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from jaxsmo.files import cells, words
from jaxsmo.files.reading import Lines, Reading

# Lines and columns that decide. More would only slow the start of a wide file.
_SAMPLE_LINES, _SAMPLE_COLUMNS = 200, 50
# On a tie the earlier wins, since commas between semicolons are decimal marks.
_DELIMITERS = "\t;|,"
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
# With fewer rows than this, a value that occurs once is nothing special.
_MANY_ROWS = 20


class Row(NamedTuple):
    line: int
    cells: list[str]  # without the empty ones at the end


class Dialect(NamedTuple):
    delimiter: str  # a space stands for any run of white space
    first_line: int  # of the data
    names: list[str] | None  # the header's cells; an empty one names no column
    width: int
    most_fields: int  # counting empty ones at the ends of lines


def filled(part: Lines, delimiter: str) -> tuple[list[int], list[str]]:
    """Return the numbers and the text of the lines that are not blank rows."""
    blank = re.compile(rf'(?:[\s{re.escape(delimiter)}]|"")*+')
    kept = [(n, line) for n, line in enumerate(part.lines, part.first) if not blank.fullmatch(line)]
    lines = [" ".join(line.split()) + "\n" if delimiter == " " else line for _, line in kept]
    return [number for number, _ in kept], lines


def _rows(part: Lines, delimiter: str) -> tuple[list[Row], int]:
    numbers, lines = filled(part, delimiter)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows, most, start = [], 1, 0
    try:
        for fields in reader:
            values, most = [field.strip() for field in fields], max(most, len(fields))
            while values and not values[-1]:
                values.pop()
            rows.append(Row(numbers[start], values))
            start = reader.line_num
    except csv.Error:  # a vast field: this is not the delimiter, or a quote is never closed
        pass
    return rows, most


def _usual_width(rows: Sequence[Row]) -> tuple[int, int]:
    """Return how many rows have the commonest width, and that width."""
    counts = Counter(len(row.cells) for row in rows)
    return max(((count, width) for width, count in counts.items()), default=(0, 0))


def _delimiter(part: Lines) -> str:
    def agreement(delimiter: str) -> float:
        rows = _rows(part, delimiter)[0]
        divided = [row for row in rows if len(row.cells) > 1]
        return _usual_width(divided)[0] / len(rows) if 2 * len(divided) > len(rows) else 0

    best = max(_DELIMITERS, key=agreement)
    return best if agreement(best) else " "


def _is_header(first: Row, body: Sequence[Row], categories: Collection[str]) -> bool:
    """Tell names from values by how the first row stands out, or raise if that is in doubt."""
    over_numbers, recurs, is_lone, has_fractions = [], [], False, False
    for place, cell in enumerate(
        first.cells[:_SAMPLE_COLUMNS] + first.cells[_SAMPLE_COLUMNS:][-1:]
    ):
        place = place if place < _SAMPLE_COLUMNS else len(first.cells) - 1
        column = [row.cells[place] for row in body if place < len(row.cells)]
        if cells.is_missing(cell):
            continue
        if cells.holds_numbers(column or [cell]):
            over_numbers.append(cell)
            has_fractions |= not all(value.lstrip("+-").isdigit() for value in column)
        else:
            recurs.append(cell in column or words.tidy(cell) in categories)
            is_repetitive = len(column) >= _MANY_ROWS and min(Counter(column).values()) > 1
            is_lone |= is_repetitive and not recurs[-1]
    numeric = sum(map(cells.is_number_like, over_numbers))
    if numeric and numeric == len(over_numbers):
        # pandas names columns 0, 1, 2, ... if they have no names.
        counts_up = over_numbers[:_SAMPLE_COLUMNS] == [*map(str, range(numeric))][:_SAMPLE_COLUMNS]
        if not is_lone and not (counts_up and numeric >= (3 if has_fractions else 5)):
            return False
    elif not numeric and (len(over_numbers) > 1 or not any(recurs)):
        return bool(over_numbers or recurs)
    elif not over_numbers and 2 * sum(recurs) >= len(recurs):
        return False
    odd = [cell for cell in over_numbers if not cells.is_number_like(cell)] or first.cells
    where = f", column {first.cells.index(odd[0]) + 1}" if odd is not first.cells else ""
    raise ValueError(
        f"line {first.line}{where}: with {words.listed(odd, 4)}, this line could be a header or a "
        "row of data. Correct it, or give --header or --no-header"
    )


def _first_full_row(rows: Sequence[Row], width: int) -> int:
    """Skip titles and notes, which fill fewer columns than the table does."""
    counts = Counter(place for row in rows for place, cell in enumerate(row.cells[:width]) if cell)
    # A header may have no name over row numbers in the first column.
    usual = [p for p, count in counts.items() if 2 * count > len(rows) and (p or width == 1)]
    for number, row in enumerate(rows):
        if all(place < len(row.cells) and row.cells[place] for place in usual):
            return number
    return 0


def _find_start(
    rows: Sequence[Row], reading: Reading, names: Sequence[str], categories: Collection[str]
) -> tuple[int, bool]:
    """Return the table's first row, and whether it is a header."""
    if names and reading.header is not False:
        for number, row in enumerate(rows[:_MANY_ROWS]):
            found = (words.find(names, row.cells) >= 0).sum()
            if found == len(names) or (2 * found > len(names) and not cells.holds_numbers(names)):
                return number, True
    width = _usual_width(rows)[1]
    start = _first_full_row(rows, width)
    has_header = reading.header
    if has_header is None:
        has_header = _is_header(rows[start], rows[start + 1 :], categories)
    if has_header:
        return start, True
    for number, row in enumerate(rows[:start]):
        if any(map(cells.is_number_like, row.cells)):  # a row with a value missing
            return number, False
    if start and sum(map(bool, rows[start - 1].cells)) >= max(width - 1, 2):
        raise ValueError(
            f"line {rows[start - 1].line} lacks a name or a value for one of the table's {width} "
            "columns"
        )
    return start, False


def find(
    part: Lines, reading: Reading, names: Sequence[str] = (), categories: Collection[str] = ()
) -> Dialect:
    """Lay out the table that starts with `part`. A model's `names` and `categories` help."""
    delimiter = _DELIMITER_NAMES.get(reading.delimiter or "", reading.delimiter)
    notes = 0
    while notes < len(part.lines) and re.match(r'\s*$|#\s|"?sep=."?$', part.lines[notes]):
        if stated := re.match('"?sep=(.)', part.lines[notes]):  # Excel's way to name the delimiter
            delimiter = delimiter or stated[1]
        notes += 1
    sample = Lines(part.first + notes, part.lines[notes : notes + _SAMPLE_LINES])
    delimiter = delimiter or _delimiter(sample)
    if len(delimiter) != 1 or delimiter in '"\n\r' or not delimiter.isascii():
        raise ValueError(f"--delimiter must be one character, 'tab' or 'space'; got {delimiter!r}")
    rows, most_fields = _rows(sample, delimiter)
    if not rows:
        raise ValueError("it has no rows of data")
    start, has_header = _find_start(rows, reading, names, categories)
    body = rows[start + has_header :]
    if not body:
        raise ValueError(f"it has no rows of data, only the header on line {rows[start].line}")
    if start or any(line.startswith("#") for line in part.lines[:notes]):
        message = f"the table starts on line {rows[start].line}; the lines above it were skipped"
        warnings.warn(message, stacklevel=2)
    header = [words.tidy(cell) for cell in rows[start].cells] if has_header else None
    width = len(header) if header else _usual_width(body)[1]
    return Dialect(delimiter, body[0].line, header, width, max(most_fields, width))
