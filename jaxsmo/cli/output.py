"""Predictions, and the cells that go beside them, as CSV or as a worksheet."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np

from jaxsmo.files import cells, words

# A spreadsheet runs a cell that starts so, unless it is just a number.
_FORMULA = re.compile(r"(?![-+]?[0-9.]+(e[-+]?[0-9]+)?$)(\s*[-+=@＝＋－＠].|[\t\r])", re.DOTALL)
# Where such a cell would start, if a spreadsheet split a text at another of the usual separators.
_INNER_FORMULA = re.compile(r'(?<=[;|\t\r\n])(?=[\s"]*[-+=@＝＋－＠])')
SHEET = "predictions"
_SHEET_ROWS, _SHEET_COLUMNS, _CELL_CHARACTERS = 1 << 20, 1 << 14, (1 << 15) - 1
# A sheet's numbers keep fifteen digits.
_LARGEST_WHOLE = 10**15

# Some rows, as (n,) columns, with the titles of those if a header is to go above them.
Block = tuple[list[str] | None, list[np.ndarray]]


def cell(value: Any) -> str:
    """Write a value as a CSV field that a spreadsheet shows and does not run."""
    text = words.plain(value)
    text = f"'{text}" if _FORMULA.match(text) else text
    return '"' + text.replace('"', '""') + '"' if re.search(r'[,;|"\t\r\n]', text) else text


def _inner_cell(value: Any) -> str:
    """Write a field that may follow another, so that its quotes count only between commas."""
    return cell(_INNER_FORMULA.sub("'", words.plain(value)))


def _fields(column: np.ndarray, *, is_first: bool) -> np.ndarray:
    distinct, codes = np.unique(column, return_inverse=True)
    write = words.plain if column.dtype.kind in "iuf" else cell if is_first else _inner_cell
    return np.asarray(np.array([write(value) for value in distinct.tolist()], object)[codes])


def csv_texts(blocks: Iterable[Block]) -> Iterator[str]:
    for titles, columns in blocks:
        fields = [_fields(column, is_first=not place) for place, column in enumerate(columns)]
        header = [map(_inner_cell, titles)] if titles else []
        yield "".join(",".join(row) + "\n" for row in [*header, *zip(*fields, strict=True)])


def write_workbook(blocks: Iterable[Block], stream: BinaryIO) -> None:
    """Write one sheet. Its texts are marked as such, so 007 and =A1 are shown as they are."""
    from openpyxl import Workbook
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    book, count = Workbook(write_only=True), 0
    sheet = book.create_sheet(SHEET)

    def stored(value: Any) -> Any:
        if isinstance(value, cells.Number) and abs(float(value)) < _LARGEST_WHOLE:
            return float(value)
        if isinstance(value, float) or (isinstance(value, int) and abs(value) < _LARGEST_WHOLE):
            return value
        if len(text := str(value)) > _CELL_CHARACTERS or ILLEGAL_CHARACTERS_RE.search(text):
            raise ValueError(f"A worksheet cannot hold {words.listed([text])}. Write CSV instead.")
        marked = WriteOnlyCell(sheet, text or None)
        marked.data_type = "s"
        return marked

    try:
        for titles, columns in blocks:
            count += bool(titles) + len(columns[0])
            if count > _SHEET_ROWS or len(columns) > _SHEET_COLUMNS:
                limits = f"{_SHEET_ROWS:,} rows and {_SHEET_COLUMNS:,} columns"
                raise ValueError(f"A worksheet holds {limits}. Write CSV instead.")
            rows = zip(*(column.tolist() for column in columns), strict=True)
            for row in [titles, *rows] if titles else rows:
                sheet.append(list(map(stored, row)))
    finally:
        book.save(stream)  # Only this removes the temporary file that holds the rows.
