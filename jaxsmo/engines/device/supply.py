"""Puts a `Source`'s rows on the devices, as the values for the engine's steps and for its check."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxsmo._util.arrays import is_sparse, padded
from jaxsmo.engines.device.layout import is_worth_storing, tile_for, work_per_value
from jaxsmo.engines.device.resident import centred_rows
from jaxsmo.engines.device.sharding import ByRows
from jaxsmo.engines.device.sparse import Sparse
from jaxsmo.engines.device.values import (
    Computed,
    Dense,
    Stored,
    Uncentred,
    Values,
    stored_by_columns,
    stored_by_squares,
)
from jaxsmo.engines.source import Source
from jaxsmo.engines.tuning import Tuning
from jaxsmo.gram.segments import Segments
from jaxsmo.gram.sources import precomputed
from jaxsmo.kernels import Kernel

# In multiply-adds of a matrix product: one non-zero of a sparse row, which is a scattered read.
_NONZERO_WORK = 40


class Supply(NamedTuple):
    fast: Values
    exact: Values  # in float64, where the device has it


def can_supply(source: Source, budget: int) -> bool:
    """Whether a device can compute the kernel's values by itself, or hold them all in `budget`."""
    if source.kernel is precomputed:
        return source.backend.has_float64 and 8 * source.capacity**2 <= budget
    if not (source.is_local and source.is_tiled and source.has_tile_formula):
        return False
    return source.backend.has_float64 or source.first_dtype is np.float32


def _converted(table: Array, centre: Array, *, dtype: Any) -> Dense:
    return Dense.of(centred_rows(table, centre, dtype))


def _transposed(matrix: Array) -> Array:
    return matrix.T


def _dense(source: Source, dtype: type[np.floating], *, by_rows: bool, is_heavy: bool) -> Computed:
    """Return values in `dtype`. For heavy use, the rows are converted once and for all."""
    kernel = source.formula
    assert isinstance(kernel, Kernel)
    table, centre = source.uploaded(dtype, by_rows=by_rows)
    centre = padded(np.zeros(0) if centre is None else centre, table.shape[1])
    if not is_heavy:
        return Computed(kernel.astype(dtype), Uncentred(table, centre.astype(dtype)))
    return Computed(
        kernel.astype(dtype), source.backend.run(_converted, table, centre, dtype=dtype)
    )


def _sparse(source: Source, dtype: type[np.floating]) -> Sparse:
    assert isinstance(source.kernel, Kernel)
    segments = source.backend.run(Segments.astype, source.segments(dtype), dtype=dtype)
    return Sparse(source.kernel.astype(dtype), segments)


def _store(values: Any, *, tuning: Tuning, count: int) -> Stored:
    if isinstance(values, Sparse):
        width = tile_for(tuning, count, values.dtype, values.column_size).width
        return stored_by_columns(values.columns, count, width, values.dtype)
    return stored_by_squares(values, count, tuning.stored_tile)


def supply(source: Source, tuning: Tuning, lengths: list[int], budget: int, tol: float) -> Supply:
    """Return the values for problems over so many rows each. `budget` bounds the stored bytes."""
    backend, kernel = source.backend, source.formula
    if not isinstance(kernel, Kernel):
        matrix = Stored(backend.run(_transposed, source.uploaded(np.float64)[0]))
        return Supply(matrix, matrix)
    finest = np.float64 if backend.has_float64 else np.float32
    # A gap that float32 cannot hold would be reached afresh after each check.
    dtype = finest if tol < np.finfo(np.float32).eps else source.first_dtype
    fast: Values
    exact: Values
    if is_sparse(source.X):
        fast, exact = _sparse(source, dtype), _sparse(source, finest)
        work = _NONZERO_WORK * source.X.nnz / source.count
        # A sparse column is computed whole, however few of its rows a problem has.
        lengths = [source.count] * len(lengths)
    else:
        # With fewer problems than devices, some would have nothing to do.
        by_rows = len(lengths) < len(backend.devices)
        computed = [
            _dense(source, kind, by_rows=by_rows, is_heavy=is_heavy)
            for kind, is_heavy in ((dtype, True), (finest, False))
        ]
        if by_rows:
            return Supply(*map(ByRows, computed))
        (fast, exact), work = computed, work_per_value(kernel, source.X.shape[1])
    fits = np.dtype(dtype).itemsize * source.capacity**2 <= budget
    if fits and not source.is_linear and is_worth_storing(tuning, source.capacity, work, lengths):
        fast = backend.run(_store, fast, tuning=tuning, count=source.capacity)
    return Supply(fast, exact)
