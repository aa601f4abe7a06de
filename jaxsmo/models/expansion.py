"""A fitted model's scores: weighted kernel values of its support vectors.

NumPy evaluates a few rows, and any number in a process that has lost XLA. Many rows go in tiles.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from jaxsmo._util.arrays import (
    Floats,
    Indices,
    Matrix,
    as_dense,
    bucket,
    is_sparse,
    row_count,
    select,
    slices,
)
from jaxsmo._util.forks import is_xla_lost
from jaxsmo._util.jax_settings import standard_settings
from jaxsmo.engines.cpu.sparse import in_faster_form
from jaxsmo.engines.kinds import is_memory_bound, numpy_cost
from jaxsmo.engines.source import Source
from jaxsmo.engines.tiled import FEW, TiledGram
from jaxsmo.engines.tuning import CPU_COSTS
from jaxsmo.gram.base import Gram, MatVec
from jaxsmo.gram.centres import centred, find_centre
from jaxsmo.gram.direct import DirectValues
from jaxsmo.gram.external import CalledTiles, tiled_columns
from jaxsmo.gram.remote import DeviceMatrix, RemoteMatrix
from jaxsmo.gram.sources import AnyKernel, precomputed
from jaxsmo.kernels import Kernel, Linear, Polynomial, is_built_in
from jaxsmo.runtime.backend import Backend, require_xla

# At most so many scores, or input values, are handled at a time.
_CHUNK_VALUES = 1 << 23
# So many values of the support vectors are centred at a time.
_CENTRED_VALUES = 1 << 17
# A float32 score is taken to be off by at most this many epsilons of the sum of its terms' sizes.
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
    if stop - start == row_count(X):
        return X
    if isinstance(X, RemoteMatrix):
        return X.subset(np.arange(start, stop))
    return getattr(X, "iloc", X)[start:stop]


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
        vectors = in_faster_form(self.vectors)
        centre = find_centre(vectors) if self.is_balanced and row_count(vectors) else None
        if centre is None or is_sparse(vectors):
            return self.weights @ centred(vectors[:], centre)
        # In pieces, so that the centred rows stay in the processor's cache.
        weights = self.weights.tocsc()
        pieces = slices(
            row_count(vectors), max(_CENTRED_VALUES // len(centre), len(self.intercept))
        )
        return sum(weights[:, some] @ (vectors[some] - centre) for some in pieces)

    @cached_property
    def _coef_by_column(self) -> Matrix:
        """`coef` transposed, and dense if there is room: sparse products have a long start."""
        if is_sparse(self.coef) and np.prod(self.coef.shape) > _CHUNK_VALUES:
            return self.coef.T.tocsr()
        return np.ascontiguousarray(as_dense(self.coef).T)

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

    @cached_property
    def _direct(self) -> DirectValues:
        assert isinstance(self.kernel, Kernel)
        return DirectValues(self.kernel, self.vectors)

    @cached_property
    def _numpy_cost(self) -> float:
        assert isinstance(self.kernel, Kernel)
        return numpy_cost(self.kernel, self.vectors)

    def _backend_for(self, X: Any, device: str | None) -> Backend | None:
        """Return where to compute the scores of X in tiles, or `None` to leave them to NumPy."""
        kernel, count = self.kernel, row_count(X)
        if isinstance(X, DeviceMatrix):
            return X.backend
        if not isinstance(kernel, Kernel) or self._has_coef:
            return None
        if count * self._numpy_cost < CPU_COSTS.call:
            return None
        if is_xla_lost() and self._numpy_cost < np.inf:
            return None
        require_xla("This kernel")
        backend = Backend.available(device)
        return None if is_memory_bound(kernel, count, backend) else backend

    def _weigh(self, values: Callable[[Any], Floats], X: Any, height: int) -> Floats:
        """Return the scores from the (rows, vectors) `values` of `height` rows at a time."""
        count, terms = row_count(X), self.terms
        scores = np.empty((count, len(self.intercept)))
        for start in range(0, count, height):
            piece = values(_piece(X, start, min(start + height, count)))
            # A single term has every vector and output, so its weights are a dense matrix.
            sums = piece @ terms[0].weights if len(terms) == 1 else (self.weights @ piece.T).T
            scores[start : start + height] = sums + self.intercept
        return scores

    def _in_numpy(self, X: Any, device: str | None) -> Floats:
        kernel, vectors = self.kernel, self.vectors
        if self._has_coef:
            coef = self._coef_by_column
            product: Matrix = X @ coef
            return np.asarray(as_dense(product) + self.intercept)
        if isinstance(kernel, Kernel):
            return self._weigh(self._direct, X, self._direct.height)
        height = bucket(_CHUNK_VALUES // (4 * row_count(vectors)), 1)
        if kernel is precomputed:
            return self._weigh(lambda rows: rows.take(vectors, axis=1), X, height)
        backend = None if is_xla_lost() else Backend.available(device).precise

        def called(rows: Any) -> Floats:
            numbers = np.arange(row_count(vectors)), np.arange(row_count(rows))
            return tiled_columns(CalledTiles(kernel, rows, vectors, backend), *numbers).T

        return self._weigh(called, X, height)

    @cached_property
    def _sources(self) -> dict[Backend, Source]:
        return {}

    def _source_on(self, backend: Backend) -> Source:
        if backend not in self._sources:
            kernel = Polynomial(degree=1) if isinstance(self.kernel, Linear) else self.kernel
            source = Source(kernel, self.vectors, backend, may_shift=self.is_balanced)
            # A product with one vector has a routine of its own for sparse rows.
            source = source.compressed() if len(self.intercept) == 1 else source
            source.keeping_float64()
            self._sources[backend] = source
        return self._sources[backend]

    def _sum(self, gram: Gram, count: int) -> Floats:
        scores = np.tile(self.intercept[:, None], count)
        for vectors, outputs, weights in self.terms:
            if len(vectors):
                weights = weights[:, 0] if len(outputs) == 1 else weights
                scores[outputs] += gram.times(MatVec(np.arange(count), vectors, weights)).T
        return scores.T

    def _exact(self, X: Any, backend: Backend) -> Floats:
        count, vectors = row_count(X), row_count(self.vectors)
        source = self._source_on(backend)
        if count <= FEW and source.has_tile_formula:
            # As columns, a few rows fill a narrow tile. As rows they would be padded to a tall one.
            gram = source.gram(np.float64, X, swap=True)
            values = gram.columns(np.arange(count), np.arange(vectors))
            return np.asarray((self.weights @ values.T).T + self.intercept)
        gram = source.gram(np.float64, X)
        if isinstance(gram, TiledGram) and (len(self.terms) > 1 or isinstance(X, RemoteMatrix)):
            gram.left.keep()
        return self._sum(gram, count)

    def _decisive(self, X: Any, backend: Backend, clearance: Callable[[Floats], Floats]) -> Floats:
        """Return float32 scores, redone in float64 wherever rounding could change a decision."""
        count, vectors = row_count(X), row_count(self.vectors)
        if self._has_coef or count <= FEW:
            return self._exact(X, backend)
        source = self._source_on(backend)
        gram = source.fast
        if gram.dtype is np.float64 or count * vectors * gram.cost < CPU_COSTS.worth_float32:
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

    def _scores(
        self, X: Any, device: str | None, clearance: Callable[[Floats], Floats] | None
    ) -> Floats:
        if not row_count(self.vectors):
            return np.tile(self.intercept, (row_count(X), 1))
        if (backend := self._backend_for(X, device)) is None:
            return self._in_numpy(X, device)
        with standard_settings():
            if clearance is None:
                return self._exact(X, backend)
            return self._decisive(X, backend, clearance)

    def _redo_overflows(self, X: Any, scores: Floats) -> None:
        """Score by differences the rows whose squares overflow: their RBF values are just zero."""
        kernel, rows = self.kernel, np.flatnonzero(~np.isfinite(scores).all(1))
        if isinstance(kernel, Kernel) and is_built_in(kernel):
            values = DirectValues(kernel.without_cancellation(), self.vectors)
            scores[rows] = self._weigh(values, select(X, rows), values.height)
        if not np.isfinite(scores).all():
            raise ValueError("X holds values so large that the kernel overflows.")

    def apply(
        self,
        X: Any,
        device: str | None,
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
            rows = _piece(X, start, min(start + step, count))
            with np.errstate(over="ignore", invalid="ignore", under="ignore"):
                scores = self._scores(rows, device, clearance)
                if not np.isfinite(scores).all():
                    self._redo_overflows(rows, scores)
            pieces.append(finish(scores))
        return np.concatenate(pieces)
