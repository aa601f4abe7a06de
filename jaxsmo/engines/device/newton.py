"""A Newton step on the free variables of a working set, which spares a long chain of pair steps.

Pair steps follow one another, but a matrix product moves all the free variables at once and keeps
an accelerator busy. A few conjugate gradients also stay finite where the matrix is singular.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmo.core.extrapolation import Position
from jaxsmo.engines.device.values import weighted
from jaxsmo.qp import optimality
from jaxsmo.qp.problem import DualProblem

# The lengths that are tried along the direction. With zero among them, nothing can be lost.
_LENGTHS = (0.0, *(0.5**power for power in range(7)))


def _direction(K: Array, free: Array, errors: Array, iterations: int) -> Array:
    """Nearly minimise over the (g, q) mask `free`, keeping each group's sum and no bounds."""
    shares = free / jnp.maximum(free.sum(1, keepdims=True), 1)

    def balanced(vector: Array) -> Array:
        return free.sum(0) * vector - (free * (shares * vector).sum(1, keepdims=True)).sum(0)

    # With the constraints inside the matrix, an iteration is only a few launches.
    matrix = jax.vmap(balanced)(jax.vmap(balanced)(K).T)

    # This is Chronopoulos and Gear's form, whose two sums can share a launch. It is spelled out,
    # because a loop would add launches for its counter.
    residual = balanced(errors)
    point = direction = response = jnp.zeros_like(residual)
    last_square = last_length = jnp.zeros((), residual.dtype)
    for _ in range(iterations):
        image = (matrix * residual).sum(1)
        square, curvature = (residual * residual).sum(), (residual * image).sum()
        kept = jnp.where(last_length > 0, square / last_square, 0)
        curvature -= jnp.where(last_length > 0, kept * square / last_length, 0)
        length = jnp.where(curvature > 0, square / curvature, 0)
        direction, response = residual + kept * direction, image + kept * response
        point, residual = point + length * direction, residual - length * response
        last_square, last_length = square, length
    return point


def _feasible(problem: DualProblem, free: Array, change: Array) -> Array:
    """Clip a change of the start to the box, and restore the sums among the variables inside."""
    beta = jnp.clip(problem.start + change, problem.lower, problem.upper)
    excess = (free * (beta - problem.start)).sum(1, keepdims=True)
    room = jnp.where(excess > 0, beta - problem.lower, problem.upper - beta)
    room = jnp.where(
        free & optimality.is_free(problem, beta), jnp.minimum(room, abs(change).max()), 0
    )
    total = room.sum(1, keepdims=True)
    beta -= (room * excess / jnp.where(total > 0, total, 1)).sum(0)
    return jnp.where((jnp.abs(excess) < total).all(), beta, problem.start)


def newton_step(K: Array, problem: DualProblem, errors: Array, iterations: int) -> Position:
    """Return a point no worse than the problem's start, which has these `errors`."""
    free = optimality.is_free(problem, problem.start) & problem.groups
    direction = _direction(K, free.astype(K.dtype), errors, iterations).astype(problem.start.dtype)
    lengths = jnp.asarray(_LENGTHS, direction.dtype)
    points = jax.vmap(lambda length: _feasible(problem, free, length * direction))(lengths)
    changes = (points - problem.start).astype(K.dtype)
    responses = weighted(changes, K)
    gains = (changes * (errors - responses / 2)).sum(1)
    best = jnp.where(gains > 0, gains, 0).argmax()
    return Position(points[best], errors - responses[best])
