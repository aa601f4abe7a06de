"""A fitted step before the SVM as a record, and back again with every shape checked."""

from typing import Any

import numpy as np
from sklearn import preprocessing
from sklearn.impute import SimpleImputer

from jaxsmo.files.attributes import Record, record_of, require, restore
from jaxsmo.files.steps import Columns, Scaler

# Each step's class, and its fitted attributes that hold one number for each column.
STEPS: dict[str, tuple[Any, tuple[str, ...]]] = {
    "StandardScaler": (preprocessing.StandardScaler, ("mean_", "var_", "scale_")),
    "MinMaxScaler": (preprocessing.MinMaxScaler, ("min_", "scale_", "data_min_", "data_max_")),
    "MaxAbsScaler": (preprocessing.MaxAbsScaler, ("max_abs_", "scale_")),
    "RobustScaler": (preprocessing.RobustScaler, ("center_", "scale_")),
    "Normalizer": (preprocessing.Normalizer, ()),
    "SimpleImputer": (SimpleImputer, ()),
    "Scaler": (Scaler, ("offset_", "scale_")),
    "Columns": (Columns, ()),
}
# The file's names for the private attributes that an imputer's `transform` needs.
_IMPUTER_DTYPES = {"fit_dtype": "_fit_dtype", "fill_dtype": "_fill_dtype"}


def step_record(name: str, step: Any) -> Record:
    """Describe a step that stands before the SVM."""
    if type(step) is not STEPS.get(type(step).__name__, (None,))[0]:
        raise ValueError(
            f"The step {name!r} of model, a {type(step).__name__}, cannot be saved. A model file "
            f"holds these steps: {', '.join(list(STEPS)[:-2])}."
        )
    record = record_of(step)
    if isinstance(step, SimpleImputer):
        if step.add_indicator:
            raise ValueError(f"The step {name!r} of model cannot be saved with add_indicator=True.")
        record.fitted.update({key: vars(step)[own].name for key, own in _IMPUTER_DTYPES.items()})
    return record


def _finish_imputer(step: SimpleImputer) -> None:
    statistics = step.statistics_.astype(np.float64)  # A constant's are objects.
    require(statistics.shape == (step.n_features_in_,), "statistics_")
    require(not np.isinf(statistics).any(), "statistics_")
    require(not step.add_indicator and step.indicator_ is None, "add_indicator")
    for name, own in _IMPUTER_DTYPES.items():
        setattr(step, own, dtype := np.dtype(getattr(step, own)))
        require(dtype.kind in "iufO", name)


def build_step(record: Record) -> Any:
    """Undo `step_record`."""
    kind, per_column = STEPS[record.kind]
    private = _IMPUTER_DTYPES if kind is SimpleImputer else {}
    step = restore(kind, record.parameters, record.fitted, private)
    for name in per_column:
        # A column that the fit saw only NaN in has NaN statistics, so only the shape is checked.
        if (values := getattr(step, name)) is not None or kind is Scaler:
            require(values.shape == (step.n_features_in_,) and values.dtype.kind == "f", name)
    if kind is SimpleImputer:
        _finish_imputer(step)
    if kind is Scaler:
        require(step.method in ("range", "standard"), "method")
    if kind is Columns:
        for place, categories in step.categories_.items():
            require(place in range(step.n_features_in_) and len(categories), "categories_")
    return step
