"""The interface through which solvers and models read kernel values."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from jaxsmo._util.arrays import AnyArray, Floats, Indices, aligned, bucket
from jaxsmo.runtime.backend import Backend

# Nanoseconds on a CPU, for choosing between ways to get the same values. Only the ratios matter.
VALUE_COST = 0.2  # one kernel formula and its share of a sum
COLUMN_COST = 0.0043  # one multiply-add inside a matrix product
TERM_COST = 0.012  # one column of a kernel that `is_termwise`
CALL_COST = 300e3  # the round trips to the device, and the padding, of one small product
READ_COST, GATHER_COST = 0.1, 1.3  # one stored value: along a column, and from scattered places
# Weighing a value for several outputs in place of one, and for each of them.
_OUTPUTS_COST, _OUTPUT_COST = 0.06, 0.008
# A value above which storing it, in memory that is new to the process, pays.
WORTH_CACHING = 1.9


class MatVec(NamedTuple):
    """A request for K[rows, columns] @ weights."""

    rows: Indices  # (r,)
    columns: Indices  # (c,) no repeats
    weights: Floats  # (c,) or (c, p)

    @property
    def size(self) -> int:
        return len(self.rows) * len(self.columns)


class Gram(ABC):
    """A kernel matrix that is read in pieces and need never exist as a whole."""

    backend: Backend
    dtype: type[np.floating]
    # Nanoseconds to produce one value.
    cost: float
    # False for a caller's values, which may differ from their mirror image by rounding. A verdict
    # must then use each as it was given.
    is_symmetric = True
    # Whether a program fills a `square`, and whether it can do so row by row as they are needed.
    fills_on_device = is_narrow = False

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
        """Return the (lanes, q, q) square submatrices for (lanes, q) rows."""
        out = aligned((*samples.shape, samples.shape[1]), self.dtype)
        for matrix, rows in zip(out, samples, strict=True):
            self.fill_block(rows, matrix if self.is_symmetric else matrix.T)
        return out

    def fill_block(self, rows: Indices, out: Floats) -> None:
        """Write the square submatrix of some rows, transposed, into `out`."""
        # Padding repeats one row, whose values are computed once.
        count = np.flatnonzero(rows != rows[-1]).max(initial=-1) + 2
        self.columns(rows[:count], rows[:count], out[:count, :count])
        out[:count, count:] = out[:count, count - 1 : count]
        out[count:] = out[count - 1].copy()

    def times_each(self, products: list[MatVec]) -> list[Floats]:
        """Serve several problems' vector products, any of which may be empty."""
        needed = [product for product in products if product.size]
        found = iter(self._times_together(needed) if needed else ())
        return [next(found) if p.size else np.zeros(len(p.rows)) for p in products]

    def _times_together(self, products: list[MatVec]) -> list[Floats]:
        """Serve vector products from shared values where that costs less."""
        if len(products) > 1:
            rows = union([product.rows for product in products])
            columns = union([product.columns for product in products])
            outputs = _OUTPUTS_COST + _OUTPUT_COST * bucket(len(products), 8)
            together = len(rows) * len(columns) * (self.cost + outputs)
            apart = sum(p.size * self.cost + CALL_COST for p in products)
            if together < apart:
                weights = np.zeros((len(columns), len(products)))
                for lane, product in enumerate(products):
                    weights[np.searchsorted(columns, product.columns), lane] = product.weights
                result = self.times(MatVec(rows, columns, weights))
                place = np.empty(rows[-1] + 1, np.intp)
                place[rows] = np.arange(len(rows))
                return [result[place[p.rows], lane] for lane, p in enumerate(products)]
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
