"""Finds from its first lines how a table is laid out: the delimiter, the start, the header."""

import math
import re
import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from jaxsmo.files import cells, identifiers, records, words
from jaxsmo.files.reading import Expected, Lines, Reading

# Lines and columns that decide. More would only slow the start of a wide file.
SAMPLE_LINES, _SAMPLE_COLUMNS = 200, 50
# On a tie the earlier wins, since commas between semicolons are decimal marks.
_DELIMITERS = "\t;|,"
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
# With fewer rows than this, a value that occurs once is nothing special.
_MANY_ROWS = 20


class Row(NamedTuple):
    line: int
    cells: list[str]  # without the empty ones at the end
    field_count: int  # with them
    line_count: int  # of a record in delimited text


class Dialect(NamedTuple):
    delimiter: str  # a space stands for any run of white space; empty if the file is not text
    first_line: int  # of the data
    names: list[str] | None  # the header's cells; an empty one names no column
    width: int
    unit: str = "line"  # what messages count


class Doubt(NamedTuple):
    """A first row that could be a header or a row of data."""

    message: str


def _row(record: records.Record) -> Row:
    values = [field.strip() for field in record.fields]
    while values and not values[-1]:
        values.pop()
    return Row(record.line, values, len(record.fields), "".join(record.fields).count("\n") + 1)


def _rows(part: Lines, delimiter: str) -> list[Row]:
    rows = []
    # A quote may stay open because this is not the delimiter, or because the sample ends there.
    with suppress(ValueError):
        for record in records.split([part], delimiter):
            rows.append(_row(record))
    return rows


def _usual_width(rows: Sequence[Row]) -> tuple[int, int]:
    """Return how many rows have the commonest width, and that width."""
    counts = Counter(len(row.cells) for row in rows)
    return max(((count, width) for width, count in counts.items()), default=(0, 0))


def _suits_the_model(rows: Sequence[Row], expected: Expected) -> bool:
    """Tell whether most rows hold as many values as the model takes, written as in training."""
    texts, decimal = expected.texts(), expected.layout.get("decimal") or "."

    def is_value(cell: str) -> bool:
        if expected.fills_gaps and cells.is_missing_number(cell):
            return True
        return words.tidy(cell) in texts or not math.isnan(cells.number(cell, decimal))

    rows = rows[:_MANY_ROWS]
    fields = (row.cells + [""] * (row.field_count - len(row.cells)) for row in rows)
    full = sum(sum(map(is_value, row)) >= expected.width for row in fields)
    return 2 * full >= max(len(rows), 1)


def _delimiter(part: Lines, expected: Expected) -> str:
    def agreement(delimiter: str) -> float:
        rows = _rows(part, delimiter)
        divided = [row for row in rows if len(row.cells) > 1]
        return _usual_width(divided)[0] / len(rows) if 2 * len(divided) > len(rows) else 0

    best = max(_DELIMITERS, key=agreement)
    best = best if agreement(best) else " "
    # Commas and spaces also occur inside values, so the training file's delimiter goes before them.
    usual = str(expected.layout.get("delimiter", best))
    if best in ", " and usual != best and _suits_the_model(_rows(part, usual), expected):
        return usual
    return best


def _is_header(first: Row, body: Sequence[Row], categories: Collection[str]) -> bool | Doubt:
    """Tell names from values by how the first row stands out."""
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
    return Doubt(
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


def _name_row_names(rows: list[Row], reading: Reading, expected: Expected) -> None:
    """Give a header that is one name short, as R writes it, an empty name over its row names."""
    width = _usual_width(rows)[1]
    start = _first_full_row(rows, width)
    if not start or reading.header is False:
        return
    short, body = rows[start - 1], rows[start:]
    if short.field_count != width - 1 or len(short.cells) != width - 1 or not all(short.cells):
        return
    if not identifiers.could_be_ids(np.array([row.cells[0] for row in body if row.cells], object)):
        return
    first, *others = unnamed = [row._replace(cells=row.cells[1:]) for row in body]
    if not (expected.names and _has_names(short, expected)):
        texts = expected.texts()
        is_title = _is_header(first, others, texts) is True or width == 2
        if is_title or not (reading.header or _is_header(short, unnamed, texts) is True):
            return
    rows[start - 1] = short._replace(cells=["", *short.cells])


def _has_names(row: Row, expected: Expected) -> bool:
    names = expected.names
    found = (words.find(names, row.cells) >= 0).sum()
    return bool(found == len(names) or (2 * found > len(names) and not cells.holds_numbers(names)))


def _find_start(rows: Sequence[Row], reading: Reading, expected: Expected) -> tuple[int, bool]:
    """Return the table's first row, and whether it is a header."""
    if expected.names and reading.header is not False:
        for number, row in enumerate(rows[:_MANY_ROWS]):
            if _has_names(row, expected):
                return number, True
    width = _usual_width(rows)[1]
    start = _first_full_row(rows, width)
    seeming = _is_header(rows[start], rows[start + 1 :], expected.texts())
    has_header = seeming if reading.header is None else reading.header
    if isinstance(has_header, Doubt):
        if expected.names or "columns" not in expected.layout:
            raise ValueError(has_header.message)
        has_header = False  # The training file had none.
    filled_above = sum(map(bool, rows[start - 1].cells)) if start else 0
    # Even with --header, a row of data below an incomplete header is not taken in its place.
    if has_header and (seeming is not False or filled_above < max(width / 2, 2)):
        return start, True
    for number, row in enumerate(() if has_header else rows[:start]):
        if any(map(cells.is_number_like, row.cells)):  # a row with a value missing
            return number, False
    if has_header or filled_above >= max(width - 1, 2):
        raise ValueError(
            f"line {rows[start - 1].line} lacks a name or a value for one of the table's {width} "
            "columns. Complete the line or, if it is a title, delete it"
        )
    return start, False


def _lay_out(rows: list[Row], reading: Reading, expected: Expected, has_notes: bool) -> Dialect:
    if not rows:
        raise ValueError("it has no rows of data")
    _name_row_names(rows, reading, expected)
    start, has_header = _find_start(rows, reading, expected)
    body = rows[start + has_header :]
    if not body:
        raise ValueError(f"it has no rows of data, only the header on line {rows[start].line}")
    if start or has_notes:
        message = f"the table starts on line {rows[start].line}; the lines above it were skipped"
        warnings.warn(message, stacklevel=2)
    header = [words.tidy(cell) for cell in rows[start].cells] if has_header else None
    width = len(header) if header else _usual_width(body)[1]
    if expected.fills_gaps and not header:  # The model's last columns may be gaps in most rows.
        filled = max(len(row.cells) for row in body)
        width = max(width, filled, min(expected.width, *(row.field_count for row in body)))
    # Rows of empty fields may follow the header, unless a name of it runs over several lines.
    is_one_line = header and rows[start].line_count == 1
    return Dialect("", rows[start].line + 1 if is_one_line else body[0].line, header, width)


def find(part: Lines, reading: Reading, expected: Expected) -> Dialect:
    """Lay out the table that starts with `part`. What a model `expected` helps."""
    delimiter = _DELIMITER_NAMES.get(reading.delimiter or "", reading.delimiter)
    notes = 0
    while notes < len(part.lines) and re.match(r'\s*$|#\s|"?sep=."?$', part.lines[notes]):
        if stated := re.match('"?sep=(.)', part.lines[notes]):  # Excel's way to name the delimiter
            delimiter = delimiter or stated[1]
        notes += 1
    sample = Lines(part.first + notes, part.lines[notes : notes + SAMPLE_LINES])
    delimiter = delimiter or _delimiter(sample, expected)
    if len(delimiter) != 1 or delimiter in '"\n\r' or not delimiter.isascii():
        raise ValueError(f"--delimiter must be one character, 'tab' or 'space'; got {delimiter!r}")
    rows = _rows(sample, delimiter)
    if len(rows) < 2:
        list(records.split([sample], delimiter))  # It raises if an open quote is the cause.
    has_notes = any(line.startswith("#") for line in part.lines[:notes])
    form = _lay_out(rows, reading, expected, has_notes)._replace(delimiter=delimiter)
    # With no header or title, the data starts at once, if only with rows of empty fields.
    return form._replace(first_line=sample.first) if form.first_line == rows[0].line else form


def of_sheet(sample: Sequence[records.Record], reading: Reading, expected: Expected) -> Dialect:
    """Lay out the table of a worksheet, from its first rows that are not blank."""
    return _lay_out(list(map(_row, sample)), reading, expected, False)._replace(unit="row")
