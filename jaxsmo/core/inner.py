"""The inner loop: second-order pair steps on one working set, in a `lax.while_loop`.

Every SMO engine runs this loop. `Vectors` says how the vectors are stored, and a `Matrix` where the
kernel values come from. Each of the one or two groups of variables is handled as a vector of its
own, because Pallas has no cheap second axis.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsmo._util.arrays import AnyArray
from jaxsmo.core import selection
from jaxsmo.core.extrapolation import Position, extrapolate
from jaxsmo.core.loops import ALL, Measure, Vectors, Window, Windowed, write
from jaxsmo.core.update import Row, as_row, take_step
from jaxsmo.qp.optimality import Masks
from jaxsmo.qp.problem import DualProblem

# Pair steps between extrapolations. Shorter runs show the valley less clearly, and an
# extrapolation costs a few steps.
RUN = 64


class Iterate(NamedTuple):
    beta: AnyArray  # (m,)
    errors: AnyArray  # (m,)
    steps: AnyArray  # () while the loop runs, `_stopped` may have marked it
    # Only windowed vectors keep the masks, because they can update single entries cheaply.
    masks: Masks | None = None
    row_cache: Any = None  # the rows that a `Matrix` has computed so far, if it computes any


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

    def fetch(self, row_cache: Any, i: Array) -> Any:
        """Return a cache from which row i can be read."""
        return row_cache

    def row(self, row_cache: Any, i: Array) -> Row:
        return as_row(self.rows(i))


def _largest(vectors: Vectors, score: Measure, like: Array) -> tuple[Array, Array]:
    """Return the index of a nearly largest score, and whether it is above zero.

    No score is negative. Such floats sort as their bits do, so with the index written over the
    lowest bits one integer maximum finds it. On a CPU that is several times as fast as `argmax`,
    and Pallas has no `argmax` at all.
    """
    integer = np.dtype(f"int{8 * like.dtype.itemsize}").type
    low_bits = integer((1 << (like.size - 1).bit_length()) - 1)

    def keys(window: Window) -> AnyArray:
        bits = lax.bitcast_convert_type(score(window), integer)
        return (bits & ~low_bits) | vectors.index(window, bits)

    key = vectors.reduce("max", keys)
    return (key & low_bits).astype(jnp.int32), key > low_bits


def _masks(problem: DualProblem, beta: Array, dtype: Any, window: Window) -> Masks:
    """Return which way the variables in `window` can move, as one vector for each group."""
    beta, lower, upper, groups = window((beta, problem.lower, problem.upper, list(problem.groups)))

    def mask(can_move: Array, otherwise: float) -> list[Array]:
        members = [can_move & (group != 0) for group in groups] if len(groups) > 1 else [can_move]
        return [jnp.where(member, dtype.type(0), dtype.type(otherwise)) for member in members]

    return Masks(mask(beta < upper, -np.inf), mask(beta > lower, np.inf))


def _refreshed(problem: DualProblem, beta: Array, window: Window, masks: Masks) -> Masks:
    fresh = _masks(problem, beta, masks.up[0].dtype, window)
    written: Masks = jax.tree.map(lambda old, new: write(old, new, window.first), masks, fresh)
    return written


def _aim(problem: DualProblem, goal: Goal, low: list[Array]) -> Array:
    """Return the gap at which to stop, given each group's lowest error."""
    dtype = low[0].dtype
    aim = jnp.maximum(jnp.asarray(goal.floor, dtype), np.finfo(dtype).tiny)
    if goal.tol is None:
        return aim
    offsets = (jnp.where(error < np.inf, error, error.dtype.type(0)) for error in low)
    unit = sum(
        (problem.margin_weights[k] * offset for k, offset in enumerate(offsets)), problem.unit
    )
    return jnp.maximum((goal.tol * unit).astype(dtype), aim)


# The end of the loop is marked in the sign of the count of steps. With a separate flag, a step
# would have more than eight fused operations. XLA's CPU runtime then schedules them as a graph,
# which costs more than a whole step on 256 variables.


def _stopped(steps: Array) -> Array:
    return jnp.minimum(steps, ~steps)


def _goes_on(steps: Array) -> Array:
    return steps >= 0


def _unmarked(steps: Array) -> Array:
    return jnp.maximum(steps, ~steps)


def step(
    matrix: Matrix, problem: DualProblem, goal: Goal, vectors: Vectors, state: Iterate
) -> Iterate:
    """Move the second-order pair, or mark the end if no pair violates the `goal`."""
    beta, errors, steps, stored_masks, row_cache = state
    masks = _masks(problem, beta, errors.dtype, Window()) if stored_masks is None else stored_masks

    # Choose i: the variable of I_up whose error is furthest above the lowest of its group's I_low.
    def lowest(low_mask: Array) -> Array:
        return vectors.reduce("min", lambda window: window(errors) + window(low_mask))

    def violations(window: Window) -> AnyArray:
        return selection.violations(window(errors), window(masks), low, aim)

    low = [lowest(low_mask) for low_mask in masks.low]
    aim = _aim(problem, goal, low)
    i, is_violating = _largest(vectors, violations, errors)
    row_cache = matrix.fetch(row_cache, i)
    row_i, error_i = matrix.row(row_cache, i), vectors.read(errors, i)
    is_first = len(low) == 1 or vectors.for_all(vectors.read(problem.groups[0], i) != 0)

    # Choose j: the variable of I_low, in the same group, with which the objective falls most.
    def gains(window: Window) -> AnyArray:
        low_masks, diagonal = window(masks.low), matrix.diagonal
        low_mask = low_masks[0] if len(low) == 1 else jnp.where(is_first, *low_masks)
        slope = error_i - window(errors) - low_mask
        return selection.gains(slope, row_i(window), window(diagonal), vectors.read(diagonal, i))

    j, _ = _largest(vectors, gains, errors)
    row_cache = matrix.fetch(row_cache, j)
    rows = row_i if row_cache is None else matrix.row(row_cache, i), matrix.row(row_cache, j)

    # Move the pair. A slope of zero moves nothing.
    slope = jnp.where(is_violating, error_i - vectors.read(errors, j), errors.dtype.type(0))
    beta, errors = take_step(problem, beta, errors, (i, j), rows, slope, vectors)
    if stored_masks is not None:
        for index in (i, j):
            stored_masks = _refreshed(problem, beta, Window(index, 1), stored_masks)
    steps = jnp.where(is_violating, steps + 1, _stopped(steps))
    return Iterate(beta, errors, steps, stored_masks, row_cache)


def descend(
    matrix: Matrix,
    problem: DualProblem,
    goal: Goal,
    start: Position,
    vectors: Vectors = ALL,
    row_cache: Any = None,
    *,
    extrapolates: bool = True,
) -> Iterate:
    """Take steps from a feasible `start` until the `goal` is met.

    Extrapolation halves the steps of a hard problem, and doubles the time to compile. Windowed
    vectors always need it, because their masks are made at the start of each run.
    """
    advance = partial(step, matrix, problem, goal, vectors)

    def is_running(state: Iterate, stop: AnyArray = goal.max_steps) -> Array:
        return jnp.logical_and(_goes_on(state.steps), state.steps < stop)

    def run(state: Iterate) -> Iterate:
        if isinstance(vectors, Windowed):
            state = state._replace(
                masks=vectors.loop(partial(_refreshed, problem, state.beta), state.masks)
            )
        stop = jnp.minimum(state.steps + RUN, goal.max_steps)
        return vectors.repeat(advance, state, partial(is_running, stop=stop), RUN)

    def run_and_extrapolate(carried: tuple[Iterate, Position]) -> tuple[Iterate, Position]:
        state, past = carried
        end = run(state)
        before, now = Position(*state[:2]), Position(*end[:2])
        beyond, past = extrapolate(problem, past, before, now, _goes_on(end.steps), vectors)
        return Iterate(*beyond, *end[2:]), past

    masks = None
    if isinstance(vectors, Windowed):
        blank = [jnp.zeros_like(start.errors)] * len(problem.groups)
        masks = Masks(blank, blank)
    first = Iterate(*start, np.int32(0), masks, row_cache)
    if extrapolates:
        end, _ = lax.while_loop(
            lambda both: is_running(both[0]), run_and_extrapolate, (first, start)
        )
    else:
        end = lax.while_loop(is_running, advance, first)
    return end._replace(steps=_unmarked(end.steps))
