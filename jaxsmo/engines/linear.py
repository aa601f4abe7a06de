"""Where the linear solver's design matrix is, and so where its steps run: here, on the host.

SciPy's and BLAS's products are within a small factor of compiled ones, and a linear fit is often
over in less time than compiling would take.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from jaxsmo._util.arrays import Floats, is_sparse, row_squares
from jaxsmo._util.threads import free_cores
from jaxsmo.engines.cpu.sweeps import SweptRows
from jaxsmo.engines.tuning import CPU_LINEAR
from jaxsmo.gram.centres import evenly_spaced
from jaxsmo.gram.design import Design, Moments, column_sums
from jaxsmo.gram.precision import FLOAT32_RANGE
from jaxsmo.runtime.backend import HOST

# Rows are copied only if they are at most this share of all.
_FEW_ROWS = 0.8
# Sums are updated, and not computed afresh, if at most this share of the variables has changed.
_FEW_CHANGES = 0.125
# Rows that estimate the variance.
_SAMPLED_ROWS = 256


class LinearEngine:
    """A design matrix in float64, `exact`, and in the dtype of conjugate gradients, `fast`.

    Copies of some of its rows stay within `budget` bytes.
    """

    # Whether the arrays are NumPy's, so that shapes may change at no cost.
    is_host = True
    costs = CPU_LINEAR

    def __init__(self, design: Design, budget: float = np.inf) -> None:
        self.exact, self._budget = design, budget
        self.is_sparse = is_sparse(design.X)
        self.values = int(design.X.size)  # for a sparse matrix, its non-zeros
        self.variables = design.groups.shape[1]
        self.columns = design.X.shape[1] + len(design.groups)
        self.shrinks = self.values > self.costs.worth_shrinking

    @cached_property
    def moments(self) -> Moments:
        X, _, groups, centre = self.exact
        return Moments.of(self.squares, partial(column_sums, X), groups, centre)

    @cached_property
    def variance(self) -> float:
        """The sum of the columns' variances, roughly, from a sample of the rows."""
        rows = evenly_spaced(self.exact.X, _SAMPLED_ROWS)
        if not self.is_sparse:
            return float(rows.var(0).sum())
        mean, square = column_sums(rows, np.full(rows.shape[0], 1 / rows.shape[0]))
        return float(np.maximum(square - mean**2, 0).sum())

    @cached_property
    def squares(self) -> Floats:
        """The (n,) squared lengths of the rows."""
        return row_squares(self.exact.X)

    @cached_property
    def placed_moments(self) -> Moments:
        return self.moments

    @property
    def dtype(self) -> type[np.floating]:
        is_moderate = 1 / FLOAT32_RANGE < np.sqrt(self.squares.max()) < FLOAT32_RANGE
        return np.float32 if is_moderate else np.float64

    @cached_property
    def fast(self) -> Design:
        return self.exact.astype(self.dtype)

    @cached_property
    def swept_rows(self) -> SweptRows:
        return SweptRows(self.exact.X, self.squares)

    @property
    def threads(self) -> int:
        """How many batches may be solved at once. BLAS has its own threads for dense rows."""
        return free_cores(HOST.workers) if self.is_sparse and self.shrinks else 1

    def on_host(self) -> LinearEngine:
        return self

    def is_worth_copying(self, variables: int, most: float = _FEW_ROWS) -> bool:
        """Whether to copy out the rows of so many variables, in order to work on them alone."""
        share = variables / self.exact.X.shape[0]
        fits = share * self.values * (12 if self.is_sparse else 8) <= self._budget
        return bool(share <= most and fits)

    def sums(self, beta: Any, last: tuple[Any, Any] | None) -> Any:
        """Return Aᵀβ in float64. The `last` β and its sums may spare reading most rows."""
        if last is not None and self.shrinks:
            changed = np.flatnonzero((beta != last[0]).any(0))
            if self.is_worth_copying(len(changed), _FEW_CHANGES):
                change = beta[:, changed] - last[0][:, changed]
                return last[1] + self.exact.take(changed).transposed_times(change)
        return self.run(Design.transposed_times, self.exact, beta)

    def put_variables(self, array: Floats) -> Any:
        """Place a (p, m) array where `run` reads it."""
        return array

    def put_weights(self, array: Floats) -> Any:
        """Place a (..., d + g) array where `run` reads it."""
        return array

    def weights(self, theta: Any) -> Floats:
        """Undo `put_weights`."""
        return np.asarray(theta)

    def run[T](self, function: Callable[..., T], *arguments: Any) -> T:
        return function(*arguments)
