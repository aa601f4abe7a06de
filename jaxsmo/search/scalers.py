"""What scikit-learn's scalers learn from a fold's rows, computed without their cost per call.

Each of them subtracts a shift from every column and multiplies it by a factor.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, RobustScaler, StandardScaler

from jaxsmo._util.arrays import Floats

_EPSILON = np.finfo(np.float64).eps


class Scaling(NamedTuple):
    """A scaler that is fitted to some rows."""

    terms: Floats  # (2, d) each column's shift and factor
    variance: float  # of all the entries of those rows, once scaled


class _Columns(NamedTuple):
    """The (n, d) training rows, with the (d,) means and variances of their columns."""

    rows: Floats
    mean: Floats
    variance: Floats
    epsilon: float  # of the dtype in which the scaler would get them

    def divisor(self, spread: Floats) -> Floats:
        """Return the spreads, with 1 for those that scikit-learn takes for rounding."""
        return np.where(spread < 10 * self.epsilon, 1.0, spread)


def _standard(scaler: Any, columns: _Columns) -> tuple[Any, Any]:
    rows, mean, variance, _ = columns
    rounding = len(rows) * _EPSILON
    is_constant = variance <= rounding * variance + (rounding * mean) ** 2
    factor = np.where(is_constant, 1.0, variance) ** -0.5 if scaler.with_std else 1.0
    return mean if scaler.with_mean else 0.0, factor


def _min_max(scaler: Any, columns: _Columns) -> tuple[Any, Any]:
    (low, high), least = scaler.feature_range, columns.rows.min(0)
    factor = (high - low) / columns.divisor(columns.rows.max(0) - least)
    return least - low / factor, factor


def _max_abs(scaler: Any, columns: _Columns) -> tuple[Any, Any]:
    return 0.0, 1 / columns.divisor(np.abs(columns.rows).max(0))


def _robust(scaler: Any, columns: _Columns) -> tuple[Any, Any]:
    shares = np.array(scaler.quantile_range) / 100
    median, low, high = np.quantile(columns.rows, [0.5, *shares], axis=0)
    factor = (np.ptp(ndtri(shares)) if scaler.unit_variance else 1.0) / columns.divisor(high - low)
    return median if scaler.with_centering else 0.0, factor if scaler.with_scaling else 1.0


_FORMULAS: dict[type, Callable[[Any, _Columns], tuple[Any, Any]]] = {
    StandardScaler: _standard,
    MinMaxScaler: _min_max,
    MaxAbsScaler: _max_abs,
    RobustScaler: _robust,
}


def has_formula(step: Any) -> bool:
    """Whether `fit_scaler` can stand in for a pipeline's step. A subclass may do anything."""
    return type(step) in _FORMULAS and not getattr(step, "clip", False)


def fit_scaler(scaler: Any, rows: Floats, epsilon: float) -> Scaling:
    """Fit a scaler to (n, d) rows, which the caller gave in a dtype with that `epsilon`."""
    share, terms = np.full(len(rows), 1 / len(rows)), np.empty((2, rows.shape[1]))
    with np.errstate(all="ignore"):
        # Measured from one of the rows, a constant column has a variance of exactly zero.
        deviations = rows - rows[0]
        offset = np.einsum("i,ij->j", share, deviations)
        deviations -= offset
        variance = np.einsum("ij,ij->j", deviations, deviations) / len(rows)
        columns = _Columns(rows, rows[0] + offset, variance, epsilon)
        terms[0], terms[1] = _FORMULAS[type(scaler)](scaler, columns)
        means = (columns.mean - terms[0]) * terms[1]
        means -= means.sum() / len(means)
        total = (variance * terms[1] ** 2 + means**2).sum()
    if not np.isfinite(total):
        raise ValueError("X holds values too large to square in float64.")
    return Scaling(terms, float(total) / len(means))
