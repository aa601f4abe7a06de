"""The pytree that the pure functions return."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmo._util.arrays import as_dense
from jaxsmo._util.jax_settings import standard_settings
from jaxsmo.engines.device.values import weighted
from jaxsmo.gram.sources import precomputed
from jaxsmo.kernels import Function, Kernel, Linear
from jaxsmo.models.expansion import Expansion
from jaxsmo.pure import products
from jaxsmo.pure.arguments import as_array, check_rows
from jaxsmo.pure.compiled import compiled
from jaxsmo.pure.kernels import Precomputed
from jaxsmo.qp.solution import Status
from jaxsmo.runtime.backend import require_xla

# Support vectors and their weights are made dense for a `Fit`, up to so many values each.
_MOST_VALUES = 1 << 27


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
        require_xla("Scoring a Fit")
        with standard_settings():
            check_rows(X, self.X.dtype)
            scores: Array = compiled(_scores, self.kernel)(self, X)
        return scores


@jax.jit
def _coef(fit: Fit) -> Array:
    if fit.X.ndim > 2:
        return jnp.asarray(jax.vmap(_coef)(fit))
    return weighted((fit.X - fit.centre).T, fit.coefficients)


def _scores(fit: Fit, X: Array) -> Array:
    if fit.X.ndim > 2:
        return jnp.asarray(jax.vmap(_scores, (0, 0 if X.ndim > 2 else None))(fit, X))
    rows = (X - fit.centre).astype(fit.X.dtype)
    scores = products.times(fit.kernel, rows, fit.X - fit.centre, fit.coefficients)
    return scores + fit.centred_intercept


def _rows_and_weights(expansion: Expansion, columns: int) -> tuple[Kernel, Any, Any]:
    """Return a model's kernel as JAX can trace it, its dense vectors, and their (n, p) weights."""
    kernel, vectors, weights = expansion.kernel, expansion.vectors, expansion.weights
    if max(weights.shape[0], columns) * weights.shape[1] > _MOST_VALUES:
        raise ValueError(f"The model is too large for a Fit, which holds {_MOST_VALUES:,} values.")
    if kernel is precomputed:
        by_column = np.zeros((columns, weights.shape[0]))
        by_column[vectors] = weights.toarray().T
        return Precomputed(), np.zeros((0, columns)), by_column
    rows = as_array("For a Fit, X", as_dense(vectors))
    return kernel if isinstance(kernel, Kernel) else Function(kernel), rows, weights.toarray().T


def from_expansion(
    expansion: Expansion, columns: int, *, objective: Any, steps: Any, gap: float, converged: bool
) -> Fit:
    """Return a fitted estimator's scores of rows with so many `columns`, in JAX's widest float."""
    require_xla("A Fit")
    kernel, rows, weights = _rows_and_weights(expansion, columns)
    dtype, intercept = jax.dtypes.canonicalize_dtype(np.float64), expansion.intercept
    with standard_settings():
        kernel, X = kernel.astype(dtype), jnp.asarray(rows, dtype)
        centre = products.find_centre(kernel, X, is_balanced=expansion.is_balanced)
        centred = intercept
        if isinstance(kernel, Linear):
            centred = intercept + (rows - np.asarray(centre)).T.dot(weights).T @ np.asarray(centre)

        def by_output(array: Any, kind: Any = dtype) -> Array:
            array = np.broadcast_to(array, (*np.shape(array)[:-1], len(intercept)))
            return jnp.asarray(array[..., 0] if len(intercept) == 1 else array, kind)

        return Fit(
            coefficients=by_output(weights),
            intercept=by_output(intercept),
            objective=by_output(objective),
            steps=by_output(steps, np.int32),
            gap=jnp.asarray(gap, dtype),
            status=jnp.int32(Status.CONVERGED if converged else Status.STALLED),
            kernel=kernel,
            X=X,
            centre=centre,
            centred_intercept=by_output(centred),
        )
