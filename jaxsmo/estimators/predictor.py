"""What a fitted or loaded estimator keeps, and how it scores rows."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from scipy import sparse
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from jaxsmo._util.arrays import Floats, Matrix, is_sparse
from jaxsmo._util.forks import is_xla_lost
from jaxsmo._util.jax_settings import standard_settings
from jaxsmo.estimators import inputs
from jaxsmo.gram.remote import accelerator_of
from jaxsmo.gram.sources import AnyKernel
from jaxsmo.kernels import Kernel, Linear
from jaxsmo.models.expansion import Expansion, Term
from jaxsmo.runtime.backend import Backend

if TYPE_CHECKING:
    from jaxsmo.pure.fitted import Fit


@dataclass
class Scored:
    """Stands in for rows whose scores are known. A model that is only posed can predict them."""

    scores: Floats  # (n, p)


def as_sparse(matrix: Matrix) -> Matrix:
    """Return CSR of the class that scikit-learn is set to hand out."""
    is_array = get_config().get("sparse_interface") == "sparray"
    return (sparse.csr_array if is_array else sparse.csr_matrix)(matrix)


class Predictor(BaseEstimator):  # type: ignore[misc]
    """An estimator whose model is a kernel expansion."""

    # Whether the variables of each problem sum to zero.
    _is_balanced: ClassVar[bool] = True
    _expansion_class: ClassVar[type[Expansion]] = Expansion
    # Set on a model that takes rows of any width. It returns a model and rows of one width.
    _match_width: Callable[[Any, Any], tuple[Any, Any]] | None = None

    device: str | None

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_expansion")

    def _terms(self, dual_coef: Floats) -> list[Term]:
        """Read `dual_coef_` as weights of the outputs."""
        return [Term(np.arange(dual_coef.shape[1]), np.arange(len(dual_coef)), dual_coef.T)]

    def _assemble(
        self, kernel: AnyKernel, vectors: Any, dual_coef: Floats, intercept: Floats
    ) -> None:
        """Make the estimator ready to predict, from a fit's or a file's arrays."""
        self.dual_coef_, self.intercept_ = dual_coef, intercept
        self.support_vectors_ = vectors if isinstance(kernel, Kernel) else np.empty((0, 0))
        if is_sparse(self.support_vectors_):
            self.dual_coef_, self.support_vectors_ = as_sparse(dual_coef), as_sparse(vectors)
        terms = self._terms(dual_coef)
        self._expansion: Expansion = self._expansion_class(
            kernel, vectors, terms, intercept, self._is_balanced
        )

    @property
    def kernel_(self) -> AnyKernel:
        """The kernel of the fit, with the number that `gamma` came to."""
        check_is_fitted(self)
        return self._expansion.kernel

    @property
    def coef_(self) -> Matrix:
        """The (p, d) weights of the columns, for the linear kernel."""
        if not isinstance(self.kernel_, Linear):
            raise AttributeError("coef_ is only available when using a linear kernel")
        coef = self._expansion.coef
        coef = as_sparse(coef) if is_sparse(self.support_vectors_) else coef
        (coef.data if is_sparse(coef) else coef).flags.writeable = False
        return coef

    def as_fit(self) -> Fit:
        """Return the model as a `Fit`, whose scores JAX can differentiate, `jit` and `vmap`.

        One-vs-one has a score for each pair of classes. The precision is JAX's current one.
        """
        from jaxsmo.pure.fitted import from_expansion  # It loads parts of JAX that no fit needs.

        check_is_fitted(self)
        # A model that was read from LIBSVM's text has no record of its fit.
        return from_expansion(
            self._expansion,
            getattr(self, "n_features_in_", 0),
            objective=getattr(self, "objective_", np.nan),
            steps=getattr(self, "n_iter_", 0),
            gap=getattr(self, "kkt_gap_", np.nan),
            converged=getattr(self, "converged_", True),
        )

    def _scores(
        self,
        X: Any,
        finish: Callable[[Floats], np.ndarray] = np.ascontiguousarray,
        clearance: Callable[[Floats], Floats] | None = None,
    ) -> np.ndarray:
        """Validate X and evaluate the model on it: see `Expansion.apply`."""
        if isinstance(X, Scored):
            return finish(X.scores)
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        if self._match_width is not None:
            wider, X = self._match_width(self, X)
            if wider is not self:
                return np.asarray(wider._scores(X, finish, clearance))
        kernel, holder = self._expansion.kernel, None if is_xla_lost() else accelerator_of(X)
        may_stay = holder and not is_sparse(self._expansion.vectors)
        stays_on = Backend.available(self.device, holder) if may_stay else None
        with standard_settings() if holder else nullcontext():
            X = inputs.check_rows(self, X, reset=False, stays_on=stays_on)
            inputs.check_domain(kernel, X)
        return self._expansion.apply(X, self.device, finish, clearance)
