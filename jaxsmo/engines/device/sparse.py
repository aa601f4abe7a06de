"""Kernel values that the engine computes from sparse rows."""

from typing import Any, NamedTuple

from jax import Array, lax

from jaxsmo.engines.device.values import Times, rows_of, weighted
from jaxsmo.gram.segments import Segments
from jaxsmo.kernels import Kernel, Linear

# Columns that are spread at a time for the square of a working set.
_SPREAD = 128


class Sparse(NamedTuple):
    """`Values` of a kernel that needs only dot products. Whole columns are computed."""

    kernel: Kernel
    segments: Segments

    @property
    def dtype(self) -> Any:
        return self.segments.data.dtype

    @property
    def column_size(self) -> int:
        return self.segments.column_size

    def block_size(self, size: int) -> int:
        return max(size, _SPREAD * self.column_size // size) * size

    def columns(self, index: Array) -> Array:
        """Return the (n, c) values of all the rows."""
        spread, squares = self.segments.spread(index), self.segments.squares
        return self.kernel.from_dots(self.segments.dots(spread), squares[:, None], spread.squares)

    def between(self, rows: Array, columns: Array) -> Array:
        if len(columns) % _SPREAD:
            return rows_of(self.columns(columns), rows)
        parts = lax.map(
            lambda part: rows_of(self.columns(part), rows), columns.reshape(-1, _SPREAD)
        )
        return lax.collapse(parts.transpose(1, 0, 2), 1)

    def strip(self, rows: Array) -> Times:
        def product(columns: Array, weights: Array) -> Array:
            if type(self.kernel) is Linear:
                w = self.segments.combined(columns, weights[:, None])
                return rows_of(self.segments.dots(w)[:, 0], rows)
            return rows_of(weighted(self.columns(columns), weights), rows)

        return product
