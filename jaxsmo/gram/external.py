"""Kernel values from outside our programs: precomputed, or from a user's function."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxsmo._util.arrays import AnyArray, Floats, Indices, Matrix, bucket, select, slices
from jaxsmo.gram.base import Gram, MatVec
from jaxsmo.kernels import Kernel, is_built_in
from jaxsmo.runtime.backend import Backend, refusing_jax

# Maps (r,) rows and (c,) columns to their (r, c) values.
TileFunction = Callable[[Indices, Indices], Floats]

# A function is asked for at most this many rows and columns at a time, which bounds its memory.
TILE = 1024
# Sparse rows are made dense this many at a time, over the columns that they use, and fewer if
# that would take more than this many values.
_DENSIFIED_ROWS, _DENSIFIED_VALUES = 64, 1 << 22


def tiled_columns(
    tile: TileFunction, columns: Indices, rows: Indices, out: Floats | None = None
) -> Floats:
    """Return the (c, r) transposed values, in `out` if that is given, a tile at a time."""
    out = np.empty((len(columns), len(rows))) if out is None else out
    for items in slices(len(columns), TILE):
        for part in slices(len(rows), TILE):
            out[items, part] = tile(rows[part], columns[items]).T
    return out


def weighed(values: Floats, weights: Floats) -> Floats:
    """Return values @ weights in NumPy. As in a program, an overflow shows only in the result."""
    # For one vector, a plain `einsum` does not wake BLAS's threads, which would compete with XLA's.
    has_outputs = weights.size > len(weights)
    with np.errstate(all="ignore"):
        return np.asarray(np.einsum("rc,c...->r...", values, weights, optimize=has_outputs))


def tiled_times(tile: TileFunction, product: MatVec) -> Floats:
    """Return the product, a tile at a time."""
    rows, columns, weights = product
    out = np.zeros((len(rows), *weights.shape[1:]))
    for items in slices(len(columns), TILE):
        for part in slices(len(rows), TILE):
            out[part] += weighed(tile(rows[part], columns[items]), weights[items])
    return out


class ExternalGram(Gram):
    """A float64 kernel matrix read through a function that returns one tile."""

    dtype = np.float64
    # An unknown function is taken to be expensive, so that its values are cached.
    cost = 20.0
    is_symmetric = False

    def __init__(self, tile: TileFunction, backend: Backend) -> None:
        self.tile, self.backend = tile, backend

    def columns(self, columns: Indices, rows: Indices, out: Floats | None = None) -> Floats:
        return tiled_columns(self.tile, columns, rows, out)

    def times(self, product: MatVec) -> Floats:
        return tiled_times(self.tile, product)


@dataclass
class CalledTiles:
    """Tiles from a user's `function(A, B)`, whether it is written in NumPy or in JAX.

    It is called afresh for every tile and never traced into a program: a cached trace would keep
    the old values of anything that the function closes over. There is no `backend` in a process
    that has lost XLA.
    """

    function: Callable[[Any, Any], Any]
    left: Any
    right: Any
    backend: Backend | None
    uses_jax: bool = False

    def __call__(self, rows: Indices, columns: Indices) -> Floats:
        wanted = (slice(len(rows)), slice(len(columns)))
        if self.uses_jax:  # JAX compiles for every shape, so the function gets only a few
            rows, columns = (
                np.resize(index, bucket(len(index), 16, 4)) for index in (rows, columns)
            )
        with self.backend.scope() if self.backend else refusing_jax("This kernel"):
            values = self.function(select(self.left, rows), select(self.right, columns))
        self.uses_jax = isinstance(values, Array)
        values = np.asarray(values.toarray() if hasattr(values, "toarray") else values, np.float64)
        if values.shape != (len(rows), len(columns)):
            raise ValueError(
                f"kernel returned shape {values.shape} for {len(rows)} and {len(columns)} rows; "
                "k(A, B) must return one value for each pair of a row of A and a row of B."
            )
        if not np.isfinite(values).all():
            raise ValueError("kernel returned NaN or infinity.")
        return np.asarray(values[wanted])


def _evaluate(kernel: Kernel, A: AnyArray, B: AnyArray) -> AnyArray:
    return kernel(A, B)


def densified_tiles(
    kernel: Kernel, left: Matrix, right: Matrix, backend: Backend | None
) -> TileFunction:
    """Serve a kernel that needs more than dot products from two CSR matrices.

    Columns that are zero on both sides of a tile add nothing to a built-in kernel, and are skipped.
    Without a `backend` the values are computed in NumPy.
    """
    kernel, may_skip = kernel.astype(np.float64), is_built_in(kernel)
    longest = max(int(np.diff(X.indptr).max()) for X in (left, right))
    height, columns = _DENSIFIED_ROWS, right.shape[1]
    while height > 1:
        if (
            height * (min(2 * height * longest, columns) if may_skip else columns)
            <= _DENSIFIED_VALUES
        ):
            break
        height //= 2

    def small_tile(A: Matrix, B: Matrix) -> Floats:
        used = np.union1d(A.indices, B.indices) if may_skip else np.arange(A.shape[1])
        width = bucket(len(used), 16) if may_skip and backend else len(used)

        def dense(X: Matrix) -> Floats:
            out = np.zeros((height if backend else X.shape[0], width))
            owner = np.repeat(np.arange(X.shape[0]), np.diff(X.indptr))
            out[owner, np.searchsorted(used, X.indices)] = X.data
            return out

        def narrow(leaf: Floats) -> Floats:
            return np.pad(leaf[used], (0, width - len(used))) if leaf.ndim and may_skip else leaf

        operands = jax.tree.map(narrow, kernel), dense(A), dense(B)
        values = backend.run(_evaluate, *operands) if backend else _evaluate(*operands)
        return np.asarray(values)[: A.shape[0], : B.shape[0]]

    def tile(rows: Indices, columns: Indices) -> Floats:
        lefts, rights = (
            [X[index[part]] for part in slices(len(index), height)]
            for X, index in ((left, rows), (right, columns))
        )
        return np.block([[small_tile(A, B) for B in rights] for A in lefts])

    return tile
