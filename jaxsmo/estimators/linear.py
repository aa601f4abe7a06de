"""The linear estimators, which hold only their weights. docs/linear.md describes them."""

import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from jaxsmo._util.arrays import Floats, Matrix, as_dense, is_sparse, row_count
from jaxsmo._util.forks import is_xla_lost
from jaxsmo._util.jax_settings import standard_settings
from jaxsmo.estimators import inputs, labels
from jaxsmo.estimators.fitting import restored_on_failure
from jaxsmo.estimators.linear_fit import LinearRows, Outputs, fit_rows
from jaxsmo.estimators.predictor import as_sparse
from jaxsmo.gram.remote import DeviceMatrix, accelerator_of
from jaxsmo.runtime.backend import Backend


def _product(X: Any, weights: Any) -> Any:
    return X @ weights.T


class BaseLinear(BaseEstimator, ABC):  # type: ignore[misc]
    """Minimises ½ |w|² + ½ (intercept / intercept_scaling)² + C Σ weight × loss for each output."""

    kernel: ClassVar[str] = "linear"
    losses: ClassVar[tuple[str, str]]
    # Set on a model that takes rows of any width. It returns a model and rows of one width.
    _match_width: Callable[[Any, Any], tuple[Any, Any]] | None = None

    C: float
    loss: str
    tol: float
    fit_intercept: bool
    intercept_scaling: float
    verbose: int
    max_iter: int
    warm_start: bool
    max_time: float | None
    device: str | None

    coef_: Matrix
    intercept_: Any
    shape_fit_: tuple[int, int]
    n_iter_: int
    objective_: Floats
    duality_gap_: float
    converged_: bool

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.target_tags.multi_output = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coef_")

    @abstractmethod
    def _pose(self, y: Any, weight: Floats) -> Outputs:
        """Validate y. A classifier also records its classes."""

    def _rows(self, X: Any, *, reset: bool) -> Any:
        holder = None if is_xla_lost() else accelerator_of(X)
        stays_on = holder and Backend.available(self.device, holder)
        stays_on = stays_on if stays_on and stays_on.has_float64 else None
        return inputs.check_rows(self, X, reset=reset, stays_on=stays_on)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train on (n, d) dense or sparse rows. `sample_weight` (n,) multiplies each row's C.

        A fit that fails or is interrupted leaves the estimator as it was.
        """
        with restored_on_failure(self), standard_settings():
            inputs.check_parameters(self)
            began, X = time.monotonic(), self._rows(X, reset=True)
            weight = inputs.check_weights(sample_weight, row_count(X))
            last = self if self.warm_start and self.__sklearn_is_fitted__() else None
            if reason := fit_rows(self, LinearRows(X), y, weight, last, began):
                warnings.warn(reason, ConvergenceWarning, stacklevel=2)
        return self

    def weights_by_output(self) -> Matrix:
        """Return `coef_` as (outputs, d)."""
        return self.coef_ if self.coef_.ndim == 2 else self.coef_[None]

    def _scores(self, X: Any) -> Floats:
        """Return the (n, outputs) scores."""
        check_is_fitted(self)
        X = X if self._match_width is None else self._match_width(self, X)[1]
        X, weights = self._rows(X, reset=False), self.weights_by_output()
        with np.errstate(over="ignore", invalid="ignore"):
            if isinstance(X, DeviceMatrix):
                weights = as_dense(weights)
                product = X.backend.run(_product, X.array, weights)
            else:
                product = _product(X, weights)
            scores = as_dense(product)
            scores = scores + self.intercept_
        if not np.isfinite(scores).all():
            raise ValueError("X holds values so large that the scores overflow.")
        return np.asarray(scores)


class LinearSVC(ClassifierMixin, BaseLinear):  # type: ignore[misc]
    """A linear classifier with the parameters and the objective of `sklearn.svm.LinearSVC`.

    After a fit, `converged_` says whether `duality_gap_` was verified to be within `tol`.

    >>> LinearSVC().fit([[0.0], [2.0]], ["no", "yes"]).predict([[1.5]]).tolist()
    ['yes']
    """

    losses = ("hinge", "squared_hinge")
    class_weight: Any
    # How the scores code the classes: "binary", "ovr" or "multilabel".
    _coding: str

    def __init__(
        self,
        penalty: str = "l2",
        loss: str = "squared_hinge",
        *,
        dual: bool | str = "auto",
        tol: float = 1e-4,
        C: float = 1.0,
        multi_class: str = "ovr",
        fit_intercept: bool = True,
        intercept_scaling: float = 1,
        class_weight: Any = None,
        verbose: int = 0,
        random_state: Any = None,
        max_iter: int = 1000,
        warm_start: bool = False,
        max_time: float | None = None,
        device: str | None = None,
    ) -> None:
        inputs.store(self, locals())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _pose_labels(self, y: np.ndarray, weight: Floats) -> Outputs:
        columns, two = labels.label_columns(y), np.arange(2)
        self._coding, self._label_dtype = "multilabel", y.dtype.str
        self.classes_ = np.arange(len(columns))
        own = np.array([labels.class_weights(self.class_weight, two, c, weight) for c in columns])

        def pose(some: slice) -> tuple[Floats, Floats]:
            signs = 2.0 * columns[some] - 1
            return signs, signs * weight * np.take_along_axis(own[some], columns[some], 1)

        return Outputs(len(columns), len(weight), pose)

    def _pose(self, y: Any, weight: Floats) -> Outputs:
        y = inputs.check_targets(self, y, len(weight))
        if y.ndim == 2:
            return self._pose_labels(y, weight)
        self.classes_, codes = labels.encode(y, "ovr")
        own = weight * labels.class_weights(self.class_weight, self.classes_, codes, weight)[codes]
        labels.require_two_classes(codes[own > 0])
        is_binary = len(self.classes_) == 2
        self._coding = "binary" if is_binary else "ovr"
        positives = np.arange(is_binary, len(self.classes_))

        def pose(some: slice) -> tuple[Floats, Floats]:
            is_positive = codes == positives[some, None]
            # As in LIBLINEAR, a class's weight counts only in its own problem against the rest.
            signed = np.where(is_positive, own, -own if is_binary else -weight)
            return 2.0 * is_positive - 1, signed

        return Outputs(len(positives), len(weight), pose)

    def decision_function(self, X: Any) -> Floats:
        """Return (n,) scores for two classes, positive for `classes_[1]`, and otherwise (n, k)."""
        scores = self._scores(X)
        return scores[:, 0] if self._coding == "binary" else scores

    def predict(self, X: Any) -> np.ndarray:
        """Return (n,) classes, or an (n, labels) matrix of 0 and 1 if y was one."""
        scores = self.decision_function(X)
        if self._coding == "multilabel":
            return (scores > 0).astype(self._label_dtype)
        places = (scores > 0).astype(np.intp) if scores.ndim == 1 else scores.argmax(1)
        return np.asarray(self.classes_[places])

    def sparsify(self) -> Self:
        """Hold `coef_` as a sparse matrix, which is smaller if most columns were never seen."""
        check_is_fitted(self)
        self.coef_ = as_sparse(self.coef_)
        return self

    def densify(self) -> Self:
        """Undo `sparsify`."""
        check_is_fitted(self)
        self.coef_ = self.coef_.toarray(order="F") if is_sparse(self.coef_) else self.coef_
        return self


class LinearSVR(RegressorMixin, BaseLinear):  # type: ignore[misc]
    """A linear regression with the parameters and the objective of `sklearn.svm.LinearSVR`."""

    losses = ("epsilon_insensitive", "squared_epsilon_insensitive")
    epsilon: float

    def __init__(
        self,
        *,
        epsilon: float = 0.0,
        tol: float = 1e-4,
        C: float = 1.0,
        loss: str = "epsilon_insensitive",
        fit_intercept: bool = True,
        intercept_scaling: float = 1.0,
        dual: bool | str = "auto",
        verbose: int = 0,
        random_state: Any = None,
        max_iter: int = 1000,
        warm_start: bool = False,
        max_time: float | None = None,
        device: str | None = None,
    ) -> None:
        inputs.store(self, locals())

    def _pose(self, y: Any, weight: Floats) -> Outputs:
        targets = inputs.check_targets(self, y, len(weight), np.float64).reshape(len(weight), -1).T

        def pose(some: slice) -> tuple[Floats, Floats]:
            target = np.hstack([targets[some] - self.epsilon, targets[some] + self.epsilon])
            return target, np.tile(np.r_[weight, -weight], (len(target), 1))

        return Outputs(len(targets), 2 * len(weight), pose)

    def predict(self, X: Any) -> Floats:
        """Return (n,) predictions, or (n, outputs) if y had several columns."""
        scores = self._scores(X)
        return scores[:, 0] if scores.shape[1] == 1 else scores
