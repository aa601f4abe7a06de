"""The steps that the command line puts in front of an SVM, so that the model takes raw rows."""

import warnings
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.impute import SimpleImputer
from sklearn.utils.sparsefuncs import mean_variance_axis, min_max_axis
from sklearn.utils.validation import check_array, validate_data

from jaxsmo._util.arrays import Floats, Matrix, is_sparse
from jaxsmo.estimators import pipelines
from jaxsmo.files import cells, words
from jaxsmo.gram.centres import centred

# Scaling keeps two numbers for every column, used or not.
MOST_SCALED_COLUMNS = 1 << 25
# Rows with a smaller share of non-zeros are kept sparse. From here on an array is about as small.
_DENSE_SHARE = 0.5
# One-hot columns keep a table dense while they make it no more than this many times as wide.
_MOST_WIDENING = 8


def imputers(model: Any) -> list[SimpleImputer]:
    return [step for step in pipelines.split(model)[0] if isinstance(step, SimpleImputer)]


def scalers(model: Any) -> list[Any]:
    """Return the steps that a stored model scales its rows with."""
    return [
        step for step in pipelines.split(model)[0] if not isinstance(step, Columns | SimpleImputer)
    ]


def resized(X: Matrix, width: int) -> sparse.csr_array:
    """Cut sparse rows to `width` columns, or extend them with zeros."""
    X = sparse.csr_array(X)
    if X.shape[1] > width:
        return X[:, :width]
    return sparse.csr_array((X.data, X.indices, X.indptr), shape=(X.shape[0], width))


def compact(X: Matrix) -> Matrix:
    """Return sparse rows as an array, unless they are mostly zeros."""
    return X.toarray() if X.nnz >= _DENSE_SHARE * X.shape[0] * X.shape[1] else X


class Columns(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Finds a table's columns by name, and codes each text column as one column per category.

    The result has the numeric columns first. A category that the fit did not see gets only zeros.
    A column of the training table that is in `other_names` never stands in for a similar name.
    A gap in a text column gets only zeros too: with `allows_gaps`, without a warning.
    """

    allows_gaps = False  # Earlier pickles lack the attribute.

    def __init__(self, other_names: Sequence[str] = (), allows_gaps: bool = False) -> None:
        self.other_names, self.allows_gaps = other_names, allows_gaps

    def fit(self, X: pd.DataFrame, y: Any = None) -> Self:
        self.n_features_in_ = X.shape[1]
        if all(isinstance(name, str) for name in X.columns):
            self.feature_names_in_ = X.columns.to_numpy(object)
        # For each text column's place, its sorted categories.
        self.categories_: dict[int, list[str]] = {
            place: sorted({words.tidy(value) for value in X.iloc[:, place].dropna().unique()})
            for place, dtype in enumerate(X.dtypes)
            if not pd.api.types.is_numeric_dtype(dtype)
        }
        return self

    def _in_order(self, X: Any) -> pd.DataFrame:
        table = pd.DataFrame(X)
        if hasattr(self, "feature_names_in_") and any(isinstance(c, str) for c in table.columns):
            places = words.find_columns(self.feature_names_in_, table.columns, self.other_names)
            if (places < 0).any():
                missing = words.listed(self.feature_names_in_[places < 0])
                raise ValueError(f"X lacks the columns {missing}.")
            words.refuse_twins(table.columns, table.columns[places])
            return table.iloc[:, places]
        if table.shape[1] != self.n_features_in_:
            raise ValueError(f"X has {table.shape[1]} columns, not {self.n_features_in_}.")
        return table

    def _one_hot(self, column: pd.Series, place: int) -> sparse.csr_array:
        categories = self.categories_[place]
        codes, values = pd.factorize(column.astype(object).where(column.notna(), ""))
        places = words.find(values, categories)
        unseen = [
            value
            for value in values[places < 0]
            if not (self.allows_gaps and cells.is_missing(words.plain(value)))
        ]
        if unseen:
            name = repr(column.name) if isinstance(column.name, str) else place + 1
            listing = words.listed(unseen)
            message = f"column {name} holds categories that training did not see: {listing}"
            warnings.warn(message, stacklevel=2)
        rows = np.flatnonzero(places[codes] >= 0)
        entries = np.ones(len(rows)), (rows, places[codes[rows]])
        return sparse.csr_array(entries, shape=(len(column), len(categories)))

    def transform(self, X: Any) -> Matrix:
        if sparse.issparse(X) and not self.categories_:
            return resized(X, self.n_features_in_)
        table = self._in_order(X)
        numeric = [place for place in range(table.shape[1]) if place not in self.categories_]
        numbers = table.iloc[:, numeric].to_numpy(np.float64, na_value=np.nan)
        if not self.categories_:
            return numbers
        coded = [self._one_hot(table.iloc[:, place], place) for place in self.categories_]
        rows = sparse.hstack([sparse.csr_array(numbers), *coded], format="csr")
        # The form follows the columns and not the values, so that every piece of a file agrees.
        return rows.toarray() if rows.shape[1] <= _MOST_WIDENING * table.shape[1] else rows


class Scaler(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """(x − offset_) / scale_, to the range [−1, 1] or, with "standard", to unit variance.

    Sparse rows stay sparse: a column that has zeros is divided but not shifted. They may have any
    width; as in `svm-scale`, columns past those of the fit are dropped.
    """

    def __init__(self, method: str = "range") -> None:
        self.method = method

    def fit(self, X: Any, y: Any = None) -> Self:
        X = validate_data(self, X, accept_sparse="csr", dtype=np.float64)
        if X.shape[1] > MOST_SCALED_COLUMNS:
            raise ValueError(
                f"X has {X.shape[1]:,} columns, and the limit for scaling is "
                f"{MOST_SCALED_COLUMNS:,}."
            )
        low, high = min_max_axis(X, 0) if is_sparse(X) else (X.min(0), X.max(0))
        offset, scale = low / 2 + high / 2, high / 2 - low / 2
        if self.method == "standard":
            offset, variance = mean_variance_axis(X, 0) if is_sparse(X) else (X.mean(0), X.var(0))
            scale = np.sqrt(variance)
        if is_sparse(X):
            has_zeros = np.bincount(X.indices, minlength=X.shape[1]) < X.shape[0]
            offset[has_zeros] = 0
            if self.method == "range":
                scale[has_zeros] = np.maximum(high, -low)[has_zeros]
        self.offset_: Floats = offset
        self.scale_: Floats = np.where((high > low) & (scale > 0), scale, 1.0)
        return self

    def transform(self, X: Any) -> Matrix:
        if not sparse.issparse(X):
            X = validate_data(self, X, dtype=np.float64, reset=False)
            return (X - self.offset_) / self.scale_
        X = resized(check_array(X, accept_sparse="csr", dtype=np.float64), self.n_features_in_)
        X = centred(X, self.offset_)
        return sparse.csr_array((X.data / self.scale_[X.indices], X.indices, X.indptr), X.shape)

    def inverse_transform(self, X: Floats) -> Floats:
        return np.asarray(X * self.scale_ + self.offset_)
