"""Kernel values computed on demand, in tiles of a few fixed shapes."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxsmo._util.arrays import AnyArray, Floats, Indices, bucket, padded, slices
from jaxsmo._util.threads import free_cores
from jaxsmo.engines.cpu.codes import Coded, dense_values
from jaxsmo.engines.cpu.sparse import SparseOperand, SparseRows
from jaxsmo.engines.rows import DenseRows
from jaxsmo.engines.tuning import CPU_COSTS
from jaxsmo.gram.base import Gram, MatVec
from jaxsmo.gram.segments import SegmentOperand, SegmentRows
from jaxsmo.kernels import Kernel, Linear, parts

Rows = DenseRows | SparseRows | SegmentRows
# A panel is a few column tiles that are prepared together: the items, size and operand of each.
Panel = list[tuple[slice, int, Any]]

# The width of the tile for a handful of columns: a few predictions, or the linear kernel's w.
FEW = 8
# The height of the tile for a handful of rows, such as those that the final check probes.
FEW_ROWS = 128
# A thread is given at least the work of this many calls.
_WORTH_A_THREAD = 2


def _transposed_values(kernel: Kernel, left: Any, right: Any) -> AnyArray:
    """Return the (c, r) kernel values between a row operand and a column operand."""
    if isinstance(left, SparseOperand | SegmentOperand):
        return kernel.from_dots(left.dots(right), right.squares[:, None], left.squares)
    return dense_values(kernel, right, left)


def add_tile(kernel: Kernel, left: Any, right: Any, weights: Array, total: Array) -> Array:
    """Return `total` plus the product of one tile of kernel values with (c,) or (c, p) weights."""
    if isinstance(left, SparseOperand | SegmentOperand):
        values: Array = _transposed_values(kernel, left, right)
        return total + (weights.T @ values).T
    tile: Array = dense_values(kernel, left, right)
    # Written as a sum, a product with one vector fuses with the kernel's formula.
    return total + ((tile * weights).sum(1) if weights.ndim == 1 else tile @ weights)


def _blocks(kernel: Kernel, rows: Array, *, count: int) -> Array:
    blocks: Array = jax.vmap(lambda own: kernel(own, own))(rows.reshape(count, -1, rows.shape[1]))
    return blocks


def operand_height(operand: Any) -> int:
    """Return the number of rows in any kind of row operand, with its padding."""
    if isinstance(operand, SparseOperand):
        return len(operand.starts)
    if isinstance(operand, SegmentOperand):
        return len(operand.index)
    return len(operand.codes if isinstance(operand, Coded) else operand)


def _tiles(count: int, sizes: tuple[int, ...]) -> Iterator[tuple[slice, int]]:
    """Cover `count` items with tiles of the ascending `sizes`; yield each one's items and size."""
    start = 0
    while start < count:
        # A large tile runs faster per value, which makes up for some padding.
        size = max((size for size in sizes if count - start > 3 * size // 4), default=sizes[0])
        yield slice(start, min(start + size, count)), size
        start += size


def _one_ahead[T](calls: Iterable[T]) -> Iterator[T]:
    """Yield each call once the next has begun, so that the device works while the host does."""
    return (call for call, _ in itertools.pairwise(itertools.chain(calls, [None])) if call)


def padded_weights(weights: Floats, size: int, dtype: type[np.floating]) -> Floats:
    """Pad (c,) or (c, p) weights to `size` rows and to a standard number of outputs."""
    if weights.ndim == 1:
        return padded(weights, size, dtype)
    out = np.zeros((size, bucket(weights.shape[1], 8)), dtype)
    out[: len(weights), : weights.shape[1]] = weights
    return out


def _unpadded(result: AnyArray, like: Floats) -> Floats:
    """Fetch a tile's result from the device, cut to the shape of the array that it goes into."""
    return np.asarray(result)[tuple(map(slice, like.shape))]


class TiledGram(Gram):
    """The kernel between `left` rows and `right` columns, recomputed at every request.

    This class suits any device. Those of `engines.cpu` are faster there, each for one form of rows.
    """

    # Whether its programs keep to one core, so that our own threads can share a large request.
    is_threaded = False

    def __init__(self, kernel: Kernel, left: Rows, right: Rows) -> None:
        self.backend, self.dtype, self.cost = left.backend, left.dtype, left.cost
        self.kernel, self.left, self.right = kernel.astype(self.dtype), left, right
        terms = left.width * sum(part.is_termwise for part in parts(kernel))
        self.cost += CPU_COSTS.term * terms * np.dtype(self.dtype).itemsize / 4

    def _run(self, program: Callable[..., Array], *arguments: Any, **static: Any) -> Array:
        return self.backend.run(program, *arguments, one_core=self.is_threaded, **static)

    def _threads(self, values: int) -> int:
        """Return how many threads should share the work of so many values."""
        calls = int(values * self.cost / (_WORTH_A_THREAD * CPU_COSTS.call))
        return min(free_cores(self.backend.workers), calls) if self.is_threaded and calls > 1 else 1

    def _panels(self, columns: Indices) -> Iterator[Panel]:
        # The pairwise driver asks for one column at a time, which padding would multiply.
        pieces = list(_tiles(len(columns), (1,) if len(columns) == 1 else self.right.column_tiles))
        for some in slices(len(pieces), self.right.panel):
            yield [
                (part, size, self.right.take_columns(columns[part], size))
                for part, size in pieces[some]
            ]

    def _row_tiles(self, rows: Indices) -> Iterator[tuple[slice, Any]]:
        """Yield which of `rows` each tile holds, and its operand."""
        is_few, sizes = len(rows) <= FEW_ROWS, self.left.row_tiles
        for part, size in _tiles(len(rows), (min(FEW_ROWS, sizes[-1]),) if is_few else sizes):
            yield part, self.left.take(rows[part], size)

    def _fill(self, out: Floats, panels: Iterable[Panel], rows: Indices) -> Floats:
        calls = (
            (out[items, part], self._run(_transposed_values, self.kernel, left, right))
            for panel in panels
            for part, left in self._row_tiles(rows)
            for items, _, right in panel
        )
        for target, values in _one_ahead(calls):
            target[:] = _unpadded(values, target)
        return out

    def columns(self, columns: Indices, rows: Indices, out: Floats | None = None) -> Floats:
        out = np.empty((len(columns), len(rows)), self.dtype) if out is None else out
        return self._fill(out, self._panels(columns), rows)

    def blocks(self, samples: Indices) -> AnyArray:
        if not isinstance(self.left, DenseRows):
            return super().blocks(samples)
        rows = self.left.take(samples.ravel(), samples.size)
        return self.backend.run(_blocks, self.kernel, rows, count=len(samples))

    def times(self, product: MatVec) -> Floats:
        if isinstance(self.kernel, Linear):
            return self._times_by_w(product)
        return self._times_by_values(product)

    def _is_cheaper_together(self, values: int, products: list[MatVec]) -> bool:
        weighing = CPU_COSTS.outputs + CPU_COSTS.output * bucket(len(products), 8)
        apart = sum(product.size * self.cost + CPU_COSTS.call for product in products)
        return values * (self.cost + weighing) < apart

    def _times_by_w(self, product: MatVec) -> Floats:
        """Return the linear kernel's product as X w, with w = Σ βⱼ xⱼ, which needs no values."""
        rows, columns, weights = product
        matrix = weights[:, None] if weights.ndim == 1 else weights
        out = np.empty((matrix.shape[1], len(rows)))
        panels = (
            [(part, size, self.right.combine(columns, matrix[:, part], size))]
            for part, size in _tiles(len(out), (1 if len(out) == 1 else FEW,))
        )
        self._fill(out, panels, rows)
        return out[0] if weights.ndim == 1 else out.T

    def _times_by_values(self, product: MatVec) -> Floats:
        out = np.zeros((len(product.rows), *product.weights.shape[1:]))
        for part, total in _one_ahead(self._partial_sums(product)):
            out[part] += _unpadded(total, out[part])
        return out

    def _partial_sums(self, product: MatVec) -> Iterator[tuple[slice, Array]]:
        """Yield some of the product's rows, and their padded sums over some of its columns."""
        for panel in self._panels(product.columns):
            terms = [
                (right, padded_weights(product.weights[items], size, self.dtype))
                for items, size, right in panel
            ]
            for part, left in self._row_tiles(product.rows):
                total: Any = np.zeros((operand_height(left), *terms[0][1].shape[1:]), self.dtype)
                for right, weights in terms:
                    total = self._run(add_tile, self.kernel, left, right, weights, total)
                yield part, total
