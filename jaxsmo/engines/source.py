"""Chooses how to evaluate a kernel on given data: the form of the rows, the centre, the dtype."""

import copy
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from jaxsmo._util.arrays import Floats, Indices, Matrix, is_sparse, row_count, slices
from jaxsmo.engines.cpu.sparse import in_faster_form, is_faster_sparse
from jaxsmo.engines.cpu.wide import WideGram
from jaxsmo.engines.kinds import tiled_gram
from jaxsmo.engines.placement import Placement, Uploads, padded_height
from jaxsmo.engines.rows import DenseRows, standard_width
from jaxsmo.engines.tiled import Rows
from jaxsmo.engines.tuning import CPU_COSTS
from jaxsmo.gram import precision
from jaxsmo.gram.base import Gram, MatVec, merged
from jaxsmo.gram.centres import allows_centring, centred, evenly_spaced, find_centre
from jaxsmo.gram.external import CalledTiles, ExternalGram, densified_tiles
from jaxsmo.gram.segments import Segments
from jaxsmo.gram.sources import AnyKernel, precomputed
from jaxsmo.gram.sparse import Densified, compressed
from jaxsmo.kernels import RBF, Kernel, Linear, is_built_in, parts
from jaxsmo.runtime.backend import Backend
from jaxsmo.runtime.programs import hold_programs

# A table of up to so many values is converted to float64 at once, as small problems read it often.
_SMALL_TABLE = 1 << 18
# The share of zeros in dense rows is estimated from about so many of them.
_SAMPLED_ROWS = 64


class Source:
    """A kernel on one set of rows: its `exact` float64 matrix and its `fast` one.

    With `may_shift`, the linear kernel is centred too. That suits problems whose variables sum to
    zero, for which only the intercept changes: see `intercept_shift`. Sources over the same X may
    share their `uploads`.
    """

    # Whether this process holds every row.
    is_local = True
    # Whether a solver that stores the exact values should leave them in `stored`, for later use.
    keeps_stored = False
    stored: Gram | None = None
    # The point that `compressed` has subtracted from X, and so must be from other rows.
    _origin: Floats | None = None

    def __init__(
        self,
        kernel: AnyKernel,
        X: Matrix,
        backend: Backend,
        *,
        may_shift: bool = False,
        uploads: Uploads | None = None,
    ) -> None:
        X = in_faster_form(X) if isinstance(kernel, Kernel) else X
        self.kernel, self.X, self.backend = kernel, X, backend
        self.count, self._programs = row_count(X), hold_programs(kernel)
        self.is_linear = isinstance(kernel, Linear)
        self.is_tiled = isinstance(kernel, Kernel) and (not is_sparse(X) or kernel.uses_dots())
        self.centre: Floats | None = None
        if self.is_tiled and self.count and allows_centring(kernel, is_balanced=may_shift):
            self.centre = find_centre(X)
        self._kept: dict[tuple[type, bool, bool], tuple[Rows, Floats]] = {}
        self._placement = Placement(X, uploads)
        self._other_form: list[Source] = []

    def with_kernel(self, kernel: Kernel) -> Source:
        """Return the source for other hyperparameters, sharing the converted rows."""
        other = copy.copy(self)
        other.kernel, other.stored = kernel, None
        for name in list(vars(other)):
            if isinstance(getattr(type(self), name, None), cached_property):
                del vars(other)[name]
        return other

    def compressed(self) -> Source:
        """Return the same values from CSR rows, if most entries are zeros, and else this source.

        That repays the conversion where the products are large, as with one-hot columns.
        """
        X, kernel = self.X, self.kernel
        if not (isinstance(X, np.ndarray | Densified) and self.can_cache and is_built_in(kernel)):
            return self
        assert isinstance(kernel, Kernel)
        if not self._other_form:
            sample = centred(evenly_spaced(X, _SAMPLED_ROWS), self.centre)
            nonzeros = np.count_nonzero(sample) / len(sample)
            if not (kernel.uses_dots() and is_faster_sparse(X.shape[1], nonzeros)):
                return self
            other = copy.copy(self)
            # Scaled one-hot columns have zeros only once they are centred, so the copy is.
            other.centre, other._origin = None, self.centre
            other.X = other._from_origin(X.matrix if isinstance(X, Densified) else X)
            other._kept, other._placement, other._other_form = {}, Placement(other.X), []
            self._other_form.append(other)
        other = self._other_form[0].with_kernel(kernel)
        return other if other.is_linear or other.has_tile_formula else self

    def _from_origin(self, X: Matrix) -> Matrix:
        return centred(X, self._origin) if is_sparse(X) else compressed(X, self._origin)

    @cached_property
    def may_pad(self) -> bool:
        """Whether columns of zeros would change no value."""
        if not (isinstance(self.kernel, Kernel) and is_built_in(self.kernel)):
            return False
        return not any(leaf.ndim for leaf in jax.tree.leaves(self.kernel.astype(np.float64)))

    @property
    def padded_width(self) -> int:
        """The number of columns of dense operands."""
        return standard_width(self.X.shape[1]) if self.may_pad else int(self.X.shape[1])

    def centre_for(self, dtype: type[np.floating]) -> Floats | None:
        """Return the centre, unless the formula takes differences and centring could only round."""
        if dtype is np.float32 or self.is_linear or self.centre is None:
            return self.centre
        return self.centre if any(isinstance(part, RBF) for part in parts(self.formula)) else None

    @property
    def capacity(self) -> int:
        """The number of rows on the devices, with padding."""
        return padded_height(self.count, self.backend)

    def uploaded(
        self, dtype: type[np.floating], *, by_rows: bool = False
    ) -> tuple[jax.Array, Floats | None]:
        """Return our dense rows on all the devices, and the centre that `dtype` yet needs."""
        width = self.capacity if self.kernel is precomputed else self.padded_width
        return self._placement.table(self.X, self.centre_for(dtype), width, self.backend, by_rows)

    def segments(self, dtype: type[np.floating]) -> Segments:
        """Return our sparse rows on all the devices, centred for `dtype`."""
        return self._placement.segments(self.X, self.centre_for(dtype), self.backend)

    def _rows(self, X: Matrix, dtype: type[np.floating]) -> Rows:
        centre = self.centre_for(dtype)
        return self._placement.rows(X, centre, self.padded_width, dtype, self.backend)

    def _key(self, dtype: type[np.floating]) -> tuple[type, bool, bool]:
        return dtype, self.centre_for(dtype) is None, self.may_pad

    def _convert(self, dtype: type[np.floating]) -> tuple[Rows, Floats]:
        rows = self._rows(self.X, dtype)
        return rows, rows.keep()

    def keep(self, dtype: type[np.floating]) -> tuple[Rows, Floats]:
        """Return the rows converted once and for all, and their squared norms."""
        key = self._key(dtype)
        if key not in self._kept:
            with np.errstate(over="ignore", invalid="ignore"):
                self._kept[key] = self._convert(dtype)
        return self._kept[key]

    @cached_property
    def magnitude(self) -> Floats | None:
        """The (n,) scale of each row's rounding errors, if the kernel knows it."""
        if not isinstance(self.kernel, Kernel) or not self.is_tiled:
            return None
        squares = self.keep(np.float32)[1]
        if not np.isfinite(squares).all() or squares.max() < 1 / precision.FLOAT32_RANGE**2:
            squares = self.keep(np.float64)[1]
        return precision.checked_magnitude(self.kernel, squares)

    @cached_property
    def _cancelling(self) -> list[Floats]:
        """The (n,) magnitudes of each RBF in the kernel that cancels too much for float32."""
        if not (isinstance(self.kernel, Kernel) and self.is_tiled):
            return []
        return precision.cancelling_magnitudes(self.kernel, self.keep(np.float32)[1])

    @cached_property
    def formula(self) -> AnyKernel:
        """The kernel, by a formula that is accurate on these rows."""
        if not precision.needs_differences(self._cancelling):
            return self.kernel
        assert isinstance(self.kernel, Kernel)
        return self.kernel.without_cancellation()

    @cached_property
    def first_dtype(self) -> type[np.floating]:
        """float32 wherever its rounding can be estimated and it cannot overflow."""
        if self.magnitude is None or self._cancelling:
            return np.float64
        assert isinstance(self.kernel, Kernel)
        is_safe = precision.fits_float32(self.kernel, self.magnitude, self.keep(np.float32)[1])
        return np.float32 if is_safe else np.float64

    def _own_rows(self, dtype: type[np.floating]) -> Rows:
        # A few float64 rows for the final check are cheaper to convert as they are needed.
        is_large = self.count * self.X.shape[1] > _SMALL_TABLE and not is_sparse(self.X)
        if is_large and dtype is not self.first_dtype and self._key(dtype) not in self._kept:
            return self._rows(self.X, dtype)
        return self.keep(dtype)[0]

    def gram(self, dtype: type[np.floating], other: Matrix = None, *, swap: bool = False) -> Gram:
        """Return the matrix with our rows as columns, and our own or `other` rows as rows.

        `swap` exchanges the two sides; it needs `has_tile_formula`.
        """
        if other is not None and self._origin is not None:
            other = self._from_origin(other)
        kernel, left = self.formula, self.X if other is None else other
        if not isinstance(kernel, Kernel):
            backend = self.backend.precise
            if kernel is precomputed:
                return ExternalGram(partial(_read_precomputed, left, self.X), backend)
            return ExternalGram(CalledTiles(kernel, left, self.X, backend), backend)
        if is_sparse(self.X) and not kernel.uses_dots():
            left = left if is_sparse(left) else type(self.X)(left)
            backend = self.backend.precise
            return ExternalGram(
                densified_tiles(kernel.without_cancellation(), left, self.X, backend), backend
            )
        own = self._own_rows(dtype)
        sides = (own if other is None else self._rows(other, dtype), own)
        if other is not None and isinstance(sides[0], DenseRows) and isinstance(own, DenseRows):
            sides[0].partner = own
        return tiled_gram(kernel, *(sides[::-1] if swap else sides))

    @property
    def workers(self) -> int:
        """How many threads may read the matrix at once."""
        return self.backend.workers if self.is_local else 1

    @property
    def can_cache(self) -> bool:
        """Whether programs read values that are stored on the host in place."""
        return self.backend.is_cpu and self.is_local

    @property
    def is_expensive(self) -> bool:
        """Whether the values cost enough to be worth a cache on the host."""
        return self.can_cache and self.fast.cost > CPU_COSTS.worth_caching and not self.is_linear

    @property
    def has_tile_formula(self) -> bool:
        """Whether our programs compute the values. Sparse rows give them only dot products."""
        return self.is_tiled and (not is_sparse(self.X) or self.formula is self.kernel)

    def keeping_float64(self) -> Gram:
        """Return the exact matrix for heavy use, with its rows converted once."""
        # Very wide rows are read where they are, in strips.
        if self.is_tiled and not isinstance(self.gram(np.float64), WideGram):
            self.keep(np.float64)
        return self.gram(np.float64)

    @cached_property
    def exact(self) -> Gram:
        return self.gram(np.float64)

    @cached_property
    def fast(self) -> Gram:
        return self.exact if self.first_dtype is np.float64 else self.gram(np.float32)

    @cached_property
    def diagonal(self) -> Floats:
        """The (n,) float64 value of each row with itself."""
        rows = np.arange(self.count)
        squares = (self.exact.columns(rows[part], rows[part]) for part in slices(len(rows), 128))
        return np.concatenate([square.diagonal() for square in squares])

    @property
    def rounding_scale(self) -> Floats:
        """`magnitude` where that applies, else the estimate that the diagonal gives."""
        if self.magnitude is not None and self.formula is self.kernel:
            return self.magnitude
        return np.sqrt(np.abs(self.diagonal))

    def expand(self, rows: Indices, columns: Indices, weights: Floats) -> Floats:
        """Return K[rows, columns] @ weights in float64, for any weights that may be mostly zero."""
        return self.exact.times_each([MatVec(rows, *merged(columns, weights))])[0]

    def shifted_rows(self, rows: Indices | slice = slice(None)) -> Matrix:
        """Return some rows less the centre."""
        return centred(self.X[rows], self.centre_for(np.float64))

    def intercept_shift(self, rows: Indices, weights: Floats) -> float:
        """Return what to add to a fitted intercept to undo the centring of the linear kernel."""
        if not self.is_linear or self.centre is None:
            return 0.0
        # In pieces, so that the copies of the rows stay in the processor's cache.
        pieces = (weights[some] @ self.shifted_rows(rows[some]) for some in slices(len(rows), 512))
        return -float(sum(piece @ self.centre for piece in pieces))


def _read_precomputed(left: Floats, right: Any, rows: Indices, columns: Indices) -> Floats:
    # In a fit both sides are the matrix; a model keeps just the numbers of its columns.
    return np.asarray(left[np.ix_(rows, right[columns] if right.ndim == 1 else columns)])
