"""Sparse tiles on several threads: the program for one keeps to a single core."""

import functools
import itertools
import os
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from jaxsmo.arrays import Floats, Indices
from jaxsmo.gram.base import CALL_COST, Product
from jaxsmo.gram.tiled import TiledGram, tiles
from jaxsmo.threads import Pool

T = TypeVar("T")

# A request is split if it costs as much as this many calls.
_WORTH_SPLITTING = 4


@functools.cache
def _pool(workers: int) -> Pool:
    """Return threads that stay: a new one's first calls cost more than most pieces."""
    return Pool(workers, "jaxsmo")


if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(after_in_child=_pool.cache_clear)


class ThreadedGram(TiledGram):
    """Cuts each large request into pieces. No result depends on the number of threads."""

    def _pieces(
        self, work: Callable[[slice, slice], T], columns: int, rows: int
    ) -> Iterator[tuple[slice, T]]:
        """Yield the rows of each piece, and `work` of its columns and rows, in a fixed order."""
        across = [part for part, _ in tiles(columns, self.right.column_tiles)]
        workers = self.backend.workers
        if workers == 1 or columns * rows * self.cost < _WORTH_SPLITTING * CALL_COST:
            yield from ((slice(rows), work(items, slice(rows))) for items in across)
            return
        # The last few tiles of columns are cut across, so that no thread idles.
        whole, step = len(across) // workers * workers, -(-rows // workers)
        down = [slice(first, first + step) for first in range(0, rows, step)]
        pieces = [(items, slice(rows)) for items in across[:whole]]
        pieces += itertools.product(across[whole:], down)
        yield from _pool(workers).map(lambda piece: (piece[1], work(*piece)), pieces)

    def columns(self, columns: Indices, rows: Indices, out: Floats | None = None) -> Floats:
        values = np.empty((len(columns), len(rows)), self.dtype) if out is None else out

        def work(items: slice, part: slice) -> None:
            TiledGram.columns(self, columns[items], rows[part], values[items, part])

        list(self._pieces(work, len(columns), len(rows)))
        return values

    def times(self, product: Product) -> Floats:
        rows, columns, weights = product

        def work(items: slice, part: slice) -> Floats:
            return TiledGram.times(self, Product(rows[part], columns[items], weights[items]))

        out = np.zeros((len(rows), *weights.shape[1:]))
        for part, total in self._pieces(work, len(columns), len(rows)):
            out[part] += total
        return out
