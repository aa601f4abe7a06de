"""The interface through which solvers and models read kernel values."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from jaxsmo._util.arrays import AnyArray, Floats, Indices, aligned
from jaxsmo.runtime.backend import Backend


class MatVec(NamedTuple):
    """A request for the product K[rows, columns] @ weights."""

    rows: Indices  # (r,)
    columns: Indices  # (c,) no repeats
    weights: Floats  # (c,) or (c, p)

    @property
    def size(self) -> int:
        """The number of kernel values that the product needs."""
        return len(self.rows) * len(self.columns)


class Gram(ABC):
    """A kernel matrix that is read in pieces and need never exist as a whole.

    A subclass defines `columns` and `times`; the rest follows from those.
    """

    backend: Backend
    dtype: type[np.floating]
    # The estimated nanoseconds to produce one value.
    cost: float
    # A caller's values may differ from their mirror image by rounding. This is False for them, so
    # that the check of a solution uses each value as it was given.
    is_symmetric = True
    # Whether the rows have so few columns that the inner loop computes the values that it needs.
    is_narrow = False

    @abstractmethod
    def columns(self, columns: Indices, rows: Indices, out: Floats | None = None) -> Floats:
        """Return K[rows, columns] transposed, as (c, r), in `out` if that is given."""

    @abstractmethod
    def times(self, product: MatVec) -> Floats:
        """Return the (r,) or (r, p) product in float64."""

    def agreed(self, array: np.ndarray) -> np.ndarray:
        """Return one process's version of a result that every process of the fit has computed."""
        return array

    def blocks(self, samples: Indices) -> AnyArray:
        """Return the (count, q, q) square submatrices for (count, q) rows."""
        out = aligned((*samples.shape, samples.shape[1]), self.dtype)
        for matrix, rows in zip(out, samples, strict=True):
            self.fill_block(rows, matrix if self.is_symmetric else matrix.T)
        return out

    def fill_block(self, rows: Indices, out: Floats) -> None:
        """Write the square submatrix of some rows, transposed, into `out`."""
        # The padding at the end repeats one row. A caller's kernel may be slow, so that row's
        # values are computed once and copied.
        count = np.flatnonzero(rows != rows[-1]).max(initial=-1) + 2
        self.columns(rows[:count], rows[:count], out[:count, :count])
        out[:count, count:] = out[:count, count - 1 : count]
        out[count:] = out[count - 1].copy()

    def times_each(self, products: list[MatVec]) -> list[Floats]:
        """Return several problems' products with one vector each, any of which may be empty."""
        needed = [product for product in products if product.size]
        found = iter(self._times_together(needed) if needed else ())
        return [next(found) if p.size else np.zeros(len(p.rows)) for p in products]

    def _is_cheaper_together(self, values: int, products: list[MatVec]) -> bool:
        """Whether one product that needs so many `values` costs less than the separate ones."""
        return values < sum(product.size for product in products)

    def _times_together(self, products: list[MatVec]) -> list[Floats]:
        """Compute the products as one, with a matrix of weights, if that costs less."""
        if len(products) > 1:
            rows = union([product.rows for product in products])
            columns = union([product.columns for product in products])
            if self._is_cheaper_together(len(rows) * len(columns), products):
                weights = np.zeros((len(columns), len(products)))
                for output, product in enumerate(products):
                    weights[np.searchsorted(columns, product.columns), output] = product.weights
                result = self.times(MatVec(rows, columns, weights))
                place = np.empty(rows[-1] + 1, np.intp)
                place[rows] = np.arange(len(rows))
                return [result[place[p.rows], output] for output, p in enumerate(products)]
        return [self.times(product) for product in products]


def merged(columns: Indices, weights: Floats) -> tuple[Indices, Floats]:
    """Return the distinct columns in order with their total weights, less any of zero."""
    columns, weights = columns[weights != 0], weights[weights != 0]
    if (columns[1:] > columns[:-1]).all():
        return columns, weights
    columns, places = np.unique(columns, return_inverse=True)
    return merged(columns, np.bincount(places, weights))


def union(parts: list[Indices]) -> Indices:
    """Return the sorted distinct values of some arrays of row numbers."""
    return np.flatnonzero(np.bincount(np.concatenate(parts)))
