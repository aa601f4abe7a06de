"""A line search along the recent movement of β, between runs of pair steps.

On an ill-conditioned problem pairs zigzag down a valley, and their net movement points along it.
This is the method of parallel tangents. It needs no kernel values: the change of the errors is
K times the movement.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmo.core.loops import Whole, Window
from jaxsmo.qp.problem import DualProblem

# An extrapolation is at most this many times the movement, whose rounding it multiplies too.
_LONGEST = 8.0
# A slope or a movement within this many epsilons of rounding is noise, and is not followed.
_NOISE = 256


class Position(NamedTuple):
    """Both are (m,)."""

    beta: Array
    errors: Array


def _balanced(direction: Array, group: Array | None, span: Whole) -> Array:
    """Make a direction keep a group's sum, because the offset would reward its rounding."""
    zero, one = direction.dtype.type(0), direction.dtype.type(1)

    def own(cut: Window, values: Array) -> Array:
        return values if group is None else jnp.where(cut(group) != 0, values, zero)

    excess = span.reduce("sum", lambda cut: own(cut, cut(direction)))
    total = span.reduce("sum", lambda cut: own(cut, jnp.abs(cut(direction))))
    share = excess / jnp.where(total > 0, total, one)
    return span.fill(direction, lambda cut, old: old - share * own(cut, jnp.abs(old)))


def extrapolate(
    problem: DualProblem,
    past: Position,
    before: Position,
    now: Position,
    may_move: Array,
    span: Whole,
) -> tuple[Position, Position]:
    """Return the best point on the line from `past` through `now`, and the next search's past.

    The last run of steps went from `before` to `now`.
    """
    direction, response, real = now.beta - past.beta, past.errors - now.errors, now.beta.dtype.type
    for group in problem.groups if len(problem.groups) > 1 else [None]:
        direction = _balanced(direction, group, span)

    def bound_ahead(cut: Window) -> Array:
        return jnp.where(cut(direction) > 0, cut(problem.upper), cut(problem.lower))

    def way_to_bound(cut: Window, step: Array) -> Array:
        return jnp.where(step != 0, (bound_ahead(cut) - cut(now.beta)) / step, real(np.inf))

    def gains(cut: Window) -> Array:
        return jnp.asarray(cut(now.errors).astype(real) * cut(direction))

    def size_beyond_noise(cut: Window) -> Array:
        size = jnp.abs(cut(direction))
        return size * (size - _NOISE * float(np.finfo(real).eps) * jnp.abs(cut(now.beta)))

    total, room = partial(span.reduce, "sum"), span.fill(direction, way_to_bound)
    slope, curvature = total(gains), total(lambda cut: cut(response).astype(real) * cut(direction))
    noise = _NOISE * float(np.finfo(response.dtype).eps) * total(lambda cut: jnp.abs(gains(cut)))
    best = jnp.where(slope < curvature * _LONGEST, slope / curvature, real(_LONGEST))
    length = jnp.minimum(span.reduce("min", lambda cut: cut(room)), best)
    has_moved = (slope > noise) & (total(size_beyond_noise) > 0) & (length > 0) & may_move
    has_moved = span.for_all(has_moved)

    def move(cut: Window, beta: Array) -> Array:
        inside = jnp.clip(beta + length * cut(direction), cut(problem.lower), cut(problem.upper))
        # A bound is assigned, not reached by addition.
        return jnp.where(has_moved, jnp.where(cut(room) <= length, bound_ahead(cut), inside), beta)

    errors = jnp.where(has_moved, now.errors - length.astype(response.dtype) * response, now.errors)
    beyond = Position(span.fill(now.beta, move), errors)
    # Once a bound blocks the way, the movement so far is forgotten.
    return beyond, jax.tree.map(partial(jnp.where, has_moved), before, beyond)
