"""Sparse rows on an accelerator, cut into segments of one length so that no loop is needed.

The other side of a product is spread into dense columns on the device. Each non-zero then costs
one vector multiply-add, and a row's dot products are the sums over its segments.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmo._util.arrays import (
    AnyArray,
    Floats,
    Indices,
    Matrix,
    bucket,
    capacity,
    padded,
    row_squares,
)
from jaxsmo.runtime.backend import Backend

# Non-zeros in a segment. Longer ones waste more on short rows, and shorter ones more on the sums.
_LENGTH = 16
# The spread columns, and the segments' sums with them, hold at most about this many values.
_TILE_VALUES = 1 << 26


class Spread(NamedTuple):
    values: AnyArray  # (d, c) dense columns
    squares: AnyArray  # (c,)


class Segments(NamedTuple):
    """n rows of d columns in s segments. All three are padded."""

    features: AnyArray  # (s, _LENGTH)
    data: AnyArray  # (s, _LENGTH)
    owners: AnyArray  # (s,) ascending rows; n for padding
    squares: AnyArray  # (n,)
    no_columns: AnyArray  # (d, 0), whose shape tells a program the width

    @classmethod
    def of(cls, X: Matrix) -> Segments:
        """Cut a CSR matrix, on the host."""
        lengths, rows = np.diff(X.indptr), capacity(X.shape[0])
        counts = -(-lengths // _LENGTH)
        shifts = _LENGTH * (counts.cumsum() - counts) - X.indptr[:-1]
        places, size = np.arange(X.nnz) + np.repeat(shifts, lengths), capacity(int(counts.sum()))
        features, data = np.zeros((size, _LENGTH), np.int32), np.zeros((size, _LENGTH))
        features.ravel()[places], data.ravel()[places] = X.indices[: X.nnz], X.data[: X.nnz]
        owners = np.full(size, rows, np.int32)
        owners[: counts.sum()] = np.repeat(np.arange(len(counts)), counts)
        no_columns = np.zeros((capacity(X.shape[1]), 0), np.int32)
        return cls(features, data, owners, padded(row_squares(X), rows), no_columns)

    @property
    def column_size(self) -> int:
        """The most values that one spread column takes in a product."""
        return max(len(self.no_columns), len(self.owners), len(self.squares))

    def astype(self, dtype: Any) -> Segments:
        return self._replace(data=self.data.astype(dtype), squares=self.squares.astype(dtype))

    def spread(self, index: Array) -> Spread:
        """Return some rows as dense columns."""
        slots = jnp.full(len(self.squares) + 1, len(index), jnp.int32)
        slots = slots.at[index].set(jnp.arange(len(index), dtype=jnp.int32))
        values = jnp.zeros((len(self.no_columns), len(index)), self.data.dtype)
        values = values.at[self.features, slots[self.owners, None]].add(self.data, mode="drop")
        # A row that is named twice was written to only one of its columns.
        return Spread(values[:, slots[index]], self.squares[index])

    def combined(self, index: Array, weights: Array) -> Spread:
        """Return the p weighted sums of some rows as dense columns, for (c, p) weights."""
        by_row = jax.ops.segment_sum(weights, index, len(self.squares) + 1)
        terms = self.data[..., None] * by_row[self.owners, None]
        values = jnp.zeros((len(self.no_columns), weights.shape[1]), terms.dtype)
        values = values.at[self.features].add(terms)
        return Spread(values, jnp.zeros(weights.shape[1], values.dtype))

    def dots(self, columns: Spread) -> Array:
        """Return the (n, c) dot products of all the rows."""
        terms = columns.values.at[self.features].get(mode="promise_in_bounds")
        sums = (self.data[..., None] * terms).sum(1)
        return jax.ops.segment_sum(sums, self.owners, len(self.squares), indices_are_sorted=True)


class SegmentOperand(NamedTuple):
    """The rows `index` of a matrix, as the left side of a tile."""

    segments: Segments
    index: AnyArray  # (r,)

    @property
    def squares(self) -> AnyArray:
        return self.segments.squares[self.index]

    def dots(self, right: Spread) -> Array:
        """Return the (c, r) dot products."""
        return self.segments.dots(right)[self.index].T


class SegmentRows:
    """`count` rows in a working dtype, from `segments` on the device. See `SparseRows`."""

    panel = 1

    def __init__(
        self,
        segments: Segments,
        count: int,
        cost: float,
        dtype: type[np.floating],
        backend: Backend,
    ) -> None:
        self.count, self.cost, self.dtype, self.backend = count, cost, dtype, backend
        self.width, self._exact = len(segments.no_columns), segments
        self.segments = backend.run(Segments.astype, segments, dtype=dtype)
        # Every tile computes all the rows, so one tile takes them all.
        self.row_tiles = (len(segments.squares),)
        self.column_tiles = (min(bucket(_TILE_VALUES // segments.column_size, 8), 1024),)

    def keep(self) -> Floats:
        return np.asarray(self._exact.squares, float)[: self.count]

    def take(self, index: Indices, size: int) -> SegmentOperand:
        return SegmentOperand(self.segments, padded(index, size, np.int32))

    def take_columns(self, index: Indices, size: int) -> Spread:
        return self.backend.run(Segments.spread, self.segments, padded(index, size, np.int32))

    def combine(self, index: Indices, weights: Floats, size: int) -> Spread:
        length = bucket(len(index), 1024, 4)
        weights = np.pad(weights, [(0, length - len(index)), (0, size - weights.shape[1])])
        index = padded(index, length, np.int32)
        return self.backend.run(Segments.combined, self.segments, index, weights.astype(self.dtype))
