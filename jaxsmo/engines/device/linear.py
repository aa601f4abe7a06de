"""The linear solver's engine on an accelerator, where the rows go up once and stay."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxsmo._util.arrays import Floats, Matrix, capacity, is_sparse, padded
from jaxsmo.engines.device.resident import upload
from jaxsmo.engines.linear import LinearEngine
from jaxsmo.engines.tuning import ACCELERATOR_LINEAR
from jaxsmo.gram.design import Design, Moments, column_sums
from jaxsmo.gram.remote import DeviceMatrix, row_moments
from jaxsmo.gram.segments import Segments, Spread
from jaxsmo.runtime.backend import Backend


class _Sparse(NamedTuple):
    segments: Segments

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.segments.squares), len(self.segments.no_columns)

    def each_times(self, vectors: Array) -> Array:
        return self.segments.dots(Spread(vectors.T, None)).T


class _Transposed(NamedTuple):
    """The transpose of a dense array, without a copy."""

    T: Array


def _narrowed[T](tree: T, *, dtype: Any) -> T:
    narrowed: T = jax.tree.map(lambda x: x.astype(dtype) if x.dtype.kind == "f" else x, tree)
    return narrowed


class DeviceLinearEngine(LinearEngine):
    """Rows and columns are padded with zeros, so that new data rarely compiles."""

    is_host = False
    costs = ACCELERATOR_LINEAR

    def __init__(self, X: Matrix, groups: Floats, backend: Backend) -> None:
        self._X, self._groups, self._backend = X, groups, backend
        self._shape = capacity(X.shape[0]), capacity(X.shape[1])
        self.is_sparse, self.shrinks = is_sparse(X), False
        self.values = X.nnz if self.is_sparse else X.shape[0] * X.shape[1]
        self.variables, self.columns = groups.shape[1], X.shape[1] + len(groups)

    @cached_property
    def exact(self) -> Design:  # type: ignore[override]
        X, groups = self._X, self.put_variables(self._groups)
        if not self.is_sparse:
            table = self._backend.run(_narrowed, upload(X, self._shape, self._backend), dtype=float)
            return Design(table, _Transposed(table), groups)
        # Gathering from a second copy is much faster than scattering from the first.
        sides = (_Sparse(self._backend.put(Segments.of(side))) for side in (X, X.T.tocsr()))
        return Design(next(sides), next(sides), groups)

    @cached_property
    def fast(self) -> Design:
        X, transposed, groups, _ = self.exact
        X, groups = self._backend.run(_narrowed, (X, groups), dtype=self.dtype)
        if self.is_sparse:
            return Design(X, self._backend.run(_narrowed, transposed, dtype=self.dtype), groups)
        return Design(X, _Transposed(X), groups)

    @cached_property
    def squares(self) -> Floats:
        if self.is_sparse:
            return self.on_host().squares
        return np.asarray(self.run(row_moments, self.exact.X, 0.0)[1])[: self._X.shape[0]]

    @cached_property
    def moments(self) -> Moments:
        def sums(weights: Floats) -> list[Floats]:
            found = self.run(column_sums, self.exact.X, padded(weights, self._shape[0]))
            return [np.asarray(part)[: self._X.shape[1]] for part in found]

        if self.is_sparse:
            return self.on_host().moments
        return Moments.of(self.squares, sums, self._groups, None)

    @cached_property
    def placed_moments(self) -> Moments:
        mean, variance, excess = self.moments
        put = self.put_weights
        return Moments(put(mean), put(variance), self.put_variables(excess[None]))

    @property
    def threads(self) -> int:
        return 1

    @cached_property
    def _host(self) -> LinearEngine:
        X = np.asarray(self._X.array, float) if isinstance(self._X, DeviceMatrix) else self._X
        return LinearEngine(Design.of(X, self._groups))

    def on_host(self) -> LinearEngine:
        return self._host

    def put_variables(self, array: Floats) -> Any:
        count = self._X.shape[0]
        copies = array.reshape(len(array), array.shape[1] // count, count)
        longer = np.pad(copies, [(0, 0), (0, 0), (0, self._shape[0] - count)])
        return self._backend.put(longer.reshape(len(array), copies.shape[1] * self._shape[0]))

    def put_weights(self, array: Floats) -> Any:
        width = self._X.shape[1]
        return self._backend.put(np.insert(array, [width] * (self._shape[1] - width), 0, axis=-1))

    def weights(self, theta: Any) -> Floats:
        return np.delete(np.asarray(theta), slice(self._X.shape[1], self._shape[1]), axis=-1)

    def run[T](self, function: Callable[..., T], *arguments: Any) -> T:
        return self._backend.run(function, *arguments)
