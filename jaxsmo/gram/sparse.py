"""CSR rows as operands for the tile programs.

One side of a tile stays sparse. The other, a few hundred rows at most, is spread over just the
columns that it uses, so each non-zero of the first side costs one vector multiply-add.
"""

import itertools
import threading
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsmo.arrays import AnyArray, Floats, Indices, Matrix, aligned, bucket, is_sparse, padded
from jaxsmo.backend import Backend
from jaxsmo.gram.base import COLUMN_COST, VALUE_COST

# Rows of similar length that advance together: more would waste work on the shorter ones.
_BAND = 256
# Non-zeros of each row consumed in one pass over the band's running sums.
_STRIDE = 16
# Nanoseconds for each value, and for each non-zero of its row.
_ROW_COST, _NONZERO_COST = 1.4, 0.05
# The most entries for each non-zero at which rows may be held dense: it bounds their memory.
_EMPTIEST = 32
# A spread operand holds at most about this many values, however long the rows.
_SPREAD_VALUES = 1 << 24


class SparseOperand(NamedTuple):
    features: AnyArray  # (capacity,) the whole matrix's column numbers
    data: AnyArray  # (capacity,)
    starts: AnyArray  # (r,) longest row first
    lengths: AnyArray  # (r,)
    place: AnyArray  # (r,) where each requested row stands in that order
    squares: AnyArray  # (r,) in the requested order


class SpreadOperand(NamedTuple):
    slot: AnyArray  # (d,) each feature's row of `values`; row 0 holds zeros
    values: AnyArray  # (used features, c)
    squares: AnyArray  # (c,)


def sparse_dots(left: SparseOperand, right: SpreadOperand) -> Array:
    """Return the (r, c) dot products."""
    count, width = left.starts.size, right.values.shape[1]
    band = min(_BAND, count)

    def read(array: Array, index: Array) -> Array:
        return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def fill_band(number: Array, out: Array) -> Array:
        starts = lax.dynamic_slice_in_dim(left.starts, number * band, band)
        lengths = lax.dynamic_slice_in_dim(left.lengths, number * band, band)

        def look_up(turn: Array) -> tuple[Array, Array]:
            offset = (turn * _STRIDE + jnp.arange(_STRIDE)).astype(starts.dtype)[:, None]
            is_real = offset < lengths
            position = jnp.where(is_real, starts + offset, 0)
            slots = read(right.slot, read(left.features, position))
            return slots, jnp.where(is_real, read(left.data, position), 0)

        # The terms are carried from the turn before, or XLA would look them up for every value.
        def add_terms(turn: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            sums, slots, data = state
            for term in range(_STRIDE):
                sums += data[term, :, None] * read(right.values, slots[term])
            return sums, *look_up(turn + 1)

        turns = (lengths[0] + _STRIDE - 1) // _STRIDE
        start = (jnp.zeros((band, width), out.dtype), *look_up(jnp.zeros((), starts.dtype)))
        sums = lax.fori_loop(0, turns, add_terms, start)[0]
        return lax.dynamic_update_slice_in_dim(out, sums, number * band, 0)

    out = lax.fori_loop(0, count // band, fill_band, jnp.zeros((count, width), left.data.dtype))
    return read(out, left.place)


def _cost(X: Matrix) -> float:
    """Return the nanoseconds for a float32 value between two of these rows."""
    return float(_ROW_COST + _NONZERO_COST * X.nnz / X.shape[0])


class Densified:
    """A CSR matrix that is read as dense rows, a few at a time."""

    def __init__(self, X: Matrix) -> None:
        self.matrix, self.shape = X, X.shape

    def __getitem__(self, index: Indices | slice) -> Floats:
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
        capacity = bucket(X.nnz, 1 << 14, 4)
        self._features = aligned((capacity,), np.int32, zero=True)
        self._data = aligned((capacity,), dtype, zero=True)
        self._features[: X.nnz], self._data[: X.nnz] = features, data
        self._resident = backend.put((self._features, self._data))
        owner = np.repeat(np.arange(self.count), self._lengths)
        self._squares = np.bincount(owner, data * data, self.count)
        self.cost = _cost(X) * np.dtype(dtype).itemsize / 4
        longest, tile = np.sort(self._lengths)[::-1], 256
        while tile > 8 and tile * min(self.width, longest[:tile].sum()) > _SPREAD_VALUES:
            tile //= 2
        self._most_used = bucket(min(self.width, int(longest[:tile].sum())) + 1, 256)
        self.row_tiles, self.column_tiles = (1024, 4096), (tile,)
        # A thread's spread operands take turns in two buffers: fresh pages cost more than a tile.
        self.panel, self._scratch = 1, threading.local()

    def keep(self) -> Floats:
        """Return the squared norms; sparse rows are always held converted."""
        return self._squares

    def take(self, index: Indices, size: int) -> SparseOperand:
        lengths = padded(self._lengths[index], size, np.int32)
        order = np.argsort(-lengths)
        place = np.empty(size, np.int32)
        place[order] = np.arange(size)
        starts = padded(self._starts[index], size, np.int32 if self._data.size < 2**31 else None)
        squares = padded(self._squares[index], size, self.dtype)
        return SparseOperand(*self._resident, starts[order], lengths[order], place, squares)

    def _entries(self, index: Indices) -> tuple[Indices, Indices, Floats]:
        """Return each non-zero's place in `index`, its feature and its value."""
        lengths = self._lengths[index]
        owner = np.repeat(np.arange(len(index)), lengths)
        position = (
            np.arange(len(owner)) + (self._starts[index] - (lengths.cumsum() - lengths))[owner]
        )
        return owner, self._features[position], self._data[position]

    def take_columns(self, index: Indices, size: int) -> SpreadOperand:
        """Spread some rows. The result is good until this thread's next call but one."""
        owner, features, data = self._entries(index)
        slot = aligned((bucket(self.width, 1024, 4),), np.int32, zero=True)
        slot[features] = order = np.arange(len(features))
        used = features[slot[features] == order]  # each once, without a sort
        slot[used] = np.arange(1, len(used) + 1)
        if not hasattr(self._scratch, "buffers"):
            shape = (self._most_used * max(self.column_tiles),)
            self._scratch.buffers = itertools.cycle([aligned(shape, self.dtype) for _ in range(2)])
        values = next(self._scratch.buffers)[: self._most_used * size].reshape(-1, size)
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
