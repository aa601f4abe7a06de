"""A fitted model's scores: weighted kernel values of its support vectors, evaluated in tiles."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from jaxsmo.arrays import Floats, Indices, Matrix, bucket, is_sparse, row_count
from jaxsmo.backend import Backend
from jaxsmo.gram.base import Gram, Product
from jaxsmo.gram.remote import RemoteMatrix
from jaxsmo.gram.sources import AnyKernel, Source
from jaxsmo.gram.sparse import in_faster_form
from jaxsmo.gram.tiled import FEW, TiledGram
from jaxsmo.kernels import Linear, Polynomial

# Scores, or input values, handled at a time.
_CHUNK_VALUES = 1 << 23
# Nanoseconds of work below which float32 would not repay its compilation and recheck.
_WORTH_FLOAT32 = 5e6
# A float32 score is trusted beyond this many epsilons of the sum of its terms' sizes.
_SAFETY = 4.0
# A row whose squared norm is below this may have underflowed in float32.
_SMALLEST_SQUARE = 1e-20
# The linear kernel's w is formed only up to this many non-zeros.
_LARGEST_W = 1 << 25


class Term(NamedTuple):
    """Some support vectors' weights in some of the outputs."""

    vectors: Indices  # (c,)
    outputs: Indices  # (p,)
    weights: Floats  # (c, p)


def _piece(X: Any, start: int, stop: int) -> Any:
    return X.subset(np.arange(start, stop)) if isinstance(X, RemoteMatrix) else X[start:stop]


def _dense_width(X: Any) -> int:
    return X.shape[1] if len(getattr(X, "shape", ())) == 2 and not is_sparse(X) else 0


@dataclass
class Expansion:
    """p functions Σⱼ weightⱼ k(x, vectorⱼ) + intercept, over one set of support vectors.

    `is_balanced` says that each function's weights sum to zero.
    """

    kernel: AnyKernel
    vectors: Any
    terms: list[Term]
    intercept: Floats  # (p,)
    is_balanced: bool

    def __getstate__(self) -> dict[str, Any]:
        # What is cached may live on a device that the next process lacks.
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @cached_property
    def weights(self) -> sparse.csr_array:
        """All the weights as one (p, vectors) matrix."""
        entries = [
            (term.weights[rows, columns], term.outputs[columns], term.vectors[rows])
            for term in self.terms
            for rows, columns in [np.nonzero(term.weights)]
        ]
        data, outputs, vectors = map(np.concatenate, zip(*entries, strict=True))
        shape = len(self.intercept), row_count(self.vectors)
        return sparse.csr_array((data, (outputs, vectors)), shape=shape)

    @cached_property
    def coef(self) -> Matrix:
        """The linear kernel's (p, d) weights of the columns."""
        return self.weights @ self._source(Linear()).shifted_rows()

    @cached_property
    def _has_coef(self) -> bool:
        if not isinstance(self.kernel, Linear):
            return False
        size = len(self.intercept) * self.vectors.shape[1]
        if is_sparse(self.vectors):
            # SciPy's sparse products allocate by the number of columns.
            if self.vectors.shape[1] > _LARGEST_W:
                return False
            size = min(size, np.diff(self.vectors.indptr)[self.weights.indices].sum())
        return bool(size <= _LARGEST_W)

    @cached_property
    def _values_per_row(self) -> int:
        # Rows are made dense, a piece at a time, if the vectors are.
        return max(len(self.intercept), _dense_width(in_faster_form(self.vectors)))

    def _source(self, kernel: AnyKernel, backend: Backend | None = None) -> Source:
        return Source(kernel, self.vectors, backend or Backend.named(), may_shift=self.is_balanced)

    @cached_property
    def _sources(self) -> dict[Backend, Source]:
        return {}

    def _source_on(self, backend: Backend) -> Source:
        if backend not in self._sources:
            kernel = Polynomial(degree=1) if isinstance(self.kernel, Linear) else self.kernel
            self._sources[backend] = source = self._source(kernel, backend)
            source.keeping_float64()
        return self._sources[backend]

    def _sum(self, gram: Gram, count: int) -> Floats:
        scores = np.tile(self.intercept[:, None], count)
        for vectors, outputs, weights in self.terms:
            if len(vectors):
                weights = weights[:, 0] if len(outputs) == 1 else weights
                scores[outputs] += gram.times(Product(np.arange(count), vectors, weights)).T
        return scores.T

    def _exact(self, X: Any, backend: Backend) -> Floats:
        count, vectors = row_count(X), row_count(self.vectors)
        if not vectors:
            return np.tile(self.intercept, (count, 1))
        is_remote = isinstance(X, RemoteMatrix)
        if self._has_coef and not is_remote:
            product = X @ self.coef.T
            return np.asarray(
                (product.toarray() if is_sparse(product) else product) + self.intercept
            )
        source = self._source_on(backend)
        if count <= FEW and source.is_swappable:
            gram = source.gram(np.float64, X, swap=True)
            values = gram.columns(np.arange(count), np.arange(vectors))
            return np.asarray((self.weights @ values.T).T + self.intercept)
        gram = source.gram(np.float64, X)
        if isinstance(gram, TiledGram) and (len(self.terms) > 1 or is_remote):
            gram.left.keep()
        return self._sum(gram, count)

    def _decisive(self, X: Any, backend: Backend, clearance: Callable[[Floats], Floats]) -> Floats:
        """Return float32 scores, redone in float64 wherever rounding could change a decision."""
        count, vectors = row_count(X), row_count(self.vectors)
        if self._has_coef or not vectors or count <= FEW:
            return self._exact(X, backend)
        source = self._source_on(backend)
        gram = source.fast
        if gram.dtype is np.float64 or count * vectors * gram.cost < _WORTH_FLOAT32:
            return self._exact(X, backend)
        gram = source.gram(np.float32, X)
        assert isinstance(gram, TiledGram)
        with np.errstate(all="ignore"):  # a row that overflows fails the comparison
            squares = gram.left.keep()
            magnitude = np.where(squares > _SMALLEST_SQUARE, gram.kernel.magnitude(squares), np.inf)
            sizes = abs(self.weights) @ source.rounding_scale
            scores = self._sum(gram, count)
            bound = _SAFETY * np.finfo(np.float32).eps * sizes.max() * magnitude
            doubtful = np.flatnonzero(~(clearance(scores) > bound))
        if len(doubtful):
            scores[doubtful] = self._exact(X[doubtful], backend)
        return scores

    def apply(
        self,
        X: Any,
        backend: Backend,
        finish: Callable[[Floats], np.ndarray] = np.ascontiguousarray,
        clearance: Callable[[Floats], Floats] | None = None,
    ) -> np.ndarray:
        """Return `finish` of the (n, p) float64 scores, working through X in pieces.

        If `finish` makes decisions, `clearance` gives for each row how far its scores could move
        without changing them. Rows with enough are then scored in float32.
        """
        count = row_count(X)
        per_row = max(self._values_per_row, _dense_width(X))
        step = bucket(max(_CHUNK_VALUES // per_row, 1), 1)
        pieces = []
        for start in range(0, count, step):
            rows = _piece(X, start, min(start + step, count)) if count > step else X
            if clearance is None:
                scores = self._exact(rows, backend)
            else:
                scores = self._decisive(rows, backend, clearance)
            if not np.isfinite(scores).all():
                raise ValueError("X holds values so large that the kernel overflows.")
            pieces.append(finish(scores))
        return np.concatenate(pieces)
