"""Products of sparse rows on a CPU. A tile's program keeps to one core, so threads share them."""

import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from jaxsmo._util.arrays import Floats, Indices, aligned, padded, rounded_up, slices
from jaxsmo._util.threads import side_by_side
from jaxsmo.core.loops import WINDOW
from jaxsmo.engines.cpu.sparse import STRIDE, SparseRows, weighted_sums
from jaxsmo.engines.cpu.store import SHAPE, SIDE, SpreadRows, Square, SquareGram, filled_on_host
from jaxsmo.engines.tiled import TiledGram
from jaxsmo.engines.tuning import CPU_TILES
from jaxsmo.gram.base import MatVec
from jaxsmo.gram.external import weighed
from jaxsmo.kernels import Kernel, is_built_in

# Rows in one call of a product with one vector, which skips its padding.
_CALL_ROWS = 8192


class SparseGram(TiledGram, SquareGram):
    """A `TiledGram` of `SparseRows`. No result depends on the number of threads."""

    left: SparseRows
    right: SparseRows
    is_threaded = True

    def __init__(self, kernel: Kernel, left: SparseRows, right: SparseRows) -> None:
        super().__init__(kernel, left, right)
        self.is_narrow = is_built_in(kernel) and left.is_narrow

    def _reader(self, rows: Indices) -> SpreadRows:
        """Its arrays have room for any narrow rows, so that all of them share one program."""
        (owner, features, data), width = self.left.entries(rows), self.left.width
        room, count = SIDE * CPU_TILES.sparse_narrow, len(owner)
        columns = aligned((room // WINDOW, WINDOW), self.dtype)
        columns[: len(rows) // WINDOW * width] = 0
        columns[owner // WINDOW * width + features, owner % WINDOW] = data
        own = self.left.take(rows, SIDE)._replace(
            features=aligned((room + STRIDE,), np.int32), data=aligned((room + STRIDE,), self.dtype)
        )
        # The last row is read in whole strides, which must name features that exist.
        own.features[:count], own.features[count : count + STRIDE] = features, 0
        own.data[:count], own.starts[:] = data, own.lengths.cumsum() - own.lengths
        return SpreadRows(self.kernel, own, columns, np.int32(width))

    def square(self, samples: Indices, is_complete: bool) -> Square:
        reader = self._reader(samples.ravel()) if self.is_narrow else None
        if reader and not is_complete:
            return Square(self.backend.spare(SHAPE, self.dtype), reader, is_complete=False)
        return filled_on_host(self, samples)._replace(reader=reader)

    def _by_column_tile[T](
        self, work: Callable[[slice], T], columns: int, rows: int
    ) -> Iterator[T]:
        pieces = slices(columns, self.right.column_tiles[-1])
        return side_by_side(work, pieces, self._threads(columns * rows))

    def columns(self, columns: Indices, rows: Indices, out: Floats | None = None) -> Floats:
        values = np.empty((len(columns), len(rows)), self.dtype) if out is None else out
        across = slices(len(columns), size := self.right.column_tiles[-1])
        threads = self._threads(len(across) * size * len(rows))
        # If the tiles would leave a thread idle, each is cut into strips of rows.
        strips = threads // math.gcd(threads, len(across))
        down = slices(len(rows), rounded_up(len(rows) // strips + 1, self.left.row_tiles[-1]))
        pieces = list(itertools.product(across, down))

        def work(piece: tuple[slice, slice]) -> None:
            TiledGram.columns(self, columns[piece[0]], rows[piece[1]], values[piece])

        list(side_by_side(work, pieces, threads))
        return values

    def _times_vector(self, product: MatVec) -> Floats:
        (rows, columns, weights), (size,) = product, self.right.column_tiles
        lefts = [self.left.take(rows[part], _CALL_ROWS) for part in slices(len(rows), _CALL_ROWS)]

        def work(part: slice) -> Floats:
            right = self.right.take_columns(columns[part], size)
            terms = padded(weights[part], size, self.dtype)
            sums = [self._run(weighted_sums, (self.kernel, left, right), terms) for left in lefts]
            return np.concatenate([np.asarray(own) for own in sums])[: len(rows)]

        return sum(self._by_column_tile(work, len(columns), len(rows)), np.zeros(len(rows)))

    def _times_by_values(self, product: MatVec) -> Floats:
        rows, columns, weights = product
        if self.left is self.right and len(rows) <= min(len(columns), self.right.column_tiles[-1]):
            # The matrix is symmetric, and making the shorter side dense costs less.
            return weighed(self.columns(rows, columns).astype(float), weights)
        if weights.ndim == 1 and is_built_in(self.kernel):
            return self._times_vector(product)

        def work(part: slice) -> Floats:
            return TiledGram._times_by_values(self, MatVec(rows, columns[part], weights[part]))

        zeros = np.zeros((len(rows), *weights.shape[1:]))
        return sum(self._by_column_tile(work, len(columns), len(rows)), zeros)
