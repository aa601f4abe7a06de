"""Derivatives of a solution, by implicit differentiation of its optimality conditions.

Near a solution the variables at a bound stay there, and the free ones of a group keep equal errors.
With P the projection onto changes of the free variables that keep each group's sum, that is
P(Kβ − target) = 0. A derivative costs one linear solve with PKP, however many steps the fit took.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import sequential_vmap
from jax.scipy.linalg import cho_solve
from jax.scipy.sparse.linalg import cg

from jaxsmo.kernels import Kernel
from jaxsmo.pure import products
from jaxsmo.qp import optimality
from jaxsmo.qp.problem import DualProblem

# The free variables are gathered into the smallest of these that holds them, and factorised.
# More than the last are left to conjugate gradients, which store no matrix.
DIRECT_SIZES = (256, 1024, 2048)
# Many free variables mean a narrow kernel, whose matrix needs far fewer iterations than this.
_MOST_ITERATIONS = 2000
# An eigenvalue within this many times its rounding error is taken to be zero.
_NULL = 4.0

Operator = Callable[[Array], Array]


def _spread(free: Array, sums: Array) -> Array:
    """Share (g,) sums evenly among each group's members of the (g, m) mask `free`."""
    return (free * (sums / jnp.maximum(free.sum(1).astype(sums.dtype), 1))[:, None]).sum(0)


def _project(free: Array, vector: Array) -> Array:
    """Apply P."""
    return free.any(0) * vector - _spread(free, (free * vector).sum(1))


def _when(is_needed: Array, change: Operator, vector: Array) -> Array:
    """Apply `change` or not. Under `vmap`, unlike `lax.cond`, it runs only if a lane needs it."""

    def once(state: tuple[Array, Array]) -> tuple[Array, Array]:
        return jnp.array(False), change(state[1])

    return lax.while_loop(lambda state: state[0], once, (is_needed, vector))[1]


def _lane_by_lane(routine: Callable[..., Any], *arrays: Array) -> Any:
    """Call a LAPACK routine so that, on a CPU, `vmap` never hands it a batch.

    A batched call waits for XLA's thread pool from inside it: a few at once hang for good.
    """
    # The lambda hides the routine's default arguments, which would be traced.
    in_turn = sequential_vmap(lambda *lane: routine(*lane))  # type: ignore[no-untyped-call]
    return lax.platform_dependent(*arrays, cpu=in_turn, default=routine)


def _cholesky_solve(factor: Array, vector: Array) -> Array:
    return cho_solve((factor, True), vector)


def _solve_directly(kernel: Kernel, rows: Array, free: Array, size: int, right: Array) -> Array:
    """Return the least-squares solution of least norm, for up to `size` free variables."""
    count, epsilon = free.sum(), np.finfo(rows.dtype).eps
    index = jnp.nonzero(free.any(0), size=size)[0]
    free = free[:, index] & (jnp.arange(size) < count)
    project = jax.vmap(partial(_project, free))
    K = products.fixed_values(kernel, rows[index], rows[index])
    K = jnp.where(free.any(0)[:, None] & free.any(0), K, 0)
    largest = jnp.abs(K).max()
    identity = jnp.eye(size, dtype=K.dtype)
    # The directions that P removes get an eigenvalue of one, which leaves the others alone.
    matrix = project(project(K / jnp.where(largest > 0, largest, 1) - identity).T) + identity

    def by_eigenvalues(vector: Array) -> Array:
        values, basis = _lane_by_lane(jnp.linalg.eigh, matrix)
        noise = _NULL * epsilon * (jnp.abs(values).max() + jnp.sqrt(count.astype(K.dtype)))
        return jnp.dot(basis, jnp.where(jnp.abs(values) > noise, (vector @ basis) / values, 0))

    # Cholesky is ten times as fast, but cannot serve a singular or indefinite matrix.
    factor, vector = _lane_by_lane(jnp.linalg.cholesky, matrix), _project(free, right[index])
    is_regular = jnp.diagonal(factor).min() ** 2 > epsilon**0.5
    vector = _when(
        ~is_regular,
        by_eigenvalues,
        jnp.where(is_regular, _lane_by_lane(_cholesky_solve, factor, vector), vector),
    )
    vector = _project(free, vector) / jnp.where(largest > 0, largest, 1)
    return jnp.zeros_like(right).at[index].add(vector)


def _solve_iteratively(product: Operator, free: Array, scale: Array, right: Array) -> Array:
    """Return the solution by conjugate gradients; a ridge keeps it finite if PKP is singular."""
    accuracy = float(np.finfo(right.dtype).eps) ** (2 / 3)
    ridge: Array = accuracy * scale

    def matrix(vector: Array) -> Array:
        return _project(free, product(_project(free, vector))) + ridge * vector

    found = cg(matrix, right, tol=accuracy, maxiter=_MOST_ITERATIONS)  # type: ignore[no-untyped-call]
    return _project(free, found[0])


def follow(
    kernel: Kernel, X: Array, problem: DualProblem, sums: Array, beta: Array
) -> tuple[Array, Array]:
    """Return the solution `beta` and its errors as differentiable functions of the other arguments.

    X is (n, d), and `sums` (g,) is what each group's variables add up to.
    """
    beta = lax.stop_gradient(beta)
    is_free = optimality.is_free(problem, beta)
    free = problem.groups & is_free
    anchor = jnp.where(is_free, beta, jnp.where(beta < problem.upper, problem.lower, problem.upper))
    anchor += _spread(free, sums - (problem.groups * anchor).sum(1))
    anchor = products.with_derivative_of(beta, anchor)

    def product(vector: Array) -> Array:
        merged = jax.ops.segment_sum(vector, problem.sample, len(X))
        return products.times(kernel, X, X, merged)[problem.sample]

    def residual(change: Array) -> Array:
        inside = _project(free, change)
        return _project(free, product(anchor + inside) - problem.target) + change - inside

    def invert(_: Operator, right: Array) -> Array:
        rows, count, fewest = X[problem.sample], free.sum(), 0
        inside = vector = _project(free, right)
        with jax.default_matmul_precision("highest"):
            for size in sorted({min(size, len(beta)) for size in DIRECT_SIZES}):
                direct = partial(_solve_directly, kernel, rows, free, size)
                vector, fewest = _when((fewest < count) & (count <= size), direct, vector), size
        if fewest < len(beta):
            scale = (is_free * jnp.abs(products.fixed_diagonal(kernel, rows))).max()
            iterate = partial(_solve_iteratively, product, free, scale)
            vector = _when(fewest < count, iterate, vector)
        return vector + (right - inside)

    change = lax.custom_root(
        residual,
        beta - beta,  # zero, but batched under `vmap` whenever its derivative is
        lambda _, zeros: zeros,
        lambda matrix, right: lax.custom_linear_solve(matrix, right, invert, symmetric=True),
    )
    moving = anchor + change
    return moving, problem.target - product(moving)
