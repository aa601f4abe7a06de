"""The columns in which compression moves its vectors, and the way there and back for rows."""

import numpy as np
from scipy import sparse

from jaxsmo._util.arrays import Floats, Matrix, as_dense, capacity, is_sparse
from jaxsmo.gram.centres import centred, evenly_spaced, find_centre
from jaxsmo.kernels import Kernel, is_built_in

# Up to this width, a dense product is faster than a sparse one.
_NARROW = 512
# The vectors of sparse rows use the commonest columns only, and hold about this many values.
_MOST_VALUES = 1 << 21
# The spread of a column is estimated from about this many rows.
_SPREAD_ROWS = 4096


class Space:
    """`width` dense columns for `count` vectors among the rows X."""

    def __init__(self, kernel: Kernel, X: Matrix, count: int) -> None:
        self._own_width, self.is_sparse = X.shape[1], is_sparse(X)
        self.width, self._columns = X.shape[1], None
        if self.is_sparse and self.width > _NARROW and is_built_in(kernel) and kernel.uses_dots():
            used, counts = np.unique(X.indices, return_counts=True)
            commonest = np.argsort(-counts, kind="stable")[: max(_MOST_VALUES // count, _NARROW)]
            self._columns = np.sort(used[commonest])
            self.width = capacity(len(commonest))
        may_centre = not self.is_sparse and kernel.shift_invariant()
        self._centre = find_centre(X) if may_centre else None

    @property
    def keeps_rows_sparse(self) -> bool:
        return self._columns is not None

    def narrowed(self, X: Matrix) -> Matrix:
        """Return rows in these columns, dense or sparse as they came."""
        if (columns := self._columns) is None:
            return centred(X, self._centre)
        # SciPy's own choice of columns would allocate by the width, which may be vast.
        places = columns.searchsorted(X.indices)
        is_kept = np.r_[columns, -1][places] == X.indices
        entries = X.data[is_kept], places[is_kept], np.r_[0, is_kept.cumsum()][X.indptr]
        return sparse.csr_array(entries, shape=(X.shape[0], self.width))

    def points(self, X: Matrix) -> Floats:
        """Return rows as (n, width) points."""
        X = self.narrowed(X)
        return as_dense(X)

    def spreads(self, X: Matrix) -> Floats:
        """Return the (width,) standard deviations of the columns."""
        X = self.narrowed(evenly_spaced(X, _SPREAD_ROWS))
        if not is_sparse(X):
            return np.asarray(X.std(0))
        return np.asarray(np.maximum((X * X).mean(0) - X.mean(0) ** 2, 0) ** 0.5)

    def rows(self, points: Floats) -> Matrix:
        """Undo `points`."""
        if not self.is_sparse:
            return points if self._centre is None else points + self._centre
        X = sparse.csr_array(points)
        if self._columns is None:
            return X
        entries = X.data, self._columns[X.indices], X.indptr
        return sparse.csr_array(entries, shape=(len(points), self._own_width))
