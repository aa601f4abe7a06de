"""Products of sparse rows on a CPU. A tile's program keeps to one core, so threads share them."""

from collections.abc import Callable, Iterator

import numpy as np

from jaxsmo._util.arrays import Floats, Indices, slices
from jaxsmo._util.threads import side_by_side
from jaxsmo.engines.tiled import TiledGram
from jaxsmo.gram.base import MatVec
from jaxsmo.gram.external import weighed


class SparseGram(TiledGram):
    """A `TiledGram` of `SparseRows`. No result depends on the number of threads."""

    is_threaded = True

    def _by_column_tile[T](
        self, work: Callable[[slice], T], columns: int, rows: int
    ) -> Iterator[T]:
        pieces = slices(columns, self.right.column_tiles[-1])
        return side_by_side(work, pieces, self._threads(columns * rows))

    def columns(self, columns: Indices, rows: Indices, out: Floats | None = None) -> Floats:
        values = np.empty((len(columns), len(rows)), self.dtype) if out is None else out

        def work(part: slice) -> None:
            TiledGram.columns(self, columns[part], rows, values[part])

        list(self._by_column_tile(work, len(columns), len(rows)))
        return values

    def _times_by_values(self, product: MatVec) -> Floats:
        rows, columns, weights = product
        if self.left is self.right and len(rows) <= min(len(columns), self.right.column_tiles[-1]):
            # The matrix is symmetric, and making the shorter side dense costs less.
            return weighed(self.columns(rows, columns).astype(float), weights)

        def work(part: slice) -> Floats:
            return TiledGram._times_by_values(self, MatVec(rows, columns[part], weights[part]))

        zeros = np.zeros((len(rows), *weights.shape[1:]))
        return sum(self._by_column_tile(work, len(columns), len(rows)), zeros)
