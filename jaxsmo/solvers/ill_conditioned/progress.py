"""Notices slow convergence and stalls, and spends as much on remedies as the steps have cost."""

from collections import deque
from collections.abc import Callable

import numpy as np

from jaxsmo._util.arrays import Floats
from jaxsmo.qp import optimality
from jaxsmo.qp.problem import DualProblem
from jaxsmo.solvers.ill_conditioned import interior
from jaxsmo.solvers.requests import Products, Requesting
from jaxsmo.solvers.shrinking import PendingUpdate

# Convergence is slow after so many steps for each variable of a block, or of the whole problem.
BLOCK_STEPS, PROBLEM_STEPS = 60, 30
# A block takes at least this many steps for each variable between two exact solves.
_POLISHED_STEPS = 5
# A problem has stalled after this many rounds without a better gap or objective.
_PATIENCE = 30
# Work is counted in nominal nanoseconds, because a clock would make results vary. These are for a
# step on each variable of a block, the rest of a round, and a multiply-add of linear algebra.
_STEP_COST, _ROUND_COST, _ALGEBRA_COST = 1.0, 1e6, 0.03
# The same for a float64 kernel value of narrow rows.
_VALUE_COST = 1.5
# The most bytes of a low-rank factor, of which a restart holds three copies.
_LARGEST_FACTOR = 1 << 28


def exact_errors(problem: DualProblem, beta: Floats, products: Products) -> Requesting[Floats]:
    """Return every variable's error at `beta`, computed afresh in float64."""
    used = np.flatnonzero(beta)
    update = PendingUpdate(np.arange(len(beta)), used, beta[used])
    return np.asarray(problem.target - (yield from products.one(update, is_exact=True)))


class Progress:
    """One problem's record of progress. `diagonal()` gives its variables' own kernel values."""

    def __init__(self, count: int, diagonal: Callable[[], Floats], steps: int) -> None:
        self._count, self._diagonal = count, diagonal
        self.is_slow = self.has_stalled = False
        self._steps, self._work, self._next_restart = 0, 0.0, 0.0
        self._other_work = 0.0
        self._best_gap, self._idle_rounds, self._gained = np.inf, 0, 0.0
        self._losses: deque[float] = deque(maxlen=_PATIENCE)
        if steps:
            self.record(count, steps, gap=np.inf, gain=0.0)

    def step_limit(self, size: int, free: int) -> int:
        """Return the steps that a block may take: if slow, as much work as its exact solve."""
        if not self.is_slow:
            return BLOCK_STEPS * size
        return max(_POLISHED_STEPS * size, int(3 * free**3 * _ALGEBRA_COST / (size * _STEP_COST)))

    def record(self, size: int, steps: int, *, gap: float, gain: float) -> None:
        """Account for a block that began at `gap` and lowered the objective by `gain`."""
        self._steps += steps
        self._work += _ROUND_COST + steps * size * _STEP_COST
        self._gained += abs(gain)
        self._losses.append(-gain)
        # Only rounding makes a block lose, so a gain not well above the recent losses is noise too.
        noise = max(1e-13 * self._gained, 8 * max(self._losses))
        is_better = gap < 0.9 * self._best_gap or gain > noise
        self._best_gap = min(self._best_gap, gap) if is_better else self._best_gap
        self._idle_rounds = 0 if is_better else self._idle_rounds + 1
        if self._idle_rounds >= _PATIENCE:
            self._idle_rounds, self.has_stalled, self.is_slow = 0, self.is_slow, True
            self._losses.clear()  # The noise of float64 is another.
        if steps >= BLOCK_STEPS * size or self._steps > PROBLEM_STEPS * self._count:
            self.is_slow = True

    def record_polish(self, free: int, fixed: int) -> None:
        """Account for an exact solve on `free` variables, of which `fixed` met a bound."""
        self._work += free**2 * (3 * free * _ALGEBRA_COST + fixed * _STEP_COST)

    def record_product(self, values: int) -> None:
        """Account for an update of the errors outside a block, from so many kernel values."""
        self._other_work += self.is_slow * values * _VALUE_COST

    @property
    def total_work(self) -> float:
        """The nanoseconds counted so far, with those of products and restarts."""
        return self._work + self._other_work

    @property
    def wants_restart(self) -> bool:
        return self.is_slow and self._work > self._next_restart

    def _factor(self, products: Products, most: int, enough: float) -> Requesting[Floats | None]:
        """Return Z with K − Z Zᵀ below `enough` or rounding, if `most` columns can do that."""
        remainder, everything = self._diagonal().copy(), np.arange(self._count)
        enough = max(enough, 8 * np.finfo(float).eps * np.abs(remainder).max())
        rows = np.empty((most, self._count))
        for rank in range(most):  # Cholesky's method, taking the largest pivot first
            pivot = np.array([remainder.argmax()])
            if remainder[pivot] <= enough * np.sqrt(rank + 1):
                return rows[:rank].T
            column = yield from products.one(
                PendingUpdate(everything, pivot, np.ones(1)), is_exact=True
            )
            rows[rank] = (column - rows[:rank, pivot[0]] @ rows[:rank]) / np.sqrt(remainder[pivot])
            remainder -= rows[rank] ** 2
        return None

    def restart(
        self,
        problem: DualProblem,
        beta: Floats,
        errors: Floats,
        products: Products,
        *,
        aim: float,
        most_work: float,
    ) -> Requesting[tuple[Floats, Floats] | None]:
        """Return a better β and its errors by the interior-point method, if that is affordable.

        The given `errors` are exact, and `total_work` is not to pass `most_work`.
        """
        self._next_restart = 3 * self._work
        cost = interior.USUAL_STEPS * self._count * _ALGEBRA_COST  # for each rank squared
        affordable = np.sqrt(np.clip(most_work - self.total_work, 0, 2 * self._work) / cost)
        most = int(min(affordable, self._count + 1, _LARGEST_FACTOR / (8 * self._count)))
        Z = yield from self._factor(
            products, most, aim / max(float(np.linalg.norm(beta)), aim, 1e-300)
        )
        if Z is None:
            return None
        self._other_work += cost * Z.shape[1] ** 2
        offsets = optimality.extremes(errors, optimality.masks(problem, beta)).middle
        shift = offsets @ problem.groups
        point = interior.restart(Z, problem, beta, errors - shift)
        new_errors = yield from exact_errors(problem, point, products)
        gain = ((point - beta) * (errors + new_errors - 2 * shift)).sum()
        return (point, new_errors) if gain > 0 else None
