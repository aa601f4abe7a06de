"""The pytree that the pure functions return."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmo.backend import require_xla
from jaxsmo.engines.device.values import weighted
from jaxsmo.jax_settings import standard_settings
from jaxsmo.kernels import Kernel, Linear
from jaxsmo.pure import products
from jaxsmo.pure.arguments import as_array, check_finite
from jaxsmo.qp.solution import Status


class Fit(NamedTuple):
    """The function Σᵢ coefficientsᵢ k(x, Xᵢ) + intercept, and how well its problem was solved.

    One-vs-rest adds a last axis of k classes to the first four fields. `vmap` adds leading axes.
    """

    coefficients: Array  # (n,) zero except for the support vectors
    intercept: Array  # ()
    objective: Array  # () of the dual, as minimised
    steps: Array  # ()
    gap: Array  # () the largest violation of the KKT conditions, in the units of the scores
    status: Array  # () a `Status` code
    kernel: Kernel
    X: Array  # (n, d)
    # Scores are computed on rows less the (d,) centre, where they lose fewer digits.
    centre: Array
    centred_intercept: Array

    @property
    def converged(self) -> Array:
        """Whether the gap is within `tol`, with its rounding error added."""
        return self.status == int(Status.CONVERGED)

    @property
    def coef(self) -> Array:
        """The linear kernel's (d,) weights of the columns, or (d, k) for one-vs-rest."""
        if not isinstance(self.kernel, Linear):
            raise AttributeError("coef is only available with the linear kernel.")
        with standard_settings():
            weights: Array = _coef(self)
        return weights

    def decision_function(self, X: Any) -> Array:
        """Return the (m,) scores of (m, d) rows, or (m, k) for one-vs-rest.

        With a precomputed kernel, X holds the (m, n) values against the training rows.
        A batch of fits takes the same rows for all, or rows with the same leading axes.
        """
        X, batch, width = as_array("X", X), self.X.shape[:-2], self.X.shape[-1]
        if X.ndim < 2 or X.shape[-1] != width or X.shape[:-2] not in ((), batch):
            raise ValueError(f"X must have shape (rows, {width}), as in the fit; got {X.shape}.")
        check_finite("X", X, self.X.dtype)
        require_xla("Scoring a Fit")
        with standard_settings():
            scores: Array = _scores(self, X)
        return scores


@jax.jit
def _coef(fit: Fit) -> Array:
    if fit.X.ndim > 2:
        return jnp.asarray(jax.vmap(_coef)(fit))
    return weighted((fit.X - fit.centre).T, fit.coefficients)


@jax.jit
def _scores(fit: Fit, X: Array) -> Array:
    if fit.X.ndim > 2:
        return jnp.asarray(jax.vmap(_scores, (0, 0 if X.ndim > 2 else None))(fit, X))
    rows = (X - fit.centre).astype(fit.X.dtype)
    scores = products.times(fit.kernel, rows, fit.X - fit.centre, fit.coefficients)
    return scores + fit.centred_intercept
