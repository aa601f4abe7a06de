"""Support vector machines as pure functions, for `jax.jit`, `jax.vmap`, `jax.grad` and `jax.jvp`.

They share these arguments:

- `X` (n, d) sets the dtype of the whole fit: float64 if it is so and JAX allows that, else float32.
- `kernel` is one of `jaxsmo.kernels` or a traceable `k(A, B)`. The default is the RBF kernel with
  the estimators' `gamma="scale"`. With `"precomputed"`, X is the (n, n) kernel matrix.
- `sample_weight` (n,) multiplies each row's bound. Zero leaves the row out, as in a fold.
- `tol` bounds the KKT gap, and `max_steps` the pair steps: by default 500,000 + 100 n.
- `start` is an earlier `Fit` over the same rows, near whose solution this one begins.

A bad concrete value raises a ValueError. A bad traced one gives `converged` false and NaN scores.
docs/jax-api.md says more.
"""

from numbers import Integral
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsmo.pure import arguments as requirements
from jaxsmo.pure.arguments import Arguments
from jaxsmo.pure.fitted import Fit
from jaxsmo.pure.program import Model, Posed, run
from jaxsmo.qp import formulations
from jaxsmo.qp.problem import make_feasible

# As for the one-vs-rest estimator: a y with more classes is an ID column or a regression target.
MOST_CLASSES = 10_000


def _penalties(given: Arguments) -> Array:
    """Return C · weight, with neither a value nor a derivative of infinity times zero."""
    C, weight = given["C"], given["sample_weight"]
    is_hard = jnp.isinf(C)
    return jnp.where(is_hard & (weight > 0), jnp.inf, jnp.where(is_hard, 0, C) * weight)


def _opposite_sums(total: Array) -> Array:
    return jnp.stack([total, -total]) / 2


def _svc(given: Arguments) -> Posed:
    y = lax.stop_gradient(given["y"])
    return formulations.c_svc(y, _penalties(given)), jnp.zeros(1, y.dtype)


def _nu_svc(given: Arguments) -> Posed:
    y, weight, nu = lax.stop_gradient(given["y"]), given["sample_weight"], given["nu"]
    return formulations.nu_svc(y, weight, nu), _opposite_sums(nu * weight.sum())


def _svr(given: Arguments) -> Posed:
    y = given["y"]
    return formulations.epsilon_svr(y, _penalties(given), given["epsilon"]), jnp.zeros(1, y.dtype)


def _nu_svr(given: Arguments) -> Posed:
    C, nu = _penalties(given), given["nu"]
    return formulations.nu_svr(given["y"], C, nu), _opposite_sums(nu * C.sum())


def _one_class(given: Arguments) -> Posed:
    weight, nu = given["sample_weight"], given["nu"]
    return formulations.one_class(weight, nu), nu * weight.sum(keepdims=True)


def _own_dual(given: Arguments) -> Posed:
    target, sums = given["target"], given["total"][None]
    problem = formulations.c_svc(target, 0 * target)._replace(
        lower=given["lower"], upper=given["upper"]
    )
    start = make_feasible(*lax.stop_gradient((problem, jnp.zeros_like(target), sums)))
    return problem._replace(start=start), sums


def fit_svc(
    X: Any,
    y: Any,
    C: Any = 1.0,
    kernel: Any = None,
    sample_weight: Any = None,
    tol: Any = 1e-3,
    *,
    max_steps: Any = None,
    start: Fit | None = None,
) -> Fit:
    """Fit a classifier to (n,) labels ±1. `C=inf` asks for a hard margin.

    >>> from jaxsmo.kernels import Linear
    >>> fit = fit_svc([[0.0], [2.0]], [-1, 1], kernel=Linear())
    >>> fit.decision_function([[3.0]]).tolist(), bool(fit.converged)
    ([2.0], True)
    """
    return run(Model(_svc, requirements.SIGNS), **locals())


def fit_ovr(
    X: Any,
    y: Any,
    C: Any = 1.0,
    kernel: Any = None,
    sample_weight: Any = None,
    tol: Any = 1e-3,
    *,
    n_classes: int | None = None,
    max_steps: Any = None,
    start: Fit | None = None,
) -> Fit:
    """Fit each class against the rest, on one kernel matrix, for (n,) labels 0 to `n_classes` − 1.

    `n_classes` sets a shape, so it must be a Python integer, and must be given if y is traced.
    A class with no row of positive weight scores −1 everywhere.
    """
    given = dict(locals())
    given["classes"] = np.arange(_class_count(y, given.pop("n_classes")))
    return run(Model(_svc, requirements.CLASSES), **given)


def _class_count(y: Any, n_classes: Any) -> int:
    if n_classes is None:
        if requirements.is_traced(y):
            raise ValueError("n_classes must be given when y is traced, since it sets a shape.")
        y = np.asarray(requirements.as_array("y", y), float)
        n_classes = int(y.max(initial=1, where=np.isfinite(y))) + 1
    if not isinstance(n_classes, Integral) or not 2 <= int(n_classes) <= MOST_CLASSES:
        raise ValueError(
            f"n_classes, by default the largest label of y plus one, must be a Python integer "
            f"from 2 to {MOST_CLASSES:,}; got {n_classes!r}."
        )
    return int(n_classes)


def fit_nu_svc(
    X: Any,
    y: Any,
    nu: Any = 0.5,
    kernel: Any = None,
    sample_weight: Any = None,
    tol: Any = 1e-3,
    *,
    max_steps: Any = None,
    start: Fit | None = None,
) -> Fit:
    """Fit a classifier to (n,) labels ±1, with at most a share `nu` of margin errors."""
    return run(Model(_nu_svc, (*requirements.SIGNS, requirements.FEASIBLE_NU)), **locals())


def fit_svr(
    X: Any,
    y: Any,
    C: Any = 1.0,
    kernel: Any = None,
    sample_weight: Any = None,
    tol: Any = 1e-3,
    *,
    epsilon: Any = 0.1,
    max_steps: Any = None,
    start: Fit | None = None,
) -> Fit:
    """Fit a regression to (n,) targets, with no loss within `epsilon` of them."""
    return run(Model(_svr), **locals())


def fit_nu_svr(
    X: Any,
    y: Any,
    C: Any = 1.0,
    kernel: Any = None,
    sample_weight: Any = None,
    tol: Any = 1e-3,
    *,
    nu: Any = 0.5,
    max_steps: Any = None,
    start: Fit | None = None,
) -> Fit:
    """Fit a regression to (n,) targets, with at most a share `nu` of them outside its tube."""
    return run(Model(_nu_svr, (requirements.FINITE_C,)), **locals())


def fit_one_class(
    X: Any,
    nu: Any = 0.5,
    kernel: Any = None,
    sample_weight: Any = None,
    tol: Any = 1e-3,
    *,
    max_steps: Any = None,
    start: Fit | None = None,
) -> Fit:
    """Fit a region that leaves out at most a share `nu` of the rows. Outliers score below 0."""
    return run(Model(_one_class, is_balanced=False), **locals())


def solve_dual(
    X: Any,
    target: Any,
    lower: Any,
    upper: Any,
    total: Any = 0.0,
    *,
    kernel: Any,
    tol: Any = 1e-3,
    max_steps: Any = None,
    start: Fit | None = None,
) -> Fit:
    """Minimise ½ βᵀKβ − targetᵀβ, with `lower` ≤ β ≤ `upper` and Σβ = `total`.

    The first three are (n,) or scalars, and bounds may be infinite. β is the result's
    `coefficients`. Its `intercept` is the multiplier of the sum, so a free variable's score equals
    its target.

    >>> solve_dual(np.eye(2), [1.0, 0.0], 0, 2, total=2, kernel="precomputed").coefficients.tolist()
    [1.5, 0.5]
    """
    return run(
        Model(_own_dual, requirements.BOX, is_balanced=False), **locals(), sample_weight=None
    )
