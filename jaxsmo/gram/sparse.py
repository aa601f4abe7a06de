"""CSR rows as operands for the tile programs.

One side of a tile stays sparse. The other, a few hundred rows at most, is spread over just the
columns that it uses, so each non-zero of the first side costs one vector multiply-add.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsmo.arrays import (
    AnyArray,
    Floats,
    Indices,
    Matrix,
    aligned,
    bucket,
    is_sparse,
    padded,
    row_squares,
)
from jaxsmo.backend import Backend, as_one_kernel
from jaxsmo.gram.base import COLUMN_COST, VALUE_COST
from jaxsmo.loops import Span, Window, at, write_transposed

# Rows of similar length that advance together: more would waste work on the shorter ones.
_BAND = 256
# Non-zeros of each row consumed in one pass over the running sums.
_STRIDE = 8
# Nanoseconds for each value, and for each non-zero of its row.
_ROW_COST, _NONZERO_COST = 1.4, 0.05
# The most entries for each non-zero at which rows may be held dense: it bounds their memory.
_EMPTIEST = 32
# Rows that a CPU spreads at a time: their values then stay in its second-level cache.
_CPU_TILE = 128
# Features that a spread operand has room for, at least. Each larger size is another program.
_FEATURES = 4096
# A spread operand holds at most about this many values, however long the rows.
_SPREAD_VALUES = 1 << 24


class SparseOperand(NamedTuple):
    features: AnyArray  # (capacity,) the whole matrix's column numbers
    data: AnyArray  # (capacity,)
    starts: AnyArray  # (r,)
    lengths: AnyArray  # (r,)
    squares: AnyArray  # (r,) in the requested order
    used: AnyArray  # () the rows that are not padding
    # Rows that advance in bands come longest first, and each requested one stands at its (r,)
    # place. Without that they are taken one by one, in a loop that only a CPU runs well.
    place: AnyArray = None


class SpreadOperand(NamedTuple):
    slot: AnyArray  # (d,) each feature's row of `values`; row 0 holds zeros
    values: AnyArray  # (used features, c)
    squares: AnyArray  # (c,)


def _read(array: Array, index: Array) -> Array:
    if index.ndim == 0:
        return at(array, index)
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _dots(left: SparseOperand, right: SpreadOperand, rows: tuple[Array, Array]) -> Array:
    """Return the dot products of one row or of a band, given their starts and lengths."""
    starts, lengths = rows

    def add_terms(turn: Array, sums: Array) -> Array:
        first = starts + turn * _STRIDE
        if first.ndim:
            position = first + jnp.arange(_STRIDE, dtype=first.dtype)[:, None]
            features, data = _read(left.features, position), _read(left.data, position)
        else:
            features, data = Window(first, _STRIDE)((left.features, left.data))
        for term in range(_STRIDE):
            weight = jnp.where(turn * _STRIDE + term < lengths, data[term], 0)
            sums += weight[..., None] * _read(right.values, _read(right.slot, features[term]))
        return sums

    turns = lax.div(lengths.max() + _STRIDE - 1, np.int32(_STRIDE))
    zeros = jnp.zeros((*starts.shape, right.values.shape[1]), left.data.dtype)
    sums: Array = lax.fori_loop(np.int32(0), turns, add_terms, zeros)
    return sums


@as_one_kernel
def _dots_in_turn(left: SparseOperand, right: SpreadOperand) -> Array:
    def add_strip(cut: Window, out: Array) -> Array:
        strip = lax.map(partial(_dots, left, right), cut((left.starts, left.lengths)))
        return write_transposed(out, strip, 0, cut.first)

    zeros = jnp.zeros((right.values.shape[1], len(left.starts)), left.data.dtype)
    return Span(np.int32(0), left.used).loop(add_strip, zeros)


def sparse_dots(left: SparseOperand, right: SpreadOperand) -> Array:
    """Return the (c, r) dot products."""
    if left.place is None:
        return _dots_in_turn(left, right)
    shape = -1, min(_BAND, len(left.starts))
    bands = left.starts.reshape(shape), left.lengths.reshape(shape)
    dots = lax.map(partial(_dots, left, right), bands)
    return _read(dots.reshape(len(left.starts), -1), left.place).T


def _cost(X: Matrix) -> float:
    """Return the nanoseconds for a float32 value between two of these rows."""
    return float(_ROW_COST + _NONZERO_COST * X.nnz / X.shape[0])


class Densified:
    """A CSR matrix that is read as dense rows, a few at a time."""

    def __init__(self, X: Matrix) -> None:
        self.matrix, self.shape = X, X.shape

    def __getitem__(self, index: Indices | slice | tuple[Indices | slice, slice]) -> Floats:
        return np.asarray(self.matrix[index].toarray())


def in_faster_form(X: Matrix) -> Matrix:
    """Return X, or a dense view of it if it is sparse but full enough for dense tiles to win."""
    if not is_sparse(X) or not 0 < X.shape[0] * X.shape[1] <= _EMPTIEST * X.nnz:
        return X
    return Densified(X) if VALUE_COST + COLUMN_COST * X.shape[1] < _cost(X) else X


class SparseRows:
    """The rows of a CSR matrix in a working dtype.

    With a sorted `vocabulary`, columns are renumbered by it and all others share one last number.
    The spread side must then use no others.
    """

    def __init__(
        self, X: Matrix, vocabulary: Indices | None, dtype: type[np.floating], backend: Backend
    ) -> None:
        self.dtype, self.backend = dtype, backend
        self.count, self.width = X.shape
        self._starts, self._lengths = X.indptr[:-1].astype(np.int64), np.diff(X.indptr)
        features, data = X.indices[: X.nnz], X.data[: X.nnz]
        if vocabulary is not None:
            place = np.searchsorted(vocabulary, features)
            is_known = np.append(vocabulary, -1)[place] == features
            features, self.width = np.where(is_known, place, len(vocabulary)), len(vocabulary) + 1
        capacity = bucket(X.nnz + _STRIDE, 1 << 14, 4)
        self._features = aligned((capacity,), np.int32, zero=True)
        self._data = aligned((capacity,), dtype, zero=True)
        self._features[: X.nnz], self._data[: X.nnz] = features, data
        self._resident = backend.put((self._features, self._data))
        self._squares = row_squares(X)
        self.cost = _cost(X) * np.dtype(dtype).itemsize / 4
        longest, tile = np.sort(self._lengths)[::-1], _CPU_TILE if backend.is_cpu else 256
        while tile > 8 and tile * min(self.width, longest[:tile].sum()) > _SPREAD_VALUES:
            tile //= 2
        self._most_used = bucket(min(self.width, int(longest[:tile].sum())) + 1, 256)
        self.row_tiles, self.column_tiles = (512, 2048) if backend.is_cpu else (1024, 4096), (tile,)
        self.panel = 1

    def keep(self) -> Floats:
        """Return the squared norms; sparse rows are always held converted."""
        return self._squares

    def take(self, index: Indices, size: int) -> SparseOperand:
        lengths = padded(self._lengths[index], size, np.int32)
        starts = padded(self._starts[index], size, np.int32 if self._data.size < 2**31 else None)
        squares = padded(self._squares[index], size, self.dtype)
        used = np.int32(len(index))
        if self.backend.is_cpu:
            return SparseOperand(*self._resident, starts, lengths, squares, used)
        order = np.argsort(-lengths)
        place = np.argsort(order).astype(np.int32)
        return SparseOperand(*self._resident, starts[order], lengths[order], squares, used, place)

    def _entries(self, index: Indices) -> tuple[Indices, Indices, Floats]:
        """Return each non-zero's place in `index`, its feature and its value."""
        lengths = self._lengths[index]
        owner = np.repeat(np.arange(len(index)), lengths)
        position = (
            np.arange(len(owner)) + (self._starts[index] - (lengths.cumsum() - lengths))[owner]
        )
        return owner, self._features[position], self._data[position]

    def take_columns(self, index: Indices, size: int) -> SpreadOperand:
        """Spread some rows."""
        owner, features, data = self._entries(index)
        slot = aligned((bucket(self.width, 1024, 4),), np.int32, zero=True)
        slot[features] = order = np.arange(len(features))
        used = features[slot[features] == order]  # each once, without a sort
        slot[used] = np.arange(1, len(used) + 1)
        height = min(bucket(len(used) + 1, _FEATURES, 4), self._most_used)
        values = aligned((height, size), self.dtype)
        values[: len(used) + 1] = 0
        values[slot[features], owner] = data
        return SpreadOperand(slot, values, padded(self._squares[index], size, self.dtype))

    def combine(self, index: Indices, weights: Floats, size: int) -> SpreadOperand:
        """Return the p weighted sums of some rows, for (c, p) weights, as a column operand."""
        owner, features, data = self._entries(index)
        values = aligned((bucket(self.width, 1024), size), self.dtype, zero=True)
        for lane, lane_weights in enumerate(weights.T):
            values[: self.width, lane] = np.bincount(
                features, data * lane_weights[owner], self.width
            )
        return SpreadOperand(
            np.arange(len(values), dtype=np.int32), values, np.zeros(size, self.dtype)
        )
