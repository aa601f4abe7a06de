"""The design matrix of a linear model, which the linear solver reads only through products."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxsmo._util.arrays import AnyArray, Floats, Indices, Matrix, is_sparse, namespace, slices
from jaxsmo.gram.sparse import entries_of

# Values of a dense matrix that are converted at a time, so that they stay in the cache.
_CHUNK_VALUES = 1 << 16
# A row is long if its square is more than this many times the median.
_LONG_ROW = 4.0
# OpenBLAS keeps a dot product of up to so many values on one thread.
_LONG_VECTOR = 10_000


def in_dtype(X: Matrix, dtype: Any) -> Matrix:
    """Like `astype`, but a sparse matrix shares its indices with the result."""
    if X.dtype == dtype or not is_sparse(X):
        return X.astype(dtype, copy=False)
    return type(X)((X.data.astype(dtype), X.indices, X.indptr), shape=X.shape)


def dot(left: AnyArray, right: AnyArray) -> AnyArray:
    """Return the dot products along the last axis, which stays with a length of one."""
    if isinstance(left, np.ndarray) and left.dtype == np.float64 and left.shape[-1] > _LONG_VECTOR:
        # BLAS would share a long one among its threads, which then compete with ours.
        return np.einsum("...i,...i->...", left, right)[..., None]
    return namespace(left).vecdot(left, right)[..., None]


def _each_times(matrix: Any, vectors: AnyArray) -> AnyArray:
    """Return `matrix @ vector` for each row of `vectors`."""
    if is_sparse(matrix):
        # In SciPy's column order, every later pass over the result would be several times as slow.
        return np.ascontiguousarray((matrix @ vectors.T).T)
    return matrix.each_times(vectors) if hasattr(matrix, "each_times") else vectors @ matrix.T


class Design(NamedTuple):
    """The (m, d + g) matrix A: a variable's row less the centre, and then a 1 for its group.

    The variables list the n rows once, or for regression twice. Every vector comes as a batch, with
    one problem on each row. θ is the d weights followed by an offset for each group.
    """

    X: Any  # (n, d) dense or sparse, on the host or on a device
    transposed: Any  # the same values as (d, n), because SciPy takes long to make this view
    groups: AnyArray  # (g, m) ones and zeros
    centre: AnyArray = None  # (d,), which needs every variable to be in a group

    @classmethod
    def of(cls, X: Any, groups: AnyArray, centre: AnyArray = None) -> Design:
        return cls(X, X.T, groups, centre)

    def times(self, theta: AnyArray) -> AnyArray:
        """Return the (p, m) scores Aθ."""
        (count, width), xp = self.X.shape, namespace(theta)
        weights, offsets = theta[:, :width], theta[:, width:]
        scores = _each_times(self.X, weights)
        if count < self.groups.shape[1]:
            scores = xp.concat([scores, scores], axis=1)
        if self.centre is not None:
            offsets = offsets - dot(weights, self.centre)
        scores += offsets if len(self.groups) == 1 else offsets @ self.groups
        return scores

    def transposed_times(self, beta: AnyArray) -> AnyArray:
        """Return the (p, d + g) sums Aᵀβ."""
        count, sums = self.X.shape[0], dot(beta[:, None], self.groups)[..., 0]
        by_row = beta if count == beta.shape[1] else beta[:, :count] + beta[:, count:]
        weights = _each_times(self.transposed, by_row)
        if self.centre is not None:
            weights -= sums.sum(1, keepdims=True) * self.centre
        return namespace(beta).concat([weights, sums], axis=1)

    def astype(self, dtype: Any) -> Design:
        centre = None if self.centre is None else self.centre.astype(dtype)
        return Design.of(in_dtype(self.X, dtype), self.groups.astype(dtype), centre)

    # The methods below need the rows on the host.

    def take(self, variables: Indices) -> Design:
        """Return the matrix of some variables."""
        rows = self.X[variables % self.X.shape[0]]
        return Design.of(rows, self.groups[:, variables], self.centre)

    def _rows(self, variables: Indices) -> Floats:
        """Return some variables' rows of A, dense."""
        (count, width), X = self.X.shape, self.X
        A, rows = np.zeros((len(variables), width + len(self.groups))), variables % count
        if is_sparse(X):  # SciPy's indexing costs more than all the rest of a Newton step.
            starts = X.indptr[rows]
            owner, places = entries_of(starts, X.indptr[rows + 1] - starts)
            A.put(owner * A.shape[1] + X.indices[places], X.data[places])
        else:
            A[:, :width] = X[rows]
        if self.centre is not None:
            moved = np.flatnonzero(self.centre) if is_sparse(X) else slice(width)
            A[:, moved] -= self.centre[moved]
        A[:, width:] = self.groups[:, variables].T
        return A

    def outer_sum(self, variables: Indices, weights: Floats) -> Floats:
        """Return the sum of some rows' outer products with themselves, for (m,) `weights`."""
        total = np.zeros((size := self.X.shape[1] + len(self.groups), size))
        for part in slices(len(variables), max(_CHUNK_VALUES // size, 4 * size)):
            A = self._rows(variables[part])
            A *= np.sqrt(weights[variables[part], None])
            total += A.T @ A
        return total


class Moments(NamedTuple):
    """The sizes of A's (d + g,) columns, in which an unusually long row counts less."""

    mean: AnyArray
    variance: AnyArray
    excess: AnyArray  # (m,) how many times too large the square of each variable's row is, or 1

    @classmethod
    def of(
        cls, squares: Floats, sums: Callable[[Floats], Any], groups: Floats, centre: Floats | None
    ) -> Moments:
        """Measure rows with these (n,) `squares`, given a function like `column_sums` for them."""
        usual = np.median(squares[squares > 0]) if squares.any() else 1
        excess = np.maximum(squares / (_LONG_ROW * usual), 1)
        mean, square = sums(1 / (excess * (1 / excess).sum()))
        variance, shares = np.maximum(square - mean**2, 0), groups.mean(1)
        mean = mean if centre is None else mean - centre
        excess = np.resize(excess, groups.shape[1])
        return cls(np.r_[mean, shares], np.r_[variance, shares * (1 - shares)], excess)

    @property
    def size(self) -> AnyArray:
        """The root of each column's mean square."""
        return (self.mean**2 + self.variance) ** 0.5


def column_sums(X: Any, weights: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Return the (d,) weighted sums of the rows, and of their squares."""
    if not is_sparse(X):
        return weights @ X, namespace(X).einsum("n,nd,nd->d", weights, X, X)
    return X.T @ weights, type(X)((X.data**2, X.indices, X.indptr), X.shape).T @ weights
