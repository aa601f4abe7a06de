"""A cache of whole kernel columns, for values that cost more to compute than to read."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsmo._util.arrays import Floats, Indices, aligned, bucket, padded
from jaxsmo.core.loops import at, write
from jaxsmo.engines.cpu.store import (
    SHAPE,
    SIDE,
    Gathered,
    Square,
    SquareGram,
    fill_diagonal,
    square_of,
)
from jaxsmo.gram.base import CALL_COST, GATHER_COST, READ_COST, Gram, MatVec, union
from jaxsmo.gram.tiled import tiles
from jaxsmo.runtime.xla import as_one_kernel

# Columns are stored in pages of this many values, so that no program's shape depends on n.
_PAGE = SIDE
# Columns and pages that one call sums, and columns that one pass over a running sum adds.
_CALL_COLUMNS, _CALL_PAGES, _STRIDE = 4096, 8, 4
# When the whole matrix is stored: the columns computed at a time, and their values mirrored.
_STRIP, _PIECE = 512, 128
# Of the columns that enter a block, this share never moves and so is not needed for the update.
_WASTED_SHARE = 0.2


@as_one_kernel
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
    filled. What does not fit is recomputed, so speed falls gradually with the budget.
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
        self._place = np.zeros(rows[-1] + 1, np.intp)
        self._place[rows] = np.arange(len(rows))
        self._slot = np.full(rows[-1] + 1, -1)
        self._owner = np.zeros(self.capacity, np.intp)
        self._last_use = np.zeros(self.capacity, np.int64)
        self._filled = self._clock = 0

    def fetch(self, columns: Indices, *, may_evict: bool = False) -> None:
        """Store as many of some distinct columns as there is room for."""
        self._clock += 1
        slots = self._slot[columns]
        self._last_use[slots[slots >= 0]] = self._clock
        missing = columns[slots < 0]
        fresh, rest = np.split(missing, [self.capacity - self._filled])
        slots = np.arange(self._filled, self._filled + len(fresh))
        self._filled += len(fresh)
        if len(fresh):
            self.source.columns(fresh, self.rows, self._by_slot[slots[0] : self._filled])
            self._assign(fresh, slots)
        if len(rest) and may_evict:
            # Columns used lately are the free variables, which the next rounds will need again.
            stale = np.flatnonzero(self._last_use < self._clock - 2)
            slots = stale[np.argsort(self._last_use[stale], kind="stable")][: len(rest)]
            self._slot[self._owner[slots]] = -1
            for start in range(0, len(slots), 256):
                part = slice(start, min(start + 256, len(slots)))
                values = self.source.columns(rest[part], self.rows)
                self._by_slot[slots[part], : len(self.rows)] = values
            self._assign(rest[: len(slots)], slots)

    def fill(self) -> None:
        """Store the whole matrix, which must fit, computing only one triangle of it."""
        if not self.source.is_symmetric:
            self.fetch(self.rows)
            return
        # Rows of whole pages compete for the same cache sets, so they are transposed from a copy.
        count, staged = len(self.rows), np.empty((_STRIP, _PIECE + 16), self.dtype)
        for start in range(0, count, _STRIP):
            strip = slice(start, min(start + _STRIP, count))
            self.source.columns(
                self.rows[strip], self.rows[start:], self._by_slot[strip, start:count]
            )
            for first in range(strip.stop, count, _PIECE):
                piece = slice(first, min(first + _PIECE, count))
                values = staged[:, : piece.stop - first]
                values[:] = self._by_slot[strip, piece]
                self._by_slot[piece, strip] = values.T
        self._filled = count
        self._assign(self.rows, np.arange(count))

    def _assign(self, columns: Indices, slots: Indices) -> None:
        self._slot[columns], self._owner[slots], self._last_use[slots] = slots, columns, self._clock

    def columns(self, columns: Indices, rows: Indices, out: Floats | None = None) -> Floats:
        return self.source.columns(columns, rows, out)

    def square(self, samples: Indices, share: float) -> Square:
        rows = samples.ravel()
        needed = np.unique(rows)
        missing = np.count_nonzero(self._slot[needed] < 0)
        saving = rows.size * samples.shape[1] * (self.cost - GATHER_COST)
        if missing * len(self.rows) * self.cost * _WASTED_SHARE < saving:
            self.fetch(needed)
        starts, places = self._slot[rows] * (self._pages * _PAGE), self._place[rows]
        if share < 1 and starts.min() >= 0:
            return self._gathering(starts, places)
        if share == 1 or self.source.fills_on_device:
            square = square_of(self.source, samples, 1)
            # With a reader that it never uses, it shares the program of the blocks that do.
            return square._replace(reader=self._reader(starts, places)) if share < 1 else square
        fill_diagonal(self, samples, self._store[-SIDE:])
        places = np.arange(len(rows))
        return self._gathering((len(self._store) - SIDE + places) * _PAGE, places)

    def _reader(self, starts: Indices, places: Indices) -> Gathered:
        index = np.int32 if self._store.size < 2**31 else np.int64
        return Gathered(self._store, padded(starts, SIDE, index), padded(places, SIDE, index))

    def _gathering(self, starts: Indices, places: Indices) -> Square:
        store = self.backend.spare(SHAPE, self.dtype)
        return Square(store, self._reader(starts, places), is_complete=False)

    def _read(self, product: MatVec) -> Floats:
        rows, columns, weights = product
        places = self._place[rows]
        wanted = np.flatnonzero(np.bincount(places // _PAGE))
        slots = self._slot[columns]
        order = np.argsort(slots)
        results = []
        for start in range(0, len(order), _CALL_COLUMNS):
            part = order[start : start + _CALL_COLUMNS]
            # Padding points at a filled column: an unfilled one could hold NaN.
            first = np.full(_CALL_COLUMNS, slots[part[0]] * self._pages, np.int32)
            first[: len(part)] = slots[part] * self._pages
            terms = self._store, first, padded(weights[part], _CALL_COLUMNS, self.dtype)
            for some, _ in tiles(len(wanted), (_CALL_PAGES,)):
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
        return total.ravel()[places]

    def times(self, product: MatVec) -> Floats:
        return self.times_each([product])[0]

    def _times_together(self, products: list[MatVec]) -> list[Floats]:
        is_broad = sum(len(product.rows) for product in products) > len(self.rows) / 2
        self.fetch(union([product.columns for product in products]), may_evict=is_broad)
        totals, remainders = [], []
        for rows, columns, weights in products:
            held = self._slot[columns] >= 0
            if held.sum() * (len(self.rows) * READ_COST - len(rows) * self.cost) > CALL_COST:
                held[:] = False
            totals.append(self._read(MatVec(rows, columns[held], weights[held])))
            remainders.append(MatVec(rows, columns[~held], weights[~held]))
        return [a + b for a, b in zip(totals, self.source.times_each(remainders), strict=True)]
