"""Newton's method for the convex, piecewise quadratic function that `proximal` minimises.

Its gradient at θ is (w, 0) − pull − Aᵀβ, where θ is w followed by the offsets and each variable
β is a clipped linear function of its row of Aθ.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxsmo._util.arrays import Floats, Indices, Mask

# The most Newton steps in one call, and the most trials in one line search.
_STEPS, _TRIALS = 30, 30
# A line search ends when it has removed all but this share of the derivative.
_FLAT = 0.02
# An offset's own curvature, as a share of one variable's: without any free one it has no other.
_RIDGE = 1e-3
# Values gathered at a time for the Hessian, or when the rows are not stored.
_CHUNK_VALUES = 1 << 20


class Rows:
    """The rows of A for some variables: stored if they fit in `budget` bytes, else read again."""

    def __init__(
        self, read: Callable[[Indices], Floats], variables: Indices, width: int, budget: int
    ) -> None:
        self._read, self._variables, self._step = read, variables, _CHUNK_VALUES // width
        self._stored = read(variables) if 8 * len(variables) * width <= budget else None

    def _chunks(self, places: Indices) -> Iterator[tuple[Indices, Floats]]:
        for start in range(0, len(places), self._step):
            part = places[start : start + self._step]
            yield (
                part,
                self._stored[part]
                if self._stored is not None
                else self._read(self._variables[part]),
            )

    def times(self, theta: Floats) -> Floats:
        if self._stored is not None:
            return self._stored @ theta
        return np.concatenate([A @ theta for _, A in self._chunks(np.arange(len(self._variables)))])

    def transposed_times(self, beta: Floats) -> Floats | float:
        if self._stored is not None:
            return beta @ self._stored
        return sum(beta[part] @ A for part, A in self._chunks(np.flatnonzero(beta)))

    def outer_sum(self, is_used: Mask, weights: Floats) -> Floats | float:
        """Return the weighted sum of the used rows' outer products with themselves."""
        total: Floats | float = 0.0
        for part, A in self._chunks(np.flatnonzero(is_used)):
            A *= np.sqrt(weights[part, None])
            total += A.T @ A
        return total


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
    A: Rows, ramps: Ramps, theta: Floats, *, is_w: Mask, pull: Floats, enough: float
) -> tuple[Floats, int, bool]:
    """Return a better θ, the steps taken, and whether they ended at the minimum.

    A step that changes the scores by less than `enough`, on average, counts as the last.
    """
    ridge = np.diag(np.where(is_w, 1, _RIDGE * ramps.stiffness.mean()))
    hessian, was_free, length = ridge.copy(), np.zeros(len(ramps.push), bool), 0.0
    for steps in range(_STEPS):
        beta = ramps.beta
        is_free = beta == ramps.push
        changes = np.count_nonzero(is_free != was_free)
        if not changes and length == 1:  # the last step was within one quadratic piece
            return theta, steps, True
        if changes > np.count_nonzero(is_free):
            hessian, was_free = ridge.copy(), np.zeros_like(is_free)
        for sign, rows in ((1, is_free & ~was_free), (-1, was_free & ~is_free)):
            hessian += sign * A.outer_sum(rows, ramps.stiffness)
        was_free, gradient = is_free, is_w * theta - pull - A.transposed_times(beta)
        direction = np.linalg.solve(hessian, -gradient)
        if not gradient @ direction < 0:  # rounding is all that is left
            return theta, steps, True
        scores = A.times(direction)
        length = line_search(ramps, scores, float(gradient @ direction), direction**2 @ is_w)
        theta, ramps = theta + length * direction, ramps.moved(length * scores)
        if length > 0.5 and max(length, 1) * np.sqrt(scores @ scores / len(scores)) < enough:
            return theta, steps + 1, True
    return theta, _STEPS, False
