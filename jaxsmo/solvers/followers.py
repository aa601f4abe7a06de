"""Cuts down the problems of folds that have nearly the same rows, as in leave-one-out.

One fold leads, and is solved in full. The others start from its solution, on its support vectors
and the variables nearest its margin. Their kernels may differ a little from the leader's.
"""

import numpy as np

from jaxsmo._util.arrays import Floats, Indices, Mask, rounded_up
from jaxsmo.qp import optimality
from jaxsmo.qp.problem import DualProblem, make_feasible
from jaxsmo.qp.solution import Solution, Status
from jaxsmo.solvers.warm_start import violations_at_zero

# A follower has room for at least this many variables besides the leader's support vectors.
_SPARE_VARIABLES = 48
# Of those, this many are kept for the rows that the leader holds out.
_UNSEEN_VARIABLES = 12
# Its size is a multiple of this, because each size is a program of its own.
_GRAIN = 64


def _keys(problem: DualProblem) -> Indices:
    """Name each variable by its row and its sign, which are the same in every fold."""
    return np.asarray(2 * problem.sample + (problem.upper > 0))


class Follower:
    """A problem that is first solved on a `part` of its variables, those that `is_inside` marks."""

    def __init__(self, problem: DualProblem, is_inside: Mask) -> None:
        self._problem = problem
        self._inside, self._outside = is_inside.nonzero()[0], (~is_inside).nonzero()[0]
        self.part = problem.take(self._inside)
        self.unchecked: Indices = problem.sample[self._outside]  # the other variables' rows

    def completed(self, end: Solution, values: Floats) -> Solution:
        """Extend the part's solution to the whole problem, given its Kβ at the `unchecked` rows.

        It is `RUNNING` again if another variable violates, or if no free one sets the offset.
        """
        beta, errors = np.zeros(len(self._problem.sample)), self._problem.target.copy()
        beta[self._inside] = end.beta
        errors[self._outside] -= values
        is_open = end.status == Status.CONVERGED and not (
            (violations_at_zero(self._problem, end, errors)[self._outside] <= 0).all()
            and optimality.has_free(self.part, end.beta).all()
        )
        return end._replace(beta=beta, status=Status.RUNNING if is_open else end.status)


class Leader:
    """A problem with its solution, whose Kβ at all the rows of the table are the (n,) `values`."""

    def __init__(self, problem: DualProblem, end: Solution, values: Floats) -> None:
        keys, length = _keys(problem), 2 * len(values)
        self._beta = np.bincount(keys, end.beta, length)
        violations = violations_at_zero(problem, end, problem.target - values[problem.sample])
        order = np.argsort(np.where(end.beta != 0, -np.inf, -violations))
        size = rounded_up(np.count_nonzero(end.beta) + _SPARE_VARIABLES, _GRAIN)
        self._is_likely = np.ones(length, bool)
        self._is_likely[keys[order[size - _UNSEEN_VARIABLES :]]] = False

    def follower(self, problem: DualProblem) -> Follower:
        keys = _keys(problem)
        start = make_feasible(problem, self._beta[keys])
        return Follower(problem._replace(start=start), self._is_likely[keys] | (start != 0))
