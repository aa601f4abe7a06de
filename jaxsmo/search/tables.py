"""The rows that many fits share: validated once, and passed once through a pipeline's steps."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, clone
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import get_routing_for_object

from jaxsmo._util.arrays import Floats, Indices, is_sparse, padded, row_count, select
from jaxsmo.engines.placement import Uploads
from jaxsmo.engines.stored_dots import StoredDots
from jaxsmo.estimators import inputs
from jaxsmo.estimators.base import BaseSVM
from jaxsmo.gram.remote import DeviceMatrix, accelerator_of, row_moments
from jaxsmo.gram.sources import AnyKernel
from jaxsmo.runtime.backend import Backend
from jaxsmo.search.failures import is_out_of_memory
from jaxsmo.search.folds import Fold, take, take_params


@contextmanager
def _callers_steps() -> Iterator[None]:
    """Mark whatever a pipeline's earlier steps raise as the failure of a fit."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise ValueError("A step of the pipeline failed.") from error


def _joined(parts: list[Any]) -> Any:
    """Put rows one after another in their own kind of container, as a callable kernel needs."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if isinstance(first, list):
        return [row for part in parts for row in part]
    if is_sparse(first):
        return sparse.vstack(parts, "csr")
    if isinstance(first, np.ndarray):
        return np.concatenate(parts)
    if hasattr(first, "iloc"):
        import pandas

        return pandas.concat(parts)
    # The search then fits each candidate by itself.
    raise ValueError(f"Rows of type {type(first).__name__} cannot be joined.")


class _Recorder(BaseEstimator):  # type: ignore[misc]
    """Takes the model's place in a pipeline, to see what the earlier steps would hand it."""

    def __init__(self, model: BaseSVM) -> None:
        self.model = model

    def get_metadata_routing(self) -> Any:
        return get_routing_for_object(self.model)

    def fit(self, X: Any, y: Any = None, **params: Any) -> Self:
        self.seen_ = X, params
        return self

    def predict(self, X: Any) -> Any:
        return X


class Table:
    """Rows in the form that `model` takes, with their weights. Fits refer to them by number."""

    # Whether rows that are on an accelerator are left there.
    _may_stay = True

    def __init__(self, model: BaseSVM, X: Any, /, sample_weight: Any = None) -> None:
        self._probe, holder = copy.copy(model), accelerator_of(X) if self._may_stay else None
        stays_on = holder and Backend.named(model.device, getattr(model, "n_devices", 1), holder)
        self.X = inputs.check_rows(self._probe, X, reset=True, stays_on=stays_on)
        self.is_weighted = sample_weight is not None
        self.weight = inputs.check_weights(sample_weight, row_count(self.X))
        self.dots = StoredDots()
        self.uploads: Uploads = {}

    def locate(self, fold: Fold, scores_train: bool) -> tuple[Indices, Indices]:
        """Return the table's rows to train on, and those to score: test rows, then training."""
        return fold.train, np.concatenate([fold.test, fold.train]) if scores_train else fold.test

    def scaling(self, rows: Indices) -> Floats | None:
        """Return the (2, d) shifts and factors that a fit on `rows` has yet to apply, if any."""
        return None

    def scaled(self, scaling: Floats) -> Table:
        """Return the table that a fit with one of this table's scalings sees."""
        raise NotImplementedError

    def kernel(self, model: BaseSVM, rows: Indices, weight: Floats) -> AnyKernel:
        """Return the kernel of a fit on `rows`. No other row has a say in `gamma="scale"`."""
        return inputs.make_kernel(model, self.X, np.bincount(rows, weight, len(self.weight)))

    @cached_property
    def _row_moments(self) -> tuple[Floats, Floats]:
        """Each row's mean and variance, which are exact for a constant row."""
        with np.errstate(all="ignore"):
            sums, squares = row_moments(self.X, self.X[:, :1])
            shifts = sums / self.X.shape[1]
            return self.X[:, 0] + shifts, squares / self.X.shape[1] - shifts**2

    def scale_gamma(self, rows: Indices, weight: Floats) -> float | None:
        """Return what `gamma="scale"` comes to on `rows`, without a pass over their entries.

        `None` leaves an unusual case to `kernel`.
        """
        if not isinstance(self.X, np.ndarray) or not weight[0]:
            return None
        (means, variances), share = self._row_moments, weight / weight.sum()
        with np.errstate(all="ignore"):
            shifts = means[rows] - means[rows[0]]
            variance = float(
                (share * (variances[rows] + shifts**2)).sum() - (share * shifts).sum() ** 2
            )
        return 1 / (self.X.shape[1] * variance) if 0 < variance < np.inf else None

    def describe(self, model: BaseSVM, rows: Indices) -> Any:
        """Set what validation would have recorded on `model`, and return its training rows."""
        for name in ("n_features_in_", "feature_names_in_"):
            if hasattr(self._probe, name):
                setattr(model, name, getattr(self._probe, name))
        if model.kernel != "precomputed":
            is_remote = isinstance(self.X, DeviceMatrix)
            return self.X.subset(rows) if is_remote else select(self.X, rows)
        model.n_features_in_ = len(rows)
        return self.X[np.ix_(rows, rows)]

    def complete(self, model: BaseSVM) -> Any:
        """Return the caller's kind of estimator, with the fitted `model` in it."""
        return model


class TransformedTable(Table):
    """One fold as a pipeline's last step sees it. The earlier steps learn from its training rows.

    Rows to be scored come after those, since `transform` need not agree with `fit_transform`.
    """

    _may_stay = False

    def __init__(
        self, pipeline: Pipeline, X: Any, fold: Fold, params: dict[str, Any], scored: Indices
    ) -> None:
        self._pipeline = clone(pipeline)
        name, model = self._pipeline.steps[-1]
        self._pipeline.steps = [*self._pipeline.steps[:-1], (name, recorder := _Recorder(model))]
        params = take_params(params, fold.train, row_count(X))
        with _callers_steps():
            self._pipeline.fit(take(X, fold.train), take(fold.y, fold.train), **params)
        (rows, params), recorder.seen_ = recorder.seen_, (None, {})
        super().__init__(model, rows, **params)
        parts = [self.X]
        for part in np.split(scored, [len(fold.test)]):
            if len(part):
                with _callers_steps():
                    rows = self._pipeline.predict(take(X, part))
                parts.append(inputs.check_rows(self._probe, rows, reset=False))
        self.X = _joined(parts)
        if row_count(self.X) != len(fold.train) + len(scored):
            raise ValueError("A step of the pipeline changed the number of rows.")
        self.weight = padded(self.weight, row_count(self.X))

    def locate(self, fold: Fold, scores_train: bool) -> tuple[Indices, Indices]:
        return np.arange(len(fold.train)), np.arange(len(fold.train), len(self.weight))

    def complete(self, model: BaseSVM) -> Any:
        pipeline = copy.copy(self._pipeline)
        pipeline.steps = [*pipeline.steps[:-1], (pipeline.steps[-1][0], model)]
        return pipeline
