"""The kernel values of a CPU's blocks, in one square store whose shape never changes.

The blocks of a call lie along its diagonal. The store is filled beforehand, or else the inner loop
fills it through a *reader*. Most of a block's variables never move, and a reader is asked only for
the rows of those that do.
"""

import functools
from abc import abstractmethod
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsmo._util.arrays import AnyArray, Floats, Indices, padded
from jaxsmo.core.loops import WINDOW, Window, Windowed, at, write, write_transposed
from jaxsmo.engines.cpu.codes import dense_values, some_rows
from jaxsmo.engines.cpu.sparse import SparseOperand, row_dots
from jaxsmo.engines.tuning import CPU_TILES
from jaxsmo.gram.base import Gram
from jaxsmo.kernels import Kernel
from jaxsmo.runtime.xla import as_one_routine

# One call takes this many variables. The store's rows are a little longer, because rows of a power
# of two would compete for the same sets of the processor's cache.
SIDE = 2048
SHAPE = (SIDE, SIDE + 16)
TILE = CPU_TILES.block
_MOST_TILES = (SIDE // TILE) ** 2


class ComputedRows(NamedTuple):
    """A reader that computes values from (SIDE, d) narrow rows."""

    kernel: Kernel
    rows: AnyArray
    squares: AnyArray = None  # (SIDE,)
    columns: AnyArray = None  # (SIDE / WINDOW, d, WINDOW)

    def prepared(self, span: Windowed) -> ComputedRows:
        """Add the forms in which the span's rows are read."""

        def turn(cut: Window, columns: Array) -> AnyArray:
            rows = some_rows(self.rows, cut.first, WINDOW)
            return lax.dynamic_update_index_in_dim(columns, rows.T, cut.number, 0)

        dtype, width = self.rows.dtype, self.rows.shape[1]
        columns = span.loop(turn, jnp.zeros((SIDE // WINDOW, width, WINDOW), dtype))
        squares = span.fill(
            jnp.zeros(SIDE, dtype), lambda cut, _: (at(columns, cut.number) ** 2).sum(0)
        )
        return self._replace(squares=squares, columns=columns)

    def diagonal(self, cut: Window) -> AnyArray:
        return self.kernel.from_dots(*[cut(self.squares)] * 3)

    def values(self, i: Array, cut: Window) -> Array:
        dots = (at(self.columns, cut.number) * at(self.rows, i)[:, None]).sum(0)
        return self.kernel.from_dots(dots, cut(self.squares), at(self.squares, i))


class SpreadRows(NamedTuple):
    """A reader that computes values from SIDE narrow, sparse rows."""

    kernel: Kernel
    rows: SparseOperand
    columns: AnyArray  # (room, WINDOW) each window's values of each feature, window by window
    width: AnyArray  # () the number of features

    def prepared(self, span: Windowed) -> SpreadRows:
        return self

    def diagonal(self, cut: Window) -> AnyArray:
        return self.kernel.from_dots(*[cut(self.rows.squares)] * 3)

    def values(self, i: Array, cut: Window) -> Array:
        first, squares = cut.number * self.width, self.rows.squares
        dots = row_dots(self.rows, lambda feature: at(self.columns, first + feature), i)
        return self.kernel.from_dots(dots, cut(squares), at(squares, i))


class CachedRows(NamedTuple):
    """A reader of a cache, in which value j of column i is at `starts[i] + places[j]`."""

    cache: AnyArray
    starts: AnyArray  # (SIDE,)
    places: AnyArray  # (SIDE,)

    def prepared(self, span: Windowed) -> CachedRows:
        return self

    def _read(self, index: Array) -> Array:
        flat: Array = self.cache.ravel()
        return flat.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def diagonal(self, cut: Window) -> Array:
        return self._read(cut(self.starts) + cut(self.places))

    def values(self, i: Array, cut: Window) -> Array:
        return self._read(at(self.starts, i) + cut(self.places))


Reader = ComputedRows | SpreadRows | CachedRows


class Square(NamedTuple):
    """A `SHAPE` store. If it `is_complete`, its row i holds column i of the kernel.

    A complete one may keep a `reader`, so that a fit needs only one program.
    """

    store: AnyArray
    reader: Reader | None = None
    is_complete: bool = True


class SquareGram(Gram):
    """A matrix with a way of its own to provide a `Square`."""

    @abstractmethod
    def square(self, samples: Indices, is_complete: bool) -> Square:
        """See `square_of`."""


def square_of(gram: Gram, samples: Indices, is_complete: bool) -> Square:
    """Return the blocks of (count, q) rows.

    Unless the caller needs a store that `is_complete`, values may be left to a reader.
    """
    if isinstance(gram, SquareGram):
        return gram.square(samples, is_complete)
    return filled_on_host(gram, samples)


def filled_on_host(gram: Gram, samples: Indices) -> Square:
    store = gram.backend.spare(SHAPE, gram.dtype, for_host=True)
    return Square(fill_diagonal(gram, samples, store))


def fill_diagonal(gram: Gram, samples: Indices, store: Floats) -> Floats:
    """Write the blocks of (count, q) rows along the diagonal of a store on the host."""
    for number, rows in enumerate(samples):
        part = slice(number * len(rows), (number + 1) * len(rows))
        gram.fill_block(rows, store[part, part])
    return store


@functools.cache
def diagonal_tiles(count: int, size: int) -> tuple[Indices, np.int32]:
    """Return the corners of the upper tiles that cover the blocks, padded, and their number."""
    is_needed = np.zeros((SIDE // TILE,) * 2, bool)
    for first in range(0, count * size, size):
        part = slice(first // TILE, -(-(first + size) // TILE))
        is_needed[part, part] = True
    corners = TILE * np.argwhere(np.triu(is_needed))
    return padded(corners, _MOST_TILES, np.int32), np.int32(len(corners))


@as_one_routine
def _write_tile(store: Array, values: Array, top: Array, left: Array) -> Array:
    return write_transposed(write(store, values, top, left), values, left, top, top != left)


def fill_tiles(spare: Array, kernel: Kernel, rows: AnyArray, corners: Array, count: Array) -> Array:
    """Write the first `count` tiles, and their mirror images, of a (SIDE, d) operand's values."""

    def fill(number: Array, store: Array) -> Array:
        top, left = at(corners, number)
        values = dense_values(kernel, some_rows(rows, top, TILE), some_rows(rows, left, TILE))
        return _write_tile(store, values, top, left)

    store: Array = lax.fori_loop(0, count, fill, spare)
    return store
