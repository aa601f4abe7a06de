"""Solves paths of problems over one kernel: each point starts from the solution of the last.

That solution also tells which rows can matter, so a point is solved on those alone. The rows left
out are then checked, and any that belong in the solution join the next attempt.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import numpy as np

from jaxsmo._util.arrays import Floats, Indices, rounded_up
from jaxsmo.core.loops import WINDOW
from jaxsmo.engines.source import Source
from jaxsmo.gram.base import MatVec, merged
from jaxsmo.qp import optimality
from jaxsmo.qp.problem import DualProblem, started_near
from jaxsmo.qp.solution import Solution, Status
from jaxsmo.solvers import on_device
from jaxsmo.solvers.settings import Settings
from jaxsmo.solvers.small import is_small

Engine = Callable[[list[DualProblem], Settings], list[Solution]]

# Places in a part beyond the last point's support vectors, for rows that enter the margin.
_SPARE_PLACES = 160
# A problem with nothing to start from begins on this many variables, if its size is in this range.
# A smaller one is solved as quickly whole, and the engine samples a larger one itself.
_SEED, _SEEDED = 512, range(1025, 4097)
# Attempts on a part of the rows, after which the engine gets the whole problem.
_ATTEMPTS = 6
# Steps for each variable after which a second attempt would cost more than parts save.
_CRAWLING_STEPS = 30
# A fast product is trusted to within this many epsilons of the sum of its terms' sizes.
_SAFETY = 4.0


@dataclass(slots=True)
class Point:
    """The problems of one fit, and what solving them gives."""

    problems: list[DualProblem]
    scored: Indices  # (h,) the rows whose `values` are wanted
    position: float  # C, to which the boxes are proportional, or else a negative number
    series: Hashable  # the same for paths that differ only in their fold
    solutions: list[Solution] = field(default_factory=list)
    values: list[Floats] = field(default_factory=list)  # (h,) each problem's Kβ at those rows


def _room(source: Source, needed: int, count: int) -> int:
    """Return the size of a part for `needed` of `count` variables, or 0 if it saves nothing."""
    size: int = rounded_up(needed + _SPARE_PLACES, WINDOW)
    return size if size < count and is_small(source, size) else 0


class _Climber:
    """One problem on its way to a solution, from that of the problem `below`."""

    def __init__(
        self, source: Source, problem: DualProblem, point: Point, below: "_Climber | None"
    ) -> None:
        self.source, self.problem, self.point, self.steps = source, problem, point, 0
        self.is_done = False
        self.solution: Solution  # the latest, which at first is the one below
        self.errors: Floats | None = None  # (m,) under `solution`, in the fast precision
        self.pending: MatVec | None = None  # what would give the errors, if they are wanted
        self.part: Indices | None = None  # the variables of this attempt; `None` for all
        if below is not None and below.solution.status == Status.CONVERGED:
            self._follow(below)

    def _follow(self, below: "_Climber") -> None:
        problem, last, beta = self.problem, below.problem, below.solution.beta
        vectors = int(np.count_nonzero(beta))
        self.solution = below.solution
        is_above = self.point.position != below.point.position  # or else beside it, in another fold
        self.errors = below.errors if is_above else None
        ratio = self.point.position / below.point.position
        if is_above and not problem.start.any() and not (beta == last.upper + last.lower).any():
            # With no variable at its bound, a wider box changes nothing.
            self.solution, self.is_done = self.solution._replace(steps=np.asarray(0)), True
            return
        if self.errors is None and _room(self.source, vectors, len(problem.sample)):
            self.pending = MatVec(problem.sample, *merged(last.sample, beta))
        if not is_above:
            beta = np.bincount(last.sample, beta, problem.sample.max() + 1)[problem.sample]
        is_scaled = self.point.position > 0 and np.isfinite(ratio)
        self.problem = started_near(problem, ratio * beta if is_scaled else beta)

    def pressure(self, errors: Floats) -> Floats:
        """Return how strongly each variable at zero is pushed to leave it; negative if held."""
        for members, offset in zip(self.problem.groups, self.solution.offsets, strict=True):
            errors = errors - offset * members
        return np.where(self.problem.upper > 0, errors, -errors)

    def choose_part(self, *, may_seed: bool) -> None:
        """Take the variables that are in the solution or nearest to it."""
        self.part, count = None, len(self.problem.sample)
        if self.errors is None:
            if may_seed and count in _SEEDED and not self.problem.start.any():
                self.part = np.arange(_SEED) * count // _SEED
        elif self.solution.steps <= _CRAWLING_STEPS * count:
            pressure = np.where(self.problem.start != 0, np.inf, self.pressure(self.errors))
            if size := _room(self.source, int(np.count_nonzero(pressure > 0)), count):
                self.part = np.sort(np.argpartition(pressure, -size)[-size:])

    def accept(self, end: Solution) -> None:
        """Take in the engine's solution of the part."""
        sample, self.errors = self.problem.sample, None
        beta = np.zeros(len(sample))
        if end.status == Status.CONVERGED:  # any other is never used, and may not be finite
            beta[slice(None) if self.part is None else self.part] = end.beta
        self.steps += int(end.steps)
        self.solution = end._replace(beta=beta, steps=np.asarray(self.steps))
        self.is_done = self.part is None or end.status != Status.CONVERGED
        if not self.is_done:
            self.problem = self.problem._replace(start=beta)
            self.pending = MatVec(sample, *merged(sample, beta))


@dataclass
class Paths:
    """Solves points over `source` with an `engine` for that source."""

    source: Source
    engine: Engine
    settings: Settings
    may_warm_start: bool

    @property
    def _is_cold(self) -> bool:
        # One call, whose problems all share a cache or a device, gains more than warm starts do.
        is_shared = self.source.is_expensive or on_device.suits(self.source, self.settings)
        return is_shared or not self.may_warm_start

    def solve(self, paths: list[list[Point]]) -> None:
        """Fill in every point. A path's points ascend, and differ only in their boxes or sums."""
        if self._is_cold:
            self._solve_together(paths)
        else:
            self._solve_in_turns(paths)
        # Points that score the same rows have most of their support vectors in common.
        by_rows = defaultdict(list)
        for point in (point for path in paths for point in path):
            for problem, end in zip(point.problems, point.solutions, strict=True):
                product = MatVec(point.scored, *merged(problem.sample, end.beta))
                by_rows[point.scored.tobytes()].append((point, product))
        for requests in by_rows.values():
            found = self.source.exact.times_each([product for _, product in requests])
            for (point, _), values in zip(requests, found, strict=True):
                point.values.append(values)

    def _solve_together(self, paths: list[list[Point]]) -> None:
        # In this order, problems over the same rows are neighbours and share one matrix.
        climbers = [
            _Climber(self.source, point.problems[place], point, None)
            for path in paths
            for place in range(len(path[0].problems))
            for point in path
        ]
        self._settle(climbers)

    def _solve_in_turns(self, paths: list[list[Point]]) -> None:
        # Of paths that differ in their fold, one goes first and the others start from it.
        leaders = {(path[0].series, path[0].position): n for n, path in enumerate(paths)}
        turns: list[dict[int, tuple[Point, int]]] = [{} for _ in range(max(map(len, paths)) + 1)]
        for number, (first, *rest) in enumerate(paths):
            leader = leaders[first.series, first.position]
            turns[number != leader][number] = first, leader
            for turn, point in zip(turns[2:], rest, strict=False):
                turn[number] = point, number
        tops: dict[int, list[_Climber]] = {}
        for turn in turns:
            for number, (point, guide) in turn.items():
                below = tops.get(guide, [])
                is_alike = len(below) == len(point.problems)
                tops[number] = [
                    _Climber(self.source, problem, point, below[place] if is_alike else None)
                    for place, problem in enumerate(point.problems)
                ]
            self._settle([climber for number in turn for climber in tops[number]])

    def _settle(self, climbers: list[_Climber]) -> None:
        """Solve each problem in full, and give its point the solution."""
        self._find_errors(climbers)
        for attempt in range(_ATTEMPTS + 1):
            waiting = [climber for climber in climbers if not climber.is_done]
            if not waiting:
                break
            for climber in waiting:
                if attempt == _ATTEMPTS:
                    climber.errors = None
                climber.choose_part(may_seed=attempt == 0 and not self._is_cold)
            parts = [c.problem if c.part is None else c.problem.take(c.part) for c in waiting]
            for climber, end in zip(waiting, self.engine(parts, self.settings), strict=True):
                climber.accept(end)
            self._find_errors(waiting)
            for climber in waiting:
                if not climber.is_done:
                    self._check(climber)
        for climber in climbers:
            climber.point.solutions.append(climber.solution)

    def _find_errors(self, climbers: list[_Climber]) -> None:
        products = {c: c.pending for c in climbers if c.pending is not None}
        found = self.source.fast.times_each(list(products.values()))
        for climber, values in zip(products, found, strict=True):
            climber.errors, climber.pending = climber.problem.target - values, None

    def _check(self, climber: _Climber) -> None:
        """Accept a part's verified solution if every variable outside is held at zero.

        Such variables cannot widen the gap, since the offsets lie between its ends.
        """
        problem, errors = climber.problem, climber.errors
        assert errors is not None
        if not optimality.has_free(problem, problem.start).all():
            climber.errors = None  # without a free variable, all the rows decide the offset
            return
        is_outside = np.ones(len(errors), bool)
        is_outside[climber.part] = False
        scale = self.source.rounding_scale[problem.sample]
        rounding = (
            _SAFETY * np.finfo(self.source.fast.dtype).eps * np.abs(scale * problem.start).sum()
        )
        pressure = climber.pressure(errors)
        doubtful = np.flatnonzero(is_outside & ~(pressure < -rounding * scale))
        if len(doubtful) and not (pressure > rounding * scale)[doubtful].any():
            values = self.source.expand(problem.sample[doubtful], problem.sample, problem.start)
            errors[doubtful] = problem.target[doubtful] - values
            pressure = climber.pressure(errors)
        climber.is_done = bool((pressure[doubtful] <= 0).all())
