"""The device driver: second-order pair steps in one `lax.while_loop`.

It runs under `jit` and `vmap`, and solves the inside of every block.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsmo.arrays import AnyArray
from jaxsmo.pairs import scores
from jaxsmo.pairs.update import at, take_step
from jaxsmo.qp import optimality
from jaxsmo.qp.problem import DualProblem
from jaxsmo.solvers.momentum import Position, leap

# Pair steps between leaps: shorter runs show the valley less clearly, and a leap costs a few steps.
_RUN = 64


class Iterate(NamedTuple):
    beta: AnyArray  # (m,)
    errors: AnyArray  # (m,)
    steps: AnyArray  # ()


def _largest(values: Array) -> tuple[Array, Array]:
    """Return the index of a nearly largest value, and a bound just above all. None is negative.

    Such floats sort as their bits do, so with the index written over the lowest bits one integer
    maximum gives both. On a CPU that is several times as fast as `argmax`.
    """
    integer = jnp.dtype(f"int{8 * values.dtype.itemsize}")
    low_bits = (1 << (values.size - 1).bit_length()) - 1
    bits = lax.bitcast_convert_type(values, integer)
    key = ((bits & ~low_bits) | jnp.arange(values.size, dtype=integer)).max()
    # Filling the low bits of an infinity would make it a NaN, which ends the loop as it should.
    return (key & low_bits).astype(jnp.int32), lax.bitcast_convert_type(
        key | low_bits, values.dtype
    )


class Goal(NamedTuple):
    """The gap at which to stop. Both are scalars."""

    tol: AnyArray  # for the gap, in the problem's units
    floor: AnyArray  # an absolute gap, below which it is taken to be rounding


def step(
    row: Callable[[Array], Array], diagonal: Array, problem: DualProblem, goal: Goal, state: Iterate
) -> Iterate:
    """Move the second-order pair, or mark the end by complementing the bits of `steps`.

    `row(i)` returns the (m,) kernel values of variable i, in the dtype of the errors.
    """
    # Keep this to eight fused operations: past that, XLA's CPU runtime schedules them as a graph,
    # which costs more than a step of 256 variables does. Hence one counter with no separate flag.
    beta, errors, steps = state
    free = optimality.freedom(problem, beta, errors.dtype)
    low = optimality.extremes(errors, free).low
    i, gap = _largest(scores.violations(errors, free, low))
    unit = optimality.gap_unit(problem, jnp.where(jnp.isfinite(low), low, 0))
    aim = jnp.maximum(jnp.maximum(goal.tol * unit, goal.floor), np.finfo(gap.dtype).tiny)
    is_open = gap > aim
    fall = free.fall[0] if len(low) == 1 else jnp.where(at(problem.groups[0], i), *free.fall)
    row_i = row(i)
    j, _ = _largest(scores.gains(at(errors, i) - errors - fall, row_i, diagonal, at(row_i, i)))
    beta, errors = take_step(problem, beta, errors, (i, j), (row_i, row(j)), is_open)
    return Iterate(beta, errors, jnp.where(is_open, steps + 1, jnp.minimum(steps, ~steps)))


def descend(
    advance: Callable[[Iterate], Iterate],
    problem: DualProblem,
    start: Position,
    max_steps: AnyArray,
    *,
    may_leap: bool = True,
) -> Iterate:
    """Repeat `advance`, a `step` or a vmapped one, from a feasible `start` until the end.

    Leaps halve the steps of a hard problem, and double the time to compile.
    """

    def is_running(state: Iterate, limit: AnyArray = max_steps) -> Array:
        most = jnp.max(state.steps)
        return jnp.logical_and(most >= 0, most < limit)

    def run_and_leap(carried: tuple[Iterate, Position]) -> tuple[Iterate, Position]:
        state, past = carried
        limit = jnp.minimum(jnp.max(state.steps) + _RUN, max_steps)
        *now, steps = lax.while_loop(partial(is_running, limit=limit), advance, state)
        beyond, past = leap(problem, past, Position(*state[:2]), Position(*now), steps >= 0)
        return Iterate(*beyond, steps), past

    first = Iterate(*start, jnp.zeros(start.beta.shape[:-1], jnp.int32))
    if may_leap:
        end, _ = lax.while_loop(lambda both: is_running(both[0]), run_and_leap, (first, start))
    else:
        end = lax.while_loop(is_running, advance, first)
    return end._replace(steps=jnp.maximum(end.steps, ~end.steps))
