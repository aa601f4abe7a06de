"""The inner loop: second-order pair steps on one working set, in a `lax.while_loop`.

Every engine runs this loop. A `span` says how the vectors are stored, and a `Matrix` where the
kernel values come from. Each group of variables is handled as a vector of its own, because a GPU
kernel has no cheap second axis.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsmo._util.arrays import AnyArray
from jaxsmo.core import scores
from jaxsmo.core.extrapolation import Position, extrapolate
from jaxsmo.core.loops import ALL, Measure, Span, Whole, Window, write
from jaxsmo.core.update import Row, as_row, take_step
from jaxsmo.qp.optimality import Masks
from jaxsmo.qp.problem import DualProblem

# Pair steps between extrapolations. Shorter runs show the valley less clearly, and an
# extrapolation costs a few steps.
RUN = 64


class Iterate(NamedTuple):
    beta: AnyArray  # (m,)
    errors: AnyArray  # (m,)
    steps: AnyArray  # ()
    # Only a windowed span keeps the masks, because it can update single entries cheaply.
    masks: Masks | None = None
    memo: Any = None  # of the `Matrix`


class Goal(NamedTuple):
    """When to stop. All are scalars."""

    tol: AnyArray  # for the gap in the problem's units, or `None`
    floor: AnyArray  # an absolute gap that is enough too
    max_steps: AnyArray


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


def _largest(span: Whole, score: Measure, like: Array) -> tuple[Array, Array]:
    """Return the index of a nearly largest score, and whether it is above zero. None is below.

    Such floats sort as their bits do, so with the index written over the lowest bits one integer
    maximum finds it. On a CPU that is several times as fast as `argmax`, and a GPU kernel has
    no `argmax` at all.
    """
    integer = np.dtype(f"int{8 * like.dtype.itemsize}").type
    low_bits = integer((1 << (like.size - 1).bit_length()) - 1)

    def keys(cut: Window) -> AnyArray:
        bits = lax.bitcast_convert_type(score(cut), integer)
        return (bits & ~low_bits) | span.index(cut, bits)

    key = span.reduce("max", keys)
    return (key & low_bits).astype(jnp.int32), key > low_bits


def _masks(problem: DualProblem, beta: Array, dtype: Any, cut: Window) -> Masks:
    """Return which way the variables in `cut` can move, as one vector for each group."""
    beta, lower, upper, groups = cut((beta, problem.lower, problem.upper, list(problem.groups)))

    def mask(can_move: Array, otherwise: float) -> list[Array]:
        members = [can_move & (group != 0) for group in groups] if len(groups) > 1 else [can_move]
        return [jnp.where(member, dtype.type(0), dtype.type(otherwise)) for member in members]

    return Masks(mask(beta < upper, -np.inf), mask(beta > lower, np.inf))


def _refreshed(problem: DualProblem, beta: Array, cut: Window, masks: Masks) -> Masks:
    fresh = _masks(problem, beta, masks.up[0].dtype, cut)
    written: Masks = jax.tree.map(lambda old, new: write(old, new, cut.first), masks, fresh)
    return written


def _aim(problem: DualProblem, goal: Goal, low: list[Array]) -> Array:
    """Return the gap at which to stop, given each group's lowest error."""
    dtype = low[0].dtype
    aim = jnp.maximum(jnp.asarray(goal.floor, dtype), np.finfo(dtype).tiny)
    if goal.tol is None:
        return aim
    offsets = (jnp.where(error < np.inf, error, error.dtype.type(0)) for error in low)
    unit = sum((problem.margin[k] * offset for k, offset in enumerate(offsets)), problem.unit)
    return jnp.maximum((goal.tol * unit).astype(dtype), aim)


def step(matrix: Matrix, problem: DualProblem, goal: Goal, span: Whole, state: Iterate) -> Iterate:
    """Move the second-order pair, or mark the end by complementing the bits of `steps`."""
    # Without windows, keep this to eight fused operations: past that, XLA's CPU runtime schedules
    # them as a graph, which costs more than a step of 256 variables. Hence no separate flag.
    beta, errors, steps, kept, memo = state
    masks = kept or _masks(problem, beta, errors.dtype, Window())

    def lowest(fall: Array) -> Array:
        return span.reduce("min", lambda cut: cut(errors) + cut(fall))

    low = [lowest(fall) for fall in masks.low]
    aim = _aim(problem, goal, low)
    i, is_open = _largest(
        span, lambda cut: scores.violations(cut(errors), cut(masks), low, aim), errors
    )
    memo = matrix.fetch(memo, i)
    row_i, error_i = matrix.row(memo, i), span.read(errors, i)
    is_first = len(low) == 1 or span.for_all(span.read(problem.groups[0], i) != 0)

    def gains(cut: Window) -> AnyArray:
        fall = cut(masks.low[0]) if len(low) == 1 else jnp.where(is_first, *cut(masks.low))
        slope = error_i - cut(errors) - fall
        return scores.gains(slope, row_i(cut), cut(matrix.diagonal), span.read(matrix.diagonal, i))

    j, _ = _largest(span, gains, errors)
    memo = matrix.fetch(memo, j)
    rows = row_i if memo is None else matrix.row(memo, i), matrix.row(memo, j)
    slope = jnp.where(is_open, error_i - span.read(errors, j), errors.dtype.type(0))
    beta, errors = take_step(problem, beta, errors, (i, j), rows, slope, span)
    for index in (i, j):
        kept = kept and _refreshed(problem, beta, Window(index, 1), kept)
    steps = jnp.where(is_open, steps + 1, jnp.minimum(steps, ~steps))
    return Iterate(beta, errors, steps, kept, memo)


def descend(
    matrix: Matrix,
    problem: DualProblem,
    goal: Goal,
    start: Position,
    span: Whole = ALL,
    memo: Any = None,
    *,
    extrapolates: bool = True,
) -> Iterate:
    """Take steps from a feasible `start` until the `goal` is met.

    Extrapolation halves the steps of a hard problem, and doubles the time to compile. A
    windowed span always needs it, because its masks are made at the start of each run.
    """
    advance = partial(step, matrix, problem, goal, span)

    def is_running(state: Iterate, stop: AnyArray = goal.max_steps) -> Array:
        return jnp.logical_and(state.steps >= 0, state.steps < stop)

    def run(state: Iterate) -> Iterate:
        if isinstance(span, Span):
            state = state._replace(
                masks=span.loop(partial(_refreshed, problem, state.beta), state.masks)
            )
        stop = jnp.minimum(state.steps + RUN, goal.max_steps)
        return span.repeat(advance, state, partial(is_running, stop=stop), RUN)

    def run_and_extrapolate(carried: tuple[Iterate, Position]) -> tuple[Iterate, Position]:
        state, past = carried
        end = run(state)
        before, now = Position(*state[:2]), Position(*end[:2])
        beyond, past = extrapolate(problem, past, before, now, end.steps >= 0, span)
        return Iterate(*beyond, *end[2:]), past

    masks = None
    if isinstance(span, Span):
        blank = [jnp.zeros_like(start.errors)] * len(problem.groups)
        masks = Masks(blank, blank)
    first = Iterate(*start, np.int32(0), masks, memo)
    if extrapolates:
        end, _ = lax.while_loop(
            lambda both: is_running(both[0]), run_and_extrapolate, (first, start)
        )
    else:
        end = lax.while_loop(is_running, advance, first)
    return end._replace(steps=jnp.maximum(end.steps, ~end.steps))
