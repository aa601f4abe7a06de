"""Delimited text as cells that know their line and column."""

import csv
import io
import itertools
import re
import warnings
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NoReturn

import numpy as np
import pandas as pd

from jaxsmo.arrays import Indices
from jaxsmo.files import cells, words
from jaxsmo.files.dialect import Dialect, filled
from jaxsmo.files.reading import Lines

# Cells that are asked for their decimal mark, if that many of them hold a mark at all.
_MARKED_CELLS = 2000
# Whole numbers from here on do not all survive float64.
_EXACT = 2**53


class _OpenQuoteError(Exception):
    """Its argument is the line of a row that goes on past the end of the text."""


class Block:
    """Some rows of a table: (n, width) cells of text."""

    def __init__(self, part: Lines, dialect: Dialect, decimal: str | None) -> None:
        self.dialect, self.decimal = dialect, decimal
        skipped = max(dialect.first_line - part.first, 0)
        numbers, lines = filled(
            Lines(part.first + skipped, part.lines[skipped:]), dialect.delimiter
        )
        self.cells, self.lines = self._parse(lines, numbers), np.array(numbers, np.intp)
        if len(self.cells) < len(lines):
            self._count_inner_line_breaks()
        for place in range(dialect.width, self.cells.shape[1]):
            self.require_empty(place)

    def _parse(self, lines: list[str], numbers: list[int]) -> np.ndarray:
        # pandas holds every row to the length of the first, so one of the right length goes first.
        ruler = self.dialect.delimiter.join("x" * (self.dialect.most_fields + 1)) + "\n"
        try:
            frame = pd.read_csv(
                io.StringIO("".join([ruler, *lines])),
                sep=self.dialect.delimiter,
                header=None,
                dtype=object,
                na_filter=False,
                skipinitialspace=True,
                low_memory=False,
            )
        except pd.errors.ParserError as error:
            # pandas counts rows, of which one may take several lines.
            if long := re.search(r"in line (\d+), saw (\d+)", str(error)):
                line = numbers[self._start_of(int(long[1]) - 2, lines)]
                width = self.dialect.width
                fault = f"line {line} has {long[2]} fields, and the table has {width} columns"
                raise ValueError(fault) from None
            if unclosed := re.search(r"EOF inside string starting at row (\d+)", str(error)):
                line = numbers[self._start_of(int(unclosed[1]) - 1, lines)]
                raise _OpenQuoteError(line) from None
            raise
        return np.asarray(frame.to_numpy()[1:])

    def _start_of(self, row: int, lines: list[str]) -> int:
        reader = csv.reader(lines, delimiter=self.dialect.delimiter, skipinitialspace=True)
        with suppress(csv.Error):  # a vast field, whose line is then the one to name
            deque(itertools.islice(reader, row), maxlen=0)
        return min(reader.line_num, len(lines) - 1)

    def _count_inner_line_breaks(self) -> None:
        rows = ["".join(row) for row in self.cells]
        spans = np.array([row.count("\n") + 1 for row in rows])
        self.lines = self.lines[spans.cumsum() - spans]
        for row in np.flatnonzero(spans > 1):
            if rows[row].count(self.dialect.delimiter) >= self.dialect.width - 1:
                warnings.warn(
                    f"line {self.lines[row]}: a quoted value runs over {spans[row]} lines. If they "
                    "are rows, a quote is not closed",
                    stacklevel=2,
                )
                return

    def title(self, place: int) -> str:
        names = self.dialect.names or []
        name = names[place] if place < len(names) else ""
        return f"column {place + 1}" + (f" ({words.listed([name])})" if name else "")

    def fail(self, row: int | np.integer, place: int, fault: str) -> NoReturn:
        raise ValueError(f"line {self.lines[row]}, {self.title(place)}: {fault}")

    def _distinct(self, place: int) -> tuple[Indices, list[str]]:
        codes, distinct = pd.factorize(self.cells[:, place])
        return codes, [words.tidy(cell) for cell in distinct]

    def require_empty(self, place: int) -> None:
        codes, distinct = self._distinct(place)
        for code, cell in enumerate(distinct):
            if cell:
                fault = f"{words.listed([cell])} lies outside the table's columns"
                self.fail((codes == code).argmax(), place, fault)

    def is_missing(self, place: int) -> bool:
        """Tell whether a column has no value at all."""
        return all(map(cells.is_missing, self.cells[:, place]))

    def holds_numbers(self, place: int) -> bool:
        with suppress(ValueError):
            self.cells[:, place].astype(np.float64)
            return True
        return cells.holds_numbers(self.cells[:, place])

    def settle_decimal(self, places: list[int]) -> None:
        """Find the decimal mark from these columns of numbers, unless it is known."""
        if self.decimal is not None:
            return
        values = self.cells[:, places].ravel()
        marked = (cell for cell in values if "." in cell or "," in cell)
        sample = list(itertools.islice(marked, _MARKED_CELLS))
        self.decimal = cells.decimal_mark(sample)
        # Semicolons part the fields where commas are decimal, so there a point is in doubt too.
        doubtful = ".," if self.dialect.delimiter == ";" else ","
        for cell in sample if self.decimal is None else ():
            if cells.has_two_readings(cell) and cell.strip()[-4] in doubtful:
                row, column = divmod(int((values == cell).argmax()), len(places))
                fault = f"{cell.strip()!r} could have decimals or thousands"
                self.fail(row, places[column], f"{fault}. Give --decimal . or --decimal ,")
        if sample and self.decimal is None:
            self.decimal = "."

    def numbers(self, place: int, remedy: str = "") -> np.ndarray:
        """Return a column as (n,) finite float64 values."""
        values = cells.numbers(self.cells[:, place], self.decimal or ".")
        if not np.isfinite(values).all():
            row = np.isfinite(values).argmin()
            cell = words.tidy(self.cells[row, place])
            if cells.is_missing(cell):
                self.fail(row, place, f"the value is missing{f' ({cell!r})' * bool(cell)}")
            mark = " with a decimal comma" * (self.decimal == ",")
            self.fail(row, place, f"{words.listed([cell])} is not a finite number{mark}{remedy}")
        return values

    def numeric_labels(self, place: int, remedy: str = "") -> np.ndarray:
        """Like `numbers`, but long whole numbers keep every digit."""
        values = self.numbers(place, remedy)
        if np.abs(values).max(initial=0) >= _EXACT:
            with suppress(ValueError, OverflowError):
                return np.asarray(self.cells[:, place].astype(np.int64))
        return values

    def text(self, place: int, allowed: Collection[str] | None, remedy: str = "") -> np.ndarray:
        """Return a column as (n,) strings. Marks of a missing value must be `allowed`, if given."""
        codes, distinct = self._distinct(place)
        for code, cell in enumerate(distinct):
            if allowed is not None and cells.is_missing(cell) and cell not in allowed:
                fault = f"the value is missing{f' ({cell!r})' * bool(cell)}{remedy}"
                self.fail((codes == code).argmax(), place, fault)
        return np.array(distinct, object)[codes]


def blocks(parts: Iterator[Lines], dialect: Dialect, decimal: str | None) -> Iterator[Block]:
    """Parse the parts of a file. A decimal mark that one block settles holds for the rest."""
    rest = Lines(0, [])  # a row whose quoted value goes on in the next part
    for part in parts:
        lines = Lines(part.first - len(rest.lines), rest.lines + part.lines)
        try:
            block, rest = Block(lines, dialect, decimal), Lines(0, [])
        except _OpenQuoteError as error:
            (line,) = error.args
            if line == rest.first:
                break
            whole, rest = (
                lines.lines[: line - lines.first],
                Lines(line, lines.lines[line - lines.first :]),
            )
            block = Block(Lines(lines.first, whole), dialect, decimal)
        if len(block.cells):
            yield block
            decimal = block.decimal
    if rest.lines:
        raise ValueError(f"line {rest.first}: a quote is never closed")
