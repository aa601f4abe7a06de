"""Data files of any format, read whole for training or in pieces for a model."""

import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from jaxsmo._util.arrays import is_sparse
from jaxsmo._util.writing import FilePath
from jaxsmo.files import doubts, gaps, libsvm_text, matching, npz, roles, sources, steps, words
from jaxsmo.files.reading import Expected, Layout, Lines, Piece, Reading, Rows
from jaxsmo.files.table import TableRows


def _warn(messages: Iterator[str]) -> None:
    for message in messages:
        warnings.warn(message, stacklevel=3)


def joined(pieces: list[Piece]) -> Piece:
    """Put a file's pieces together."""
    rows, labels = zip(*pieces, strict=True)
    if is_sparse(rows[0]):
        width = max(X.shape[1] for X in rows)
        X = sparse.vstack([steps.resized(X, width) for X in rows], format="csr")
    elif isinstance(rows[0], pd.DataFrame):
        X = pd.concat(rows, ignore_index=True)
    else:
        X = np.concatenate(rows)
    if any(y is None for y in labels):
        return Piece(X, None)
    if len({y.dtype == object for y in labels}) > 1:  # Codes came up in only some of the pieces.
        labels = tuple(map(words.as_texts, labels))
    return Piece(X, np.concatenate(labels))


def _kernel_matrix(X: Any, y: Any, *, is_numbered: bool) -> tuple[Piece, Layout]:
    """Return the kernel values between the rows, whose own columns index 0 may give."""
    count, width = X.shape[0], X.shape[1] - 1
    numbers = X[:, [0]].toarray()[:, 0] if is_numbered else np.arange(1.0, count + 1)
    if (
        (numbers % 1).any()
        or numbers.min() < 1
        or numbers.max() > width
        or (not is_numbered and width != count)
    ):
        raise ValueError(
            f"it has {count:,} rows of {width:,} values. A precomputed kernel must be square, or "
            "each row must start with its own column's number: 0:1, 0:2, and so on"
        )
    columns = numbers.astype(np.intp)
    layout = {"index_base": 1, "kernel_columns": (columns - 1, width)}
    return Piece(X[:, columns].toarray(), y), layout


def _libsvm_for_training(parts: Iterator[Lines], reading: Reading) -> tuple[Piece, Layout]:
    X, y = joined([Piece(*libsvm_text.parse(part.lines, part.first)) for part in parts])
    base = int(X.indices.min(initial=1))
    assert y is not None
    if reading.labels_are == "classes" and np.abs(y).max(initial=0) >= 2**53:
        raise ValueError("LIBSVM text cannot keep labels of 2^53 or more apart. Use a table")
    if reading.is_kernel_matrix:
        return _kernel_matrix(X, y, is_numbered=not base)
    if reading.index_base is not None:
        if reading.index_base > base:
            raise ValueError("it uses the index 0, against --index-base 1")
        base = reading.index_base
    X = libsvm_text.from_base(X, base)
    X.eliminate_zeros()
    return Piece(steps.compact(X), y), {"index_base": base}


def _arrays_for_training(bundle: zipfile.ZipFile, reading: Reading) -> tuple[Piece, Layout, int]:
    rows, found = npz.read(bundle, reading, is_training=True)
    found.check_for_training(reading)
    return gaps.labelled(rows), {}, len(rows.X)


def _table_for_training(
    content: Iterator[TableRows], reading: Reading
) -> tuple[Piece, Layout, int]:
    """Return the rows that have a label, the layout, and the count of all rows."""
    plan, pieces, count = None, [], 0
    for block in content:
        plan = plan or roles.for_training(block, reading)
        pieces.append(gaps.labelled(plan.read(block, reading)))
        count += len(block.lines)
    assert plan is not None and plan.layout is not None
    _warn(doubts.of_last_row(block))
    plan.gaps.check_for_training(reading)
    return plan.without_empty_columns(joined(pieces)), plan.layout, count


def read_whole(path: FilePath, reading: Reading) -> tuple[Piece, Layout]:
    """Read a training file, and return with it what a model should keep of its layout."""
    with sources.opened(path, reading, Expected()) as (kind, content):
        if kind == "libsvm":
            return _libsvm_for_training(content, reading)
        read = _arrays_for_training if kind == "npz" else _table_for_training
        whole, layout, count = read(content, reading)
        whole = gaps.usable(whole, count, reading)
    if reading.missing is not None:
        layout["dropped_rows"] = count - len(whole.X)
    _warn(doubts.of_training_table(whole))
    return whole, layout


def _libsvm_for_model(part: Lines, reading: Reading, expected: Expected) -> Piece:
    X, y = libsvm_text.parse(part.lines, part.first)
    stored = expected.layout.get("index_base")
    base = stored if reading.index_base is None else reading.index_base
    if expected.categories:
        raise ValueError("it is LIBSVM text, and the model needs a table with text columns")
    if reading.is_kernel_matrix:
        return Piece(X[:, 1:], y)  # index 0 holds the row's number
    if base == 0 or X.indices.min(initial=1):
        return Piece(libsvm_text.from_base(X, 1 if base is None else base), y)
    if base is None:
        raise ValueError("it uses the index 0. If that is the first column, give --index-base 0")
    warnings.warn(
        "the index 0 counts as a column that training did not see. If it is the first column, "
        "give --index-base 0",
        stacklevel=2,
    )
    known = steps.resized(X[:, 1:], max(X.shape[1] - 1, expected.width))
    return Piece(sparse.hstack([known, X[:, [0]]], format="csr"), y)


def read_rows(path: FilePath, reading: Reading, model: Any) -> Iterator[Rows]:
    """Yield all of a file's rows as `model` takes them, but that sparse ones may have any width."""
    expected = roles.expectations(model)
    width = expected.width
    with sources.opened(path, reading, expected) as (kind, content):
        if kind == "npz":
            rows, found = npz.read(content, reading, is_training=False)
            if rows.X.shape[1] != width:
                raise ValueError(f"it has {rows.X.shape[1]} columns, and the model takes {width}")
            found.check_for_model(expected.fills_gaps)
            yield from rows.in_steps(max(sources.PIECE // width, 1))
        elif kind == "libsvm":
            pieces = (_libsvm_for_model(part, reading, expected) for part in content)
            yield from (Rows(*piece) for piece in pieces if piece.X.shape[0])
        else:
            plan = None
            for block in content:
                plan = plan or matching.for_model(block, reading, expected)
                rows = plan.read(block, reading)
                plan.gaps.check_for_model(expected.fills_gaps)
                _warn(doubts.of_empty_rows(block, rows))
                yield rows
            _warn(doubts.of_last_row(block))


def read_pieces(path: FilePath, reading: Reading, model: Any) -> Iterator[Piece]:
    """Like `read_rows`, but where only some rows have a label, the others are left out."""
    for rows in read_rows(path, reading, model):
        if rows.has_label is not None and not rows.has_label.any():
            yield Piece(rows.X, None)
            continue
        if (piece := gaps.labelled(rows)).X is not rows.X:
            warnings.warn("the rows that have no label are left out", stacklevel=2)
        yield piece
