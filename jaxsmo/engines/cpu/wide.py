"""Dot products of very wide dense rows, summed over strips of their columns.

Whole rows would have to be padded and copied for a tile, at many times the size of a short table.
"""

import numpy as np

from jaxsmo._util.arrays import AnyArray, Floats, Indices, row_squares, slices
from jaxsmo.engines.rows import DenseRows
from jaxsmo.engines.tiled import TiledGram
from jaxsmo.gram import external
from jaxsmo.gram.base import Gram, MatVec
from jaxsmo.kernels import Kernel, is_built_in

# A strip of a tile's rows holds at most this many values.
_STRIP_VALUES = 1 << 21


class WideGram(TiledGram):
    """A `TiledGram` of rows and a kernel that it `suits`, computed in NumPy."""

    left: DenseRows
    right: DenseRows

    @staticmethod
    def suits(kernel: Kernel, rows: object) -> bool:
        """Whether the rows are very wide and on the host, and NumPy can finish their products."""
        is_wide = isinstance(rows, DenseRows) and rows.is_very_wide
        return is_wide and is_built_in(kernel) and kernel.uses_dots()

    def _strips(self, height: int) -> list[slice]:
        return slices(self.left.X.shape[1], _STRIP_VALUES // min(max(height, 1), external.TILE))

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
        return external.tiled_columns(self._values, columns, rows, out)

    def blocks(self, samples: Indices) -> AnyArray:
        return Gram.blocks(self, samples)

    def _times_by_values(self, product: MatVec) -> Floats:
        return external.tiled_times(self._values, product)

    def _times_by_w(self, product: MatVec) -> Floats:
        rows, columns, weights = product
        out, weights = np.zeros((len(rows), *weights.shape[1:])), weights.astype(self.dtype)
        down, across = (slices(len(index), external.TILE) for index in (rows, columns))
        for strip in self._strips(max(len(rows), len(columns))) if across else ():
            w: AnyArray = sum(
                self.right.strip(columns[items], strip).T @ weights[items] for items in across
            )
            for part in down:
                out[part] += self.left.strip(rows[part], strip) @ w
        return out
