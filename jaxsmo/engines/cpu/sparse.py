"""CSR rows as operands for a CPU's tile programs.

One side of a tile stays sparse. The other, a few hundred rows at most, is spread over just the
columns that it uses, so each non-zero of the first side costs one vector multiply-add.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsmo._util.arrays import (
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
from jaxsmo.core.loops import Window, Windowed, at, write, write_transposed
from jaxsmo.engines.tuning import CPU_COSTS, CPU_TILES
from jaxsmo.gram.sparse import Densified, entries_of
from jaxsmo.kernels import Kernel
from jaxsmo.runtime.backend import Backend
from jaxsmo.runtime.xla import as_one_routine

# One pass over the running sums takes in this many non-zeros of a row.
STRIDE = 8
# Rows are held dense only if one entry in so many is non-zero, which bounds their memory.
_EMPTIEST = 32
# A spread operand has room for at least this many features. Each larger size is another program.
_FEATURES = 4096
# A spread operand holds at most about this many values, however long the rows.
_SPREAD_VALUES = 1 << 24


class SparseOperand(NamedTuple):
    """r rows of a CSR matrix, as places in the whole matrix's arrays."""

    features: AnyArray  # (capacity,) the whole matrix's column numbers
    data: AnyArray  # (capacity,)
    starts: AnyArray  # (r,)
    lengths: AnyArray  # (r,)
    squares: AnyArray  # (r,)
    used: AnyArray  # () the rows that are not padding

    def dots(self, right: SpreadOperand) -> Array:
        """Return the (c, r) dot products."""
        return _dots_in_turn(self, right)


class SpreadOperand(NamedTuple):
    """c rows as dense columns, over only the features that they use."""

    slot: AnyArray  # (d,) each feature's row of `values`; row 0 holds zeros
    values: AnyArray  # (used features, c)
    squares: AnyArray  # (c,)

    def feature(self, number: Array) -> Array:
        """Return the (c,) rows' values of one feature."""
        return at(self.values, at(self.slot, number))


def row_dots(left: SparseOperand, feature: Callable[[Array], Array], row: Array) -> Array:
    """Return the dot products of one row with some others, given their values of each `feature`."""
    start, length = at(left.starts, row), at(left.lengths, row)

    def add_terms(turn: Array, sums: Array) -> Array:
        features, data = Window(start + turn * STRIDE, STRIDE)((left.features, left.data))
        for term in range(STRIDE):
            weight = jnp.where(turn * STRIDE + term < length, data[term], 0)
            sums += weight * feature(features[term])
        return sums

    turns = lax.div(length + STRIDE - 1, np.int32(STRIDE))
    zeros = jnp.zeros_like(jax.eval_shape(feature, np.int32(0)))
    sums: Array = lax.fori_loop(np.int32(0), turns, add_terms, zeros)
    return sums


@as_one_routine
def _dots_in_turn(left: SparseOperand, right: SpreadOperand) -> Array:
    def add_strip(cut: Window, out: Array) -> Array:
        strip = lax.map(
            partial(row_dots, left, right.feature), cut.first + np.arange(cut.width, dtype=np.int32)
        )
        return write_transposed(out, strip, 0, cut.first)

    zeros = jnp.zeros((right.values.shape[1], len(left.starts)), left.data.dtype)
    return Windowed(np.int32(0), left.used).loop(add_strip, zeros)


@as_one_routine
def weighted_sums(tile: tuple[Kernel, SparseOperand, SpreadOperand], weights: Array) -> Array:
    """Return a tile's (r,) product with (c,) weights. A row's values never leave the cache."""
    kernel, left, right = tile

    def add_row(number: Array, out: Array) -> Array:
        dots = row_dots(left, right.feature, number)
        values = kernel.from_dots(dots, at(left.squares, number), right.squares)
        return write(out, (values * weights).sum(), number)

    sums: Array = lax.fori_loop(np.int32(0), left.used, add_row, jnp.zeros_like(left.squares))
    return sums


def _cost(width: int, nonzeros: float) -> float:
    if width <= CPU_TILES.sparse_narrow:
        return CPU_COSTS.value + CPU_COSTS.narrow_nonzero * nonzeros
    return CPU_COSTS.sparse_value + CPU_COSTS.nonzero * nonzeros


def sparse_cost(X: Matrix) -> float:
    """Return the nanoseconds for a float32 value between two of these rows."""
    return float(_cost(X.shape[1], X.nnz / X.shape[0]))


def is_faster_sparse(width: int, nonzeros: float) -> bool:
    """Whether the values of a large problem come sooner from rows of so many non-zeros as CSR."""
    dense = CPU_COSTS.value + CPU_COSTS.column * width
    return width > CPU_TILES.narrow and _cost(width, nonzeros) < dense


def in_faster_form(X: Matrix) -> Matrix:
    """Return X, or a dense view of it if it is sparse but narrow or full enough for dense tiles.

    Narrow ones serve small problems and batches best. See `Source.compressed` for the others.
    """
    if not is_sparse(X) or not 0 < X.shape[0] * X.shape[1] <= _EMPTIEST * X.nnz:
        return X
    is_narrow = X.shape[1] <= CPU_TILES.sparse_narrow
    return X if not is_narrow and is_faster_sparse(X.shape[1], X.nnz / X.shape[0]) else Densified(X)


class SparseRows:
    """The rows of a CSR matrix in a working dtype, on a CPU."""

    def __init__(self, X: Matrix, dtype: type[np.floating], backend: Backend) -> None:
        self.dtype, self.backend = dtype, backend
        self.count, self.width = X.shape
        self._starts, self._lengths = X.indptr[:-1].astype(np.int64), np.diff(X.indptr)
        features, data = X.indices[: X.nnz], X.data[: X.nnz]
        capacity = bucket(X.nnz + STRIDE, 1 << 14, 4)
        self._features = aligned((capacity,), np.int32, zero=True)
        self._data = aligned((capacity,), dtype, zero=True)
        self._features[: X.nnz], self._data[: X.nnz] = features, data
        self._resident = backend.put((self._features, self._data))
        self._squares = row_squares(X)
        self.cost = sparse_cost(X) * np.dtype(dtype).itemsize / 4
        longest = np.sort(self._lengths)[::-1]
        self.is_narrow = self.width <= CPU_TILES.sparse_narrow
        tile = CPU_TILES.sparse * (2 if self.is_narrow else 1)
        while tile > 8 and tile * min(self.width, longest[:tile].sum()) > _SPREAD_VALUES:
            tile //= 2
        self._most_used = bucket(min(self.width, int(longest[:tile].sum())) + 1, 256)
        self.row_tiles, self.column_tiles = (512, 2048), (tile,)
        self.panel = 1

    def keep(self) -> Floats:
        """Return the squared norms; sparse rows are always held converted."""
        return self._squares

    def take(self, index: Indices, size: int) -> SparseOperand:
        lengths = padded(self._lengths[index], size, np.int32)
        starts = padded(self._starts[index], size, np.int32 if self._data.size < 2**31 else None)
        squares = padded(self._squares[index], size, self.dtype)
        return SparseOperand(*self._resident, starts, lengths, squares, np.int32(len(index)))

    def entries(self, index: Indices) -> tuple[Indices, Indices, Floats]:
        """Return each non-zero's place in `index`, its feature and its value."""
        owner, position = entries_of(self._starts[index], self._lengths[index])
        return owner, self._features[position], self._data[position]

    def take_columns(self, index: Indices, size: int) -> SpreadOperand:
        """Return some rows as the dense side of a tile."""
        owner, features, data = self.entries(index)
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
        owner, features, data = self.entries(index)
        values = aligned((bucket(self.width, 1024), size), self.dtype, zero=True)
        for output, own in enumerate(weights.T):
            values[: self.width, output] = np.bincount(features, data * own[owner], self.width)
        return SpreadOperand(
            np.arange(len(values), dtype=np.int32), values, np.zeros(size, self.dtype)
        )
