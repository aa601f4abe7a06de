"""Kernel values computed on demand, in tiles of a few fixed shapes."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array

from jaxsmo._util.arrays import AnyArray, Floats, Indices, bucket, padded
from jaxsmo._util.threads import free_cores
from jaxsmo.gram.base import CALL_COST, TERM_COST, Gram, MatVec
from jaxsmo.gram.bfloat16 import Coded, dense_values
from jaxsmo.gram.dense import DenseRows
from jaxsmo.gram.segments import SegmentOperand, SegmentRows
from jaxsmo.gram.sparse import SparseOperand, SparseRows
from jaxsmo.kernels import Kernel, parts

T = TypeVar("T")
Rows = DenseRows | SparseRows | SegmentRows
Places = Indices | slice
# Column tiles that are prepared together: the items, size and operand of each.
Panel = list[tuple[slice, int, Any]]

# The tile for a handful of columns: a few predictions, or the linear kernel's w.
FEW = 8
# The tile for a handful of rows, such as those that the final check probes.
FEW_ROWS = 128
# A thread is given at least the work of this many calls.
_WORTH_A_THREAD = 2


def _transposed_values(kernel: Kernel, left: Any, right: Any) -> AnyArray:
    """Return the (c, r) kernel values between a row operand and a column operand."""
    if isinstance(left, SparseOperand | SegmentOperand):
        return kernel.from_dots(left.dots(right), right.squares[:, None], left.squares)
    return dense_values(kernel, right, left)


def add_product(values: Array, weights: Array, total: Array) -> Array:
    """Return total + values @ weights."""
    # As a sum, a product with one vector fuses with the kernel's formula.
    return total + ((values * weights).sum(1) if weights.ndim == 1 else values @ weights)


def add_tile(kernel: Kernel, left: Any, right: Any, weights: Array, total: Array) -> Array:
    if isinstance(left, SparseOperand | SegmentOperand):
        values: Array = _transposed_values(kernel, left, right)
        return total + (weights.T @ values).T
    return add_product(dense_values(kernel, left, right), weights, total)


def _blocks(kernel: Kernel, rows: Array, *, lanes: int) -> Array:
    blocks: Array = jax.vmap(lambda own: kernel(own, own))(rows.reshape(lanes, -1, rows.shape[1]))
    return blocks


def operand_height(operand: Any) -> int:
    if isinstance(operand, SparseOperand):
        return len(operand.starts)
    if isinstance(operand, SegmentOperand):
        return len(operand.index)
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

    # Whether its programs keep to one core, as those of large requests then run side by side.
    is_threaded = False

    def __init__(self, kernel: Kernel, left: Rows, right: Rows) -> None:
        self.backend, self.dtype, self.cost = left.backend, left.dtype, left.cost
        self.kernel, self.left, self.right = kernel.astype(self.dtype), left, right
        terms = left.width * sum(part.is_termwise for part in parts(kernel))
        self.cost += TERM_COST * terms * np.dtype(self.dtype).itemsize / 4

    def _run(self, program: Callable[..., Array], *arguments: Any, **static: Any) -> Array:
        return self.backend.run(program, *arguments, one_core=self.is_threaded, **static)

    def _threads(self, values: int) -> int:
        """Return how many threads should share the work of so many values."""
        calls = int(values * self.cost / (_WORTH_A_THREAD * CALL_COST))
        return min(free_cores(self.backend.workers), calls) if self.is_threaded and calls > 1 else 1

    def _narrow_tile(self, columns: Indices) -> int | None:
        """Return the width of a tile for very few columns. In a fit only single ones are common."""
        if len(columns) == 1:
            return 1
        is_few = len(columns) <= FEW <= self.right.column_tiles[-1]
        return FEW if is_few and self.left is not self.right else None

    def _panels(self, columns: Indices) -> Iterator[Panel]:
        narrow = self._narrow_tile(columns)
        sizes = (narrow,) if narrow else self.right.column_tiles
        pieces = list(tiles(len(columns), sizes))
        for start in range(0, len(pieces), self.right.panel):
            yield [
                (part, size, self.right.take_columns(columns[part], size))
                for part, size in pieces[start : start + self.right.panel]
            ]

    def row_tiles(self, rows: Indices) -> Iterator[tuple[Places, Places, Any]]:
        """Yield tiles: which of `rows` each holds, where in it they stand, and its operand."""
        is_few, sizes = len(rows) <= FEW_ROWS, self.left.row_tiles
        for part, size in tiles(len(rows), (min(FEW_ROWS, sizes[-1]),) if is_few else sizes):
            yield part, slice(part.stop - part.start), self.left.take(rows[part], size)

    def _fill(self, out: Floats, panels: Iterable[Panel], rows: Indices) -> Floats:
        calls = (
            (items, places, picks, self._run(_transposed_values, self.kernel, left, right))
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
        if not isinstance(self.left, DenseRows):
            return super().blocks(samples)
        rows = self.left.take(samples.ravel(), samples.size)
        return self.backend.run(_blocks, self.kernel, rows, lanes=len(samples))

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
            total = self._run(add_tile, self.kernel, left, right, weights, total)
        return total

    def _totals(self, product: MatVec) -> Iterator[tuple[Places, Places, Array]]:
        for terms in self.terms(product.columns, product.weights):
            for places, picks, left in self.row_tiles(product.rows):
                zeros = np.zeros((operand_height(left), *terms[0][1].shape[1:]), self.dtype)
                yield places, picks, self.add(left, terms, zeros)

    def times(self, product: MatVec) -> Floats:
        out = np.zeros((len(product.rows), *product.weights.shape[1:]))
        for places, picks, total in _one_ahead(self._totals(product)):
            out[places] += unpadded(total, picks, product.weights)
        return out
