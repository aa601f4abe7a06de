"""Dual coordinate descent, which gets the first try at the squared hinge loss on sparse rows.

Rows of text are nearly orthogonal, so about ten sweeps do what takes conjugate gradients forty
steps. On unscaled or correlated columns the sweeps make no headway, and are soon given up.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxsmo._util.arrays import Floats, Indices
from jaxsmo._util.threads import raise_if_cancelled
from jaxsmo.engines.cpu.sweeps import Pace, Sweeps
from jaxsmo.engines.linear import LinearEngine
from jaxsmo.gram.design import Moments
from jaxsmo.solvers.linear import objective
from jaxsmo.solvers.linear.objective import Point, Problems
from jaxsmo.solvers.linear.piecewise import Ramps
from jaxsmo.solvers.linear.stages import Stages
from jaxsmo.solvers.settings import Settings

# Every row has the intercept's column, which would make all rows alike. A step therefore counts it
# as at most this share of a usual row's square, and the intercept catches up between the sweeps.
_INTERCEPT_SHARE = 0.05
# Steps overshoot by at most this factor. More took no fewer sweeps on text.
_MOST_RELAXATION = 1.6
# Consecutive rows with about this many non-zeros are visited together, because they share the
# processor's cache lines.
_RUN = 128
# Sweeps are given up if so many have not halved the gap, or after so many in all.
_PATIENCE, _MOST_SWEEPS = 12, 200
# The variables are shrunk only if that leaves at most this share of them.
_FEW = 0.75
# A sweep is taken to leave at least this share of the gap.
_FASTEST = 0.2
# Float32 resolves no smaller relative gap than this.
_LEAST_GAP = 1e-6
_TINY = np.finfo(float).tiny


class Measured(NamedTuple):
    """A point with the two parts of its duality gap, in float64, as `Stages` has them."""

    engine: LinearEngine
    problems: Problems
    point: Point
    iterations: int
    objective: Floats
    slack: Floats
    residual: Floats

    @property
    def moments(self) -> Moments:
        """Bound the sizes of A's entries by those of its rows, which spares a pass over them."""
        ones = np.ones(self.engine.columns)
        return Moments(0 * ones, ones, self.engine.squares + 1)


def _measured(
    engine: LinearEngine, problems: Problems, sweeps: Sweeps, intercept: Floats, iterations: int
) -> Measured:
    theta, beta = np.empty_like(problems.sums), np.empty_like(problems.target)
    width = engine.exact.X.shape[1]
    sweeps.read(theta[:, :width], beta)
    theta[:, width:] = intercept[:, None]
    ramps = Ramps(beta, beta, 0, problems.lower, problems.upper).pushed(beta)
    point = Point(theta, problems.target - engine.exact.times(theta), ramps.beta, ramps)
    _, residual = objective.slopes_at(problems, point, engine.exact.transposed_times(ramps.beta))
    primal, slack = objective.objective_and_slack(problems, point)
    return Measured(engine, problems, point, iterations, primal, slack, residual)


def _pace(engine: LinearEngine, problems: Problems, has_intercept: bool) -> Pace:
    square = engine.squares.mean()
    rate = min(_INTERCEPT_SHARE * square, 1 / problems.penalty[-1]) * has_intercept
    # The loss gives the dual a curvature of at least 1 / 2C, and so a condition number.
    condition = 1 + 2 * problems.cost.mean(1) * square
    return Pace(rate, np.minimum(2 / (1 + condition**-0.5), _MOST_RELAXATION))


def _shuffled(variables: Indices, run: int, random: np.random.Generator) -> Indices:
    """Return the variables in a new order. With a fixed one the sweeps would hardly converge."""
    places = (random.permutation(-(-len(variables) // run))[:, None] * run + np.arange(run)).ravel()
    return np.asarray(variables[places[places < len(variables)]])


def descend(
    engine: LinearEngine, problems: Problems, theta: Floats, settings: Settings
) -> Iterator[Measured | Stages]:
    """Yield the points that may be within `tol`, and last the one at which the sweeps end."""
    width, start = engine.exact.X.shape[1], None
    has_intercept, intercept = engine.columns > width, np.zeros(len(theta))
    if theta.any():
        yield (warm := Stages(engine, problems, theta, is_newton=False))
        beta = warm.point.ramps.beta
        start = engine.sums(beta, warm.summed)[:, :width], beta
        intercept = theta[:, width:].sum(1)
    sweeps = Sweeps(engine.swept_rows, problems.cost * problems.target, start)
    penalty, pace = problems.penalty[-1], _pace(engine, problems, has_intercept)
    run, random = max(_RUN * len(engine.squares) // engine.values, 1), np.random.default_rng(0)
    active = every = np.arange(engine.variables)
    aim, gap, record, recorded_at = max(settings.tol, _LEAST_GAP), np.inf, np.inf, 0
    for done in range(1, _MOST_SWEEPS + 1):
        raise_if_cancelled()
        order = _shuffled(active, run, random)
        totals = sweeps.sweep(order, intercept, pace)
        lag = (totals.beta - penalty * totals.intercept) * has_intercept
        intercept = totals.intercept + pace.intercept_rate * lag
        gaps = totals.gap + lag**2 / (2 * penalty)
        last, gap = gap, (gaps / np.maximum(totals.objective, gaps).clip(_TINY)).max()
        settings.report(0, float(gap))
        if gap < record / 2:
            record, recorded_at = gap, done
        # That gap was met on the way, so the one at the end of the sweep is half a sweep further.
        trend = np.clip(np.nan_to_num(gap / last), _FASTEST, 1)
        is_over = done >= min(recorded_at + _PATIENCE, _MOST_SWEEPS) or settings.limit_reached(done)
        if is_over or not np.isfinite(gap) or (gap * trend**0.5 <= aim and active is every):
            yield _measured(engine, problems, sweeps, intercept, done)
            if is_over or not min(gap, aim) > _LEAST_GAP:
                return
            aim = max(min(aim, gap) / 2, _LEAST_GAP)
        # Shrinking leaves out the variables that stay at zero, but not from a last sweep.
        if gap * trend**1.5 > aim:
            near = active[sweeps.clearance(active) <= totals.largest_move.max()]
            active = near if 0 < len(near) <= _FEW * len(every) else every
        elif active is not every:
            active, record = every, np.inf
