"""Decides how the folds of a search share the earlier steps of a pipeline."""

from typing import Any

import numpy as np
from sklearn import decomposition, impute, preprocessing
from sklearn.feature_extraction import text
from sklearn.feature_selection import VarianceThreshold
from sklearn.pipeline import Pipeline

from jaxsmo._util.arrays import Floats, Indices
from jaxsmo.engines.tiny import scaled
from jaxsmo.estimators.base import BaseSVM
from jaxsmo.gram.sources import AnyKernel
from jaxsmo.search.candidates import Candidate, grouped
from jaxsmo.search.folds import Fold
from jaxsmo.search.scalers import Scaling, fit_scaler, has_formula
from jaxsmo.search.tables import Table, TransformedTable
from jaxsmo.solvers.plan import repays_scaler_formula

# Steps that are known not to read y. No tag says so: one that does not require y may still use it.
_UNSUPERVISED = (
    preprocessing.StandardScaler,
    preprocessing.MinMaxScaler,
    preprocessing.MaxAbsScaler,
    preprocessing.RobustScaler,
    preprocessing.Normalizer,
    preprocessing.PowerTransformer,
    preprocessing.QuantileTransformer,
    preprocessing.PolynomialFeatures,
    preprocessing.OneHotEncoder,
    impute.SimpleImputer,
    decomposition.PCA,
    decomposition.TruncatedSVD,
    VarianceThreshold,
    text.CountVectorizer,
    text.TfidfTransformer,
    text.TfidfVectorizer,
)
# A table remembers the scalings of so many sets of training rows.
_SCALINGS = 256
# A formula's rows may differ from the scaler's own by so many of its roundings.
_ROUNDINGS = 1000
# The most tables of transformed rows that are kept for later folds with the same rows.
_MOST_KEPT = 10

Numbered = tuple[int, Fold]


def _earlier_steps(pipeline: Pipeline) -> list[Any]:
    return [step for _, step in pipeline.steps[:-1] if step not in (None, "passthrough")]


def _ignores_y(pipeline: Pipeline) -> bool:
    """Whether folds with the same rows can share the fitted steps, whatever their labels."""
    return all(type(step) in _UNSUPERVISED for step in _earlier_steps(pipeline))


class ScaledTable(Table):
    """The rows before a pipeline's one scaler. Each fit has a `Scaling` of its training rows."""

    _may_stay = False

    def __init__(self, model: BaseSVM, scaler: Any, X: Any) -> None:
        super().__init__(model, X)
        self._model, self._scaler = model, scaler
        dtype = np.asarray(X).dtype
        self.epsilon = float(np.finfo(dtype if dtype.kind == "f" else np.float64).eps)
        self._ends = np.array([self.X.min(0), self.X.max(0)])
        self._scalings: dict[bytes, Scaling] = {}

    def _fitted(self, rows: Indices) -> Scaling:
        key = rows.tobytes()
        if key not in self._scalings:
            if len(self._scalings) == _SCALINGS:
                self._scalings.clear()
            scaling = fit_scaler(self._scaler, self.X.take(rows, 0), self.epsilon)
            with np.errstate(all="ignore"):
                if not np.isfinite(scaled(self._ends, scaling.terms)).all():
                    raise ValueError("X holds values too large to scale in float64.")
            self._scalings[key] = scaling
        return self._scalings[key]

    def scaling(self, rows: Indices) -> Floats:
        return self._fitted(rows).terms

    def scaled(self, scaling: Floats) -> Table:
        with np.errstate(all="ignore"):
            return Table(self._model, scaled(self.X, scaling))

    def kernel(self, model: BaseSVM, rows: Indices, weight: Floats) -> AnyKernel:
        return self.scaled(self.scaling(rows)).kernel(model, rows, weight)

    def scale_gamma(self, rows: Indices, weight: Floats) -> float | None:
        variance = self._fitted(rows).variance
        return 1 / (self.X.shape[1] * variance) if variance > 0 else None


def _scaled_table(pipeline: Pipeline, X: Any, fold: Fold) -> ScaledTable | None:
    """Return one table for all the folds, if the only earlier step is a scaler with a formula.

    The scaler itself is fitted on one `fold`. It then checks its parameters and its input, and
    shows that the formula is the one that this version of scikit-learn uses.
    """
    steps, model = _earlier_steps(pipeline), pipeline.steps[-1][1]
    if len(steps) != 1 or not has_formula(steps[0]):
        return None
    try:
        table = ScaledTable(model, steps[0], X)
        expected = TransformedTable(pipeline, X, fold, {}, fold.test[:0]).X
        scaling, rows = table.scaling(fold.train), table.X[fold.train]
    except TypeError, ValueError:
        return None
    rounding = table.epsilon * (np.abs(rows).max(0) + np.abs(scaling[0])) * scaling[1]
    is_same = np.abs(scaled(rows, scaling) - expected) <= _ROUNDINGS * rounding
    return table if is_same.all() else None


def _rows_of(fold: Fold) -> tuple[bytes, bytes]:
    return fold.train.tobytes(), fold.test.tobytes()


class FoldTables:
    """Makes the tables of the candidates that have `candidate`'s `table_key`, as few as it can."""

    def __init__(self, candidate: Candidate, X: Any, params: dict[str, Any]) -> None:
        self._candidate, self._X, self._params = candidate, X, params
        self._is_pipeline = candidate.estimator is not candidate.model
        self._whole: Table | None = None  # for all the folds
        # The rows that recur among the folds, with their table once it is made.
        self._recurring: dict[tuple[bytes, bytes], Table | None] = {}

    def sharers(self, folds: list[Numbered], scored: list[Candidate]) -> list[list[Numbered]]:
        """Gather the next folds by table. `scored` lists the candidates if none needs a model."""
        pipeline, X = self._candidate.estimator, self._X
        repays = [repays_scaler_formula(X, one.model.kernel, len(folds)) for one in scored]
        if self._is_pipeline and repays and all(repays) and not (self._params or self._whole):
            self._whole = _scaled_table(pipeline, X, folds[0][1])
        if self._whole or not self._is_pipeline:
            return [folds]
        if not _ignores_y(pipeline):
            return [[one] for one in folds]
        groups = grouped(folds, lambda one: _rows_of(one[1]))
        if not self._recurring:
            recurring = [_rows_of(group[0][1]) for group in groups if len(group) > 1]
            self._recurring = dict.fromkeys(recurring[:_MOST_KEPT])
        return groups

    def table(self, fold: Fold, scored: Indices) -> Table:
        """Return the table of a fold and its sharers, which holds at least the `scored` rows."""
        candidate, key = self._candidate, _rows_of(fold)
        if not (self._is_pipeline or self._whole):
            self._whole = Table(candidate.model, self._X, **self._params)
        table = self._whole or self._recurring.get(key)
        table = table or TransformedTable(candidate.estimator, self._X, fold, self._params, scored)
        if key in self._recurring:
            self._recurring[key] = table
        return table
