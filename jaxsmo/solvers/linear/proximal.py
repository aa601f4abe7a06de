"""Newton's method on w, for the linear kernel on many more rows than columns.

Pair steps move support vectors to their bounds two at a time, though w settles nearly all at once.
With a penalty on the distance from an anchor, the dual gives each variable from its own error: it
crosses its box as the error changes by a `width`. What remains is a function of w and the offsets.
Each stage minimises that, anchors β there and narrows the width. This is the proximal point method.
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from jaxsmo._util.arrays import Floats, Indices, Mask, Matrix, row_squares
from jaxsmo._util.threads import free_cores, mapper
from jaxsmo.engines.source import Source
from jaxsmo.gram.sparse import Densified
from jaxsmo.qp import optimality
from jaxsmo.qp.problem import DualProblem, make_feasible
from jaxsmo.qp.solution import AIM, Solution, Status, conclude_from_fresh_errors
from jaxsmo.solvers.linear.piecewise import Ramps, Rows, line_search, minimise
from jaxsmo.solvers.settings import Settings
from jaxsmo.solvers.working_set import row_hash

# The first w comes from a sample of this many variables for each column, and at least.
_SAMPLED_PER_COLUMN, _SAMPLED = 32, 1024
# Each stage has this share of the last one's width: narrower ones take more steps than they save.
_NARROWING = 0.25
# A stage ends at a step that moves the scores by this share of the width, until the gap is within
# this multiple of `tol`. From there it is solved exactly.
_ROUGH, _NEARLY_DONE = 0.1, 10
# A stage that is solved exactly has settled when no score moves by this share of the width.
_SETTLED = 1e-6
# Rows are worked on if they are this many times the last change of the scores from moving.
_REACH = 1.5
# Passes over all rows, in all and for one stage, after which pair steps get the problem.
_PASSES, _STAGE_PASSES = 60, 8
# Free variables for each column, and as a share of the support vectors, past which pair steps get
# the problem: they find a smaller model.
_FREE_PER_COLUMN, _SPARE = 2, 0.1
# Values gathered at a time, so that they stay in the processor's cache.
_CHUNK_VALUES = 1 << 15
# Bytes of rows that a thread may copy whatever the cache's size, as it would need for tiles.
_LEAST_BUDGET = 1 << 26


class _Design:
    """The matrix A, with a variable's centred row and then its groups.

    Its copies of rows stay within `budget` bytes.
    """

    def __init__(self, source: Source, problem: DualProblem, budget: int) -> None:
        X: Matrix = source.X.matrix if isinstance(source.X, Densified) else source.X
        self._sample, self._groups = problem.sample, problem.groups.astype(float)
        self._budget, size = budget, 8 * len(problem.sample) * X.shape[1]
        if 2 * len(problem.sample) < source.count and 2 * size <= budget:
            self._budget -= size
            X, self._sample = X[problem.sample], np.arange(len(problem.sample))
        self._X, self._dense = X, X if isinstance(X, np.ndarray) else Densified(X)
        self._width = width = X.shape[1]
        self._centre = np.zeros(width) if source.centre is None else source.centre
        self.is_w = np.arange(width + len(problem.groups)) < width

    def rows(self, variables: Indices) -> Floats:
        A, width = np.empty((len(variables), len(self.is_w))), self._width
        step = _CHUNK_VALUES // width if self._dense is self._X else len(A) + 1
        for start in range(0, len(A), step):
            rows = self._dense[self._sample[variables[start : start + step]]]
            np.subtract(rows, self._centre, out=A[start : start + step, :width])
        A[:, width:] = self._groups[:, variables].T
        return A

    def some(self, variables: Indices) -> Rows:
        return Rows(self.rows, variables, len(self.is_w), self._budget)

    def times(self, theta: Floats) -> Floats:
        w, offsets = theta[: self._width], theta[self._width :]
        return np.asarray((self._X @ w - self._centre @ w)[self._sample] + offsets @ self._groups)

    def transposed_times(self, beta: Floats) -> Floats:
        sums = np.bincount(self._sample, beta, self._X.shape[0]) @ self._X
        return np.concatenate([sums - self._centre * beta.sum(), self._groups @ beta])

    def rounding_scale(self) -> Floats:
        """Return each variable's; the centre counts, since it is subtracted after the products."""
        norms = np.sqrt(row_squares(self._X))
        return np.asarray(norms[self._sample] + np.linalg.norm(self._centre))


class _Stages:
    """The state of one solve: θ, its errors less the offsets, and the present stage's `ramps`."""

    def __init__(self, source: Source, problem: DualProblem, budget: int) -> None:
        self.problem, self.design, self.steps = problem, _Design(source, problem, budget), 0
        self.is_w, self._box = self.design.is_w, problem.upper - problem.lower
        self._sums = np.zeros(len(self.is_w))
        self._sums[~self.is_w] = problem.groups @ problem.start
        self.width = float(problem.target.std() or 1) / 2
        self.theta = self._from_sample()
        self.errors = problem.target - self.design.times(self.theta)
        self._summed, self._total = np.zeros(len(self._box)), np.zeros(len(self.is_w))
        self._anchor(problem.lower + self._box / 2, self.width)
        self.reach = _REACH * self.width
        self._anchor(self.ramps.beta, self.width / 2)

    def _anchor(self, beta: Floats, width: float) -> None:
        stiffness, self.width = self._box / width, width
        push = beta + stiffness * self.errors
        self.ramps = Ramps(push, stiffness, self.problem.lower, self.problem.upper)
        self._is_near: Mask = np.zeros(len(beta), bool)

    def _minimise(
        self, A: Rows, ramps: Ramps, theta: Floats, pull: Floats, enough: float
    ) -> tuple[Floats, bool]:
        theta, steps, is_done = minimise(A, ramps, theta, is_w=self.is_w, pull=pull, enough=enough)
        self.steps += steps
        return theta, is_done

    def _from_sample(self) -> Floats:
        """Solve roughly on a few variables, whose boxes are widened to stand for all."""
        problem, count = self.problem, len(self._box)
        wanted = min(max(_SAMPLED_PER_COLUMN * len(self.is_w), _SAMPLED), count)
        some = np.sort(np.argpartition(row_hash(problem.sample), wanted - 1)[:wanted])
        lower, upper = (bound[some] * (count / wanted) for bound in (problem.lower, problem.upper))
        A, theta, beta = self.design.some(some), np.zeros(len(self.is_w)), np.zeros(wanted)
        for width in (4 * self.width, self.width):
            stiffness = (upper - lower) / width
            at_zero = Ramps(beta + stiffness * problem.target[some], stiffness, lower, upper)
            ramps = at_zero.moved(A.times(theta))
            theta, _ = self._minimise(A, ramps, theta, -self._sums, _ROUGH * width)
            beta = at_zero.moved(A.times(theta)).beta
        return theta

    def advance(self, *, is_rough: bool) -> bool:
        """Minimise on the rows near the margin, and go as far that way as all the rows allow.

        Return whether that ended the stage.
        """
        ramps, theta, beta = self.ramps, self.theta, self.ramps.beta
        self._total += self.design.transposed_times(beta - self._summed)
        self._summed, pull = beta, self._total - self._sums
        self._is_near |= np.abs(ramps.push - beta) <= self.reach * ramps.stiffness
        self._is_near[np.abs(self.errors).argmin()] = True
        near = np.flatnonzero(self._is_near)
        A, enough = self.design.some(near), is_rough * _ROUGH * self.width
        far_pull = pull - A.transposed_times(beta[near])
        goal, is_done = self._minimise(A, ramps.take(near), theta, far_pull, enough)
        direction = goal - theta
        scores = self.design.times(direction)
        derivative = direction @ (self.is_w * theta - pull)
        length = line_search(ramps, scores, derivative, direction**2 @ self.is_w)
        self.theta, self.ramps = theta + length * direction, ramps.moved(length * scores)
        self.errors = self.errors - length * scores
        if is_done and length > 0.7:
            self.reach = max(_REACH * np.sqrt(scores @ scores / len(scores)), self.width)
            return True
        if length > 0.1:  # or else the goal is far off, and tells nothing about rows
            self._is_near |= ramps.moved(scores).beta != beta
        self.reach *= 2
        return False

    def narrow(self) -> None:
        self._anchor(self.ramps.beta, _NARROWING * self.width)

    def gap(self) -> float:
        """Return the gap that β would have if w were exactly its sum of rows."""
        ends = optimality.extremes(self.errors, optimality.masks(self.problem, self.ramps.beta))
        unit = optimality.gap_unit(self.problem, ends.middle + self.theta[~self.is_w])
        return float(ends.gap / unit) if unit > 0 else np.inf

    def is_diffuse(self, beta: Floats) -> bool:
        """Whether β is spread over far more rows than it needs, as it is if many optima tie."""
        free = np.count_nonzero(optimality.is_free(self.problem, beta))
        return bool(free > _FREE_PER_COLUMN * len(self.is_w) + _SPARE * np.count_nonzero(beta))

    def solution(self, tol: float, otherwise: Status = Status.RUNNING) -> Solution:
        """Judge β from errors computed afresh."""
        problem, design = self.problem, self.design
        beta = make_feasible(problem, self.ramps.beta)
        errors = problem.target - design.times(self.is_w * design.transposed_times(beta))
        scale = design.rounding_scale()
        return conclude_from_fresh_errors(
            problem, beta, errors, scale=scale, tol=tol, steps=self.steps, otherwise=otherwise
        )

    def cut_short(self, tol: float) -> Solution | None:
        """Finish the present stage exactly, since only then does β add up to w, and stop there."""
        for _ in range(_STAGE_PASSES):
            before = self.errors
            self.advance(is_rough=False)
            if np.abs(self.errors - before).max() < _SETTLED * self.width:
                break
        end = self.solution(tol, otherwise=Status.MAX_TIME)
        return None if end.status == Status.NONFINITE else end


def solve(source: Source, problem: DualProblem, settings: Settings) -> Solution | None:
    """Solve a tall linear problem with finite boxes: verified, or as far as the deadline allows.

    `None` leaves it to pair steps.
    """
    if not settings.steps_allowed:
        return None
    gap, tol, failures = np.inf, settings.tol, 0
    with np.errstate(all="ignore"), suppress(np.linalg.LinAlgError):
        stages = _Stages(source, problem, max(settings.cache_bytes, _LEAST_BUDGET))
        for _ in range(_PASSES):
            settings.report(0, gap)
            if settings.limit_reached(stages.steps) == Status.MAX_TIME:
                return stages.cut_short(tol)
            if failures == _STAGE_PASSES:
                break
            is_rough, failures = gap > _NEARLY_DONE * tol, failures + 1
            is_done = stages.advance(is_rough=is_rough)
            if stages.steps > settings.max_steps:
                break
            if not is_done:
                continue
            gap = stages.gap()
            if not gap <= AIM * tol:
                stages.narrow()
                failures = 0
            elif not is_rough and (end := stages.solution(tol)).status == Status.CONVERGED:
                return None if stages.is_diffuse(end.beta) else end
    return None


def solve_each(
    source: Source, problems: dict[int, DualProblem], settings: Settings
) -> dict[int, Solution]:
    """Solve the problems on threads, and leave out those that are left to pair steps."""
    threads = min(free_cores(source.workers), len(problems))
    own = replace(settings, cache_bytes=settings.cache_bytes // threads)

    def attempt(number: int) -> dict[int, Solution]:
        end = solve(source, problems[number], own)
        return settings.published({} if end is None else {number: end})

    with mapper(threads) as each:
        return {number: end for ends in each(attempt, problems) for number, end in ends.items()}
