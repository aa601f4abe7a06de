"""Kernel values of new rows in plain NumPy, which needs no compilation, padding or XLA."""

import numpy as np

from jaxsmo._util.arrays import Floats, Matrix, is_sparse, row_squares
from jaxsmo.gram.centres import centred, find_centre
from jaxsmo.gram.external import densified_tiles, tiled_columns
from jaxsmo.gram.precision import cancelling_magnitudes, needs_differences
from jaxsmo.kernels import RBF, Kernel, parts

# So many values are made at a time, to stay in the processor's cache, but never fewer rows than
# an efficient matrix product needs.
_CHUNK_VALUES, _FEWEST_ROWS = 1 << 17, 32
# Sparse rows are spread over the vectors' columns, this many values at a time.
_SPREAD_VALUES = 1 << 22


class DirectValues:
    """The float64 values of a built-in kernel between any rows and fixed `vectors`."""

    def __init__(self, kernel: Kernel, vectors: Matrix) -> None:
        self._kernel, self._vectors = kernel.astype(np.float64), vectors
        self._centre: Floats | None = None
        self._squares = row_squares(vectors)
        if any(isinstance(part, RBF) for part in parts(kernel)):
            self._limit_cancellation()
        self._uses_dots = self._kernel.uses_dots()
        # The number of rows that one call should be given.
        self.height = max(_CHUNK_VALUES // vectors.shape[0], _FEWEST_ROWS)
        if is_sparse(vectors) and self._uses_dots:
            self._drop_unused_columns()

    def _limit_cancellation(self) -> None:
        kernel, vectors = self._kernel, self._vectors
        if is_sparse(vectors) and not kernel.uses_dots():
            self._kernel = kernel.without_cancellation()
            return
        centre = find_centre(vectors) if kernel.shift_invariant() else None
        if centre is not None:
            self._centre, self._vectors = centre, centred(vectors, centre)
            self._squares = row_squares(self._vectors)
        if needs_differences(cancelling_magnitudes(kernel, self._squares)):
            self._kernel, self._vectors, self._centre = kernel.without_cancellation(), vectors, None

    def _drop_unused_columns(self) -> None:
        """Renumber the columns that the vectors use, so that no cost depends on the width."""
        vectors = self._vectors
        used, places = np.unique(vectors.indices, return_inverse=True)
        # One more column, which is empty, takes the entries that the vectors have no use for.
        self._used, shape = np.r_[used, -1], (vectors.shape[0], len(used) + 1)
        entries = vectors.data, places.astype(vectors.indices.dtype), vectors.indptr
        self._narrowed = type(vectors)(entries, shape=shape)
        self.height = max(min(self.height, _SPREAD_VALUES // len(self._used)), 1)

    def _sparse_dots(self, X: Matrix) -> Floats:
        places = np.searchsorted(self._used[:-1], X.indices)
        places[self._used[places] != X.indices] = -1
        spread = np.zeros((len(self._used), X.shape[0]))
        spread[places, np.repeat(np.arange(X.shape[0]), X.indptr[1:] - X.indptr[:-1])] = X.data
        return np.asarray(self._narrowed @ spread).T

    def __call__(self, X: Matrix) -> Floats:
        """Return the (n, vectors) values of dense or sparse rows."""
        kernel, vectors = self._kernel, self._vectors
        if is_sparse(X) != is_sparse(vectors):
            X = X.toarray() if is_sparse(X) else type(vectors)(X)
        X = centred(X, self._centre)
        if self._uses_dots:
            dots = self._sparse_dots(X) if is_sparse(X) else X @ vectors.T
            return kernel.from_dots(dots, row_squares(X)[:, None], self._squares)
        if not is_sparse(X):
            return np.asarray(kernel(X, vectors))
        tile = densified_tiles(kernel, X, vectors, None)
        return tiled_columns(tile, np.arange(vectors.shape[0]), np.arange(X.shape[0])).T
