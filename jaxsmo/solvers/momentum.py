"""A line search along the recent movement of β, between runs of pair steps.

On an ill-conditioned problem pairs zigzag down a valley, and their net movement points along it.
This is the method of parallel tangents. It needs no kernel values: the change of the errors is
K times the movement.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmo.qp.problem import DualProblem

# A leap is at most this many times the movement, whose rounding it multiplies too.
_LONGEST = 8.0
# A slope or a movement within this many epsilons of rounding is noise, which leaps would multiply.
_NOISE = 256


class Position(NamedTuple):
    """Both are (m,), after any batch axes."""

    beta: Array
    errors: Array


def _either(is_first: Array, first: Position, second: Position) -> Position:
    return Position(*(jnp.where(is_first, *both) for both in zip(first, second, strict=True)))


def leap(
    problem: DualProblem, past: Position, before: Position, now: Position, may_move: Array
) -> tuple[Position, Position]:
    """Return the best point on the line from `past` through `now`, and the next leap's past.

    The last run of steps went from `before` to `now`.
    """
    direction, response = now.beta - past.beta, past.errors - now.errors
    # The offsets would reward a direction whose rounding breaks the sums, and it would grow.
    for members in jnp.moveaxis(problem.groups, -2, 0):
        size = jnp.abs(direction) * members
        excess, total = jnp.stack([direction * members, size]).sum(-1, keepdims=True)
        direction -= size * (excess / jnp.where(total > 0, total, 1))
    gains, size = now.errors * direction, jnp.abs(direction)
    terms = [
        gains,
        response * direction,
        gains - _NOISE * np.finfo(response.dtype).eps * jnp.abs(gains),
        size * (size - _NOISE * np.finfo(size.dtype).eps * jnp.abs(now.beta)),
    ]
    slope, curvature, sure_slope, sure_size = jnp.stack(terms).sum(-1, keepdims=True)
    bound = jnp.where(direction > 0, problem.upper, problem.lower)
    room = jnp.where(direction != 0, (bound - now.beta) / direction, jnp.inf)
    length = jnp.where(slope < curvature * _LONGEST, slope / curvature, _LONGEST)
    length = jnp.minimum(length, room.min(-1, keepdims=True))
    beta = jnp.clip(now.beta + length * direction, problem.lower, problem.upper)
    beyond = Position(
        jnp.where(room <= length, bound, beta),
        now.errors - length.astype(response.dtype) * response,
    )
    has_moved = (sure_slope > 0) & (sure_size > 0) & (length > 0) & may_move[..., None]
    # Once a bound blocks the way, the movement so far is forgotten.
    return _either(has_moved, beyond, now), _either(has_moved, before, now)
