"""Solves one dual problem inside `jit` or `vmap`, and verifies the result in its own dtype."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsmo.kernels import Kernel
from jaxsmo.loops import at
from jaxsmo.pure import products
from jaxsmo.qp import optimality
from jaxsmo.qp.problem import DualProblem
from jaxsmo.qp.solution import Status, conclude
from jaxsmo.solvers.device import Goal, Matrix, descend, step
from jaxsmo.solvers.momentum import Position
from jaxsmo.solvers.rounding import add_exactly, spread
from jaxsmo.solvers.track import AIM

# The kernel matrix of this many rows is 64 MB in float32. Beyond, rows are computed as needed.
STORED_ROWS = 4096
# Steps per variable between fresh computations of the errors, each costing under one of them.
_ROUND_STEPS = 20
# Rounds that may end at the level of rounding, short of `tol`, before the fit gives up.
_PATIENCE = 6
# A gap is the difference of two errors. Half of this fell short by a third on hard data.
_SAFETY = 4.0
# The estimate of rounding is generous: steps still make progress down to this share of it.
_FLOOR = 0.1


class Point(NamedTuple):
    """Where the solver stands, with errors that were computed afresh."""

    beta: Array  # (m,)
    errors: Array  # (m,)
    rounding: Array  # () the uncertainty of the gap
    steps: Array  # ()
    status: Array  # () a `Status` code


def _row_reader(kernel: Kernel, X: Array, copies: int) -> Callable[[Array], Array]:
    """Return a function from a variable to its (copies · n,) kernel values."""
    K = products.fixed_values(kernel, X, X) if len(X) <= STORED_ROWS else None

    def row(i: Array) -> Array:
        i = lax.rem(i, jnp.int32(len(X))) if copies > 1 else i
        values = products.fixed_values(kernel, at(X, i)[None], X)[0] if K is None else at(K, i)
        return jnp.tile(values, copies)

    return row


def _fresh_errors(
    row: Callable[[Array], Array], scale: Array, target: Array, beta: Array
) -> tuple[Array, Array]:
    """Return target − Kβ, and each row's `spread` of the terms Kᵢⱼ βⱼ.

    The sum is Kahan's: the partial sums of sorted labels are far larger than their total, and so
    are the rounding errors of a plain product.
    """
    used = jnp.nonzero(beta, size=beta.size)[0].astype(jnp.int32)

    def add(number: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
        (total, excess, squares), j = sums, at(used, number)
        term = -at(beta, j) * row(j)
        return *add_exactly(total, excess, term), squares + (at(scale, j) * term) ** 2

    zeros = jnp.zeros_like(target)
    errors, _, squares = lax.fori_loop(0, jnp.count_nonzero(beta), add, (target, zeros, zeros))
    return errors, jnp.sqrt(squares)


def _error_rounding(
    kernel: Kernel, scale: Array, diagonal: Array, beta: Array, scores: Array, spreads: Array
) -> Array:
    """Return what the kernel's rounding does to each of the (m,) scores Kβ, in epsilons."""
    terms: Array = spread(scale, beta)
    if kernel.shift_invariant():
        # Such a kernel rounds each value in proportion to its size, so distant rows add nothing.
        terms = jnp.fmin(terms, jnp.maximum(spreads / jnp.abs(diagonal), jnp.abs(scale * beta)))
    # Rounding that a whole row shares grows with the sum, not with the spread of its terms.
    shared = jnp.where(diagonal != 0, scale**2 / jnp.abs(diagonal), 1)
    return scale * terms + shared * jnp.abs(scores)


def solve(kernel: Kernel, X: Array, problem: DualProblem, tol: Array, max_steps: Array) -> Point:
    """Minimise a problem whose variables list the (n, d) rows in order, once or twice.

    Nothing is differentiated. The status of the result is never `RUNNING`.
    """
    X, problem, tol = lax.stop_gradient((X, problem, tol))
    copies = problem.target.size // len(X)
    row, diagonal = _row_reader(kernel, X, copies), products.fixed_diagonal(kernel, X)
    scale = jnp.tile(products.rounding_scale(kernel, X, diagonal), copies)
    diagonal = jnp.tile(diagonal, copies)
    epsilon = np.finfo(X.dtype).eps

    def take_round(state: tuple[Point, Array, Goal]) -> tuple[Point, Array, Goal]:
        point, failures, goal = state
        # The first round takes no step: it only computes the errors and judges the start.
        is_first = failures < 0
        allowed = jnp.minimum(_ROUND_STEPS * len(scale), max_steps - point.steps) * ~is_first
        advance = partial(step, Matrix(row, diagonal), problem, goal)
        beta, _, taken, *_ = descend(advance, problem, Position(point.beta, point.errors), allowed)
        errors, spreads = _fresh_errors(row, scale, problem.target, beta)
        noise = _error_rounding(kernel, scale, diagonal, beta, problem.target - errors, spreads)
        # Only rows in the solution can set the gap.
        rounding = (
            epsilon * jnp.where(beta != 0, _SAFETY * noise + jnp.abs(problem.target), 0).max()
        )
        steps = point.steps + taken
        end = conclude(problem, beta, errors, tol=tol, rounding=rounding, steps=steps)
        unit = optimality.gap_unit(problem, end.offsets)
        unit = jnp.where(unit > 0, unit, jnp.inf)
        failures += is_first | (taken < allowed) | (end.gap <= rounding / unit)
        limit = jnp.where(failures >= _PATIENCE, int(Status.ROUNDING), int(Status.RUNNING))
        limit = jnp.where(steps >= max_steps, int(Status.MAX_STEPS), limit)
        status = jnp.where(end.status == Status.RUNNING, limit, end.status).astype(jnp.int32)
        # Aiming lower after each failure leaves more room for the drift that caused it.
        aim = (AIM * tol - rounding / unit) / (1 + failures).astype(tol.dtype)
        goal = Goal(aim, _FLOOR * rounding)
        return Point(beta, errors, rounding, steps, status), failures, goal

    zero = jnp.zeros((), X.dtype)
    start = Point(problem.start, problem.target, zero, jnp.int32(0), jnp.int32(Status.RUNNING))
    return lax.while_loop(
        lambda state: state[0].status == Status.RUNNING,
        take_round,
        (start, jnp.int32(-1), Goal(tol, zero)),
    )[0]
