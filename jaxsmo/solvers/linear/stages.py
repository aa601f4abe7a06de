"""The proximal point method for a batch of linear SVMs.

A penalty on the distance of β from an anchor rounds off the kinks of the loss over some width, and
leaves a smooth function of θ. Each stage minimises that roughly, anchors β where it has got to, and
narrows the width. The anchors converge to the exact solution whatever the width.
"""

from functools import partial
from typing import Any

import jax
import numpy as np

from jaxsmo._util.arrays import AnyArray, Floats, Mask
from jaxsmo.engines.linear import LinearEngine
from jaxsmo.gram.design import Design, Moments, dot
from jaxsmo.solvers.linear import objective
from jaxsmo.solvers.linear.objective import Problems, Widths
from jaxsmo.solvers.linear.piecewise import MOST_STEPS, Goal, Ramps, minimise, residual_of
from jaxsmo.solvers.linear.preconditioners import Hessian, MeanAndDiagonal
from jaxsmo.solvers.linear.shrinking import ActiveSet

# The pairs below are for conjugate gradients and for Newton's method.
# In the first stage, a row adds at most about this much curvature to the penalty's.
_FIRST_CURVATURE = (8.0, 1e3)
# The first width's share of the targets' spread, if the start is near the solution.
_WARM = 0.2
# The next stage's share of the width. It is kept while stages make fast progress as they are.
_NARROWING, _FAST = (0.5, 0.25), 0.03
# Below this share of the targets' spread, β would be mostly the rounding of its error.
_NARROWEST = 1e-8
# A stage ends when its decrement is this share of the penalty on the distance from the anchor,
# which is expected to fall to the second share in the next.
_SETTLED, _NEXT = 0.7, (0.1, 0.005)
# A problem that needs more iterations than this is too ill-conditioned to gain from float32.
_FLOAT32_ITERATIONS = 20
# A step of at least this length was not spoilt by the rows that were left out.
_WHOLE = 0.7
# Newton's method works on all the rows within so many widths of the margin. Fewer would hardly
# make a step cheaper, and would often spoil it.
_LEAST_REACH = 4


def _steps(
    design: Design,
    moments: Moments | None,
    penalty: AnyArray,
    ramps: Ramps,
    slopes: AnyArray,
    goal: Goal,
) -> tuple[AnyArray, ...]:
    """Minimise by conjugate gradients, or without `moments` by Newton's method.

    Return the shift of θ, the decrement and the residual that are left, and the steps.
    """
    kind: Any = (
        partial(Hessian, design) if moments is None else partial(MeanAndDiagonal.of, moments)
    )
    end = minimise(design, ramps, slopes, penalty, kind, goal)
    return end.shift, end.decrement, residual_of(end.slopes, penalty), end.steps


class Stages:
    """The state of a solve. A number that each problem has is a (p, 1) column on the host.

    One iteration is `descend` and then `settle`.
    """

    def __init__(
        self, engine: LinearEngine, problems: Problems, theta: Floats, *, is_newton: bool
    ) -> None:
        self.engine, self.is_newton, self._needs_float64 = engine, is_newton, is_newton
        self.steps = self.iterations = 0
        variance = engine.variance if is_newton else engine.moments.variance.sum()
        self._width, self._narrowest = _first_width(problems, variance, is_newton, theta)
        self._most_excess = 1.0 if is_newton else engine.moments.excess.max()
        self._excess = engine.placed_moments.excess if self._most_excess > 1 else 1.0
        self.problems = problems.placed(engine.put_variables, engine.put_weights)
        start = engine.put_weights(theta), self._widths
        if theta.any():
            self.point = engine.run(objective.warm_point, engine.exact, self.problems, *start)
        else:
            self.point = engine.run(objective.cold_point, self.problems, *start)
        self._active, self._is_slow = ActiveSet(len(theta)), False
        self._enough = self._last_distance = np.zeros_like(self._width)
        self.summed: tuple[Floats, Floats] | None = None
        self._measured_at: objective.Point | None = None
        self._measure_slopes()

    @property
    def moments(self) -> Moments:
        return self.engine.placed_moments

    @property
    def _widths(self) -> Widths:
        return Widths(self._width, self._excess)

    @property
    def is_smooth(self) -> Mask:
        """The problems whose squared loss is wide enough by itself, so that they need no anchor."""
        return np.asarray(self._width * self._most_excess <= self.problems.is_squared / 2)

    def _measured(self) -> list[Floats]:
        # Only some stopping rules read these, so they are computed on demand.
        if self._measured_at is not self.point:
            ends = self.engine.run(objective.objective_and_slack, self.problems, self.point)
            self._measures, self._measured_at = [*map(np.asarray, ends)], self.point
        return self._measures

    @property
    def objective(self) -> Floats:
        return self._measured()[0]

    @property
    def slack(self) -> Floats:
        return self._measured()[1]

    def _measure_slopes(self) -> None:
        engine, beta = self.engine, self.point.ramps.beta
        sums = engine.sums(beta, self.summed)
        self.summed = beta, sums
        self._slopes, residual = engine.run(objective.slopes_at, self.problems, self.point, sums)
        self.residual = np.asarray(residual)

    def keep(self, chosen: Mask) -> None:
        """Drop the other problems, which are finished."""
        self.problems, self._active.reach = self.problems.take(chosen), self._active.reach[chosen]
        own = ("point", "residual", "_width", "_narrowest", "_slopes")
        for name in (*own, "summed", "_enough", "_last_distance"):
            setattr(self, name, jax.tree.map(lambda part: part[chosen], getattr(self, name)))

    def _active_part(self) -> tuple[Design, Ramps]:
        engine, ramps = self.engine, self.point.ramps
        design = engine.exact if self._needs_float64 else engine.fast
        if self.is_newton:
            self._active.reach = np.maximum(self._active.reach, _LEAST_REACH * self._width)
        if engine.shrinks and engine.is_worth_copying(len(near := self._active.choose(self.point))):
            return design.take(near), Ramps(*(part.take(near, 1) for part in ramps))
        return design, ramps

    def descend(self, residual: Floats) -> None:
        """Minimise on the rows near the margin, and go as far that way as all the rows allow.

        A problem needs no smaller `residual` than the one given.
        """
        engine, problems, before = self.engine, self.problems, self.point
        design, ramps = self._active_part()
        moments = None if self.is_newton else self.moments
        if self._is_slow:
            residual = np.maximum(residual, self._enough)
        goal = Goal(self._enough * (not self._is_slow), np.minimum(residual, self.residual / 2))
        arguments = design, moments, problems.penalty, ramps, self._slopes, goal
        shift, *numbers = engine.run(_steps, *arguments)
        decrement, left, steps = map(np.asarray, numbers)
        self.point, length, scores = engine.run(
            objective.moved, engine.exact, problems, before, self._slopes, shift
        )
        length = np.asarray(length)
        self.steps, self.iterations = self.steps + int(steps), self.iterations + 1
        # Float32 can lose the way downhill altogether, as on columns that are far from zero.
        is_lost = ~((decrement >= 0) & (length > 0)) & (self.residual > residual)
        self._needs_float64 |= bool(is_lost.any()) or self.iterations >= _FLOAT32_ITERATIONS
        # Many steps show a poor preconditioner, whose decrement understates the way left.
        self._is_slow |= not self.is_newton and bool(steps >= MOST_STEPS)
        is_whole = (length > _WHOLE) | (length == 0) | (ramps is before.ramps)
        self._way_left = np.where(is_whole, left if self._is_slow else decrement, np.inf)
        if engine.shrinks:
            self._active.learn(before.ramps, scores, length, is_whole)

    def settle(self, is_last: Mask) -> None:
        """End the stages that are solved well enough, but for those that need only be finished."""
        engine, is_new = self.engine, ~(is_last | self.is_smooth)
        distance = np.zeros_like(self._width)
        if is_new.any():
            found = engine.run(objective.distance, self.problems, self.point, self._widths)
            distance = is_new * np.asarray(found)
        is_new &= self._way_left <= _SETTLED * distance
        self._enough = _SETTLED * distance * np.where(is_new, _NEXT[self.is_newton], 0.5)
        if is_new.any():
            is_stuck = is_new & (distance > _FAST * self._last_distance)
            narrower = np.maximum(_NARROWING[self.is_newton] * self._width, self._narrowest)
            self._width = np.where(is_stuck, np.minimum(narrower, self._width), self._width)
            self._last_distance = np.where(is_new, distance, self._last_distance)
            self._active.reach = np.maximum(self._active.reach, is_new * self._width)
            arguments = self.problems, self.point, self._widths, is_new
            self.point = engine.run(objective.reanchored, *arguments)
        self._measure_slopes()


def _first_width(
    problems: Problems, variance: float, is_newton: bool, theta: Floats
) -> tuple[Floats, Floats]:
    """Return the first stage's width, and the least that any may have."""
    cost, target = problems.cost, problems.target
    total = np.maximum(cost.sum(1, keepdims=True), np.finfo(float).tiny)
    # A classifier's errors matter within its margin, however rare one of the labels is.
    middle = 0 if (np.abs(target) == 1).all() else dot(cost, target) / total
    spread = np.sqrt(dot(cost * (target - middle), target - middle) / total)
    spread = np.where(spread > 0, spread, 1)
    usual = spread * np.where(theta.any(1, keepdims=True), _WARM, 1)
    width = dot(cost, cost) / total * variance / _FIRST_CURVATURE[is_newton]
    width = width if problems.is_squared else np.maximum(width, usual)
    return width, _NARROWEST * np.minimum(spread, 1)
