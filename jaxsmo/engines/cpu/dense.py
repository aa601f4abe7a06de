"""Dense rows on a CPU, whose programs loop over tiles and so serve requests of any size."""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsmo._util.arrays import AnyArray, Floats, Indices, rounded_up, slices
from jaxsmo._util.threads import side_by_side
from jaxsmo.engines.cpu.codes import some_rows
from jaxsmo.engines.cpu.store import (
    SHAPE,
    SIDE,
    TILE,
    ComputedRows,
    Square,
    SquareGram,
    diagonal_tiles,
    fill_tiles,
)
from jaxsmo.engines.rows import DenseRows
from jaxsmo.engines.tiled import FEW_ROWS, TiledGram, add_tile, operand_height, padded_weights
from jaxsmo.engines.tuning import CPU_TILES
from jaxsmo.gram.base import MatVec
from jaxsmo.kernels import Kernel, is_built_in


def _sum_tiles(
    kernel: Kernel,
    left: AnyArray,
    right: AnyArray,
    weights: Array,
    counts: Array,
    *,
    tile: tuple[int, int],
) -> Array:
    """Return the product of the operands' first `counts` tiles of rows and of columns."""
    height, width = tile

    def add_strip(strip: Array, out: Array) -> Array:
        rows = some_rows(left, strip * height, height)

        def add(number: Array, total: Array) -> Array:
            columns, terms = (some_rows(side, number * width, width) for side in (right, weights))
            return add_tile(kernel, rows, columns, terms, total)

        total = lax.fori_loop(np.int32(0), counts[1], add, jnp.zeros_like(out[:height]))
        return lax.dynamic_update_slice_in_dim(out, total, strip * height, 0)

    zeros = jnp.zeros((operand_height(left), *weights.shape[1:]), weights.dtype)
    out: Array = lax.fori_loop(np.int32(0), counts[0], add_strip, zeros)
    return out


class DenseGram(TiledGram, SquareGram):
    """A `TiledGram` of rows that it `suits`."""

    left: DenseRows
    right: DenseRows

    def __init__(self, kernel: Kernel, left: DenseRows, right: DenseRows) -> None:
        super().__init__(kernel, left, right)
        has_dots = is_built_in(kernel) and kernel.uses_dots()
        self.is_narrow = has_dots and left.width <= CPU_TILES.narrow
        self.is_threaded = left.width <= CPU_TILES.threaded

    @staticmethod
    def suits(rows: object) -> bool:
        """Whether they are dense, on a CPU, and not too wide for an operand of `SIDE` rows."""
        return isinstance(rows, DenseRows) and rows.backend.is_cpu and rows.row_tiles[-1] >= SIDE

    def square(self, samples: Indices, is_complete: bool) -> Square:
        store, index = self.backend.spare(SHAPE, self.dtype), samples.ravel()
        rows = self.left.take(index, SIDE, rounded_up(len(index), TILE))
        reader = ComputedRows(self.kernel, rows) if self.is_narrow else None
        if reader and not is_complete:
            return Square(store, reader, is_complete=False)
        arguments = store, self.kernel, rows, *diagonal_tiles(*samples.shape)
        return Square(self.backend.run(fill_tiles, *arguments, one_core=self.is_narrow), reader)

    def _times_by_values(self, product: MatVec) -> Floats:
        (rows, *terms), threads = product, self._threads(product.size)
        if threads == 1:
            return super()._times_by_values(product)
        # Each thread gets whole tiles, so that no value depends on the number of threads.
        share = rounded_up(-(-len(rows) // threads), CPU_TILES.threaded_shape[0])
        pieces = [MatVec(rows[part], *terms) for part in slices(len(rows), share)]
        return np.concatenate(list(side_by_side(super()._times_by_values, pieces, threads)))

    def _partial_sums(self, product: MatVec) -> Iterator[tuple[slice, Array]]:
        (rows, columns, weights), left, right = product, self.left, self.right
        height, width = CPU_TILES.threaded_shape if self.is_threaded else CPU_TILES.spread_shape
        if not self.is_threaded and len(rows) <= CPU_TILES.low_rows:
            height = FEW_ROWS
        most_rows = most_columns = left.row_tiles[-1]
        if len(columns) == 1:
            width = most_columns = 1
        for items in slices(len(columns), most_columns):
            across = -(-len(columns[items]) // width)
            operand = right.take(columns[items], most_columns, across * width)
            terms = operand, padded_weights(weights[items], most_columns, self.dtype)
            for part in slices(len(rows), most_rows):
                down = -(-len(rows[part]) // height)
                arguments = left.take(rows[part], most_rows, down * height), *terms
                counts = np.array([down, across], np.int32)
                tile = height, width
                yield part, self._run(_sum_tiles, self.kernel, *arguments, counts, tile=tile)
