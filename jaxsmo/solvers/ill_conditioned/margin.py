"""Tells when a slowly converging problem has no margin worth solving for.

Nu-SVC with a small nu, and any problem with an infinite C, must fit rows that may overlap. A smooth
kernel can always do so in theory, by terms that grow until float64 cannot add them up. Getting that
far takes pair steps hours, and no test tells beforehand whether a thin margin will stop shrinking.
So a margin that is thin and still unresolved gets an allowance of work.
"""

from collections.abc import Callable

import numpy as np

from jaxsmo._util.arrays import Floats
from jaxsmo.qp import optimality
from jaxsmo.qp.problem import DualProblem
from jaxsmo.qp.rounding import gap_rounding
from jaxsmo.qp.solution import UNUSABLE_GAP
from jaxsmo.solvers import working_set

# A margin is thin below the first share of a score's largest term, and unpromising below the other.
_THIN, _UNPROMISING = 1e-4, 1e-9
# Nanoseconds of work allowed, in all and for each pair of variables. For nu-SVC that is about what
# LIBSVM spends, whose tolerance does not shrink with the margin.
_NU_WORK, _NU_PAIR_WORK = 6e8, 10.0
_HARD_WORK, _HARD_PAIR_WORK = 3e9, 1.0
# A problem that shows signs of ending gets this many times as much.
_EXTENSION = 3.5
# A collapsing objective changes about as fast as the work grows; one that levels off, by less than
# this power of it.
_LEVELLING = 0.3
# The work grows by this factor between assessments, each of which recomputes the errors.
_INTERVAL = 1.3


class MarginWatch:
    """Assesses one problem's margin. `scale` and `diagonal` are as for its `Decomposition`."""

    def __init__(self, problem: DualProblem, scale: Floats, diagonal: Callable[[], Floats]) -> None:
        self._problem, self._scale, self._diagonal = problem, scale, diagonal
        pairs, self._allowance = float(len(scale)) ** 2, np.inf
        if problem.margin_weights.any():
            self._allowance = _NU_WORK + _NU_PAIR_WORK * pairs
        elif np.isinf(problem.upper).any():
            self._allowance = _HARD_WORK + _HARD_PAIR_WORK * pairs
        self.due = self._allowance / _INTERVAL  # the work at which to assess it next
        self.most_work = np.inf  # finite while the margin is thin
        self._last: tuple[float, float] | None = None  # the work and objective of the last time

    def _width(self, beta: Floats, errors: Floats) -> float:
        """Estimate the margin in the units of the errors, or infinity if the gap is far below."""
        problem = self._problem
        ends = optimality.extremes(errors, optimality.masks(problem, beta))
        unit = float(optimality.gap_unit(problem, ends.middle))
        if ends.gap < UNUSABLE_GAP * unit:
            return np.inf
        if not problem.margin_weights.any():
            return float(np.abs(problem.target).max())
        # The offsets are as uncertain as the gap, but |w|² / Σ alpha falls steadily to the mean
        # margin of the optimum's support vectors.
        return max(unit, float(abs(beta @ errors) / np.abs(beta).sum()))

    def has_collapsed(self, beta: Floats, errors: Floats, work: float) -> bool:
        """Whether to give up at a point with exact `errors`, which has cost `work`."""
        if self._allowance == np.inf:
            return False
        objective = abs(float(optimality.objective(self._problem, beta, errors)))
        last, self._last = self._last, (work, objective)
        width, term = self._width(beta, errors), np.abs(beta * self._diagonal()).max()
        is_thin = width < _THIN * term
        self.most_work = _EXTENSION * self._allowance if is_thin else np.inf
        self.due = min(max(_INTERVAL * work, self._allowance / _INTERVAL), self.most_work)
        if width <= gap_rounding(self._problem, self._scale, beta):
            return True
        if work < self._allowance or not is_thin:
            return False
        if work >= self.most_work or width < _UNPROMISING * term:
            return True
        # Exact solves soon end a problem whose free variables one block can hold.
        if np.count_nonzero(optimality.is_free(self._problem, beta)) <= working_set.MOST_FREE:
            return False
        if last is None:
            return False
        low, high = sorted((last[1], objective))
        return bool(high > low * (work / last[0]) ** _LEVELLING)
