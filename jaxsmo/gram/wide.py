"""Dot products of very wide dense rows, summed over strips of their columns.

Whole rows would have to be padded and copied for a tile, at many times the size of a short table.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from jaxsmo._util.arrays import AnyArray, Floats, Indices, row_squares
from jaxsmo.gram.base import Gram, MatVec
from jaxsmo.gram.dense import DenseRows
from jaxsmo.gram.tiled import TiledGram, tiles
from jaxsmo.kernels import Kernel, Linear, is_built_in

# The most rows on each side of a product, and the most values in a strip of them.
_HEIGHT, _STRIP_VALUES = 1024, 1 << 21


class WideGram(TiledGram):
    """A `TiledGram` of rows and a kernel that it `suits`, computed in NumPy."""

    left: DenseRows
    right: DenseRows

    @staticmethod
    def suits(kernel: Kernel, rows: object) -> bool:
        """Whether the rows are very wide and on the host, and NumPy can finish their products."""
        is_wide = isinstance(rows, DenseRows) and rows.is_very_wide
        return is_wide and is_built_in(kernel) and kernel.uses_dots()

    def _strips(self, height: int) -> Iterator[slice]:
        width = _STRIP_VALUES // min(max(height, 1), _HEIGHT)
        return (part for part, _ in tiles(self.left.X.shape[1], (width,)))

    def _values(self, rows: Indices, columns: Indices) -> Floats:
        """Return the (r, c) values of one tile."""
        dots = np.zeros((len(rows), len(columns)))
        own, other = np.zeros(len(rows)), np.zeros(len(columns))
        is_square = self.left is self.right and np.array_equal(rows, columns)
        with np.errstate(all="ignore"):  # as in a program, an overflow shows in the values
            for strip in self._strips(max(dots.shape)):
                A = self.left.strip(rows, strip)
                B = A if is_square else self.right.strip(columns, strip)
                dots += A @ B.T
                own += row_squares(A)
                other += row_squares(B)
            return self.kernel.from_dots(dots, own[:, None], other)

    def columns(self, columns: Indices, rows: Indices, out: Floats | None = None) -> Floats:
        out = np.empty((len(columns), len(rows)), self.dtype) if out is None else out
        for items, _ in tiles(len(columns), (_HEIGHT,)):
            for part, _ in tiles(len(rows), (_HEIGHT,)):
                out[items, part] = self._values(rows[part], columns[items]).T
        return out

    def blocks(self, samples: Indices) -> AnyArray:
        return Gram.blocks(self, samples)

    def times(self, product: MatVec) -> Floats:
        rows, columns, weights = product
        out = np.zeros((len(rows), *weights.shape[1:]))
        down, across = ([part for part, _ in tiles(len(x), (_HEIGHT,))] for x in (rows, columns))
        if not isinstance(self.kernel, Linear):
            for items, part in itertools.product(across, down):
                out[part] += self._values(rows[part], columns[items]) @ weights[items]
            return out
        weights = weights.astype(self.dtype)
        for strip in self._strips(max(len(rows), len(columns))) if across else ():
            w = sum(self.right.strip(columns[items], strip).T @ weights[items] for items in across)
            for part in down:
                out[part] += self.left.strip(rows[part], strip) @ w
        return out
