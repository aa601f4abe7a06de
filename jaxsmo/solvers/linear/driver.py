"""Runs a batch of linear SVMs to their verdicts: by conjugate gradients, then by Newton's method.

Conjugate gradients need only products with the rows, which all the problems share. On badly scaled
or strongly correlated columns they take very many steps. So once they have cost as much as Newton's
method would, that takes over from where they are, for one problem at a time.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Protocol

import numpy as np

from jaxsmo._util.arrays import Floats, Indices, Mask
from jaxsmo._util.threads import raise_if_cancelled
from jaxsmo.engines.linear import LinearEngine
from jaxsmo.solvers.linear.objective import Problems
from jaxsmo.solvers.linear.stages import Stages

# The most columns for which Hessians are formed. One then takes 130 MB.
WIDEST_HESSIAN = 4096
# A solve by Newton's method forms about as many outer products as this many times the variables,
# and factors so many Hessians. A multiply-add of either takes about so many nanoseconds.
_OUTER_PRODUCTS, _FACTORS, _MULTIPLY_ADD = 2.0, 20, 0.03
# Below this many multiply-adds for a Hessian, Newton's method is as quick and more exact.
_TRIFLE = 1e6
# Newton's method starts from a sample of this many variables for each column, and at least.
_SAMPLED_PER_COLUMN, _SAMPLED, _SAMPLE_ITERATIONS = 16, 1024, 3


class StoppingRule[T](Protocol):
    """Says when a problem is solved. `numbers` are the places in the batch of those still open."""

    # About how many steps of conjugate gradients a well scaled problem needs.
    usual_steps: int

    def is_last(self, stages: Stages, numbers: Indices) -> Mask:
        """Return the (p, 1) problems that need no other stage, if this one is solved exactly."""

    def residual(self, stages: Stages, numbers: Indices) -> Floats:
        """Return the (p, 1) residual to which a last stage must be solved."""

    def ends(self, stages: Stages, numbers: Indices, is_last: Mask) -> dict[int, T]:
        """Return the results of the problems that are over, by their places among those open."""


def steps_before_newton(engine: LinearEngine, count: int) -> float:
    """Return how many steps on `count` problems cost as much as solving them by Newton's method."""
    costs, variables, columns = engine.costs, engine.variables, engine.columns
    if columns > WIDEST_HESSIAN:
        return np.inf
    if engine.is_host and variables * columns**2 < _TRIFLE:
        return 0
    shared, each = costs.sparse_cost if engine.is_sparse else costs.dense_cost
    own = each * engine.values + costs.vector_cost * (variables + columns)
    step = own + (costs.step_cost + shared * engine.values) / count
    work = _OUTER_PRODUCTS * variables * columns**2 / 2 + _FACTORS * columns**3 / 6
    host = LinearEngine.costs  # Newton's method runs there, wherever the rows are.
    return float((_MULTIPLY_ADD * work + _FACTORS * (host.step_cost + 10 * variables)) / step)


def batches(count: int, most: int, threads: int) -> Iterator[slice]:
    """Cut `count` problems into batches of at `most` so many that keep every thread busy."""
    pieces = -(-count // (max(most, 1) * threads)) * threads
    size = -(-count // pieces)
    return (slice(first, min(first + size, count)) for first in range(0, count, size))


def _iterate[T](
    stages: Stages, rule: StoppingRule[T], numbers: Indices, most_steps: float, ends: dict[int, T]
) -> dict[int, Floats]:
    """Add to `ends` until all the problems are there, or the steps run out. Return the rest's θ."""
    is_last = np.zeros((len(numbers), 1), bool)
    while True:
        raise_if_cancelled()
        for place, end in rule.ends(stages, numbers, is_last).items():
            ends.setdefault(int(numbers[place]), end)
        is_open = np.array([number not in ends for number in numbers])
        if not is_open.any():
            return {}
        if stages.steps >= most_steps:
            theta = stages.engine.weights(stages.point.theta)
            return dict(zip(numbers[is_open].tolist(), theta[is_open], strict=True))
        if stages.engine.is_host and not is_open.all():
            stages.keep(is_open)
            numbers, is_last, is_open = numbers[is_open], is_last[is_open], is_open[is_open]
        is_last |= stages.is_smooth
        residual = np.where(is_last, rule.residual(stages, numbers), 0)
        stages.descend(np.where(is_open[:, None], residual, np.inf))
        is_last = rule.is_last(stages, numbers) | ~is_open[:, None]
        stages.settle(is_last)


def _from_sample(engine: LinearEngine, problem: Problems) -> Floats:
    """Return a rough θ for Newton's method, from a few variables that stand for all."""
    theta, count = np.zeros((1, engine.columns)), engine.variables
    wanted = max(_SAMPLED_PER_COLUMN * engine.columns, _SAMPLED)
    if count < 4 * wanted or not engine.is_worth_copying(wanted):
        return theta
    some = np.sort(np.random.default_rng(0).choice(count, wanted, replace=False))
    part = problem.placed(lambda field: field[:, some] * (count / wanted), np.asarray)
    part = replace(part, target=problem.target[:, some])
    stages = Stages(LinearEngine(engine.exact.take(some)), part, theta, is_newton=True)
    for _ in range(_SAMPLE_ITERATIONS):
        stages.descend(np.zeros((1, 1)))
        stages.settle(np.zeros((1, 1), bool))
    return np.asarray(stages.point.theta)


def solve[T](
    engine: LinearEngine, problems: Problems, theta: Floats, rule: StoppingRule[T]
) -> list[T]:
    """Solve a batch from the (p, d + g) weights `theta`."""
    count, ends = len(theta), dict[int, T]()
    most_steps, starts, spent = steps_before_newton(engine, count), dict(enumerate(theta)), (0, 0)
    with np.errstate(all="ignore"):
        if most_steps > rule.usual_steps:
            stages = Stages(engine, problems, theta, is_newton=False)
            starts = _iterate(stages, rule, np.arange(count), 2 * most_steps, ends)
            spent = stages.steps, stages.iterations
        for number, start in starts.items():
            own = problems.take(slice(number, number + 1))
            start = start[None] if start.any() else _from_sample(engine.on_host(), own)
            stages = Stages(engine.on_host(), own, start, is_newton=True)
            stages.steps, stages.iterations = spent
            _iterate(stages, rule, np.array([number]), np.inf, ends)
    return [ends[number] for number in range(count)]
