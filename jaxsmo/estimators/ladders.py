"""Solves ladders of problems over one kernel: each rung starts from the solution of the last.

That solution also tells which rows can matter, so a rung is solved on those alone. One float64
product for all the ladders then checks the rows left out and scores the held-out ones.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from jaxsmo.arrays import Floats, Indices, fitting
from jaxsmo.gram.base import Gram, Product, union
from jaxsmo.gram.sources import Source
from jaxsmo.qp.problem import DualProblem, make_feasible
from jaxsmo.qp.solution import Solution, Status, conclude
from jaxsmo.solvers import rounding
from jaxsmo.solvers.whole import WHOLE_SIZES

# Places for each support vector of the last rung, and spare ones, for rows that enter the margin.
_PLACES_PER_VECTOR, _SPARE_PLACES = 1.1, 24
# Attempts on a part of the rows, after which the engine gets the whole problem.
_ATTEMPTS = 3


@dataclass(slots=True)
class Rung:
    """The problems of one fit, and what solving them gives."""

    problems: list[DualProblem]
    scored: Indices  # (h,) the rows whose `values` are wanted
    solutions: list[Solution] = field(default_factory=list)
    values: list[Floats] = field(default_factory=list)  # (h,) each problem's Kβ at those rows


@dataclass
class _Climber:
    """One problem of a ladder's current rung."""

    problem: DualProblem
    solution: Solution | None = None  # the latest, which may be that of the rung below
    errors: Floats | None = None  # at `solution`, if they were computed
    steps: int = 0

    def advance(self, problem: DualProblem) -> "_Climber":
        """Return the climber of the next rung's problem, started near this one's solution."""
        last, end = self.problem, self.solution
        is_usable = end is not None and end.status == Status.CONVERGED
        if end is None or not is_usable or not np.array_equal(last.sample, problem.sample):
            return _Climber(problem)
        bound = problem.upper + problem.lower
        is_bounded = end.beta == last.upper + last.lower
        if not np.isfinite(bound).all():
            return _Climber(problem)
        # With no variable at its bound, a wider box changes nothing.
        ratio = bound[0] / (last.upper[0] + last.lower[0]) if is_bounded.any() else 1.0
        start = make_feasible(problem, np.where(is_bounded, bound, ratio * end.beta))
        return _Climber(problem._replace(start=start), end, self.errors)

    def likely(self) -> Indices | None:
        """Return the variables that are in the solution or nearest to it; `None` for all."""
        if self.solution is None or self.errors is None:
            return None
        problem = self.problem
        errors = self.errors - self.solution.offsets @ problem.groups
        pressure = np.where(
            problem.start != 0, np.inf, np.where(problem.upper > 0, errors, -errors)
        )
        size = _room(int(np.count_nonzero(pressure > 0)), len(errors))
        return np.sort(np.argpartition(pressure, -size)[-size:]) if size else None


def _room(needed: int, count: int) -> int:
    """Return the size of a part for `needed` of `count` variables, or 0 if it saves nothing."""
    wanted = int(_PLACES_PER_VECTOR * needed) + _SPARE_PLACES
    size = fitting(wanted, WHOLE_SIZES)
    return size if wanted <= size < fitting(count, (*WHOLE_SIZES, count)) else 0


def _expand(gram: Gram, rows: Indices, weights: Floats, classes: Indices | None) -> Floats:
    """Return (p, rows) values for (p, n) weights that are mostly zero.

    In one-vs-one a row has a weight only in its own class's problems, so classes go separately.
    """
    used = np.flatnonzero(weights.any(0))
    groups = [used] if classes is None else [used[classes[used] == c] for c in np.unique(classes)]
    values = np.zeros((len(weights), len(rows)))
    for columns in groups:
        if len(columns) and len(rows):
            part = weights[:, columns]
            outputs = np.flatnonzero(part.any(1))
            part = part[outputs[0]] if len(outputs) == 1 else part[outputs].T
            values[outputs] += gram.times(Product(rows, columns, part)).T
    return values


@dataclass
class Ladders:
    """`solve` is the engine on `source`. `classes` (n,) may name each row's one-vs-one class."""

    source: Source
    solve: Callable[[list[DualProblem]], list[Solution]]
    tol: float
    classes: Indices | None = None

    def climb(self, ladders: list[list[Rung]]) -> None:
        """Fill in every rung. Those of one ladder must differ only in their boxes or sums."""
        climbers: list[list[_Climber]] = [[] for _ in ladders]
        for height in range(max(map(len, ladders))):
            rungs, waiting = [], []
            for number, ladder in enumerate(ladders):
                if height < len(ladder):
                    problems, below = ladder[height].problems, climbers[number]
                    moved = map(_Climber.advance, below, problems)
                    climbers[number] = list(moved if height else map(_Climber, problems))
                    rungs += [ladder[height]] * len(problems)
                    waiting += climbers[number]
            is_top = all(len(ladder) <= height + 1 for ladder in ladders)
            values = self._settle(waiting, union([rung.scored for rung in rungs]), is_top)
            for rung, climber, row in zip(rungs, waiting, values, strict=True):
                assert climber.solution is not None
                rung.solutions.append(climber.solution)
                rung.values.append(row[rung.scored])

    def _settle(self, climbers: list[_Climber], scored: Indices, is_top: bool) -> Floats:
        """Solve each problem in full. Return (p, n) values that are right at the `scored` rows."""
        count = self.source.count
        values, waiting = np.zeros((len(climbers), count)), np.arange(len(climbers))
        for attempt in range(_ATTEMPTS + 1):
            team = [climbers[number] for number in waiting]
            parts = [climber.likely() if attempt < _ATTEMPTS else None for climber in team]
            ends = self.solve(
                [
                    c.problem if p is None else c.problem.take(p)
                    for c, p in zip(team, parts, strict=True)
                ]
            )
            weights, needs_errors = np.zeros((len(team), count)), False
            for row, climber, part, end in zip(weights, team, parts, ends, strict=True):
                sample, beta = climber.problem.sample, np.zeros(len(climber.problem.sample))
                beta[slice(None) if part is None else part] = end.beta
                climber.steps += int(end.steps)
                climber.solution = end._replace(beta=beta, steps=np.asarray(climber.steps))
                if end.status == Status.CONVERGED:
                    row[:] = np.bincount(sample, beta, count)
                may_guide = not is_top and _room(np.count_nonzero(beta), len(beta)) > 0
                needs_errors |= part is not None or may_guide
            rows = np.arange(count) if needs_errors else scored
            found = _expand(self.source.exact, rows, weights, self.classes)
            values[np.ix_(waiting, rows)] = found
            is_open = np.zeros(len(team), bool)
            for place, (climber, part) in enumerate(zip(team, parts, strict=True)):
                problem = climber.problem
                climber.errors = (
                    problem.target - found[place, problem.sample] if needs_errors else None
                )
                is_open[place] = part is not None and self._reopen(climber)
            waiting = waiting[is_open]
            if not len(waiting):
                break
        return values

    def _reopen(self, climber: _Climber) -> bool:
        """Judge a part's solution on all the rows; if it fails, make it the problem's start."""
        problem, end = climber.problem, climber.solution
        assert end is not None
        if end.status != Status.CONVERGED:
            return False
        floor = rounding.gap_rounding(problem, self.source.rounding_scale[problem.sample], end.beta)
        climber.solution = conclude(
            problem, end.beta, climber.errors, tol=self.tol, rounding=floor, steps=end.steps
        )
        climber.problem = problem._replace(start=end.beta)
        return bool(climber.solution.status == Status.RUNNING)
