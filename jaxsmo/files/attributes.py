"""An estimator's parameters and fitted attributes as a record, and the checks on the way back."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils.validation import check_is_fitted

from jaxsmo._util.arrays import is_sparse


class Record(NamedTuple):
    kind: str  # the class's name
    parameters: dict[str, Any]
    fitted: dict[str, Any]


def _is_fitted_name(name: str) -> bool:
    return name.endswith("_") and not name.startswith("_")


def record_of(step: Any) -> Record:
    check_is_fitted(step)
    fitted = {name: value for name, value in vars(step).items() if _is_fitted_name(name)}
    return Record(type(step).__name__, step.get_params(deep=False), fitted)


def require(is_met: Any, name: str) -> None:
    if not is_met:
        raise ValueError(f"{name} does not fit the rest of the model")


def check(array: Any, shape: tuple[int, ...], name: str, kinds: str = "f") -> None:
    values = array.data if is_sparse(array) else array
    require(array.shape == shape and values.dtype.kind in kinds, name)
    require(np.isfinite(values).all(), name)


def restore(
    kind: Any, parameters: dict[str, Any], fitted: dict[str, Any], private: Mapping[str, str]
) -> Any:
    """Build a fitted `kind`. `private` maps names in the file to its private attributes."""
    step = kind(**parameters)
    for name, value in fitted.items():
        require(name in private or (_is_fitted_name(name) and not hasattr(kind, name)), name)
        setattr(step, private.get(name, name), value)
    if "n_features_in_" in fitted:
        width = step.n_features_in_
        require(type(width) is int and width > 0, "n_features_in_")
        if "feature_names_in_" in fitted:
            require(step.feature_names_in_.shape == (width,), "feature_names_in_")
    return step
