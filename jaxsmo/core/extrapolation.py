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

from jaxsmo.core.loops import Vectors, Window
from jaxsmo.qp.problem import DualProblem

# An extrapolation is at most this many times the movement, whose rounding it multiplies too.
_LONGEST = 8.0
# A slope or a movement within this many epsilons of rounding is noise, and is not followed.
_NOISE = 256


class Position(NamedTuple):
    """Both are (m,)."""

    beta: Array
    errors: Array


def _balanced(direction: Array, group: Array | None, vectors: Vectors) -> Array:
    """Make a direction keep a group's sum, because the offset would reward its rounding."""
    zero, one = direction.dtype.type(0), direction.dtype.type(1)

    def own(window: Window, values: Array) -> Array:
        return values if group is None else jnp.where(window(group) != 0, values, zero)

    excess = vectors.reduce("sum", lambda window: own(window, window(direction)))
    total = vectors.reduce("sum", lambda window: own(window, jnp.abs(window(direction))))
    share = excess / jnp.where(total > 0, total, one)
    return vectors.fill(direction, lambda window, old: old - share * own(window, jnp.abs(old)))


def extrapolate(
    problem: DualProblem,
    past: Position,
    before: Position,
    now: Position,
    may_move: Array,
    vectors: Vectors,
) -> tuple[Position, Position]:
    """Return the best point on the line from `past` through `now`, and the next search's past.

    The last run of steps went from `before` to `now`.
    """
    direction, response, real = now.beta - past.beta, past.errors - now.errors, now.beta.dtype.type
    for group in problem.groups if len(problem.groups) > 1 else [None]:
        direction = _balanced(direction, group, vectors)

    def bound_ahead(window: Window) -> Array:
        return jnp.where(window(direction) > 0, window(problem.upper), window(problem.lower))

    def way_to_bound(window: Window, step: Array) -> Array:
        return jnp.where(step != 0, (bound_ahead(window) - window(now.beta)) / step, real(np.inf))

    def gains(window: Window) -> Array:
        return jnp.asarray(window(now.errors).astype(real) * window(direction))

    def size_beyond_noise(window: Window) -> Array:
        size = jnp.abs(window(direction))
        return size * (size - _NOISE * float(np.finfo(real).eps) * jnp.abs(window(now.beta)))

    total, room = partial(vectors.reduce, "sum"), vectors.fill(direction, way_to_bound)
    slope, curvature = (
        total(gains),
        total(lambda window: window(response).astype(real) * window(direction)),
    )
    noise = (
        _NOISE * float(np.finfo(response.dtype).eps) * total(lambda window: jnp.abs(gains(window)))
    )
    best = jnp.where(slope < curvature * _LONGEST, slope / curvature, real(_LONGEST))
    length = jnp.minimum(vectors.reduce("min", lambda window: window(room)), best)
    has_moved = (slope > noise) & (total(size_beyond_noise) > 0) & (length > 0) & may_move
    has_moved = vectors.for_all(has_moved)

    def move(window: Window, beta: Array) -> Array:
        inside = jnp.clip(
            beta + length * window(direction), window(problem.lower), window(problem.upper)
        )
        # A bound is assigned, not reached by addition.
        return jnp.where(
            has_moved, jnp.where(window(room) <= length, bound_ahead(window), inside), beta
        )

    errors = jnp.where(has_moved, now.errors - length.astype(response.dtype) * response, now.errors)
    beyond = Position(vectors.fill(now.beta, move), errors)
    # Once a bound blocks the way, the movement so far is forgotten.
    return beyond, jax.tree.map(partial(jnp.where, has_moved), before, beyond)
