"""Solves the `DualProblem`s of the linear kernel through w, to a verified KKT gap.

Pair steps move support vectors to their bounds two at a time, though w settles nearly all at once.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from jaxsmo._util.arrays import Floats, Indices, Mask, Matrix
from jaxsmo._util.threads import free_cores, mapper
from jaxsmo.engines.linear import LinearEngine
from jaxsmo.engines.source import Source
from jaxsmo.gram.design import Design
from jaxsmo.gram.sparse import Densified, without_empty_columns
from jaxsmo.qp import optimality
from jaxsmo.qp.problem import DualProblem, make_feasible
from jaxsmo.qp.rounding import gap_rounding
from jaxsmo.qp.solution import AIM, Solution, Status, conclude
from jaxsmo.solvers.linear import driver
from jaxsmo.solvers.linear.objective import Problems
from jaxsmo.solvers.linear.stages import Stages
from jaxsmo.solvers.settings import Settings

# Iterations after which pair steps get the problem, and those that finish a stage after `max_time`.
_ITERATIONS, _OVERTIME = 60, 8
# Conjugate gradients find the support vectors in about so many steps. Pair steps then reach a KKT
# gap sooner than they would.
_HEAD_START = 100
# Free variables for each column, and as a share of the support vectors, past which pair steps get
# the problem: they find a smaller model.
_FREE_PER_COLUMN, _SPARE = 2, 0.1
# Bytes of rows that a thread may copy whatever the cache's size, as it would need for tiles.
_LEAST_BUDGET = 1 << 26


class _ByKKTGap:
    """A `StoppingRule`. It gives a verified solution, a `RUNNING` start, or `None`."""

    usual_steps = 400

    def __init__(
        self, engine: LinearEngine, problems: list[DualProblem], settings: Settings
    ) -> None:
        self._engine, self._problems, self._settings = engine, problems, settings
        self._width, self._overtime = engine.exact.X.shape[1], 0
        self._units = np.ones(len(problems))
        self._row_size = (engine.variance + 1) ** 0.5

    def is_last(self, stages: Stages, numbers: Indices) -> Mask:
        """Use the gap that β would have if w were exactly its sum of rows."""
        point, gaps = stages.point, np.zeros(len(numbers))
        for place, number in enumerate(numbers):
            problem, offsets = self._problems[number], point.theta[place, self._width :]
            movable = optimality.masks(problem, point.ramps.beta[place])
            ends = optimality.extremes(point.errors[place], movable)
            unit = self._units[number] = optimality.gap_unit(problem, ends.middle + offsets)
            gaps[place] = ends.gap / unit if unit > 0 else np.inf
        self._settings.report(0, float(gaps.max()))
        return (gaps[:, None] <= AIM * self._settings.tol) | bool(self._overtime)

    def residual(self, stages: Stages, numbers: Indices) -> Floats:
        """Allow slopes that could change a usual row's score by about `tol`."""
        return np.asarray((self._settings.tol * self._units[numbers, None] / self._row_size) ** 2)

    def _solution(self, problem: DualProblem, beta: Floats, steps: int) -> Solution:
        """Judge β from errors computed afresh."""
        design, beta = self._engine.exact, make_feasible(problem, beta)
        theta = design.transposed_times(beta[None])
        theta[:, self._width :] = 0
        errors = problem.target - design.times(theta)[0]
        # The centre counts, since it is subtracted after the products.
        offset = 0 if design.centre is None else np.linalg.norm(design.centre)
        rounding = gap_rounding(
            problem, np.resize(self._engine.squares**0.5 + offset, len(beta)), beta
        )
        limit = Status.MAX_TIME if self._overtime else Status.RUNNING
        tol = self._settings.tol
        return conclude(
            problem, beta, errors, tol=tol, rounding=rounding, steps=steps, otherwise=limit
        )

    def _is_diffuse(self, problem: DualProblem, beta: Floats) -> bool:
        """Whether β is spread over far more rows than it needs, as it is if many optima tie."""
        free = np.count_nonzero(optimality.is_free(problem, beta))
        return bool(
            free > _FREE_PER_COLUMN * self._engine.columns + _SPARE * np.count_nonzero(beta)
        )

    def ends(self, stages: Stages, numbers: Indices, is_last: Mask) -> dict[int, Solution | None]:
        settings = self._settings
        self._overtime += settings.limit_reached(stages.steps) == Status.MAX_TIME
        is_spent = stages.iterations >= _ITERATIONS and not self._overtime
        if is_spent or stages.steps > settings.max_steps:
            return dict.fromkeys(range(len(numbers)))
        # Only when a stage is solved exactly does β add up to w.
        is_solved = is_last & (stages.residual <= self.residual(stages, numbers))
        is_handed_over = not (stages.is_newton or self._overtime) and stages.steps >= _HEAD_START
        ends: dict[int, Solution | None] = {}
        for place in np.flatnonzero(
            is_solved | is_handed_over | (self._overtime > _OVERTIME)
        ).tolist():
            problem = self._problems[numbers[place]]
            end = self._solution(problem, stages.point.ramps.beta[place], stages.steps)
            if end.status == Status.RUNNING and is_handed_over:
                ends[place] = end
            elif end.status != Status.RUNNING:
                is_usable = end.status == Status.MAX_TIME or (
                    end.status == Status.CONVERGED and not self._is_diffuse(problem, end.beta)
                )
                ends[place] = end if is_usable else None
        return ends


def _stored(source: Source) -> Matrix:
    return source.X.matrix if isinstance(source.X, Densified) else source.X


def _design(source: Source, problem: DualProblem) -> Design:
    X, rows = _stored(source), problem.sample[: problem.row_count]
    X = X if np.array_equal(rows, np.arange(source.count)) else X[rows]
    X, columns = without_empty_columns(X)
    centre = None if source.centre is None else source.centre[columns]
    return Design.of(X, problem.groups.astype(float), centre)


def _solve_batch(
    source: Source, problems: list[DualProblem], settings: Settings
) -> list[Solution | None]:
    """Solve problems with the same rows and groups: verified, or as far as the deadline allows.

    `None` leaves a problem to pair steps.
    """
    if not settings.steps_allowed:
        return [None] * len(problems)
    engine = LinearEngine(_design(source, problems[0]), max(settings.cache_bytes, _LEAST_BUDGET))
    penalty = (np.arange(engine.columns) < engine.exact.X.shape[1]).astype(float)
    target, lower, upper = (np.stack(field) for field in list(zip(*problems, strict=True))[:3])
    sums = np.zeros((len(problems), engine.columns))
    sums[:, penalty == 0] = [problem.groups @ problem.start for problem in problems]
    batch = Problems(target, lower, upper, upper - lower, sums, penalty, is_squared=False)
    return driver.solve(engine, batch, np.zeros_like(sums), _ByKKTGap(engine, problems, settings))


def solve(
    source: Source, problems: dict[int, DualProblem], settings: Settings
) -> dict[int, Solution]:
    """Solve the problems in batches on threads, and leave out those left to pair steps."""
    threads = min(free_cores(source.workers), len(problems))
    own, alike = replace(settings, cache_bytes=settings.cache_bytes // threads), defaultdict(list)
    for number, problem in problems.items():
        alike[problem.sample.tobytes(), problem.groups.tobytes()].append(number)
    batches = []
    for numbers in alike.values():
        size = len(problems[numbers[0]].sample) + min(source.X.shape[1], _stored(source).size)
        cuts = driver.batches(len(numbers), LinearEngine.costs.batch_values // size, threads)
        batches += [numbers[some] for some in cuts]

    def attempt(numbers: list[int]) -> dict[int, Solution]:
        ends = _solve_batch(source, [problems[number] for number in numbers], own)
        return settings.published({n: end for n, end in zip(numbers, ends, strict=True) if end})

    with mapper(threads) as each:
        return {number: end for ends in each(attempt, batches) for number, end in ends.items()}
