"""The traced course of a pure fit: pose the problem, solve it, attach its derivatives."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsmo.backend import Backend
from jaxsmo.kernels import RBF, Function, Kernel, Linear, parts
from jaxsmo.pure import derivatives, optimum, products
from jaxsmo.pure.arguments import Arguments, Rule, are_valid, is_traced, prepare
from jaxsmo.pure.fitted import Fit
from jaxsmo.qp.problem import DualProblem
from jaxsmo.qp.solution import Solution, Status, conclude

# A problem, and the (g,) sums of its groups. Those of `start` are right in value, but not in
# derivative where the sum just fills its last variable.
Posed = tuple[DualProblem, Array]

# Steps are counted in 32 bits.
_MOST_STEPS = 2**30


class Model(NamedTuple):
    """What sets one of the pure functions apart."""

    pose: Callable[[Arguments], Posed]
    rules: tuple[Rule, ...] = ()
    is_balanced: bool = True  # whether the variables sum to zero


def _default_kernel(X: Array, weight: Array) -> Kernel:
    """Return the RBF kernel of the estimators' `gamma="scale"`."""
    share = (weight / weight.sum())[:, None] / X.shape[1]
    # Measured from one of the entries, a constant X has a variance of exactly zero.
    X = jnp.where(share > 0, X - X[weight.argmax(), 0], 0)
    spread = X.shape[1] * (share * (X - (share * X).sum()) ** 2).sum()
    return RBF(1 / jnp.where(spread > 0, spread, 1))


def _solve(kernel: Kernel, rows: Array, arguments: Arguments, posed: Posed) -> Solution:
    (problem, sums), tol = posed, arguments["tol"]
    end = optimum.solve(kernel, rows, problem, tol, arguments["max_steps"])
    beta, errors = derivatives.follow(kernel, rows, problem, sums, end.beta)
    return conclude(
        problem,
        beta,
        products.with_derivative_of(end.errors, errors),
        tol=tol,
        rounding=end.rounding * arguments["coarseness"],
        steps=end.steps,
        otherwise=jnp.where(end.status == Status.CONVERGED, int(Status.ROUNDING), end.status),
    )


def _fit(model: Model, arguments: Arguments) -> Fit:
    is_valid = are_valid(model.rules, arguments)
    X, weight, kernel = arguments["X"], arguments["sample_weight"], arguments["kernel"]
    weight = jnp.where(weight > 0, weight, 0)  # a row that is left out has no derivative
    max_steps = jnp.where(is_valid, jnp.minimum(arguments["max_steps"], _MOST_STEPS), 0)
    arguments = arguments | {"sample_weight": weight, "max_steps": max_steps.astype(jnp.int32)}
    kernel = _default_kernel(X, weight) if kernel is None else kernel
    centre = products.find_centre(kernel, X, is_balanced=model.is_balanced)
    rows = X - centre

    def solve(**changed: Array) -> Solution:
        return _solve(kernel, rows, arguments, model.pose(arguments | changed))

    if "classes" in arguments:
        signs = jnp.where(arguments["classes"][:, None] == arguments["y"], 1, -1)
        end = jax.vmap(solve)(y=signs.astype(X.dtype))
    else:
        end = solve()
    coefficients = end.coefficients.T.reshape(-1, len(X), *end.scale.shape).sum(0)
    intercept = centred = end.intercept + jnp.where(is_valid, 0, jnp.nan)
    if isinstance(kernel, Linear):
        intercept -= products.times(kernel, centre[None], rows, coefficients)[0]
    return Fit(
        coefficients=coefficients,
        intercept=intercept,
        objective=end.objective,
        steps=end.steps,
        gap=lax.stop_gradient(jnp.where(is_valid, end.gap.max(), jnp.inf)),
        status=jnp.where(is_valid, end.status.max(), int(Status.NONFINITE)).astype(jnp.int32),
        kernel=kernel,
        X=X,
        centre=centre,
        centred_intercept=centred,
    )


@functools.cache
def _compiled(backend: Backend | None) -> Callable[[Model, Arguments], Fit]:
    options = None if backend is None else backend.compiler_options
    return jax.jit(_fit, static_argnums=0, compiler_options=options)


def run(model: Model, X: Any, kernel: Any, **given: Any) -> Fit:
    """Check the arguments and fit, by a program that is compiled once for each shape."""
    arguments = prepare(model.rules, X, kernel, **given)
    # Only an outermost program may have compiler options. Inside a caller's `jit` even a new
    # constant is traced, and a function may close over traced values.
    is_nested = is_traced([arguments, jnp.zeros(())]) or any(
        isinstance(part, Function) for part in parts(arguments["kernel"])
    )
    return _compiled(None if is_nested else Backend.named())(model, arguments)
