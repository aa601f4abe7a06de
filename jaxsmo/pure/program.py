"""A pure fit as one traced program: pose the problem, solve it, attach its derivatives."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsmo._util.jax_settings import standard_settings
from jaxsmo.core.loops import each
from jaxsmo.engines.device.target import Target, traced_target
from jaxsmo.engines.tuning import CPU
from jaxsmo.kernels import RBF, Kernel, Linear, is_built_in
from jaxsmo.pure import derivatives, optimum, products
from jaxsmo.pure.arguments import Arguments, Requirement, are_valid, is_traced, prepare
from jaxsmo.pure.check import Data
from jaxsmo.pure.compiled import compiled
from jaxsmo.pure.fitted import Fit
from jaxsmo.pure.kernels import Precomputed, without_closures
from jaxsmo.qp.problem import DualProblem, started_near
from jaxsmo.qp.solution import AIM, Solution, Status, conclude
from jaxsmo.runtime.backend import require_xla

# This is a problem with the (g,) sums of its groups. Summing `start` would give the same values,
# but the wrong derivative where a sum exactly fills its last variable.
Posed = tuple[DualProblem, Array]

# Steps are counted in 32 bits.
_MOST_STEPS = 2**30


class Model(NamedTuple):
    """What sets one of the pure functions apart."""

    pose: Callable[[Arguments], Posed]
    requirements: tuple[Requirement, ...] = ()
    is_balanced: bool = True  # whether the variables sum to zero


def _default_kernel(X: Array, weight: Array) -> Kernel:
    """Return the RBF kernel of the estimators' `gamma="scale"`."""
    share = (weight / weight.sum())[:, None] / X.shape[1]
    # Measured from one of the entries, a constant X has a variance of exactly zero.
    X = jnp.where(share > 0, X - X[weight.argmax(), 0], 0)
    spread = X.shape[1] * (share * (X - (share * X).sum()) ** 2).sum()
    return RBF(1 / jnp.where(spread > 0, spread, 1))


def _warm(problem: DualProblem, sums: Array, coefficients: Array) -> DualProblem:
    """Start the problem near the (n,) coefficients of another fit over the same rows."""
    beta = jnp.tile(coefficients, problem.target.size // coefficients.size)
    # The coefficients of nu-SVC were divided by its margin, which the sums give back.
    size = jnp.abs(beta).sum()
    beta *= jnp.where(problem.margin_weights.any() & (size > 0), jnp.abs(sums).sum() / size, 1)
    beta = jnp.where(jnp.isfinite(beta), beta, 0)
    return problem._replace(start=started_near(*lax.stop_gradient((problem, beta, sums))).start)


def _pose_all(model: Model, arguments: Arguments) -> Posed:
    """Return a batch with one problem for each class, or with the only one."""

    def pose(changed: Arguments, start: Array | None) -> Posed:
        problem, sums = model.pose(arguments | changed)
        return problem if start is None else _warm(problem, sums, start), sums

    start = arguments["start"]
    if "classes" not in arguments:
        posed: Posed = jax.tree.map(lambda field: field[None], pose({}, start))
        return posed
    signs = jnp.where(arguments["classes"][:, None] == arguments["y"], 1, -1)
    return jax.vmap(pose)(
        {"y": signs.astype(arguments["X"].dtype)}, None if start is None else start.T
    )


def _solve(target: Target, data: Data, posed: Posed, tol: Array, max_steps: Array) -> Solution:
    """Solve a batch, and return solutions that have derivatives."""
    (kernel, rows, _), (problems, _) = data, posed
    aim = tol * jnp.where(derivatives.are_taken((kernel, rows, posed)), derivatives.SETTLED, AIM)
    limits = (jnp.broadcast_to(limit, problems.unit.shape) for limit in (tol, aim, max_steps))
    ends = optimum.solve(target, data, optimum.Work(problems, *limits))

    def judged(problem: DualProblem, sums: Array, end: optimum.Point) -> Solution:
        beta, errors, objective = derivatives.follow(kernel, rows, problem, sums, end.beta)
        errors = products.with_derivative_of(end.errors, errors)
        solution = conclude(problem, beta, errors, tol=tol, rounding=end.rounding, steps=end.steps)
        objective = products.with_derivative_of(solution.objective, objective)
        # A gap within `tol` that rounding puts in doubt is reported with that doubt.
        doubt = jnp.where((end.status != Status.CONVERGED) & (solution.gap <= tol), end.rounding, 0)
        gap = solution.gap + doubt / solution.scale
        return solution._replace(objective=objective, gap=gap, status=end.status)

    return each(judged)(*posed, ends)


def _fit(model: Model, target: Target, arguments: Arguments) -> Fit:
    is_valid = are_valid(model.requirements, arguments)
    X, weight, kernel = arguments["X"], arguments["sample_weight"], arguments["kernel"]
    weight = jnp.where(weight > 0, weight, 0)  # a row that is left out has no derivative
    max_steps = jnp.where(is_valid, jnp.minimum(arguments["max_steps"], _MOST_STEPS), 0)
    kernel = _default_kernel(X, weight) if kernel is None else without_closures(kernel, X)
    centre = products.find_centre(kernel, X, is_balanced=model.is_balanced)
    rows = X if isinstance(kernel, Precomputed) else X - centre
    posed = _pose_all(model, arguments | {"sample_weight": weight})
    data = Data(kernel, rows, arguments["lost"])
    end = _solve(target, data, posed, arguments["tol"], max_steps.astype(jnp.int32))
    if "classes" not in arguments:
        end = jax.tree.map(lambda field: field[0], end)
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


def run(model: Model, X: Any, kernel: Any, start: Any, **given: Any) -> Fit:
    """Check the arguments and fit, by a program that is compiled once for each shape."""
    require_xla()
    if not isinstance(start, Fit | None):
        raise ValueError(f"start must be a Fit or None; got {start!r:.60}.")
    with standard_settings():
        arguments = prepare(model.requirements, X, kernel, start and start.coefficients, **given)
        target = traced_target(arguments)
        # Only an outermost program may have compiler options. Inside a caller's `jit` even a new
        # constant is traced, and a user's kernel may close over traced values.
        kernel = arguments["kernel"]
        is_own = kernel is None or isinstance(kernel, Precomputed) or is_built_in(kernel)
        is_outermost = is_own and not is_traced([arguments, jnp.zeros(())])
        program = compiled(
            _fit, kernel, static=2, has_options=is_outermost and target.tuning == CPU
        )
        fit: Fit = program(model, target, arguments)
    return fit
