"""Newton's method for the convex, piecewise quadratic function that `primal` minimises.

Its gradient at θ is (w, 0) − pull − Aᵀβ, where θ is w followed by the offsets and each variable
β is a clipped linear function of its row of Aθ.
"""

from typing import NamedTuple

import numpy as np

from jaxsmo.arrays import Floats, Indices, Mask

# The most Newton steps in one call, and the most trials in one line search.
_STEPS, _TRIALS = 30, 30
# A line search ends when it has removed all but this share of the derivative.
_FLAT = 0.02
# An offset's own curvature, as a share of one variable's: without any free one it has no other.
_RIDGE = 1e-3


class Ramps(NamedTuple):
    """(m,) variables β = clip(push), whose push falls by `stiffness` for each unit of score."""

    push: Floats
    stiffness: Floats
    lower: Floats
    upper: Floats

    @property
    def beta(self) -> Floats:
        return np.minimum(np.maximum(self.push, self.lower), self.upper)

    def take(self, variables: Indices) -> "Ramps":
        return Ramps(*(field[variables] for field in self))

    def moved(self, scores: Floats) -> "Ramps":
        return self._replace(push=self.push - self.stiffness * scores)


def line_search(ramps: Ramps, scores: Floats, derivative: float, curvature: float) -> float:
    """Return how far to go along a direction that changes the scores by `scores`.

    `derivative` is the function's at the start, and `curvature` that of ½ |w|².
    """
    length, low, high = 1.0, 0.0, np.inf
    before, bends = ramps.beta, ramps.stiffness * scores**2
    for _ in range(_TRIALS if derivative < 0 else 0):
        there = ramps.moved(length * scores)
        beta = there.beta
        slope = derivative + length * curvature - (beta - before) @ scores
        if abs(slope) <= -_FLAT * derivative:
            break
        low, high = (length, high) if slope < 0 else (low, length)
        guess = length - slope / (curvature + bends @ (beta == there.push))
        if low < guess < min(high, 8 * length):
            length = guess
        else:  # the answer can be many powers of ten from one
            length = max(np.sqrt(low * high), high / 16) if high < np.inf else 8 * length
    return float(length)


def minimise(
    A: Floats, ramps: Ramps, theta: Floats, *, is_w: Mask, pull: Floats, enough: float
) -> tuple[Floats, int, bool]:
    """Return a better θ, the steps taken, and whether they ended at the minimum.

    A step that changes the scores by less than `enough`, on average, counts as the last.
    """
    ridge = np.diag(np.where(is_w, 1, _RIDGE * ramps.stiffness.mean()))
    hessian, was_free, length = ridge.copy(), np.zeros(len(A), bool), 0.0
    for steps in range(_STEPS):
        beta = ramps.beta
        is_free = beta == ramps.push
        changes = np.count_nonzero(is_free != was_free)
        if not changes and length == 1:  # the last step was within one quadratic piece
            return theta, steps, True
        if changes > np.count_nonzero(is_free):
            hessian, was_free = ridge.copy(), np.zeros(len(A), bool)
        for sign, rows in ((1, is_free & ~was_free), (-1, was_free & ~is_free)):
            weighted = A[rows] * np.sqrt(ramps.stiffness[rows, None])
            hessian += sign * (weighted.T @ weighted)
        was_free, gradient = is_free, is_w * theta - pull - beta @ A
        direction = np.linalg.solve(hessian, -gradient)
        if not gradient @ direction < 0:  # rounding is all that is left
            return theta, steps, True
        scores = A @ direction
        length = line_search(ramps, scores, gradient @ direction, direction**2 @ is_w)
        theta, ramps = theta + length * direction, ramps.moved(length * scores)
        if length > 0.5 and max(length, 1) * np.sqrt(scores @ scores / len(A)) < enough:
            return theta, steps + 1, True
    return theta, _STEPS, False
