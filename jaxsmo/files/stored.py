"""Parquet, xlsx and ARFF files as the cells that a CSV file of the same table would have."""

import csv
import datetime
import importlib.util
import io
import itertools
import numbers
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np
import pandas as pd

from jaxsmo._util import archive
from jaxsmo.files import cells, dialect, records, table, words
from jaxsmo.files.reading import Expected, Lines, Reading
from jaxsmo.files.records import Record

# Cells that are turned into text at a time: about as many as a piece of delimited text has.
CELLS_AT_ONCE = 1 << 19
# The least that a cell takes in a DataFrame, however well the file packs it.
_CELL_BYTES = 8
_NOT_ASCII = re.compile(r"[^\0-\x7f]")


def require(package: str, files: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise ValueError(
            f'{files} need {package}. Run pip install ".[tables]" in the jaxsmo source folder.'
        )


@contextmanager
def _read_by(library: str, kind: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            # openpyxl warns of each style and extension that it does not keep.
            warnings.filterwarnings("ignore", module="openpyxl")
            yield
    except MemoryError:
        raise
    except Exception as error:  # These parsers fail on a damaged file with nearly any exception.
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise ValueError(f"{library} cannot read it as {kind} ({cause}). Save it as CSV") from error


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list | dict | np.ndarray):
        return cells.NESTED
    if pd.isna(value):
        return ""
    if isinstance(value, numbers.Number) and not isinstance(value, bool):
        return cells.Number(str(value).removesuffix(".0"))
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    is_date = isinstance(value, datetime.datetime)
    return str(value).removesuffix(cells.MIDNIGHT) if is_date else str(value)


def _texts(column: pd.Series) -> list[str]:
    if column.dtype == object:
        return list(map(_text, column))
    codes, distinct = pd.factorize(column)
    if column.dtype.kind in "iuf":
        values = np.asarray(distinct)
        # As a Python float, a float32 would show digits that nobody wrote.
        written = map(str, values if values.itemsize < 8 else values.tolist())
        texts: list[str] = [cells.Number(text.removesuffix(".0")) for text in written]
    else:
        texts = list(map(_text, distinct))
    return list(map([*texts, ""].__getitem__, codes.tolist()))  # A gap has the code −1.


def _block_rows(frame: pd.DataFrame) -> int:
    return max(CELLS_AT_ONCE // max(frame.shape[1], 1), dialect.SAMPLE_LINES)


def _records(frame: pd.DataFrame, lines: Iterable[int]) -> Iterator[Record]:
    def rows() -> Iterator[tuple[str, ...]]:
        for start in range(0, len(frame), step := _block_rows(frame)):
            columns = (_texts(column) for _, column in frame.iloc[start : start + step].items())
            yield from zip(*columns, strict=True)

    return (Record(line, list(row)) for line, row in zip(lines, rows(), strict=False))


def _named(
    frame: pd.DataFrame, lines: Iterable[int], unit: str, reading: Reading
) -> Iterator[table.TableRows]:
    if reading.header is False:
        raise ValueError("its columns always have names. Leave out --no-header")
    if frame.empty:
        raise ValueError("it has no rows of data")
    form = dialect.Dialect("", 1, [words.tidy(name) for name in frame], frame.shape[1], unit)
    return table.blocks(_records(frame, lines), _block_rows(frame), form, reading.decimal)


def parquet(stream: BinaryIO, reading: Reading) -> Iterator[table.TableRows]:
    require("pyarrow", "Parquet files")
    from pyarrow.parquet import read_metadata

    with _read_by("pyarrow", "Parquet"):
        size = read_metadata(stream)
    archive.refuse_if_oversized(size.num_rows * size.num_columns * _CELL_BYTES)
    with _read_by("pyarrow", "Parquet"):
        # With NumPy's own dtypes, one gap would round a column of long integers.
        frame = pd.read_parquet(stream, engine="pyarrow", dtype_backend="numpy_nullable")
    if named := [name for name in frame.index.names if name is not None and name not in frame]:
        frame = frame.reset_index(named)
    return _named(frame, itertools.count(1), "row", reading)


def _arff_rows(lines: list[str]) -> tuple[list[str], list[Record]]:
    """Return the lines of the header, and the rows below it."""
    starts = (n for n, line in enumerate(lines, 1) if line.lstrip().lower().startswith("@data"))
    if not (start := next(starts, 0)):
        raise ValueError("it is ARFF without a @data line")
    body = ["" if line.lstrip().startswith("%") else line for line in lines[start:]]
    first = next(filter(str.strip, body), "")
    if first.lstrip().startswith("{"):
        raise ValueError("it is sparse ARFF, which SciPy cannot read. Save it as LIBSVM text")
    rows = records.split([Lines(start + 1, body)], "," if "," in first else "\t", keeps_empty=True)
    return [line.lstrip() for line in lines[:start]], list(rows)


def arff(parts: Iterator[Lines], reading: Reading) -> Iterator[table.TableRows]:
    from scipy.io.arff import loadarff

    header, rows = _arff_rows([line for part in parts for line in part.lines])
    # SciPy takes every row to be quoted as the first is, and Weka quotes only where it must.
    csv.writer(body := io.StringIO(), quoting=csv.QUOTE_ALL).writerows(row.fields for row in rows)
    # SciPy holds categories as ASCII bytes, so other characters pass through it as escapes.
    text = _NOT_ASCII.sub(
        lambda found: f"\\U{ord(found[0]):08x}", "".join(header) + body.getvalue()
    )
    with _read_by("SciPy", "ARFF"):
        values, _ = loadarff(io.StringIO(text))
    for line, fields in rows:  # SciPy just cuts a row that is too long.
        if "".join(fields[(width := len(values.dtype)) :]).strip():
            raise ValueError(f"line {line} has {len(fields)} values for {width} attributes")

    def unescaped(word: bytes) -> str:
        return "" if word == b"?" else word.decode("raw_unicode_escape")

    frame = pd.DataFrame(
        {
            unescaped(name.strip('"').encode()): (
                list(map(unescaped, values[name]))
                if values[name].dtype.kind == "S"
                else values[name]
            )
            for name in values.dtype.names
        }
    )
    return _named(frame, [row.line for row in rows], "line", reading)


def is_workbook(bundle: zipfile.ZipFile) -> bool:
    return "xl/workbook.xml" in bundle.namelist()


def sheet_names(path: str) -> list[str]:
    """Return the names of a file's sheets, which are none if it is no ZIP archive."""
    if not zipfile.is_zipfile(path):
        return []
    with _read_by("openpyxl", "a workbook"), pd.ExcelFile(path, engine="openpyxl") as book:
        return list(book.book.sheetnames)


def _has_values(sheet: Any) -> bool:
    return any(value is not None for row in sheet.values for value in row)


def _chosen_sheet(book: Any, wanted: str | None) -> Any:
    names = [sheet.title for sheet in book.worksheets]
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # Some programs state a size of one cell.
    if wanted is not None:
        if (place := words.find_or_count(wanted, names, len(names))) is None:
            raise ValueError(f"--sheet {wanted}: no such sheet. It has {words.listed(names)}")
        return book.worksheets[place]
    with _read_by("openpyxl", "a workbook"):
        filled = [sheet for sheet in book.worksheets if _has_values(sheet)]
    if len(filled) > 1:
        titles = words.listed(sheet.title for sheet in filled)
        raise ValueError(f"it has the sheets {titles}. Choose one with --sheet")
    if not filled:
        raise ValueError("it has no rows of data")
    return filled[0]


def workbook(stream: BinaryIO, reading: Reading, expected: Expected) -> Iterator[table.TableRows]:
    require("openpyxl", "Workbooks")
    archive.refuse_if_oversized(sum(m.file_size for m in zipfile.ZipFile(stream).infolist()))
    with _read_by("openpyxl", "a workbook"):
        book = pd.ExcelFile(stream, engine="openpyxl")
    with book:
        sizes = {s.title: (s.max_row or 0) * (s.max_column or 0) for s in book.book.worksheets}
        sheet = _chosen_sheet(book.book, reading.sheet)
        # pandas fills the whole rectangle up to the farthest cell.
        archive.refuse_if_oversized(sizes[sheet.title] * _CELL_BYTES)
        with _read_by("openpyxl", "a workbook"):
            frame = pd.read_excel(book, sheet.title, header=None, dtype=object, na_filter=False)

    def rows(first: int, keeps_empty: bool) -> Iterator[Record]:
        found = _records(frame.iloc[first - 1 :], itertools.count(first))
        return (row for row in found if keeps_empty or "".join(row.fields).strip())

    sample = list(itertools.islice(rows(1, False), dialect.SAMPLE_LINES))
    form = dialect.of_sheet(sample, reading, expected)
    body = rows(form.first_line, expected.fills_gaps)
    return table.blocks(body, _block_rows(frame), form, reading.decimal)
