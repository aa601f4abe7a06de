"""A table as cells of text that know their line and column."""

import itertools
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from jaxsmo._util.arrays import Indices, Mask
from jaxsmo.files import cells, records, words
from jaxsmo.files.dialect import Dialect

# Cells that are asked for their decimal mark, if that many of them hold a mark at all.
_MARKED_CELLS = 2000


class TableRows:
    """Some rows of a table: (n, width) cells of text."""

    def __init__(
        self, rows: Sequence[records.Record], dialect: Dialect, decimal: str | None
    ) -> None:
        self.dialect, self.decimal = dialect, decimal
        self.lines = [row.line for row in rows]
        self.cells = np.empty((len(rows), dialect.width), object)
        self.cells[:] = [self._fitted(number, row.fields) for number, row in enumerate(rows)]
        if dialect.delimiter:
            self._warn_of_swallowed_rows()

    def _fitted(self, row: int, fields: list[str]) -> list[str]:
        """Return exactly one cell for each column."""
        width = self.dialect.width
        if len(fields) == width:
            return fields
        for place, cell in enumerate(fields[width:], width):
            if cell.strip():
                self._fail_outside(row, place, cell)
        return fields[:width] + [""] * (width - len(fields))

    def _fail_outside(self, row: int | np.integer, place: int, cell: str) -> NoReturn:
        self.fail(row, place, f"{words.listed([cell.strip()])} lies outside the table's columns")

    def _warn_of_swallowed_rows(self) -> None:
        for row in np.flatnonzero(np.diff(self.lines, append=np.inf) > 1):
            text = "".join(self.cells[row])
            if "\n" in text and text.count(self.dialect.delimiter) >= self.dialect.width - 1:
                span = text.count("\n") + 1
                warnings.warn(
                    f"line {self.lines[row]}: a quoted value runs over {span} lines. If they "
                    "are rows, a quote is not closed",
                    stacklevel=2,
                )
                return

    def title(self, place: int) -> str:
        names = self.dialect.names or []
        name = names[place] if place < len(names) else ""
        return f"column {place + 1}" + (f" ({words.listed([name])})" if name else "")

    def _where(self, row: int | np.integer, place: int) -> str:
        return f"{self.dialect.unit} {self.lines[row]}, {self.title(place)}"

    def fail(self, row: int | np.integer, place: int, fault: str) -> NoReturn:
        raise ValueError(f"{self._where(row, place)}: {fault}")

    def describe_gap(self, row: int | np.integer, place: int) -> str:
        cell = words.tidy(self.cells[row, place])
        return f"{self._where(row, place)}: the value is missing{f' ({cell!r})' * bool(cell)}"

    def _distinct(self, place: int) -> tuple[Indices, list[str]]:
        codes, distinct = pd.factorize(self.cells[:, place])
        return codes, [words.tidy(cell) for cell in distinct]

    def require_empty(self, place: int) -> None:
        codes, distinct = self._distinct(place)
        for code, cell in enumerate(distinct):
            if cell:
                self._fail_outside((codes == code).argmax(), place, cell)

    def is_missing(self, place: int) -> bool:
        """Tell whether a column has no value at all."""
        return all(map(cells.is_missing, self.cells[:, place]))

    def _are(self, kind: Callable[[str], bool], place: int) -> Mask:
        codes, distinct = pd.factorize(self.cells[:, place])
        return np.asarray(np.array([kind(cell) for cell in distinct])[codes])

    def present(self, place: int) -> np.ndarray:
        """Return a column's cells, without those that could mark a gap."""
        return np.asarray(self.cells[~self._are(cells.is_missing_number, place), place])

    def holds_numbers(self, place: int, *, may_have_gaps: bool = False) -> bool:
        column = self.cells[:, place]
        if cells.plain_numbers(column) is not None:
            return True
        return cells.holds_numbers(self.present(place) if may_have_gaps else column)

    def settle_decimal(self, places: list[int], trained: Mapping[str, Any]) -> None:
        """Find the decimal mark from these columns of numbers, unless it is known.

        What they leave open is decided by the layout of the file that a model was `trained` on.
        """
        if self.decimal is not None:
            return
        values = self.cells[:, places].ravel()
        texts = (cell for cell in values if type(cell) is not cells.Number)
        marked = (cell for cell in texts if "." in cell or "," in cell)
        sample = list(itertools.islice(marked, _MARKED_CELLS))
        self.decimal = cells.decimal_mark(sample)
        if self.decimal is not None or not sample:
            return
        usual = trained.get("decimal")
        if usual is None:
            # Semicolons part the fields where commas are decimal, so there a point is in doubt too.
            doubtful = ".," if self.dialect.delimiter == ";" else ","
        else:
            # A file with another delimiter may come from a country with the other mark.
            is_alike = self.dialect.delimiter == trained.get("delimiter", "")
            doubtful = "" if is_alike else ".,".strip(usual)
        for cell in sample:
            if cells.has_two_readings(cell) and ("." if "." in cell else ",") in doubtful:
                row, column = divmod(int((values == cell).argmax()), len(places))
                fault = f"{cell.strip()!r} could have decimals or thousands"
                self.fail(row, places[column], f"{fault}. Give --decimal . or --decimal ,")
        self.decimal = usual or "."

    def numbers(
        self, place: int, remedy: str = "", is_gap: Callable[[str], bool] = cells.is_missing_number
    ) -> np.ndarray:
        """Return a column as (n,) float64 values, which are finite but for NaN in the gaps."""
        values = cells.numbers(self.cells[:, place], self.decimal or ".")
        for row in np.flatnonzero(~np.isfinite(values)):
            if not is_gap(cell := self.cells[row, place]):
                mark = " with a decimal comma" * (self.decimal == ",")
                fault = f"{words.listed([words.tidy(cell)])} is not a finite number{mark}"
                self.fail(row, place, fault + remedy)
        return values

    def class_labels(self, place: int, remedy: str = "") -> tuple[np.ndarray, Mask]:
        """Return a column of numbers as (n,) classes, and where its gaps are.

        The classes are all strings if any of them is a code.
        """
        # A word such as "none" is more likely to be one more class than a gap.
        are_gaps = np.isnan(self.numbers(place, remedy, cells.is_missing))
        codes, distinct = self._distinct(place)
        mark = self.decimal or "."
        labels = [0 if cells.is_missing(c) else cells.class_label(c, mark) for c in distinct]
        has_codes = any(isinstance(label, str) for label in labels)
        return (words.as_texts(labels) if has_codes else np.array(labels))[codes], are_gaps

    def _refuse_nested(self, place: int) -> None:
        if not self.dialect.delimiter and cells.NESTED in (column := self.cells[:, place].tolist()):
            fault = "it holds a list or a record. Give each of its values a column, or leave it out"
            self.fail(column.index(cells.NESTED), place, fault)

    def as_typed(self, places: list[int]) -> pd.DataFrame:
        """Return the cells of some columns, under the columns' names."""
        for place in places:
            self._refuse_nested(place)
        names = self.dialect.names or [""] * self.dialect.width
        titles = [names[place] or f"column {place + 1}" for place in places]
        return pd.DataFrame(self.cells[:, places], columns=titles, dtype=object)

    def text(self, place: int, allowed: Collection[str] | None) -> np.ndarray:
        """Return a column as (n,) strings, with `None` in the gaps.

        The marks of a missing value that are `allowed` stay texts. `None` allows them all.
        Another spelling of a number or date that is `allowed` becomes that one.
        """
        self._refuse_nested(place)
        codes, distinct = self._distinct(place)
        distinct = cells.respelled(distinct, allowed or ())
        texts = [
            None if allowed is not None and cells.is_missing(cell) and cell not in allowed else cell
            for cell in distinct
        ]
        column: np.ndarray = np.array(texts, object)[codes]
        return column


def blocks(
    rows: Iterator[records.Record], size: int, dialect: Dialect, decimal: str | None
) -> Iterator[TableRows]:
    """Yield `size` rows at a time. A decimal mark that one block settles holds for the rest."""
    while some := list(itertools.islice(rows, size)):
        block = TableRows(some, dialect, decimal)
        yield block
        decimal = block.decimal
