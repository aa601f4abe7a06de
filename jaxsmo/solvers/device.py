"""The device driver: second-order pair steps in one `lax.while_loop`.

It runs under `jit` and `vmap`, and solves the inside of every block.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsmo.arrays import AnyArray
from jaxsmo.loops import ALL, Span, Window, at, write
from jaxsmo.pairs import scores
from jaxsmo.pairs.update import Row, as_row, take_step
from jaxsmo.qp import optimality
from jaxsmo.qp.optimality import Freedom
from jaxsmo.qp.problem import DualProblem
from jaxsmo.solvers.momentum import Position, leap

# Pair steps between leaps: shorter runs show the valley less clearly, and a leap costs a few steps.
_RUN = 64


class Iterate(NamedTuple):
    beta: AnyArray  # (m,)
    errors: AnyArray  # (m,)
    steps: AnyArray  # ()
    # Kept only by a windowed span, which can update single entries cheaply.
    free: Freedom | None = None
    memo: Any = None  # of the `Matrix`


class Goal(NamedTuple):
    """The gap at which to stop. Both are scalars."""

    tol: AnyArray  # for the gap, in the problem's units
    floor: AnyArray  # an absolute gap, below which it is taken to be rounding


@dataclass
class Matrix:
    """A problem's kernel values, in the dtype of its errors. `rows(i)` returns (m,) of them."""

    rows: Any
    diagonal: Array

    def fetch(self, memo: Any, i: Array) -> Any:
        """Return a memo from which row i can be read."""
        return memo

    def row(self, memo: Any, i: Array) -> Row:
        return as_row(self.rows(i))


def _largest(span: Span, score: Callable[[Window], Array], like: Array) -> tuple[Array, Array]:
    """Return the index of a nearly largest score, and a bound just above all. None is negative.

    Such floats sort as their bits do, so with the index written over the lowest bits one integer
    maximum gives both. On a CPU that is several times as fast as `argmax`.
    """
    integer = jnp.dtype(f"int{8 * like.dtype.itemsize}")
    low_bits = (1 << (like.size - 1).bit_length()) - 1

    def best_key(cut: Window) -> Array:
        bits = lax.bitcast_convert_type(score(cut), integer)
        index = jnp.arange(bits.size, dtype=integer)
        return ((bits & ~low_bits) | (index if cut.first is None else index + cut.first)).max()

    key = span.fold(jnp.maximum, best_key, jnp.zeros((), integer))
    # Filling the low bits of an infinity would make it a NaN, which ends the loop as it should.
    return (key & low_bits).astype(jnp.int32), lax.bitcast_convert_type(key | low_bits, like.dtype)


def _refreshed(problem: DualProblem, beta: Array, cut: Window, free: Freedom) -> Freedom:
    fresh = optimality.freedom(problem.through(cut), cut(beta), free.rise.dtype)
    return Freedom(*(write(old, new, cut.first) for old, new in zip(free, fresh, strict=True)))


def step(
    matrix: Matrix, problem: DualProblem, goal: Goal, state: Iterate, span: Span = ALL
) -> Iterate:
    """Move the second-order pair, or mark the end by complementing the bits of `steps`."""
    # Without windows, keep this to eight fused operations: past that, XLA's CPU runtime schedules
    # them as a graph, which costs more than a step of 256 variables. Hence no separate flag.
    beta, errors, steps, kept, memo = state
    free = kept or optimality.freedom(problem, beta, errors.dtype)
    low = span.fold(
        jnp.minimum,
        lambda cut: optimality.extremes(cut(errors), cut(free)).low,
        jnp.full(len(problem.groups), jnp.inf, errors.dtype),
    )
    i, gap = _largest(span, lambda cut: scores.violations(cut(errors), cut(free), low), errors)
    unit = optimality.gap_unit(problem, jnp.where(jnp.isfinite(low), low, 0))
    aim = jnp.maximum(jnp.maximum(goal.tol * unit, goal.floor), np.finfo(gap.dtype).tiny)
    is_open = gap > aim
    memo = matrix.fetch(memo, i)
    row_i = matrix.row(memo, i)

    def gains(cut: Window) -> AnyArray:
        falls = cut(free.fall)
        fall = falls[0] if len(low) == 1 else jnp.where(at(problem.groups[0], i), *falls)
        slope = at(errors, i) - cut(errors) - fall
        return scores.gains(slope, row_i(cut), cut(matrix.diagonal), row_i(Window(i, 1))[0])

    j, _ = _largest(span, gains, errors)
    memo = matrix.fetch(memo, j)
    rows = row_i if memo is None else matrix.row(memo, i), matrix.row(memo, j)
    beta, errors = take_step(problem, beta, errors, (i, j), rows, is_open, span)
    for index in (i, j):
        kept = kept and _refreshed(problem, beta, Window(index, 1), kept)
    steps = jnp.where(is_open, steps + 1, jnp.minimum(steps, ~steps))
    return Iterate(beta, errors, steps, kept, memo)


def descend(
    advance: Callable[[Iterate], Iterate],
    problem: DualProblem,
    start: Position,
    max_steps: AnyArray,
    span: Span = ALL,
    memo: Any = None,
    *,
    may_leap: bool = True,
) -> Iterate:
    """Repeat `advance`, a `step` or a vmapped one, from a feasible `start` until the end.

    Leaps halve the steps of a hard problem, and double the time to compile.
    """

    def is_running(state: Iterate, limit: AnyArray = max_steps) -> Array:
        most = jnp.max(state.steps)
        return jnp.logical_and(most >= 0, most < limit)

    def run(state: Iterate, limit: AnyArray) -> Iterate:
        if state.free is not None:
            state = state._replace(
                free=span.loop(partial(_refreshed, problem, state.beta), state.free)
            )
        return lax.while_loop(partial(is_running, limit=limit), advance, state)

    def run_and_leap(carried: tuple[Iterate, Position]) -> tuple[Iterate, Position]:
        state, past = carried
        end = run(state, jnp.minimum(jnp.max(state.steps) + _RUN, max_steps))
        before, now = Position(*state[:2]), Position(*end[:2])
        beyond, past = leap(problem, past, before, now, end.steps >= 0, span)
        return Iterate(*beyond, *end[2:]), past

    blank = jnp.zeros(problem.groups.shape, start.errors.dtype)
    free = Freedom(blank, blank) if span.is_windowed else None
    first = Iterate(*start, jnp.zeros(start.beta.shape[:-1], jnp.int32), free, memo)
    if may_leap:
        end, _ = lax.while_loop(lambda both: is_running(both[0]), run_and_leap, (first, start))
    else:
        end = run(first, max_steps)
    return end._replace(steps=jnp.maximum(end.steps, ~end.steps))
