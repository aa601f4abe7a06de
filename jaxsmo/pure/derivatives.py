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

from jaxsmo.core.loops import when
from jaxsmo.engines.device.products import listed
from jaxsmo.kernels import Kernel
from jaxsmo.pure import products
from jaxsmo.qp import optimality
from jaxsmo.qp.problem import DualProblem

# A fit that is differentiated is solved to this share of `tol`, or as far as its dtype allows. The
# derivative depends on which variables are free, and at `tol` itself a few are still misplaced.
SETTLED = 1e-3
# The free variables are gathered into the smallest of these that holds them, and factorised.
# More than the last are left to conjugate gradients, which store no matrix.
DIRECT_SIZES = (256, 512, 1024, 2048)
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


@jax.custom_jvp
def _flag(_: Any) -> Array:
    return jnp.zeros(())


@_flag.defjvp
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return jnp.ones(()), jnp.zeros(())


def are_taken(tree: Any) -> Array:
    """Return whether a derivative is being taken in any leaf, as a value of the program."""
    return _flag(tree) > 0


def _one_at_a_time(routine: Callable[..., Any], *arrays: Array) -> Any:
    """Call a LAPACK routine so that, on a CPU, `vmap` never hands it a batch.

    A batched call waits for XLA's thread pool from inside it: a few at once hang for good.
    """
    # The lambda hides the routine's default arguments, which would be traced.
    in_turn = sequential_vmap(lambda *operands: routine(*operands))  # type: ignore[no-untyped-call]
    return lax.platform_dependent(*arrays, cpu=in_turn, default=routine)


def _cholesky_solve(factor: Array, vector: Array) -> Array:
    return cho_solve((factor, True), vector)


def _solve_directly(square: Operator, free: Array, size: int, right: Array) -> Array:
    """Return the least-squares solution of least norm, for up to `size` free variables.

    `square` gives the kernel values among some variables.
    """
    count, epsilon = free.sum(), np.finfo(right.dtype).eps
    index = jnp.minimum(listed(free.any(0), size), right.size - 1)
    free = free[:, index] & (jnp.arange(size) < count)
    project = jax.vmap(partial(_project, free))
    K = square(index)
    K = jnp.where(free.any(0)[:, None] & free.any(0), K, 0)
    largest = jnp.abs(K).max()
    identity = jnp.eye(size, dtype=K.dtype)
    # The directions that P removes get an eigenvalue of one, which leaves the others alone.
    matrix = project(project(K / jnp.where(largest > 0, largest, 1) - identity).T) + identity

    def by_eigenvalues(vector: Array) -> Array:
        values, basis = _one_at_a_time(jnp.linalg.eigh, matrix)
        noise = _NULL * epsilon * (jnp.abs(values).max() + jnp.sqrt(count.astype(K.dtype)))
        return jnp.dot(basis, jnp.where(jnp.abs(values) > noise, (vector @ basis) / values, 0))

    # Cholesky is ten times as fast, but cannot serve a singular or indefinite matrix.
    factor, vector = _one_at_a_time(jnp.linalg.cholesky, matrix), _project(free, right[index])
    is_regular = jnp.diagonal(factor).min() ** 2 > epsilon**0.5
    vector = when(
        ~is_regular,
        by_eigenvalues,
        jnp.where(is_regular, _one_at_a_time(_cholesky_solve, factor, vector), vector),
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
) -> tuple[Array, Array, Array]:
    """Return the solution `beta`, its errors and its objective as functions of the other arguments.

    X is (n, d), and `sums` (g,) is what each group's variables add up to. Only the errors that set
    an offset are meaningful.
    """
    beta = lax.stop_gradient(beta)
    is_free = optimality.is_free(problem, beta)
    free, is_used = problem.groups & is_free, is_free | (beta != 0)
    anchor = jnp.where(is_free, beta, jnp.where(beta < problem.upper, problem.lower, problem.upper))
    anchor += _spread(free, sums - (problem.groups * anchor).sum(1))
    anchor = products.with_derivative_of(beta, anchor)

    def product(is_wanted: Array, is_used: Array, vector: Array) -> Array:
        rows, columns = (mask.reshape(-1, len(X)).any(0) for mask in (is_wanted, is_used))
        weights = vector.reshape(-1, len(X)).sum(0)
        sums = products.times(kernel, X, X, weights, rows, columns)
        return jnp.where(is_wanted, sums[problem.sample], 0)

    def square(variables: Array) -> Array:
        return products.fixed_square(kernel, X, problem.sample[variables])

    def residual(change: Array) -> Array:
        inside = _project(free, change)
        scores = product(is_free, is_used, anchor + inside)
        return _project(free, scores - problem.target) + change - inside

    def invert(_: Operator, right: Array) -> Array:
        count, fewest = free.sum(), 0
        inside = vector = _project(free, right)
        with jax.default_matmul_precision("highest"):
            for size in sorted({min(size, len(beta)) for size in DIRECT_SIZES}):
                direct = partial(_solve_directly, square, free, size)
                vector, fewest = when((fewest < count) & (count <= size), direct, vector), size
        if fewest < len(beta):
            scale = (is_free * jnp.abs(products.fixed_diagonal(kernel, X))[problem.sample]).max()
            iterate = partial(_solve_iteratively, partial(product, is_free, is_free), free, scale)
            vector = when(fewest < count, iterate, vector)
        return vector + (right - inside)

    change = lax.custom_root(
        residual,
        beta - beta,  # zero, but batched under `vmap` whenever its derivative is
        lambda _, zeros: zeros,
        lambda matrix, right: lax.custom_linear_solve(matrix, right, invert, symmetric=True),
    )
    moving = anchor + change
    # Without a free variable, any error of a group may be one of the two that set its offset.
    sets_offset = is_free | (problem.groups & ~optimality.has_free(problem, beta)[:, None]).any(0)
    # The objective has its own product, which a loss that does not use it never computes.
    errors = [problem.target - product(rows, is_used, moving) for rows in (sets_offset, is_used)]
    return moving, errors[0], optimality.objective(problem, moving, errors[1])
