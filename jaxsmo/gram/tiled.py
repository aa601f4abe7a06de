"""Kernel values computed on demand, in tiles of a few fixed shapes."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array

from jaxsmo.arrays import AnyArray, Floats, Indices, bucket, padded
from jaxsmo.gram.base import Gram, Product
from jaxsmo.gram.codes import Coded, dense_values
from jaxsmo.gram.dense import DenseRows
from jaxsmo.gram.sharded import ShardedRows
from jaxsmo.gram.sparse import SparseOperand, SparseRows, sparse_dots
from jaxsmo.gram.square import SHAPE, SIDE, TILE, Computed, Square, diagonal_tiles, fill_tiles
from jaxsmo.kernels import Kernel, is_built_in

T = TypeVar("T")
Rows = DenseRows | SparseRows
Places = Indices | slice
# Column tiles that are prepared together: the items, size and operand of each.
Panel = list[tuple[slice, int, Any]]

# The tile for a handful of columns: single predictions and the linear kernel's w.
FEW = 8
# The tile for a handful of rows, such as those that the final check probes.
_FEW_ROWS = 128
# Up to this width, the rows that a block needs cost less one by one than all of them in tiles.
_NARROW = 48


def tile_values(kernel: Kernel, left: Any, right: Any) -> Array:
    """Return the (r, c) kernel values between a row operand and a column operand."""
    if isinstance(left, SparseOperand):
        return kernel.from_dots(sparse_dots(left, right), left.squares[:, None], right.squares)
    return dense_values(kernel, left, right)


def _transposed_values(kernel: Kernel, left: Any, right: Any) -> Array:
    if isinstance(left, SparseOperand):
        return tile_values(kernel, left, right).T
    return dense_values(kernel, right, left)


def add_product(values: Array, weights: Array, total: Array) -> Array:
    """Return total + values @ weights."""
    # As a sum, a product with one vector fuses with the kernel's formula.
    return total + ((values * weights).sum(1) if weights.ndim == 1 else values @ weights)


def _add_tile(kernel: Kernel, left: Any, right: Any, weights: Array, total: Array) -> Array:
    return add_product(tile_values(kernel, left, right), weights, total)


def _blocks(kernel: Kernel, lanes: Array) -> Array:
    return jax.vmap(lambda rows: kernel(rows, rows))(lanes)


def _joined_blocks(kernel: Kernel, rows: Array, *, lanes: int) -> Array:
    return _blocks(kernel, rows.reshape(lanes, -1, rows.shape[1]))


def _height(operand: Any) -> int:
    if isinstance(operand, SparseOperand):
        return len(operand.place)
    return len(operand.codes if isinstance(operand, Coded) else operand)


def tiles(count: int, sizes: tuple[int, ...]) -> Iterator[tuple[slice, int]]:
    """Cover `count` items with tiles of the ascending `sizes`; yield each one's items and size."""
    start = 0
    while start < count:
        # A large tile runs faster per value, which makes up for some padding.
        size = sizes[-1] if count - start > sizes[-1] // 2 else sizes[0]
        yield slice(start, min(start + size, count)), size
        start += size


def _one_ahead(calls: Iterable[T]) -> Iterator[T]:
    """Yield each call once the next has begun, so that the device works while the host does."""
    return (call for call, _ in itertools.pairwise(itertools.chain(calls, [None])) if call)


def padded_weights(weights: Floats, size: int, dtype: type[np.floating]) -> Floats:
    """Pad (c,) or (c, p) weights to `size` rows and to a standard number of outputs."""
    if weights.ndim == 1:
        return padded(weights, size, dtype)
    out = np.zeros((size, bucket(weights.shape[1], 16)), dtype)
    out[: len(weights), : weights.shape[1]] = weights
    return out


def unpadded(total: AnyArray, picks: Places, weights: Floats) -> Floats:
    """Fetch a tile's product, without the rows and outputs that were padding."""
    return np.asarray(total)[(picks, *map(slice, weights.shape[1:]))]


class TiledGram(Gram):
    """The kernel between `left` rows and `right` columns, recomputed at every request."""

    def __init__(self, kernel: Kernel, left: Rows, right: Rows) -> None:
        self.backend, self.dtype, self.cost = left.backend, left.dtype, left.cost
        self.kernel, self.left, self.right = kernel.astype(self.dtype), left, right
        self.is_narrow = (
            isinstance(left, DenseRows)
            and self.backend.is_lone_cpu
            and left.width <= _NARROW
            and is_built_in(kernel)
            and kernel.uses_dots()
        )

    def _panels(self, columns: Indices) -> Iterator[Panel]:
        sizes = (FEW,) if len(columns) <= FEW else self.right.column_tiles
        parts = list(tiles(len(columns), sizes))
        for start in range(0, len(parts), self.right.panel):
            yield [
                (part, size, self.right.take_columns(columns[part], size))
                for part, size in parts[start : start + self.right.panel]
            ]

    def row_tiles(self, rows: Indices) -> Iterator[tuple[Places, Places, Any]]:
        """Yield tiles: which of `rows` each holds, where in it they stand, and its operand."""
        is_few = len(rows) <= _FEW_ROWS
        if isinstance(self.left, ShardedRows) and self.left.shards is not None and not is_few:
            yield from self.left.lay_out(rows)
            return
        for part, size in tiles(len(rows), (_FEW_ROWS,) if is_few else self.left.row_tiles):
            yield part, slice(part.stop - part.start), self.left.take(rows[part], size)

    def _fill(self, out: Floats, panels: Iterable[Panel], rows: Indices) -> Floats:
        calls = (
            (items, places, picks, self.backend.run(_transposed_values, self.kernel, left, right))
            for panel in panels
            for places, picks, left in self.row_tiles(rows)
            for items, _, right in panel
        )
        for items, places, picks, values in _one_ahead(calls):
            out[items, places] = np.asarray(values)[: items.stop - items.start, picks]
        return out

    def columns(self, columns: Indices, rows: Indices, out: Floats | None = None) -> Floats:
        out = np.empty((len(columns), len(rows)), self.dtype) if out is None else out
        return self._fill(out, self._panels(columns), rows)

    def blocks(self, samples: Indices) -> AnyArray:
        if isinstance(self.left, SparseRows):
            return super().blocks(samples)
        rows = self.left.take(samples.ravel(), samples.size)
        if self.backend.is_split and len(samples) > 1:
            lanes = rows.reshape(*samples.shape, -1)
            return self.backend.run_split(_blocks, (False, True), self.kernel, lanes)
        return self.backend.run(_joined_blocks, self.kernel, rows, lanes=len(samples))

    def square(self, samples: Indices, *, is_complete: bool) -> Square:
        if isinstance(self.left, SparseRows):
            return super().square(samples, is_complete=is_complete)
        store, index = self.backend.spare(SHAPE, self.dtype), samples.ravel()
        if not is_complete and self.is_narrow:
            return Square(store, Computed(self.kernel, self.left.take(index, SIDE)))
        rows = self.left.take(index, SIDE, used=-(-len(index) // TILE) * TILE)
        corners = diagonal_tiles(*samples.shape)
        return Square(self.backend.run(fill_tiles, store, self.kernel, rows, *corners))

    def _totals(self, product: Product) -> Iterator[tuple[Places, Places, Array]]:
        rows, columns, weights = product
        for panel in self._panels(columns):
            terms = [
                (right, padded_weights(weights[part], size, self.dtype))
                for part, size, right in panel
            ]
            for places, picks, left in self.row_tiles(rows):
                total: AnyArray = np.zeros((_height(left), *terms[0][1].shape[1:]), self.dtype)
                for right, tile_weights in terms:
                    total = self.backend.run(
                        _add_tile, self.kernel, left, right, tile_weights, total
                    )
                yield places, picks, total

    def times(self, product: Product) -> Floats:
        out = np.zeros((len(product.rows), *product.weights.shape[1:]))
        for places, picks, total in _one_ahead(self._totals(product)):
            out[places] += unpadded(total, picks, product.weights)
        return out


class LinearGram(TiledGram):
    """The linear kernel, whose products go through w = Σ βⱼ xⱼ and need no kernel values."""

    def times(self, product: Product) -> Floats:
        rows, columns, weights = product
        matrix = weights[:, None] if weights.ndim == 1 else weights
        out = np.empty((matrix.shape[1], len(rows)))
        panels = (
            [(part, size, self.right.combine(columns, matrix[:, part], size))]
            for part, size in tiles(len(out), (1 if len(out) == 1 else FEW,))
        )
        self._fill(out, panels, rows)
        return out[0] if weights.ndim == 1 else out.T

    def _times_together(self, products: list[Product]) -> list[Floats]:
        return [self.times(product) for product in products]
