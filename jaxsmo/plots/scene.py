"""A fitted model with the rows to draw it on, whatever form the two came in."""

from typing import Any

import numpy as np
from scipy import sparse
from sklearn.decomposition import PCA
from sklearn.pipeline import Pipeline
from sklearn.utils import resample
from sklearn.utils.validation import check_is_fitted

from jaxsmo._util.arrays import Floats, Indices, Matrix, row_count
from jaxsmo.estimators.inputs import is_linear_model
from jaxsmo.plots.canvas import literal

# More dots than this only cover each other.
MOST_ROWS = 5000
# The share of the rows' range that is left round them.
_BORDER = 0.1


def _dense(X: Any) -> Floats:
    return np.asarray(X.toarray() if sparse.issparse(X) else X, float)


def _matrix(X: Any) -> Matrix:
    return sparse.csr_array(X, dtype=float) if sparse.issparse(X) else np.asarray(X, float)


class Scene:
    """An SVM, the steps of a `Pipeline` in front of it, and a sample of at most `MOST_ROWS` rows.

    `model` may also be a fitted search, which stands for its best estimator.
    """

    def __init__(self, model: Any, X: Any) -> None:
        self.svm, self._steps = getattr(model, "best_estimator_", model), []
        while isinstance(self.svm, Pipeline):
            *front, self.svm = (step for _, step in self.svm.steps)
            self._steps += [step for step in front if step not in (None, "passthrough")]
        check_is_fitted(self.svm)
        self._has_vectors = hasattr(self.svm, "support_vectors_")
        if not (self._has_vectors or is_linear_model(self.svm)):
            raise ValueError(f"model must be an SVM or end in one; got {type(self.svm).__name__}.")
        self._X, self.count = X, row_count(X)
        self._all_features = self._transform(X)
        self.notes: list[str] = []
        self.shown: Indices = np.arange(self.count)
        self.features = self._all_features  # the shown rows, as the SVM sees them
        if self.count > MOST_ROWS:
            self.shown, self.features = resample(
                self.shown, self.features, replace=False, n_samples=MOST_ROWS, random_state=0
            )
            self.notes.append(f"A random {MOST_ROWS:,} of {self.count:,} rows")
        # Predicting first gives the estimator's own message for rows that do not fit it.
        self.predicted = np.asarray(self.svm.predict(self.features))
        if self.predicted.ndim != 1:
            raise ValueError(f"model has {self.predicted.shape[1]} outputs; a plot shows one.")
        self.support = self._support() if self._has_vectors else self.shown[:0]

    def _transform(self, X: Any) -> Any:
        for step in self._steps:
            X = step.transform(X)
        return X

    def _support(self) -> Indices:
        """List the support vectors' rows of X: none, unless X is the training set."""
        # A compressed model's vectors are not rows at all.
        support, vectors = getattr(self.svm, "support_", self.shown[:0]), self.svm.support_vectors_
        if not len(support) or support.max() >= self.count:
            is_same = False
        elif not vectors.shape[0]:  # a callable or precomputed kernel keeps none to compare
            is_same = self.count == self.svm.shape_fit_[0]
        else:
            rows, vectors = _matrix(self._all_features)[support], _matrix(vectors)
            # Transformers may round differently when they fit than when they only transform.
            is_same = abs(rows - vectors).max() <= 1e-9 * abs(vectors).max()
        return np.asarray(support if is_same else support[:0])

    def targets(self, y: Any) -> np.ndarray:
        """Return `y` as an (n,) array, for all the rows of X."""
        values = np.asarray(y)
        if values.shape not in ((self.count,), (self.count, 1)):
            raise ValueError(f"y must have one value for each of {self.count:,} rows of X.")
        return values.ravel()

    def predict_all(self) -> np.ndarray:
        """Predict every row of X, shown or not."""
        return np.asarray(self.svm.predict(self._all_features))

    def columns(self, count: int) -> tuple[Floats, list[str]] | None:
        """Return all the rows and the columns' names, if X is exactly `count` numeric columns."""
        if np.shape(self._X)[1:] != (count,):
            return None
        try:
            values = _dense(self._X)
            # Categories that are written as numbers have nothing between them to draw.
            self.at(np.linspace(values.min(0), values.max(0), 8))
        except TypeError, ValueError:
            return None
        if not np.isfinite(values).all():
            return None
        names = getattr(self._X, "columns", [f"column {number}" for number in range(count)])
        return values, [literal(name) for name in names]

    def at(self, points: Floats) -> Any:
        """Return points in the space of X as the SVM sees them."""
        if hasattr(self._X, "columns"):
            return self._transform(type(self._X)(dict(zip(self._X.columns, points.T, strict=True))))
        return self._transform(points)

    def components(self) -> Floats:
        """Return the shown rows' (n, 2) first principal components, as the SVM sees the rows."""
        features, points = _matrix(self.features), np.zeros((len(self.shown), 2))
        if min(features.shape) <= 2:
            features = _dense(features)
        count = min(2, features.shape[1], features.shape[0] - 1)
        if count and abs(features[1:] - features[:-1]).max() > 0:
            points[:, :count] = PCA(count, random_state=0).fit_transform(features)
        return points

    def support_points(self, points: Floats, *, is_plane: bool = False) -> Floats:
        """Pick the support vectors out of the shown rows' (n, 2) places in the picture.

        In the plane of X, an SVM with no steps in front can place them without its training set.
        """
        if is_plane and self._has_vectors and not self._steps and not len(self.support):
            return _dense(self.svm.support_vectors_).reshape(-1, 2)
        return np.asarray(points[np.isin(self.shown, self.support)])

    @property
    def width(self) -> str:
        """Say how many columns the SVM sees."""
        count = self.svm.n_features_in_
        return f"{count:,} column{'s' * (count != 1)}"


def spanning(values: Floats, count: int) -> Floats:
    """Return `count` even steps over the range of `values` and a little beyond."""
    border = _BORDER * (float(np.ptp(values)) or max(abs(float(values[0])), 1.0))
    return np.linspace(values.min() - border, values.max() + border, count)
