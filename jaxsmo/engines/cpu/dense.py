"""Dense rows on a CPU, whose programs loop over tiles and so serve requests of any size."""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsmo._util.arrays import AnyArray, Floats, Indices, rounded_up
from jaxsmo._util.threads import side_by_side
from jaxsmo.engines.cpu.store import (
    SHAPE,
    SIDE,
    TILE,
    Computed,
    Square,
    SquareGram,
    diagonal_tiles,
    fill_tiles,
)
from jaxsmo.gram.base import CALL_COST, MatVec
from jaxsmo.gram.bfloat16 import some_rows
from jaxsmo.gram.dense import DenseRows
from jaxsmo.gram.tiled import (
    FEW_ROWS,
    Places,
    TiledGram,
    add_tile,
    operand_height,
    padded_weights,
    tiles,
)
from jaxsmo.kernels import Kernel, is_built_in

# Up to this width, the rows that a block needs cost less one by one than all of them in tiles.
_NARROW = 48
# Nanoseconds for a value in such a row, and for each byte of the rows that it is computed from.
_ROW_COST, _BYTE_COST = 0.45, 0.007
# Up to this width, each core does best on its own rows, in tiles of this shape.
_THREADED, _OWN_TILE = 256, (256, 128)
# On wider rows, the smallest tile that XLA spreads over the cores. Up to so many rows, a low one
# loses less to that than this one does to padding.
_TILE, _LOW_TILE, _LOW_ROWS = (1024, 128), (FEW_ROWS, 128), 640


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


class LoopedGram(TiledGram, SquareGram):
    """A `TiledGram` of rows that it `suits`."""

    left: DenseRows
    right: DenseRows
    fills_on_device = True

    def __init__(self, kernel: Kernel, left: DenseRows, right: DenseRows) -> None:
        super().__init__(kernel, left, right)
        self.is_narrow = left.width <= _NARROW and is_built_in(kernel) and kernel.uses_dots()
        self.is_threaded = left.width <= _THREADED

    @staticmethod
    def suits(rows: object) -> bool:
        """Whether they are dense, on a CPU, and not too wide for an operand of `SIDE` rows."""
        return isinstance(rows, DenseRows) and rows.backend.is_cpu and rows.row_tiles[-1] >= SIDE

    def square(self, samples: Indices, share: float) -> Square:
        store, index = self.backend.spare(SHAPE, self.dtype), samples.ravel()
        rows = self.left.take(index, SIDE, rounded_up(len(index), TILE))
        reader = Computed(self.kernel, rows) if self.is_narrow else None
        corners, count = diagonal_tiles(*samples.shape)
        by_rows = _ROW_COST + _BYTE_COST * self.left.width * np.dtype(self.dtype).itemsize
        by_tiles = CALL_COST + 2 * self.cost * TILE**2 * int(count)  # on one core, and mirrored
        if reader and share < 1 and share * index.size * samples.shape[1] * by_rows < by_tiles:
            return Square(store, reader, is_complete=False)
        arguments = store, self.kernel, rows, corners, count
        return Square(self.backend.run(fill_tiles, *arguments, one_core=self.is_narrow), reader)

    def times(self, product: MatVec) -> Floats:
        (rows, *terms), threads = product, self._threads(product.size)
        if threads == 1:
            return super().times(product)
        # Whole tiles, so that no value depends on the number of threads.
        share = rounded_up(-(-len(rows) // threads), _OWN_TILE[0])
        pieces = [MatVec(rows[part], *terms) for part, _ in tiles(len(rows), (share,))]
        return np.concatenate(list(side_by_side(super().times, pieces, threads)))

    def _totals(self, product: MatVec) -> Iterator[tuple[Places, Places, Array]]:
        (rows, columns, weights), left, right = product, self.left, self.right
        most = left.row_tiles[-1]
        wide_tile = _LOW_TILE if len(rows) <= _LOW_ROWS else _TILE
        height, width = _OWN_TILE if self.is_threaded else wide_tile
        narrow = self._narrow_tile(columns)
        width, longest = narrow or width, narrow or most
        for items, _ in tiles(len(columns), (longest,)):
            across = -(-len(columns[items]) // width)
            operand = right.take(columns[items], longest, across * width)
            terms = operand, padded_weights(weights[items], longest, self.dtype)
            for part, _ in tiles(len(rows), (most,)):
                down = -(-len(rows[part]) // height)
                arguments = left.take(rows[part], most, down * height), *terms
                counts = np.array([down, across], np.int32)
                total = self._run(_sum_tiles, self.kernel, *arguments, counts, tile=(height, width))
                yield part, slice(part.stop - part.start), total
