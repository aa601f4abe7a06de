"""LIBSVM's text rows: `label index:value index:value ...`."""

import io
import itertools
import math
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NoReturn

import numpy as np
from scipy import sparse
from sklearn.datasets import load_svmlight_file

from jaxsmo._util.arrays import Floats, Matrix
from jaxsmo.files.cells import is_number_like
from jaxsmo.files.words import listed, plain

LARGEST_INDEX = 2**31 - 2
# Lines that decide whether a file is LIBSVM text, and characters of each.
_SAMPLE_LINES, _SAMPLE_CHARACTERS = 200, 2000
# A label alone, or a comment.
_BARE = re.compile(r"[-+.\w]*\s*(#.*)?")
# Two pairs in a row, or a line with one. A table's "12:30:05" is neither.
_ROW = re.compile(r"([^\s:;|,]+(,\d+)*\s+)?(qid:\d+\s+)?\d+:([^\s:]*\s+\d+:|[^\s,;:]+$)")
_PAIR = re.compile(r"([-+.\w]+:+|\d+=)[-+]?[.\d][^:]*")
_TIME_OF_DAY = re.compile(r"[012]?\d:[0-5]\d")
_FORM = "LIBSVM text has rows such as '1 2:0.5 7:1'. If this is a table, give --delimiter"
# As in svm-train, only ASCII spaces part the fields, and they may follow a colon.
_FIELD = re.compile(r"[^\s:]*:\s*[^\s:]+(?!\S)|\S+", re.ASCII)


def _is_row(line: str, *, may_have_commas: bool) -> bool:
    """Tell whether a line is mostly pairs, however they are spaced, quoted or set apart."""
    text = re.sub(r" ?: ?", ":", " ".join(line[:_SAMPLE_CHARACTERS].partition("#")[0].split()))
    fields = re.findall(r"""[^\s,;|"']+""", text)[1:]
    pairs = sum(bool(_PAIR.fullmatch(f)) and not _TIME_OF_DAY.fullmatch(f) for f in fields)
    if _ROW.match(text):
        return True
    if re.search("[,;|]", text):
        return may_have_commas and 2 * pairs > len(fields)
    return 2 * pairs >= max(len(fields), 1)


def is_libsvm(lines: Sequence[str], *, if_bare: bool) -> bool:
    """Tell whether most of the lines that could hold a pair are shaped like LIBSVM's rows.

    The answer is `if_bare` if they all hold just a label.
    """
    sample = (line for line in lines if not _BARE.fullmatch(line.strip()))
    if not (telling := list(itertools.islice(sample, _SAMPLE_LINES))):
        return if_bare and any(line.partition("#")[0].strip() for line in lines)
    # Below a header, commas are a table's, whose cells may be ratios such as 3:1.
    rows = sum(_is_row(line, may_have_commas=":" in telling[0]) for line in telling)
    return 2 * rows >= len(telling)


def _number(text: str) -> float:
    """Read a number as C does, which takes hexadecimal and no underscores. Anything else is NaN."""
    with suppress(ValueError, OverflowError):
        if "_" not in text:
            return float.fromhex(text) if "0x" in text.lower() else float(text.encode())
    return math.nan


def _regular(line: str, number: int, remarks: list[tuple[int, str]]) -> str:
    """Respell a line that svm-train reads, or say where it is wrong.

    Words after the last pair, which svm-train skips, go to `remarks` with the line's `number`.
    """

    def fail(fault: str) -> NoReturn:
        raise ValueError(f"line {number}, column {match.start() + 1}: {fault}")

    text, fields, previous = line.partition("#")[0], [], -1
    for place, match in enumerate(_FIELD.finditer(text)):
        field = match[0]
        index, colon, value = (part.strip(" \t") for part in field.partition(":"))
        if place == 0:
            if colon and index.isdecimal():
                fail("the label is missing; a row to predict may have 0 for one")
            if not math.isfinite(_number(field)):
                fail(f"the label {field[:40]!r} is not a finite number. {_FORM}")
            fields.append(repr(_number(field)))
        elif place > 1 or index != "qid" or not colon:
            rest = text[match.start() :].strip()
            # A number there may be a value that lost its index, or a pair that was cut short.
            if ":" not in rest and "=" not in rest and not is_number_like(field):
                remarks.append((number, rest))
                break
            if not colon or not re.fullmatch(r"\+?[0-9]{1,30}", index):
                fail(f"expected index:value, and found {field[:40]!r}. {_FORM}")
            if not math.isfinite(_number(value)):
                fail(f"the value of index {index}, {value[:40]!r}, is not a finite number")
            if int(index) > LARGEST_INDEX:
                fail(f"the index {index} is past the limit of {LARGEST_INDEX:,}")
            if int(index) <= previous:
                fail(f"the index {index} follows {previous}, but indices must ascend")
            fields.append(f"{int(index)}:{_number(value)!r}")
            previous = int(index)
    return " ".join(fields) + "\n"


def _load(text: str) -> tuple[sparse.csr_matrix, Floats]:
    X, y = load_svmlight_file(io.BytesIO(text.encode()), zero_based=True)
    # scikit-learn skips underscores in numbers, as Python does.
    has_underscore = "_" in text and re.search(r"^[^#\n]*_", text, re.MULTILINE)
    if has_underscore or not (np.isfinite(X.data).all() and np.isfinite(y).all()):
        raise ValueError("a value is not a finite number")
    return X, y


def parse(lines: Sequence[str], first_line: int) -> tuple[sparse.csr_array, Floats]:
    """Return the rows, with index i in column i, and their (n,) labels."""
    try:
        X, y = _load("".join(lines))
    except ValueError, OverflowError:
        # scikit-learn is fast, but stricter than svm-train, and does not say where a fault is.
        remarks: list[tuple[int, str]] = []
        X, y = _load(
            "".join(_regular(line, n, remarks) for n, line in enumerate(lines, first_line))
        )
        for number, remark in remarks[:1]:
            example = f"as is {listed([remark])} on line {number}"
            warnings.warn(f"words after a row's last pair are skipped, {example}", stacklevel=2)
    indices, pointers = X.indices.astype(np.int32), X.indptr.astype(np.int32)
    return sparse.csr_array((X.data, indices, pointers), shape=X.shape), y


def from_base(X: sparse.csr_array, base: int) -> sparse.csr_array:
    """Renumber rows from `parse` so that index `base` is column 0. No index may be below it."""
    shape = X.shape[0], max(X.shape[1] - base, 1)
    return sparse.csr_array((X.data, X.indices - base, X.indptr), shape=shape)


def pairs(X: Matrix, base: int) -> Iterator[str]:
    """Yield each row's `index:value` pairs, at full precision."""
    X = sparse.csr_array(X)
    for start, end in zip(X.indptr[:-1], X.indptr[1:], strict=True):
        entries = zip(X.indices[start:end].tolist(), X.data[start:end].tolist(), strict=True)
        yield " ".join(f"{index + base}:{plain(value)}" for index, value in entries)
