"""Two stand-ins for the Hessian, penalty + Aᵀ diag(stiffness of the free variables) A."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from jaxsmo._util.arrays import AnyArray, Floats
from jaxsmo.gram.design import Design, Moments, dot
from jaxsmo.solvers.linear.piecewise import Ramps

# The shares of the columns' variances and of their mean that count. Correlated columns make the
# full diagonal too large, and the free rows have a mean of their own. Set on text and embeddings.
_VARIANCE_SHARE, _MEAN_SHARE = 0.03, 0.02
# An offset that has no penalty gets this share of one variable's stiffness as its own curvature.
_RIDGE = 1e-3
# The shares of its diagonal that are added to a Hessian, in turn, until it seems positive.
_RAISES = (0, *(10.0**power for power in range(-15, 4, 2)))


class MeanAndDiagonal(NamedTuple):
    """The Hessian if the columns were uncorrelated: a diagonal plus the mean row's outer product.

    Rows of text and embeddings share a large mean, along which the curvature is thousands of times
    the usual. Taking that out cuts the steps of conjugate gradients about fivefold.
    """

    inverse: AnyArray  # (p, d + g) of the diagonal
    mean: AnyArray  # (d + g,)
    correction: AnyArray  # (p, d + g) of Sherman and Morrison's formula

    @classmethod
    def of(cls, moments: Moments, penalty: AnyArray, ramps: Ramps) -> MeanAndDiagonal:
        total = (ramps.stiffness * ramps.is_free).sum(1, keepdims=True)
        mean, variance = (part.astype(total.dtype) for part in moments[:2])
        inverse = 1 / (penalty + (penalty == 0) + _VARIANCE_SHARE * total * variance)
        scaled, weight = mean * inverse, _MEAN_SHARE * total
        return cls(inverse, mean, scaled * (weight / (1 + weight * dot(scaled, mean))))

    @property
    def is_exact(self) -> bool:
        return False

    def solve(self, slopes: AnyArray, ramps: Ramps) -> AnyArray:
        scaled = slopes * self.inverse
        scaled -= dot(scaled, self.mean) * self.correction
        return scaled


class Hessian:
    """One problem's Hessian on the host, kept up to date as variables become free and leave."""

    is_exact = True

    def __init__(self, design: Design, penalty: Floats, ramps: Ramps) -> None:
        self._design = design
        self._ridge = np.diag(np.where(penalty > 0, penalty, _RIDGE * ramps.stiffness.mean()))
        self._matrix, self._was_free = self._ridge, np.zeros(ramps.beta.size, bool)

    def solve(self, slopes: Floats, ramps: Ramps) -> Floats:
        is_free, was_free = ramps.is_free[0] & (ramps.stiffness[0] > 0), self._was_free
        if np.count_nonzero(is_free != was_free) > np.count_nonzero(is_free):
            self._matrix, was_free = self._ridge, np.zeros_like(is_free)
        for sign, rows in ((1, is_free & ~was_free), (-1, was_free & ~is_free)):
            if rows.any():
                change = self._design.outer_sum(np.flatnonzero(rows), ramps.stiffness[0])
                self._matrix = self._matrix + sign * change
        self._was_free = is_free
        return np.asarray(_divided(slopes[0], self._matrix))[None]


def _divided(vector: Floats, matrix: Floats) -> Floats:
    """Return a solution that leads downhill. Rounding can hide the penalty from the matrix."""
    # SciPy's Cholesky solver has another BLAS than NumPy's products, and their threads would fight.
    for share in _RAISES:
        raised = matrix + np.diag(share * np.abs(matrix.diagonal())) if share else matrix
        with suppress(np.linalg.LinAlgError):
            if (solution := np.linalg.solve(raised, vector)) @ vector >= 0:
                return solution
    return vector
