"""Solves for the weights of `LinearSVC` and `LinearSVR`, to a verified relative duality gap."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxsmo._util.arrays import AnyArray, Floats, Indices, Mask
from jaxsmo._util.threads import mapper
from jaxsmo.engines.cpu.sweeps import BATCH_SIZES
from jaxsmo.engines.linear import LinearEngine
from jaxsmo.gram.design import Moments, dot
from jaxsmo.qp.solution import AIM, Status
from jaxsmo.solvers.linear import coordinates, driver
from jaxsmo.solvers.linear.coordinates import Measured
from jaxsmo.solvers.linear.objective import Point, Problems
from jaxsmo.solvers.linear.stages import Stages
from jaxsmo.solvers.settings import Settings

# A float64 sum is trusted to within this many epsilons of the size of its terms.
_SAFETY = 4.0
# Iterations without a tenth off the gap, after which a problem is given up.
_PATIENCE = 40
# Until the gap is below this, stages can narrow for many iterations without changing it.
_NEAR = 0.5
# The steps of conjugate gradients on well scaled rows, for the plain and for the squared loss.
_USUAL_STEPS = (80, 40)
# A problem that the sweeps leave with any other status may still be solved by gradient steps.
_FINAL = (Status.CONVERGED, Status.MAX_STEPS, Status.MAX_TIME)


class Weights(NamedTuple):
    """One problem's result."""

    theta: Floats  # (d + g,)
    objective: float
    gap: float  # the share of the objective by which it may exceed the optimum
    iterations: int
    status: Status


def _rounding(problems: Problems, point: Point, moments: Moments) -> AnyArray:
    """Estimate the float64 error of a duality gap: that of the errors, and that of the slopes."""
    beta, size, epsilon = (
        point.ramps.beta * moments.excess**0.5,
        moments.size,
        _SAFETY * np.finfo(float).eps,
    )
    of_errors = abs(beta).sum(1, keepdims=True) * dot(abs(point.theta), size)
    of_errors += dot(abs(point.ramps.beta), abs(problems.target))
    return epsilon * of_errors + epsilon**2 * dot(beta, beta) * dot(size, size) / 2


class _ByDualityGap:
    """A `StoppingRule` of `count` problems. Each keeps the best weights that it has had."""

    def __init__(self, count: int, settings: Settings, *, is_squared: bool) -> None:
        self.usual_steps, self._settings = _USUAL_STEPS[is_squared], settings
        self._best: list[Weights | None] = [None] * count
        self._record, self._recorded_at = np.full(count, np.inf), np.zeros(count)

    def is_last(self, stages: Stages, numbers: Indices) -> Mask:
        return np.asarray(stages.slack <= self._settings.tol * stages.objective / 2)

    def residual(self, stages: Stages, numbers: Indices) -> Floats:
        return np.asarray(AIM * self._settings.tol * stages.objective - stages.slack).clip(0)

    def _limit(self, number: int, gap: float, iterations: int) -> Status:
        if gap < 0.9 * self._record[number] or (gap > _NEAR and self._record[number] > _NEAR):
            self._record[number], self._recorded_at[number] = gap, iterations
        if iterations > self._recorded_at[number] + _PATIENCE:
            return Status.STALLED
        return self._settings.limit_reached(iterations)

    def ends(
        self, stages: Stages | Measured, numbers: Indices, is_last: Mask | None = None
    ) -> dict[int, Weights]:
        engine, tol, objectives = stages.engine, self._settings.tol, stages.objective[:, 0]
        unit = np.where(objectives > 0, objectives, 1)
        gaps = np.maximum(stages.slack + stages.residual, 0)[:, 0] / unit
        rounding = np.zeros(len(gaps))
        if gaps.min() <= max(tol, np.finfo(np.float32).eps):
            arguments = stages.problems, stages.point, stages.moments
            rounding = np.asarray(engine.run(_rounding, *arguments))[:, 0] / unit
        thetas, ends = engine.weights(stages.point.theta), {}
        for place, (number, gap) in enumerate(zip(numbers, gaps, strict=True)):
            status = self._limit(number, gap, stages.iterations)
            if gap + rounding[place] <= tol:
                status = Status.CONVERGED
            elif not np.isfinite(gap):
                status = Status.NONFINITE
            elif gap <= rounding[place] > tol / 2:
                status = Status.ROUNDING
            now, best = (
                Weights(thetas[place], objectives[place], gap, 0, status),
                self._best[number],
            )
            if best is None or status == Status.CONVERGED or now.objective <= best.objective:
                self._best[number] = best = now
            if status != Status.RUNNING:
                ends[place] = best._replace(
                    theta=best.theta.copy(), iterations=stages.iterations, status=status
                )
        self._settings.report(0, float(gaps.max()))
        return ends


def _by_gradients(
    engine: LinearEngine, problems: Problems, theta: Floats, settings: Settings
) -> list[Weights]:
    rule = _ByDualityGap(len(theta), settings, is_squared=problems.is_squared)
    return driver.solve(engine, problems, theta, rule)


def _by_sweeps(
    engine: LinearEngine, problems: Problems, theta: Floats, settings: Settings
) -> list[Weights]:
    """Solve by coordinate descent, and leave to gradient steps what that does not finish."""
    numbers, ends = np.arange(len(theta)), dict[int, Weights]()
    rule = _ByDualityGap(len(theta), settings, is_squared=problems.is_squared)
    with np.errstate(all="ignore"):
        for last in coordinates.descend(engine, problems, theta, settings):
            judged = rule.ends(last, numbers).items()
            ends = {number: end for number, end in judged if end.status in _FINAL} | ends
            if len(ends) == len(theta):
                break
    if rest := [number for number in range(len(theta)) if number not in ends]:
        is_near = last.slack + last.residual < _NEAR * last.objective
        start = np.where(is_near, last.point.theta, theta)
        left = replace(settings, max_steps=settings.max_steps - last.iterations)
        found = _by_gradients(engine, problems.take(rest), start[rest], left)
        for number, end in zip(rest, found, strict=True):
            ends[number] = end._replace(iterations=last.iterations + end.iterations)
    return [ends[number] for number in range(len(theta))]


def solve(
    engine: LinearEngine,
    pose: Callable[[slice], Problems],
    theta: Floats,
    settings: Settings,
    *,
    may_sweep: bool,
) -> list[Weights]:
    """Solve p problems from their (p, d + g) `theta`. `pose` builds some, to bound the memory."""
    # Where Newton's method is the cheaper from the start, it is so for the sweeps too.
    is_swept = may_sweep and driver.steps_before_newton(engine, len(theta)) > _USUAL_STEPS[0]
    by_method = _by_sweeps if is_swept else _by_gradients
    method = "coordinate descent" if is_swept else "gradient steps"
    settings.explain(f"{method}, on the {'CPU' if engine.is_host else 'accelerator'}")

    def solve_batch(some: slice) -> list[Weights]:
        ends = by_method(engine, pose(some), theta[some], settings)
        settings.report(len(ends), max(end.gap for end in ends))
        return ends

    most = engine.costs.batch_values // (engine.variables + engine.columns)
    most = min(most, BATCH_SIZES[-1]) if is_swept else most
    threads = min(engine.threads, len(theta))
    if threads > 1:  # Each thread would otherwise convert the rows for itself.
        _ = engine.swept_rows if is_swept else engine.fast
    with mapper(threads) as each:
        batches = driver.batches(len(theta), most, threads)
        return [end for ends in each(solve_batch, batches) for end in ends]
