"""Feasible starting points, found inside a program."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsmo.qp import optimality
from jaxsmo.qp.formulations import fill
from jaxsmo.qp.problem import DualProblem


def feasible(problem: DualProblem, sums: Array, beta: Array) -> Array:
    """Return a point of the box near `beta` whose groups have the (g,) `sums`, if there is one."""
    problem, sums, beta = lax.stop_gradient((problem, sums, beta))
    beta = jnp.clip(jnp.where(jnp.isfinite(beta), beta, 0), problem.lower, problem.upper)
    for members, total in zip(problem.groups, sums, strict=True):
        # The free variables go first, because they are nearest the margin.
        for may_move in (optimality.is_free(problem, beta), True):
            missing = total - (members * beta).sum()
            # Rounding alone is no reason to move a variable off its bound.
            noise = 4 * np.finfo(beta.dtype).eps * (members * jnp.abs(beta)).sum()
            bound = jnp.where(missing > 0, problem.upper, problem.lower)
            room = jnp.where(
                members & may_move & (jnp.abs(missing) > noise), jnp.abs(bound - beta), 0
            )
            taken = fill(jnp.minimum(room, jnp.abs(missing)), jnp.abs(missing))
            beta = jnp.where((taken > 0) & (taken >= room), bound, beta + jnp.sign(missing) * taken)
    return beta


def warm(problem: DualProblem, sums: Array, coefficients: Array) -> DualProblem:
    """Start the problem near the (n,) coefficients of another fit over the same rows."""
    beta = jnp.tile(coefficients, problem.target.size // coefficients.size)
    # The coefficients of nu-SVC were divided by its margin, which the sums give back.
    size = jnp.abs(beta).sum()
    beta *= jnp.where(problem.margin.any() & (size > 0), jnp.abs(sums).sum() / size, 1)
    for bound in (problem.lower, problem.upper):  # undo the rounding of that scaling
        beta = jnp.where(
            jnp.abs(beta - bound) <= 16 * np.finfo(beta.dtype).eps * jnp.abs(beta), bound, beta
        )
    return problem._replace(start=feasible(problem, sums, beta))
