"""Leaves the rows that are far from the margin out of the linear solver's steps, on the host."""

import numpy as np

from jaxsmo._util.arrays import Floats, Indices, Mask
from jaxsmo.gram.design import dot
from jaxsmo.solvers.linear.objective import Point
from jaxsmo.solvers.linear.piecewise import Ramps

# Rows are worked on if they are this many times the last change of the scores from moving.
_REACH = 1.5
# When a step is cut short, the rows that this many times its length would move are to blame.
_BLAMED = 8


class ActiveSet:
    """The variables that some problem of a batch may soon move. `reach` is a (p, 1) error."""

    def __init__(self, count: int) -> None:
        self.reach = np.full((count, 1), np.inf)
        self._is_kept: Mask | bool = False

    def choose(self, point: Point) -> Indices:
        ramps = point.ramps
        if not np.isfinite(self.reach).all():
            return np.arange(ramps.beta.shape[1])
        is_near = (np.abs(ramps.push - ramps.beta) < self.reach * ramps.stiffness).any(0)
        is_near[np.abs(point.errors).argmin(1)] = True
        self._is_kept = is_near | self._is_kept
        return np.flatnonzero(self._is_kept)

    def learn(self, ramps: Ramps, scores: Floats, length: Floats, is_whole: Mask) -> None:
        """Take in a step from `ramps`. The set only grows until a step goes the whole way."""
        change = np.sqrt(dot(scores, scores) / scores.shape[1])
        self.reach = np.where(
            is_whole, _REACH * change, np.maximum(2 * self.reach, length * change)
        )
        if is_whole.all():
            self._is_kept = False
            return
        further = ramps.push - np.minimum(_BLAMED * length, 1) * ramps.stiffness * scores
        self._is_kept = self._is_kept | (ramps.pushed(further).beta != ramps.beta).any(0)
