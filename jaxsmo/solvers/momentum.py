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

from jaxsmo.loops import Span, Window
from jaxsmo.qp.problem import DualProblem

# A leap is at most this many times the movement, whose rounding it multiplies too.
_LONGEST = 8.0
# A slope or a movement within this many epsilons of rounding is noise, which leaps would multiply.
_NOISE = 256


class Position(NamedTuple):
    """Both are (m,), after any batch axes."""

    beta: Array
    errors: Array


def _balanced(problem: DualProblem, direction: Array, span: Span) -> Array:
    """Make a direction keep each group's sum: the offsets would reward its rounding."""

    def sums(cut: Window) -> tuple[Array, Array]:
        terms = cut(direction)[..., None, :] * cut(problem.groups)
        return terms.sum(-1), jnp.abs(terms).sum(-1)

    zeros = jnp.zeros(problem.groups.shape[:-1], direction.dtype)
    excess, total = span.fold(jnp.add, sums, (zeros, zeros))
    shares = excess / jnp.where(total > 0, total, 1)

    def corrected(cut: Window, old: Array) -> Array:
        groups = cut(problem.groups)
        terms = (shares[..., k, None] * groups[..., k, :] for k in range(groups.shape[-2]))
        return old - jnp.abs(old) * sum(terms)

    return span.fill(direction, corrected)


def leap(
    problem: DualProblem,
    past: Position,
    before: Position,
    now: Position,
    may_move: Array,
    span: Span,
) -> tuple[Position, Position]:
    """Return the best point on the line from `past` through `now`, and the next leap's past.

    The last run of steps went from `before` to `now`.
    """
    direction = _balanced(problem, now.beta - past.beta, span)
    response = past.errors - now.errors

    def way_to_bound(cut: Window, step: Array) -> Array:
        ends = ((cut(end) - cut(now.beta)) / step for end in (problem.lower, problem.upper))
        return jnp.where(step != 0, jnp.maximum(*ends), jnp.inf)

    room = span.fill(direction, way_to_bound)

    def terms(cut: Window) -> tuple[Array, ...]:
        gains, size = cut(now.errors) * cut(direction), jnp.abs(cut(direction))
        terms = (
            gains,
            cut(response) * cut(direction),
            gains - _NOISE * np.finfo(response.dtype).eps * jnp.abs(gains),
            size * (size - _NOISE * np.finfo(size.dtype).eps * jnp.abs(cut(now.beta))),
        )
        return tuple(term.sum(-1, keepdims=True) for term in terms)

    zero = jnp.zeros(1, direction.dtype)
    slope, curvature, sure_slope, sure_size = span.fold(jnp.add, terms, (zero,) * 4)
    length = span.fold(jnp.minimum, lambda cut: cut(room).min(-1, keepdims=True), zero + jnp.inf)
    length = jnp.minimum(
        length, jnp.where(slope < curvature * _LONGEST, slope / curvature, _LONGEST)
    )
    has_moved = (sure_slope > 0) & (sure_size > 0) & (length > 0) & may_move[..., None]

    def move(cut: Window, beta: Array) -> Array:
        step, lower, upper = cut((direction, problem.lower, problem.upper))
        # A bound is assigned, not reached by addition.
        far = jnp.where(cut(room) <= length, step * jnp.inf, length * step)
        return jnp.where(has_moved, jnp.clip(beta + far, lower, upper), beta)

    errors = jnp.where(has_moved, now.errors - length.astype(response.dtype) * response, now.errors)
    beyond = Position(span.fill(now.beta, move), errors)
    # Once a bound blocks the way, the movement so far is forgotten.
    return beyond, jax.tree.map(partial(jnp.where, has_moved), before, beyond)
