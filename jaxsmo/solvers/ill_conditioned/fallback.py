"""A usable model for a problem whose optimum float64 cannot hold.

When kernel values times C pass about 1e15, the terms of a score cancel to less than their rounding,
and the solver ends among noise. The same problem with a smaller C has a solution that float64 does
resolve. It is not the optimum, but its loss can be far lower than that of the noise.
"""

from collections.abc import Callable

import numpy as np

from jaxsmo._util.arrays import Floats
from jaxsmo.qp.problem import DualProblem
from jaxsmo.qp.rounding import gap_rounding
from jaxsmo.qp.solution import UNUSABLE_GAP, Solution, Status, conclude
from jaxsmo.solvers.ill_conditioned.progress import exact_errors
from jaxsmo.solvers.requests import Products, Requesting

# The share of the targets that rounding may reach with the smaller C.
_RESOLUTION = 0.01


def _with_smaller_c(problem: DualProblem, scale: Floats, end: Solution) -> DualProblem | None:
    """Return the problem with a C that float64 can serve, if rounding has spoilt its `end`."""
    if end.status not in (Status.ROUNDING, Status.STALLED):
        return None
    size, widths = np.abs(problem.target).max(), problem.upper - problem.lower
    has_c = size > 0 and np.isfinite(widths).all()
    if not has_c or end.gap < UNUSABLE_GAP * size:
        return None
    # The rounding of any solution: every variable is at a bound, and their signs cancel.
    worst = gap_rounding(problem, scale, widths * np.resize([1, -1], len(widths)))
    if not UNUSABLE_GAP * size < worst < np.inf:
        return None
    return problem.scaled(_RESOLUTION * size / worst)


def _loss(problem: DualProblem, errors: Floats, offsets: Floats) -> float:
    """Return the primal's loss term, which is C times the sum of the slacks."""
    excess = errors - offsets @ problem.groups
    return float(np.maximum(problem.upper * excess, problem.lower * excess).sum())


def usable(
    problem: DualProblem,
    end: Solution,
    scale: Floats,
    products: Products,
    solve: Callable[[DualProblem], Requesting[Solution]],
) -> Requesting[Solution]:
    """Return `end`, or the solution for a smaller C if that fits better. Its gap is a true one."""
    smaller = _with_smaller_c(problem, scale, end)
    if smaller is None:
        return end
    other = yield from solve(smaller)
    steps = end.steps + other.steps
    errors = yield from exact_errors(problem, end.beta, products)
    other_errors = yield from exact_errors(problem, other.beta, products)
    if not _loss(problem, other_errors, other.offsets) < _loss(problem, errors, end.offsets):
        return end._replace(steps=steps)
    gap = conclude(problem, other.beta, other_errors, tol=0, rounding=0, steps=steps).gap
    if len(problem.groups) > 1:
        # Nu-SVR makes up its sums by raising both variables of every row, which frees them all.
        gap = max(np.ptp(other_errors[members]) for members in problem.groups)
    return other._replace(gap=gap, steps=steps, status=np.asarray(Status.ROUNDING))
