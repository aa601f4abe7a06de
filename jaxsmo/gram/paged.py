"""A cache of kernel columns that stays on the devices, each of which holds its own rows' values."""

import numpy as np
from jax import Array

from jaxsmo.arrays import AnyArray, Floats, Indices
from jaxsmo.gram.base import READ_COST, Gram, Product
from jaxsmo.gram.codes import dense_values
from jaxsmo.gram.square import Square
from jaxsmo.gram.tiled import TiledGram, add_product, padded_weights, unpadded

# Columns in a page, and the fewest that are worth one.
_PAGE, _FEWEST = 256, 64


class PagedGram(Gram):
    """Keeps the columns of a dense `source` over some `rows`, within a budget of bytes.

    A page is an array for each tile of the rows, split over the devices as that tile is. Pages are
    never evicted: what does not fit is recomputed.
    """

    def __init__(self, source: TiledGram, rows: Indices, budget: int) -> None:
        self.source, self.rows = source, rows
        self.backend, self.dtype, self.cost = source.backend, source.dtype, source.cost
        self.pages: list[list[Array]] = []
        self._tiles = list(source.row_tiles(rows))
        self._page_values = _PAGE * sum(len(operand) for *_, operand in self._tiles)
        self._capacity = budget // (self._page_values * np.dtype(self.dtype).itemsize)
        self._slot = np.full(rows[-1] + 1, -1)

    def columns(self, columns: Indices, rows: Indices, out: Floats | None = None) -> Floats:
        return self.source.columns(columns, rows, out)

    def blocks(self, samples: Indices) -> AnyArray:
        return self.source.blocks(samples)

    def square(self, samples: Indices, share: float) -> Square:
        return self.source.square(samples, share)

    def _fetch(self, columns: Indices) -> None:
        missing, kernel = columns[self._slot[columns] < 0], self.source.kernel
        while len(missing) >= _FEWEST and len(self.pages) < self._capacity:
            fresh, missing = missing[:_PAGE], missing[_PAGE:]
            self._slot[fresh] = len(self.pages) * _PAGE + np.arange(len(fresh))
            right = self.source.right.take_columns(fresh, _PAGE)
            page = [self.backend.run(dense_values, kernel, left, right) for *_, left in self._tiles]
            self.pages.append(page)

    def _read(self, slots: Indices, weights: Floats, pages: Indices) -> Floats:
        """Return the product for every row number up to the last."""
        spread = np.zeros((len(self.pages), _PAGE, *weights.shape[1:]))
        spread[np.divmod(slots, _PAGE)] = weights
        terms = [(self.pages[k], padded_weights(spread[k], _PAGE, self.dtype)) for k in pages]
        totals = []
        for number, (*_, left) in enumerate(self._tiles):
            total: AnyArray = np.zeros((len(left), *terms[0][1].shape[1:]), self.dtype)
            for page, page_weights in terms:
                total = self.backend.run(add_product, page[number], page_weights, total)
            totals.append(total)
        out = np.zeros((len(self._slot), *weights.shape[1:]))
        for (places, picks, _), total in zip(self._tiles, totals, strict=True):
            out[self.rows[places]] = unpadded(total, picks, weights)
        return out

    def times(self, product: Product) -> Floats:
        rows, columns, weights = product
        self._fetch(columns)
        slots = self._slot[columns]
        held = slots >= 0
        pages = np.unique(slots[held] // _PAGE)
        if len(pages) * self._page_values * READ_COST >= len(rows) * held.sum() * self.cost:
            return self.source.times(product)
        rest = self.source.times(Product(rows, columns[~held], weights[~held]))
        return np.asarray(rest + self._read(slots[held], weights[held], pages)[rows])
