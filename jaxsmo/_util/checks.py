"""Argument checks for the calls that do not go through scikit-learn's validation."""

import math
from numbers import Real
from typing import Any

import numpy as np

from jaxsmo._util.arrays import Floats


def positive(name: str, value: Any, *, may_be_infinite: bool = False) -> float:
    """Return `value` as a float, or say why it is no positive number."""
    if not (isinstance(value, Real) and float(value) > 0) or (
        math.isinf(value) and not may_be_infinite
    ):
        raise ValueError(f"{name} must be a positive number; got {value!r}.")
    return float(value)


def finite_array(name: str, value: Any) -> Floats:
    """Return `value` as a float64 array with no NaN or infinity."""
    try:
        array = np.asarray(value).astype(np.float64, casting="same_kind", copy=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a dense array of real numbers.") from error
    if not np.isfinite(array).all():
        raise ValueError(f"{name} contains NaN or infinity.")
    return array


def labelled_rows(X: Any, y: Any) -> tuple[Floats, Floats]:
    """Return (n, d) rows and their (n,) labels, which must be −1 and +1."""
    X, y = finite_array("X", X), finite_array("y", y)
    if X.ndim != 2 or not X.size:
        raise ValueError(f"X must be 2-D, with at least one row and column; got shape {X.shape}.")
    if y.shape not in ((len(X),), (len(X), 1)):
        raise ValueError(f"y must have one label for each of X's {len(X)} rows; got {y.shape}.")
    if not np.array_equal(np.unique(y), [-1, 1]):
        raise ValueError(f"y must hold both -1 and +1, and nothing else; got {np.unique(y)[:5]}.")
    return X, y.ravel()
