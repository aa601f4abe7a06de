"""Sparse tiles on several threads: the program for one keeps to a single core."""

import itertools
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from jaxsmo._util.arrays import Floats, Indices
from jaxsmo._util.threads import side_by_side
from jaxsmo.gram.base import MatVec
from jaxsmo.gram.tiled import TiledGram, tiles

T = TypeVar("T")


class ThreadedGram(TiledGram):
    """Cuts each large request into pieces. No result depends on the number of threads."""

    is_threaded = True

    def _pieces(
        self, work: Callable[[slice, slice], T], columns: int, rows: int
    ) -> Iterator[tuple[slice, T]]:
        """Yield the rows of each piece, and `work` of its columns and rows, in a fixed order."""
        across = [part for part, _ in tiles(columns, self.right.column_tiles)]
        threads = self._threads(columns * rows)
        # The last few tiles of columns are cut across, so that no thread idles.
        whole = len(across) // threads * threads
        down = [part for part, _ in tiles(rows, (-(-rows // threads),))]
        pieces = [(items, slice(rows)) for items in across[:whole]]
        pieces += itertools.product(across[whole:], down)
        return side_by_side(lambda piece: (piece[1], work(*piece)), pieces, threads)

    def columns(self, columns: Indices, rows: Indices, out: Floats | None = None) -> Floats:
        values = np.empty((len(columns), len(rows)), self.dtype) if out is None else out

        def work(items: slice, part: slice) -> None:
            TiledGram.columns(self, columns[items], rows[part], values[items, part])

        list(self._pieces(work, len(columns), len(rows)))
        return values

    def times(self, product: MatVec) -> Floats:
        rows, columns, weights = product
        if self.left is self.right and len(rows) <= min(len(columns), self.right.column_tiles[-1]):
            # The matrix is symmetric, and spreading one side costs more than reading the other.
            values = self.columns(rows, columns)
            return np.asarray(np.einsum("rc,c...->r...", values, weights, dtype=float))

        def work(items: slice, part: slice) -> Floats:
            return TiledGram.times(self, MatVec(rows[part], columns[items], weights[items]))

        out = np.zeros((len(rows), *weights.shape[1:]))
        for part, total in self._pieces(work, len(columns), len(rows)):
            out[part] += total
        return out
