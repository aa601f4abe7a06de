"""Kernel values computed on demand, in tiles of a few fixed shapes."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxsmo.arrays import AnyArray, Floats, Indices, bucket, padded
from jaxsmo.gram.base import Gram, Product, block_shape
from jaxsmo.gram.dense import DenseRows
from jaxsmo.gram.sparse import SparseOperand, SparseRows, sparse_dots
from jaxsmo.kernels import Kernel

Rows = DenseRows | SparseRows

# The tile for a handful of columns: single predictions and the linear kernel's w.
FEW = 8
# The tile for a handful of rows, such as those that the final check probes.
_FEW_ROWS = 64


def _values(kernel: Kernel, left: Any, right: Any) -> Array:
    if isinstance(left, SparseOperand):
        return kernel.from_dots(sparse_dots(left, right), left.squares[:, None], right.squares)
    return kernel(left, right)


def _transposed_values(kernel: Kernel, left: Any, right: Any) -> Array:
    return (
        _values(kernel, left, right).T if isinstance(left, SparseOperand) else kernel(right, left)
    )


def add_product(values: Array, weights: Array, total: Array) -> Array:
    """Return total + values @ weights."""
    # As a sum, a product with one vector fuses with the kernel's formula.
    return total + ((values * weights).sum(1) if weights.ndim == 1 else values @ weights)


def _add_tile(kernel: Kernel, left: Any, right: Any, weights: Array, total: Array) -> Array:
    return add_product(_values(kernel, left, right), weights, total)


def _blocks(spare: Array, kernel: Kernel, rows: Array) -> Array:
    lanes = len(spare)
    if lanes == 1:
        return kernel(rows, rows)[None]
    return jax.vmap(lambda block: kernel(block, block))(rows.reshape(lanes, -1, rows.shape[1]))


def tiles(count: int, sizes: tuple[int, ...]) -> Iterator[tuple[slice, int]]:
    """Cover `count` items with tiles of the ascending `sizes`; yield each one's items and size."""
    start = 0
    while start < count:
        # A large tile runs faster per value, which makes up for some padding.
        size = sizes[-1] if count - start > sizes[-1] // 2 else sizes[0]
        yield slice(start, min(start + size, count)), size
        start += size


def padded_weights(weights: Floats, size: int, dtype: type[np.floating]) -> Floats:
    """Pad (c,) or (c, p) weights to `size` rows and to a standard number of outputs."""
    if weights.ndim == 1:
        return padded(weights, size, dtype)
    out = np.zeros((size, bucket(weights.shape[1], 16)), dtype)
    out[: len(weights), : weights.shape[1]] = weights
    return out


def unpadded(total: AnyArray, part: slice, weights: Floats) -> Floats:
    """Fetch a tile's product, without the rows and outputs that were padding."""
    return np.asarray(total)[(slice(part.stop - part.start), *map(slice, weights.shape[1:]))]


class TiledGram(Gram):
    """The kernel between `left` rows and `right` columns, recomputed at every request."""

    def __init__(self, kernel: Kernel, left: Rows, right: Rows) -> None:
        self.backend, self.dtype, self.cost = left.backend, left.dtype, left.cost
        self.kernel, self.left, self.right = kernel.astype(self.dtype), left, right

    def _panels(self, columns: Indices) -> Iterator[list[tuple[slice, int, Any]]]:
        sizes = (FEW,) if len(columns) <= FEW else self.right.column_tiles
        parts = list(tiles(len(columns), sizes))
        for start in range(0, len(parts), self.right.panel):
            yield [
                (part, size, self.right.take_columns(columns[part], size))
                for part, size in parts[start : start + self.right.panel]
            ]

    def _row_tiles(self, count: int) -> Iterator[tuple[slice, int]]:
        return tiles(count, (_FEW_ROWS,) if count <= 2 * _FEW_ROWS else self.left.row_tiles)

    def _fill(self, out: Floats, panel: list[tuple[slice, int, Any]], rows: Indices) -> None:
        for part, size in self._row_tiles(len(rows)):
            left = self.left.take(rows[part], size)
            # One result at a time: its memory is then reused, where fresh pages would fault.
            for items, _, right in panel:
                target = out[items, part]
                values = self.backend.run(_transposed_values, self.kernel, left, right)
                target[:] = np.asarray(values)[: target.shape[0], : target.shape[1]]
                del values

    def columns(self, columns: Indices, rows: Indices, out: Floats | None = None) -> Floats:
        out = np.empty((len(columns), len(rows)), self.dtype) if out is None else out
        for panel in self._panels(columns):
            self._fill(out, panel, rows)
        return out

    def blocks(self, samples: Indices) -> AnyArray:
        if isinstance(self.left, SparseRows):
            return super().blocks(samples)
        rows = self.left.take(samples.ravel(), samples.size)
        return self.backend.run_into_spare(
            _blocks, block_shape(samples), self.dtype, self.kernel, rows
        )

    def times(self, product: Product) -> Floats:
        rows, columns, weights = product
        out = np.zeros((len(rows), *weights.shape[1:]))
        pending: deque[tuple[slice, Array]] = deque()

        def collect(leave: int) -> None:
            while len(pending) > leave:
                part, total = pending.popleft()
                out[part] += unpadded(total, part, weights)

        for panel in self._panels(columns):
            terms = [
                (right, padded_weights(weights[part], size, self.dtype))
                for part, size, right in panel
            ]
            for part, size in self._row_tiles(len(rows)):
                left = self.left.take(rows[part], size)
                total: AnyArray = np.zeros((size, *terms[0][1].shape[1:]), self.dtype)
                for right, tile_weights in terms:
                    total = self.backend.run(
                        _add_tile, self.kernel, left, right, tile_weights, total
                    )
                pending.append((part, total))
                # The device works on this tile while the host gathers the next.
                collect(leave=1)
            collect(leave=0)
        return out


class LinearGram(TiledGram):
    """The linear kernel, whose products go through w = Σ βⱼ xⱼ and need no kernel values."""

    def times(self, product: Product) -> Floats:
        rows, columns, weights = product
        matrix = weights[:, None] if weights.ndim == 1 else weights
        out = np.empty((matrix.shape[1], len(rows)))
        for part, size in tiles(len(out), (FEW,)):
            size = 1 if len(out) == 1 else size
            self._fill(
                out, [(part, size, self.right.combine(columns, matrix[:, part], size))], rows
            )
        return out[0] if weights.ndim == 1 else out.T

    def times_each(self, products: list[Product]) -> list[Floats]:
        return [self.times(product) for product in products]
