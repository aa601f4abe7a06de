"""LIBSVM's text rows: `label index:value index:value ...`."""

import io
import math
import re
from collections.abc import Iterator, Sequence

import numpy as np
from scipy import sparse
from sklearn.datasets import load_svmlight_file

from jaxsmo.arrays import Floats, Matrix
from jaxsmo.files.words import plain

LARGEST_INDEX = 2**31 - 2
# Two pairs in a row, or a line with one. A table's "12:30" is neither.
_ROW = re.compile(r"\s*([^\s:]+\s+)?(qid:\d+\s+)?\d+:([^\s:]*\s+\d+:|[^\s,;:]+\s*(#|$))")


def is_libsvm(lines: Sequence[str]) -> bool:
    """Tell whether most of the lines that could hold a pair are LIBSVM rows."""
    telling = [line for line in lines if not re.fullmatch(r"[-+.\w]*|#.*", line.strip())]
    return 2 * sum(bool(_ROW.match(line)) for line in telling) >= max(len(telling), 1)


def _is_finite(text: str) -> bool:
    try:
        return math.isfinite(float(text.encode()))
    except ValueError:
        return False


def _faults(line: str) -> Iterator[tuple[int, str]]:
    """Yield the column and the nature of what is wrong in a line."""
    previous = -1
    # As in the reader, only ASCII spaces part the fields.
    for place, match in enumerate(re.finditer(r"\S+", line.partition("#")[0], re.ASCII)):
        field, column = match[0], match.start() + 1
        index, colon, value = field.partition(":")
        if place == 0:
            if colon:
                yield column, "the label is missing; a row to predict may have 0 for one"
            if not _is_finite(field):
                yield column, f"the label {field[:40]!r} is not a finite number"
        elif place > 1 or index != "qid" or not colon:
            if not colon or not re.fullmatch(r"\+?[0-9]{1,30}", index):
                yield column, f"expected index:value, and found {field[:40]!r}"
            if not _is_finite(value):
                yield column, f"the value of index {index}, {value[:40]!r}, is not a finite number"
            if int(index) > LARGEST_INDEX:
                yield column, f"the index {index} is past the limit of {LARGEST_INDEX:,}"
            if int(index) <= previous:
                yield column, f"the index {index} follows {previous}, but indices must ascend"
            previous = int(index)


def parse(lines: Sequence[str], first_line: int) -> tuple[sparse.csr_array, Floats]:
    """Return the rows, with index i in column i, and their (n,) labels."""
    try:
        X, y = load_svmlight_file(io.BytesIO("".join(lines).encode()), zero_based=True)
        if not (np.isfinite(X.data).all() and np.isfinite(y).all()):
            raise ValueError("a value is not finite")
    except (ValueError, OverflowError):
        # scikit-learn does not say where.
        for number, line in enumerate(lines, first_line):
            for column, fault in _faults(line):
                raise ValueError(f"line {number}, column {column}: {fault}") from None
        raise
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
