"""A cache of kernel columns that stays on the devices, each of which holds its own rows' values."""

import numpy as np
from jax import Array

from jaxsmo.arrays import AnyArray, Floats, Indices, Mask
from jaxsmo.gram.base import READ_COST, Gram, Product, merged
from jaxsmo.gram.codes import dense_values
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

    def _fetch(self, columns: Indices) -> Mask:
        """Store as many of the columns as pays and fits, and mark those that are stored."""
        missing, kernel = columns[self._slot[columns] < 0], self.source.kernel
        while len(missing) >= _FEWEST and len(self.pages) < self._capacity:
            fresh, missing = missing[:_PAGE], missing[_PAGE:]
            self._slot[fresh] = len(self.pages) * _PAGE + np.arange(len(fresh))
            right = self.source.right.take_columns(fresh, _PAGE)
            page = [self.backend.run(dense_values, kernel, left, right) for *_, left in self._tiles]
            self.pages.append(page)
        return self._slot[columns] >= 0

    def standing(self) -> tuple[int, Indices]:
        """Return the length of a device's share of all tiles, and each row's place among all."""
        devices = len(self.backend.devices)
        sizes = [len(operand) // devices for *_, operand in self._tiles]
        stands, start = np.zeros(len(self._slot), np.intp), 0
        for (places, picks, _), size in zip(self._tiles, sizes, strict=True):
            device, place = np.divmod(np.asarray(picks), size)
            stands[self.rows[places]] = device * sum(sizes) + start + place
            start += size
        return sum(sizes), stands

    def _read(self, slots: Indices, weights: Floats) -> list[AnyArray]:
        """Return each tile's product with stored columns."""
        spread = np.zeros((len(self.pages), _PAGE, *weights.shape[1:]))
        spread[np.divmod(slots, _PAGE)] = weights
        outputs = padded_weights(weights[:0], 0, self.dtype).shape[1:]
        totals = [self.backend.zeros((len(left), *outputs), self.dtype) for *_, left in self._tiles]
        for page in np.unique(slots // _PAGE):
            terms = padded_weights(spread[page], _PAGE, self.dtype)
            totals = [
                self.backend.run(add_product, values, terms, total)
                for values, total in zip(self.pages[page], totals, strict=True)
            ]
        return totals

    def totals(self, columns: Indices, weights: Floats) -> list[AnyArray]:
        """Return each tile's product with (c,) weights, and leave it on the devices."""
        columns, weights = merged(columns, weights)
        held = self._fetch(columns)
        totals = self._read(self._slot[columns[held]], weights[held])
        for terms in self.source.terms(columns[~held], weights[~held]):
            totals = [
                self.source.add(left, terms, total)
                for (*_, left), total in zip(self._tiles, totals, strict=True)
            ]
        return totals

    def times(self, product: Product) -> Floats:
        rows, columns, weights = product
        held = self._fetch(columns)
        slots = self._slot[columns[held]]
        pages = len(np.unique(slots // _PAGE))
        if pages * self._page_values * READ_COST >= len(rows) * held.sum() * self.cost:
            return self.source.times(product)
        rest = self.source.times(Product(rows, columns[~held], weights[~held]))
        totals = self._read(slots, weights[held])
        out = np.zeros((len(self._slot), *weights.shape[1:]))
        for (places, picks, _), total in zip(self._tiles, totals, strict=True):
            out[self.rows[places]] = unpadded(total, picks, weights)
        return np.asarray(rest + out[rows])

    def _times_together(self, products: list[Product]) -> list[Floats]:
        return (
            super()._times_together(products)
            if self._capacity
            else self.source.times_each(products)
        )
