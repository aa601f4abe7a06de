"""A cache of whole kernel columns, for values that cost more to compute than to read."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsmo._util.arrays import Floats, Indices, aligned, bucket, padded, slices
from jaxsmo._util.threads import free_cores, mapper
from jaxsmo.core.loops import at, write
from jaxsmo.engines.cpu.dense import DenseGram
from jaxsmo.engines.cpu.store import (
    SHAPE,
    SIDE,
    CachedRows,
    Square,
    SquareGram,
    fill_diagonal,
    square_of,
)
from jaxsmo.engines.tuning import CPU_COSTS, CPU_TILES
from jaxsmo.gram.base import Gram, MatVec, union
from jaxsmo.runtime.xla import as_one_routine

# Columns are stored in pages of this many values, so that no program's shape depends on n.
_PAGE = SIDE
# One call sums at most so many columns over so many pages.
_CALL_COLUMNS, _CALL_PAGES = 4096, 8
# One pass over a running sum adds this many columns.
_STRIDE = 4
# Of the columns that enter a block, this share never moves and so is not needed for the update.
_WASTED_SHARE = 0.2
# Up to so many rows are quicker to pick out of each column than their whole pages are to sum.
_GATHERED_ROWS = 128


@as_one_routine
def _sum_pages(store: Array, firsts: Array, weights: Array, pages: Array, counts: Array) -> Array:
    """Return the weighted sum of `counts[0]` columns, on each of `counts[1]` of their pages."""

    def sum_page(number: Array, out: Array) -> Array:
        def add_terms(turn: Array, total: Array) -> Array:
            for term in range(_STRIDE):
                index = turn * _STRIDE + term
                total += at(weights, index) * at(store, at(firsts, index) + at(pages, number))
            return total

        turns = (counts[0] + _STRIDE - 1) // _STRIDE
        total = lax.fori_loop(np.int32(0), turns, add_terms, jnp.zeros(_PAGE, store.dtype))
        return write(out, total, number, np.int32(0))

    zeros = jnp.zeros((_CALL_PAGES, _PAGE), store.dtype)
    out: Array = lax.fori_loop(np.int32(0), counts[1], sum_page, zeros)
    return out


class CachedGram(SquareGram):
    """Keeps the columns of `source` over some `rows`, within a budget of bytes.

    The store is host memory that CPU programs read in place; a page costs nothing until it is
    filled. Columns stay until the fit ends, and those that come too late to fit are recomputed.
    """

    def __init__(self, source: Gram, rows: Indices, budget: int) -> None:
        self.source, self.rows = source, rows
        self.backend, self.dtype, self.cost = source.backend, source.dtype, source.cost
        self._pages = -(-len(rows) // _PAGE)
        allowed = budget // (_PAGE * np.dtype(self.dtype).itemsize)
        length = min(bucket(len(rows) * self._pages, 2048, 4), allowed)
        self._store = aligned((length + SIDE, _PAGE), self.dtype)  # the last pages hold a block
        self.capacity = min(length // self._pages, len(rows))
        self._by_slot = self._store[: self.capacity * self._pages].reshape(-1, self._pages * _PAGE)
        self._place = np.zeros(rows.max() + 1, np.intp)
        self._place[rows] = np.arange(len(rows))
        self._slot = np.full(rows.max() + 1, -1)  # where each column is stored, if it is
        self._filled = 0

    def fetch(self, columns: Indices) -> None:
        """Store as many of some distinct columns as there is room for."""
        fresh = columns[self._slot[columns] < 0][: self.capacity - self._filled]
        first, self._filled = self._filled, self._filled + len(fresh)
        if len(fresh):
            self.source.columns(fresh, self.rows, self._by_slot[first : self._filled])
            self._slot[fresh] = np.arange(first, self._filled)

    def fill(self) -> None:
        """Store the whole matrix, which must fit, computing only one triangle of it."""
        if not self.source.is_symmetric:
            self.fetch(self.rows)
            return
        count, (height, width) = len(self.rows), CPU_TILES.strip

        def fill_strip(strip: slice) -> None:
            # Rows of whole pages compete for the same cache sets, so a copy is transposed.
            staged = np.empty((height, width + 16), self.dtype)
            rest = slice(strip.start, count)
            self.source.columns(self.rows[strip], self.rows[rest], self._by_slot[strip, rest])
            for first in range(strip.stop, count, width):
                piece = slice(first, min(first + width, count))
                values = staged[:, : piece.stop - first]
                values[:] = self._by_slot[strip, piece]
                self._by_slot[piece, strip] = values.T

        # While one thread copies values into new memory, another's matrix product has the cores.
        strips = list(slices(count, height))
        with mapper(min(free_cores(self.backend.workers), len(strips))) as each:
            list(each(fill_strip, strips))
        self._filled, self._slot[self.rows] = count, np.arange(count)

    def columns(self, columns: Indices, rows: Indices, out: Floats | None = None) -> Floats:
        return self.source.columns(columns, rows, out)

    def square(self, samples: Indices, is_complete: bool) -> Square:
        rows = samples.ravel()
        missing = np.unique(rows[self._slot[rows] < 0])
        # Fetching whole columns now lets the block read them, and the update needs most of them.
        saving = rows.size * samples.shape[1] * (self.cost - CPU_COSTS.gather)
        if len(missing) * len(self.rows) * self.cost * _WASTED_SHARE < saving:
            self.fetch(missing)
        starts, places = self._slot[rows] * (self._pages * _PAGE), self._place[rows]
        if not is_complete and starts.min() >= 0:
            return self._gathering(starts, places)
        if is_complete or isinstance(self.source, DenseGram):
            square = square_of(self.source, samples, is_complete=True)
            # With a reader that it never uses, it shares the program of the blocks that do.
            return square if is_complete else square._replace(reader=self._reader(starts, places))
        fill_diagonal(self, samples, self._store[-SIDE:])
        places = np.arange(len(rows))
        return self._gathering((len(self._store) - SIDE + places) * _PAGE, places)

    def _reader(self, starts: Indices, places: Indices) -> CachedRows:
        index = np.int32 if self._store.size < 2**31 else np.int64
        return CachedRows(self._store, padded(starts, SIDE, index), padded(places, SIDE, index))

    def _gathering(self, starts: Indices, places: Indices) -> Square:
        store = self.backend.spare(SHAPE, self.dtype)
        return Square(store, self._reader(starts, places), is_complete=False)

    def _read(self, product: MatVec) -> Floats:
        """Return a product whose columns are all stored."""
        rows, columns, weights = product
        places, slots = self._place[rows], self._slot[columns]
        if len(rows) <= _GATHERED_ROWS:
            values = self._store.take(slots[:, None] * (self._pages * _PAGE) + places)
            return np.asarray(np.einsum("c,cr->r", weights, values))
        wanted = np.flatnonzero(np.bincount(places // _PAGE))
        order = np.argsort(slots)
        results = []
        for items in slices(len(order), _CALL_COLUMNS):
            part = order[items]
            # Padding points at a filled column, because an unfilled one could hold NaN.
            first = np.full(_CALL_COLUMNS, slots[part[0]] * self._pages, np.int32)
            first[: len(part)] = slots[part] * self._pages
            terms = self._store, first, padded(weights[part], _CALL_COLUMNS, self.dtype)
            for some in slices(len(wanted), _CALL_PAGES):
                pages = wanted[some]
                plan = (
                    padded(pages, _CALL_PAGES, np.int32),
                    np.array([len(part), len(pages)], np.int32),
                )
                results.append((pages, self.backend.run(_sum_pages, *terms, *plan)))
        total = np.zeros((self._pages, _PAGE))
        with np.errstate(all="ignore"):  # the tail of the last page is never filled or used
            for pages, result in results:
                total[pages] += np.asarray(result)[: len(pages)]
        sums: Floats = total.ravel()[places]
        return sums

    def times(self, product: MatVec) -> Floats:
        return self.times_each([product])[0]

    def _times_together(self, products: list[MatVec]) -> list[Floats]:
        self.fetch(union([product.columns for product in products]))
        totals, remainders = [], []
        for rows, columns, weights in products:
            held = self._slot[columns] >= 0
            totals.append(self._read(MatVec(rows, columns[held], weights[held])))
            remainders.append(MatVec(rows, columns[~held], weights[~held]))
        return [a + b for a, b in zip(totals, self.source.times_each(remainders), strict=True)]
