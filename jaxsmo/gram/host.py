"""Kernel values that only the host can produce: precomputed, or from a user's function."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxsmo.arrays import Floats, Indices, Matrix, aligned, bucket, select
from jaxsmo.backend import Backend
from jaxsmo.gram.base import Gram, Product
from jaxsmo.gram.tiled import add_product, padded_weights, tiles, unpadded
from jaxsmo.kernels import Kernel, is_built_in

# Maps (r,) rows and (c,) columns to their (r, c) values.
TileFunction = Callable[[Indices, Indices], Floats]

_ROW_TILES, _COLUMN_TILES = (256, 1024), (256, 1024)
# Sparse rows are made dense this many at a time, over the columns that they use.
_DENSIFIED_ROWS = 64


class HostGram(Gram):
    """A float64 kernel matrix read through a function that returns one tile."""

    dtype = np.float64
    # An unknown function is taken to be dear, so that its values are cached.
    cost = 20.0
    is_symmetric = False

    def __init__(self, tile: TileFunction, backend: Backend) -> None:
        self.tile, self.backend = tile, backend

    def columns(self, columns: Indices, rows: Indices, out: Floats | None = None) -> Floats:
        out = np.empty((len(columns), len(rows))) if out is None else out
        for items, _ in tiles(len(columns), _COLUMN_TILES):
            for part, _ in tiles(len(rows), _ROW_TILES):
                out[items, part] = self.tile(rows[part], columns[items]).T
        return out

    def times(self, product: Product) -> Floats:
        rows, columns, weights = product
        out = np.zeros((len(rows), *weights.shape[1:]))
        for items, width in tiles(len(columns), _COLUMN_TILES):
            tile_weights = padded_weights(weights[items], width, self.dtype)
            for part, height in tiles(len(rows), _ROW_TILES):
                tile = self.tile(rows[part], columns[items])
                values = aligned((height, width), self.dtype, zero=True)
                values[: tile.shape[0], : tile.shape[1]] = tile
                zeros = np.zeros((height, *tile_weights.shape[1:]))
                total = self.backend.run(add_product, values, tile_weights, zeros)
                out[part] += unpadded(total, slice(len(tile)), weights)
        return out


@dataclass
class CalledTiles:
    """Tiles from a user's `function(A, B)`, whether it is written in NumPy or in JAX.

    It is called afresh for every tile and never traced into a program: a cached trace would keep
    the old values of anything that the function closes over.
    """

    function: Callable[[Any, Any], Any]
    left: Any
    right: Any
    backend: Backend
    uses_jax: bool = False

    def __call__(self, rows: Indices, columns: Indices) -> Floats:
        wanted = (slice(len(rows)), slice(len(columns)))
        if self.uses_jax:  # it compiles for every shape, so give it few
            rows, columns = (
                np.resize(index, bucket(len(index), 16, 4)) for index in (rows, columns)
            )
        with self.backend.scope():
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


def _evaluate(kernel: Kernel, A: Array, B: Array) -> Array:
    return kernel(A, B)


def densified_tiles(kernel: Kernel, left: Matrix, right: Matrix, backend: Backend) -> TileFunction:
    """Serve a kernel that needs more than dot products from two CSR matrices.

    Columns that are zero on both sides of a tile add nothing to a built-in kernel, and are skipped.
    """
    kernel, may_skip = kernel.astype(np.float64), is_built_in(kernel)

    def small_tile(A: Matrix, B: Matrix) -> Floats:
        used = np.union1d(A.indices, B.indices) if may_skip else np.arange(A.shape[1])
        width = bucket(len(used), 16) if may_skip else len(used)

        def dense(X: Matrix) -> Floats:
            out = np.zeros((_DENSIFIED_ROWS, width))
            owner = np.repeat(np.arange(X.shape[0]), np.diff(X.indptr))
            out[owner, np.searchsorted(used, X.indices)] = X.data
            return out

        def narrow(leaf: Floats) -> Floats:
            return np.pad(leaf[used], (0, width - len(used))) if leaf.ndim and may_skip else leaf

        values = backend.run(_evaluate, jax.tree.map(narrow, kernel), dense(A), dense(B))
        return np.asarray(values)[: A.shape[0], : B.shape[0]]

    def tile(rows: Indices, columns: Indices) -> Floats:
        lefts, rights = (
            [X[index[part]] for part, _ in tiles(len(index), (_DENSIFIED_ROWS,))]
            for X, index in ((left, rows), (right, columns))
        )
        return np.block([[small_tile(A, B) for B in rights] for A in lefts])

    return tile
