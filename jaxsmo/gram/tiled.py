"""Kernel values computed on demand, in tiles of a few fixed shapes."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsmo.arrays import AnyArray, Floats, Indices, bucket, padded
from jaxsmo.gram.base import Gram, Product
from jaxsmo.gram.codes import Coded, dense_values, some_rows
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

# The tile for a handful of columns: a few predictions, or the linear kernel's w.
FEW = 8
# The tile for a handful of rows, such as those that the final check probes.
_FEW_ROWS = 128
# Up to this width, the rows that a block needs cost less one by one than all of them in tiles.
_NARROW = 48
# The cost of a value in such a row, as a multiple of one in a tile.
_SLOWER, _SLOWER_PER_BYTE = 0.7, 0.006


def _transposed_values(kernel: Kernel, left: Any, right: Any) -> Array:
    """Return the (c, r) kernel values between a row operand and a column operand."""
    if isinstance(left, SparseOperand):
        return kernel.from_dots(sparse_dots(left, right), right.squares[:, None], left.squares)
    return dense_values(kernel, right, left)


def add_product(values: Array, weights: Array, total: Array) -> Array:
    """Return total + values @ weights."""
    # As a sum, a product with one vector fuses with the kernel's formula.
    return total + ((values * weights).sum(1) if weights.ndim == 1 else values @ weights)


def _add_tile(kernel: Kernel, left: Any, right: Any, weights: Array, total: Array) -> Array:
    if isinstance(left, SparseOperand):
        return total + (weights.T @ _transposed_values(kernel, left, right)).T
    return add_product(dense_values(kernel, left, right), weights, total)


def _sum_tiles(
    kernel: Kernel, left: Any, right: Any, weights: Array, counts: Array, *, tile: tuple[int, int]
) -> Array:
    """Return the product of the operands' first `counts` rows and columns, a `tile` at a time."""
    height, width = tile

    def add_strip(strip: Array, out: Array) -> Array:
        rows = some_rows(left, strip * height, height)

        def add(number: Array, total: Array) -> Array:
            terms = (some_rows(side, number * width, width) for side in (right, weights))
            return _add_tile(kernel, rows, *terms, total)  # type: ignore[call-arg]

        total = lax.fori_loop(np.int32(0), counts[1], add, jnp.zeros_like(out[:height]))
        return lax.dynamic_update_slice_in_dim(out, total, strip * height, 0)

    zeros = jnp.zeros((_height(left), *weights.shape[1:]), weights.dtype)
    out: Array = lax.fori_loop(np.int32(0), counts[0], add_strip, zeros)
    return out


def _blocks(kernel: Kernel, lanes: Array) -> Array:
    return jax.vmap(lambda rows: kernel(rows, rows))(lanes)


def _joined_blocks(kernel: Kernel, rows: Array, *, lanes: int) -> Array:
    return _blocks(kernel, rows.reshape(lanes, -1, rows.shape[1]))


def _height(operand: Any) -> int:
    if isinstance(operand, SparseOperand):
        return len(operand.starts)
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
    out = np.zeros((size, bucket(weights.shape[1], 8)), dtype)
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
        self.is_dense = isinstance(left, DenseRows) and self.backend.is_lone_cpu
        self.is_narrow = (
            self.is_dense and left.width <= _NARROW and is_built_in(kernel) and kernel.uses_dots()
        )

    def _narrow_tile(self, columns: Indices) -> int | None:
        """Return the width of a tile for very few columns. In a fit only single ones are common."""
        if len(columns) == 1:
            return 1
        return FEW if len(columns) <= FEW and self.left is not self.right else None

    def _panels(self, columns: Indices) -> Iterator[Panel]:
        narrow = self._narrow_tile(columns)
        sizes = (narrow,) if narrow else self.right.column_tiles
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

    def square(self, samples: Indices, share: float) -> Square:
        if isinstance(self.left, SparseRows):
            return super().square(samples, share)
        store, index = self.backend.spare(SHAPE, self.dtype), samples.ravel()
        rows = self.left.take(index, SIDE, -(-len(index) // TILE) * TILE)
        reader = Computed(self.kernel, rows) if self.is_narrow else None
        slower = _SLOWER + _SLOWER_PER_BYTE * self.left.width * np.dtype(self.dtype).itemsize
        if reader and share * max(slower, 1) < 1:
            return Square(store, reader, is_complete=False)
        corners = diagonal_tiles(*samples.shape)
        return Square(self.backend.run(fill_tiles, store, self.kernel, rows, *corners), reader)

    def terms(self, columns: Indices, weights: Floats) -> Iterator[list[tuple[Any, Floats]]]:
        """Yield a product's column operands with their weights, a panel at a time."""
        for panel in self._panels(columns):
            yield [
                (right, padded_weights(weights[part], size, self.dtype))
                for part, size, right in panel
            ]

    def add(self, left: Any, terms: list[tuple[Any, Floats]], total: AnyArray) -> AnyArray:
        """Add a row operand's product with some `terms` to `total`."""
        for right, weights in terms:
            total = self.backend.run(_add_tile, self.kernel, left, right, weights, total)
        return total

    def _totals(self, product: Product) -> Iterator[tuple[Places, Places, Array]]:
        for terms in self.terms(product.columns, product.weights):
            for places, picks, left in self.row_tiles(product.rows):
                zeros = np.zeros((_height(left), *terms[0][1].shape[1:]), self.dtype)
                yield places, picks, self.add(left, terms, zeros)

    def _looped_totals(self, product: Product) -> Iterator[tuple[Places, Places, Array]]:
        """Like `_totals`, with the loop over tiles inside the program."""
        (rows, columns, weights), left, right = product, self.left, self.right
        assert isinstance(left, DenseRows) and isinstance(right, DenseRows)
        most, (height, width) = left.row_tiles[-1], left.inner_tile
        if len(rows) <= 5 * _FEW_ROWS:
            height, width = _FEW_ROWS, 2 * width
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
                total = self.backend.run(
                    _sum_tiles, self.kernel, *arguments, counts, tile=(height, width)
                )
                yield part, slice(part.stop - part.start), total

    def times(self, product: Product) -> Floats:
        out = np.zeros((len(product.rows), *product.weights.shape[1:]))
        totals = (self._looped_totals if self.is_dense else self._totals)(product)
        for places, picks, total in _one_ahead(totals):
            out[places] += unpadded(total, picks, product.weights)
        return out


class LinearGram(TiledGram):
    """The linear kernel, whose products go through w = Σ βⱼ xⱼ and need no kernel values."""

    def terms(self, columns: Indices, weights: Floats) -> Iterator[list[tuple[Any, Floats]]]:
        yield [(self.right.combine(columns, weights[:, None], 1), np.ones(1, self.dtype))]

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
