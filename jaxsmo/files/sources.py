"""Opens a data file, and tells its format from its content."""

import bz2
import gzip
import io
import itertools
import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from jaxsmo._util import archive
from jaxsmo._util.writing import FilePath
from jaxsmo.files import dialect, foreign, libsvm_text, records, stored, table
from jaxsmo.files.model import SIGNATURE_BYTES, format_of
from jaxsmo.files.reading import LONGEST_LINE, Expected, Lines, Reading

# Characters of text, or values of an array, in one piece: enough to keep the device busy.
PIECE = 1 << 22
_TABLES = ("delimited", "xlsx", "Parquet", "ARFF")
# The fields of `Reading` that only some formats take: the option, what it is for, and the formats.
_ONLY_FOR = {
    **{n: (n, "tables", _TABLES) for n in ("ignore", "keep", "categorical", "decimal")},
    "copied": ("keep", "tables", _TABLES),
    "label": ("label", "tables", (*_TABLES, "npz")),
    "delimiter": ("delimiter", "tables in text files", ("delimited",)),
    "sheet": ("sheet", "workbooks", ("xlsx",)),
}
_PARQUET_START = b"PAR1\x15"
_ARFF_START = re.compile(r"(?i)(\s*%.*\n)*+\s*@(relation|attribute)\s")
_ENCODINGS = (
    "Save it as UTF-8, or give its --encoding: usually utf-16 for Unicode text from Windows, "
    "cp1252 for its other Western text, or mac-roman"
)


def _check(part: Lines) -> Lines:
    for number, line in enumerate(part.lines, part.first):
        if len(line) >= LONGEST_LINE:
            raise ValueError(f"line {number} is past the limit of {LONGEST_LINE:,} characters")
        if "\0" in line:
            raise ValueError(f"line {number} holds a NUL. {_ENCODINGS}")
    return part


def _parts(text: io.TextIOWrapper) -> Iterator[Lines]:
    first = 1
    with text:
        while block := text.read(PIECE):
            block = block.removeprefix("\ufeff") if first == 1 else block
            lines = io.StringIO(block + text.readline(LONGEST_LINE)).readlines()
            yield _check(Lines(first, lines))
            first += len(lines)


def _delimited(
    parts: Iterator[Lines], reading: Reading, expected: Expected
) -> Iterator[table.TableRows]:
    """Parse a file, about as many lines at a time as its first part has."""
    form = dialect.find(head := next(parts), reading, expected)
    parts = itertools.chain([head], parts)
    # If the model fills gaps, a row of nothing but gaps needs its prediction like any other.
    rows = records.split(parts, form.delimiter, form.first_line, keeps_empty=expected.fills_gaps)
    yield from table.blocks(rows, len(head.lines), form, reading.decimal)


def _seekable(stream: BinaryIO) -> BinaryIO:
    return stream if stream.seekable() else io.BytesIO(stream.read())


def _identify(stream: io.BufferedReader, reading: Reading, expected: Expected) -> tuple[str, Any]:
    """Return "npz" and the archive, "libsvm" and the text's parts, or a table's kind and blocks."""
    start = stream.peek(SIGNATURE_BYTES)
    if format_of(start):
        raise ValueError("it is a model, and DATA comes before MODEL")
    if start.startswith(archive.ZIP_START):
        if stored.is_workbook(bundle := zipfile.ZipFile(whole := _seekable(stream))):
            return "xlsx", stored.workbook(whole, reading, expected)
        return "npz", bundle
    if start.startswith(_PARQUET_START):
        return "Parquet", stored.parquet(_seekable(stream), reading)
    foreign.refuse_binary(start)
    source: BinaryIO | gzip.GzipFile | bz2.BZ2File = stream
    if start.startswith(b"\x1f\x8b"):
        source = gzip.GzipFile(fileobj=stream)
    elif re.match(rb"BZh\d1AY&SY", start):
        source = bz2.BZ2File(stream)
    try:
        parts = _parts(io.TextIOWrapper(source, reading.encoding or "utf-8"))
    except LookupError:
        raise ValueError(f"--encoding {reading.encoding} is not a known encoding") from None
    head = next(parts, Lines(1, []))
    parts = itertools.chain([head], parts)
    if reading.delimiter is not None:
        return "delimited", _delimited(parts, reading, expected)
    if _ARFF_START.match(text := "".join(head.lines)):
        return "ARFF", stored.arff(parts, reading)
    foreign.refuse_text(text)
    # Lines with nothing but a label are rows of zeros, unless they could be the model's one column.
    if_bare = "index_base" in expected.layout and expected.width > 1
    if libsvm_text.is_libsvm(head.lines, if_bare=if_bare):
        return "libsvm", parts
    return "delimited", _delimited(parts, reading, expected)


@contextmanager
def opened(path: FilePath, reading: Reading, expected: Expected) -> Iterator[tuple[str, Any]]:
    """Yield what `_identify` finds, and put the file's name in front of every complaint."""
    with open(path, "rb") as stream:
        try:
            kind, content = _identify(stream, reading, expected)
            for name, (option, purpose, kinds) in _ONLY_FOR.items():
                if getattr(reading, name) is not None and kind not in kinds:
                    raise ValueError(f"--{option} is for {purpose}, and this is in {kind} format")
            yield kind, content
            return
        except UnicodeError:
            reason = f"it is not {reading.encoding or 'UTF-8'} text. {_ENCODINGS}"
        except ValueError as error:
            reason = str(error).rstrip(".")
        except archive.DAMAGE as error:
            reason = f"it is truncated or damaged ({error})"
    raise ValueError(f"{os.fspath(path)}: {reason}.")
