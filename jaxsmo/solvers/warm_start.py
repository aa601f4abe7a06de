"""Solves the fits of a search that share a kernel, along paths of rising C.

Each point of a path starts from the solution before it. That solution also tells which variables
can matter, so the point is solved on those alone, which usually makes it a small problem. The
variables that were left out are then checked, and any that violate join the next attempt.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import numpy as np

from jaxsmo._util.arrays import Floats, Indices, rounded_up
from jaxsmo.core.loops import WINDOW
from jaxsmo.engines.blocks import largest_whole_problem
from jaxsmo.engines.source import Source
from jaxsmo.gram.base import MatVec, merged
from jaxsmo.qp import optimality
from jaxsmo.qp.problem import DualProblem, started_near
from jaxsmo.qp.solution import Solution, Status

# Solves and verifies a batch of problems over the source's rows.
Solver = Callable[[list[DualProblem]], list[Solution]]

# An attempt has room for this many variables that are not yet support vectors or violators.
_SPARE_VARIABLES = 160
# A problem with nothing to start from begins on a sample of its variables, if its size is in this
# range. A smaller one is solved as quickly whole, and the block driver samples a larger one itself.
_SAMPLE, _SAMPLED_SIZES = 512, range(1025, 4097)
# After this many attempts on a subset of its variables, a problem is solved on all of them.
_ATTEMPTS = 6
# A product is trusted to within this many epsilons of the sum of its terms' sizes.
_SAFETY = 4.0


@dataclass(slots=True)
class Point:
    """The problems of one fit on a path, and what solving them gives."""

    problems: list[DualProblem]
    scored: Indices  # (h,) the rows whose `values` are wanted
    position: float  # C, to which the boxes are proportional, or else minus nu
    series: Hashable  # the same for paths that differ only in their fold
    solutions: list[Solution] = field(default_factory=list)
    values: list[Floats] = field(default_factory=list)  # (h,) each problem's Kβ at those rows


def violations_at_zero(problem: DualProblem, end: Solution, errors: Floats) -> Floats:
    """Return how far each variable at zero violates the KKT conditions, negative if not."""
    excess = errors - end.offsets @ problem.groups
    return np.asarray(np.where(problem.upper > 0, excess, -excess))


@dataclass
class _Attempts:
    """One problem on its way to a solution. The variables outside `subset` stay at zero."""

    problem: DualProblem
    solution: Solution | None = None  # the latest, which at first is that of another problem
    solved_rows: Indices | None = None  # the `sample` of the problem that it solves
    errors: Floats | None = None  # (m,) this problem's under that solution, from fast values
    subset: Indices | None = None  # `None` means all the variables
    steps: int = 0
    is_done: bool = False

    def followed_by(self, problem: DualProblem, ratio: float) -> _Attempts:
        """Start a problem from this solution. It has `ratio` times the C, or is of another fold."""
        last, end = self.problem, self.solution
        if end is None or end.status != Status.CONVERGED:
            return _Attempts(problem)
        if not np.array_equal(problem.sample, last.sample):
            beta = np.bincount(last.sample, end.beta, problem.sample.max() + 1)[problem.sample]
            return _Attempts(started_near(problem, ratio * beta), end, last.sample)
        if not problem.start.any() and not (end.beta == last.upper + last.lower).any():
            # No variable is at its upper bound, so a larger C changes nothing.
            end = end._replace(steps=np.asarray(0))
            return _Attempts(problem, end, last.sample, self.errors, is_done=True)
        return _Attempts(started_near(problem, ratio * end.beta), end, last.sample, self.errors)

    def violations(self) -> Floats:
        assert self.solution is not None and self.errors is not None
        return violations_at_zero(self.problem, self.solution, self.errors)

    def choose_subset(self, largest: int) -> DualProblem:
        """Return the problem on its likeliest support vectors, if `largest` variables hold them."""
        self.subset = None
        count = len(self.problem.sample)
        if self.solution is None and count in _SAMPLED_SIZES and not self.problem.start.any():
            self.subset = np.arange(_SAMPLE) * count // _SAMPLE
        elif self.errors is not None:
            violations = np.where(self.problem.start != 0, np.inf, self.violations())
            size = rounded_up(np.count_nonzero(violations > 0) + _SPARE_VARIABLES, WINDOW)
            if size < count and size <= largest:
                self.subset = np.sort(np.argpartition(violations, -size)[-size:])
        return self.problem if self.subset is None else self.problem.take(self.subset)

    def accept(self, end: Solution) -> bool:
        """Take in the subset's solution, and return whether the other variables need a check."""
        beta, self.errors = np.zeros(len(self.problem.sample)), None
        self.steps += int(end.steps)
        if is_converged := end.status == Status.CONVERGED:  # Any other β may not even be finite.
            beta[slice(None) if self.subset is None else self.subset] = end.beta
        self.solution = end._replace(beta=beta, steps=np.asarray(self.steps))
        self.problem, self.solved_rows = self.problem._replace(start=beta), self.problem.sample
        return is_converged and self.subset is not None

    def is_optimal(self, source: Source) -> bool:
        """Whether the subset's solution is the whole problem's.

        A variable outside that does not violate cannot widen the gap, because the offsets lie
        between the ends of the gap. Errors that rounding leaves in doubt are redone in float64.
        """
        problem, beta = self.problem, self.problem.start
        if not optimality.has_free(problem, beta).all():
            self.errors = None  # Without a free variable, all the rows decide the offset.
            return False
        assert self.subset is not None and self.errors is not None
        scale, violations = source.rounding_scale[problem.sample], self.violations()
        violations[self.subset] = -np.inf
        rounding = _SAFETY * np.finfo(source.fast.dtype).eps * np.abs(scale * beta).sum() * scale
        if (violations > rounding).any():
            return False
        doubtful = np.flatnonzero(~(violations < -rounding))
        values = source.expand(problem.sample[doubtful], problem.sample, beta)
        self.errors[doubtful] = problem.target[doubtful] - values
        return bool((self.violations()[doubtful] <= 0).all())


def _compute_errors(source: Source, states: list[_Attempts]) -> None:
    """Give each problem its errors under its latest solution."""
    products = []
    for state in states:
        assert state.solution is not None and state.solved_rows is not None
        terms = merged(state.solved_rows, state.solution.beta)
        products.append(MatVec(state.problem.sample, *terms))
    for state, values in zip(states, source.fast.times_each(products), strict=True):
        state.errors = state.problem.target - values


def _solve_in_attempts(source: Source, states: list[_Attempts], solver: Solver) -> None:
    largest, states = largest_whole_problem(source.exact), [s for s in states if not s.is_done]

    def could_use_errors(state: _Attempts) -> bool:
        room = min(largest, len(state.problem.sample) - WINDOW) - _SPARE_VARIABLES
        return state.solution is not None and bool(np.count_nonzero(state.solution.beta) <= room)

    _compute_errors(source, [s for s in states if s.errors is None and could_use_errors(s)])
    attempt = 0
    while states:
        attempt += 1
        subsets = [state.choose_subset(largest * (attempt <= _ATTEMPTS)) for state in states]
        states = [s for s, end in zip(states, solver(subsets), strict=True) if s.accept(end)]
        _compute_errors(source, states)
        states = [state for state in states if not state.is_optimal(source)]


def solve_along(source: Source, paths: list[list[Point]], solver: Solver) -> None:
    """Fill in every point. The points of a path ascend, and differ only in their boxes or sums."""
    # Of the paths that differ only in their fold, one leads and the others start from it. A turn
    # lists the points that are solved together, each with its path and the path that it follows.
    leaders = {(path[0].series, path[0].position): number for number, path in enumerate(paths)}
    turns: dict[int, list[tuple[Point, int, int]]] = defaultdict(list)
    for number, (first, *rest) in enumerate(paths):
        leader = leaders[first.series, first.position]
        turns[int(number != leader)].append((first, number, leader))
        for turn, point in enumerate(rest, 2):
            turns[turn].append((point, number, number))
    latest: dict[int, tuple[Point, list[_Attempts]]] = {}
    for _, members in sorted(turns.items()):
        for point, number, followed in members:
            latest[number] = point, _started(point, *latest.get(followed, (point, [])))
        _solve_in_attempts(source, [s for _, n, _ in members for s in latest[n][1]], solver)
        for point, number, _ in members:
            point.solutions = [s.solution for s in latest[number][1] if s.solution is not None]
    _score(source, [point for path in paths for point in path])


def _started(point: Point, last: Point, ends: list[_Attempts]) -> list[_Attempts]:
    if len(ends) != len(point.problems):  # There is no last point, or its fold lacks a class.
        return [_Attempts(problem) for problem in point.problems]
    ratio = point.position / last.position
    ratio = ratio if point.position > 0 and np.isfinite(ratio) else 1.0
    return [end.followed_by(p, ratio) for end, p in zip(ends, point.problems, strict=True)]


def solve_together(source: Source, paths: list[list[Point]], solver: Solver) -> None:
    """Fill in every point by one call of the solver, with no warm starts."""
    points = [point for path in paths for point in path]
    ends = iter(solver([problem for point in points for problem in point.problems]))
    for point in points:
        point.solutions = [next(ends) for _ in point.problems]
    _score(source, points)


def _score(source: Source, points: list[Point]) -> None:
    # Points that score the same rows have most of their support vectors in common.
    by_rows = defaultdict(list)
    for point in points:
        for problem, end in zip(point.problems, point.solutions, strict=True):
            # The β of a problem that did not converge is never used, and may not be finite.
            beta = end.beta if end.status == Status.CONVERGED else np.zeros(len(end.beta))
            product = MatVec(point.scored, *merged(problem.sample, beta))
            by_rows[point.scored.tobytes()].append((point, product))
    for requests in by_rows.values():
        found = source.exact.times_each([product for _, product in requests])
        for (point, _), values in zip(requests, found, strict=True):
            point.values.append(values)
