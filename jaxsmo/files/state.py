"""A fitted SVM or scaler as a record of plain values, and back again with every shape checked."""

from typing import Any, NamedTuple

import jax
import numpy as np
from sklearn import preprocessing
from sklearn.base import is_classifier
from sklearn.utils.validation import check_is_fitted

from jaxsmo._util.arrays import is_sparse
from jaxsmo.estimators import inputs
from jaxsmo.estimators.catalogue import MODELS
from jaxsmo.files import widths
from jaxsmo.files.steps import Columns, Scaler
from jaxsmo.gram.sources import precomputed
from jaxsmo.kernels import Kernel, Linear

# Each step's class, and its fitted attributes that hold one number for each column.
STEPS: dict[str, tuple[Any, tuple[str, ...]]] = {
    "StandardScaler": (preprocessing.StandardScaler, ("mean_", "var_", "scale_")),
    "MinMaxScaler": (preprocessing.MinMaxScaler, ("min_", "scale_", "data_min_", "data_max_")),
    "MaxAbsScaler": (preprocessing.MaxAbsScaler, ("max_abs_", "scale_")),
    "RobustScaler": (preprocessing.RobustScaler, ("center_", "scale_")),
    "Normalizer": (preprocessing.Normalizer, ()),
    "Scaler": (Scaler, ("offset_", "scale_")),
    "Columns": (Columns, ()),
}
# The file's names for the private attributes that a prediction or a warm start needs.
_PRIVATE = {
    "coding": "_coding",
    "label_dtype": "_label_dtype",
    "scales": "_scales",
    "fitted_C": "_fitted_C",
}
# Weights whose sum is within this share of their size are balanced but for rounding.
_BALANCED = 1e-9


class Record(NamedTuple):
    kind: str  # the class's name
    parameters: dict[str, Any]
    fitted: dict[str, Any]


def _is_fitted_name(name: str) -> bool:
    return name.endswith("_") and not name.startswith("_")


def _record(step: Any) -> Record:
    check_is_fitted(step)
    fitted = {name: value for name, value in vars(step).items() if _is_fitted_name(name)}
    return Record(type(step).__name__, step.get_params(deep=False), fitted)


def svm_record(model: Any) -> Record:
    """Describe one of our estimators."""
    name = type(model).__name__
    if type(model) is not MODELS.get(name):
        hint = " Pass its best_estimator_." if hasattr(model, "best_estimator_") else ""
        raise ValueError(
            f"model must be, or end in, jaxsmo's {', '.join(MODELS)}; got "
            f"{type(model).__module__}.{name}.{hint}"
        )
    record = _record(model)
    record.fitted.update({k: vars(model)[own] for k, own in _PRIVATE.items() if own in vars(model)})
    if inputs.is_linear_model(model):
        return record
    record.parameters.pop("checkpoint")  # a path of this machine
    record.fitted["kernel"] = "precomputed" if model.kernel_ is precomputed else model.kernel_
    record.fitted["dual_coef_"] = widths.dense(model.dual_coef_)
    return record


def step_record(name: str, step: Any) -> Record:
    """Describe a step that stands before the SVM."""
    if type(step) is not STEPS.get(type(step).__name__, (None,))[0]:
        raise ValueError(
            f"The step {name!r} of model, a {type(step).__name__}, cannot be saved. A model file "
            f"holds these steps: {', '.join(list(STEPS)[:-2])}."
        )
    return _record(step)


def _require(is_met: Any, name: str) -> None:
    if not is_met:
        raise ValueError(f"{name} does not fit the rest of the model")


def _check(array: Any, shape: tuple[int, ...], name: str, kinds: str = "f") -> None:
    values = array.data if is_sparse(array) else array
    _require(array.shape == shape and values.dtype.kind in kinds, name)
    _require(np.isfinite(values).all(), name)


def _restore(kind: Any, parameters: dict[str, Any], fitted: dict[str, Any]) -> Any:
    step = kind(**parameters)
    for name, value in fitted.items():
        _require(name in _PRIVATE or (_is_fitted_name(name) and not hasattr(kind, name)), name)
        setattr(step, _PRIVATE.get(name, name), value)
    if "n_features_in_" in fitted:
        width = step.n_features_in_
        _require(type(width) is int and width > 0, "n_features_in_")
        if "feature_names_in_" in fitted:
            _require(step.feature_names_in_.shape == (width,), "feature_names_in_")
    return step


def build_step(record: Record) -> Any:
    """Undo `step_record`."""
    kind, per_column = STEPS[record.kind]
    step = _restore(kind, record.parameters, record.fitted)
    for name in per_column:
        # A column that the fit saw only NaN in has NaN statistics, so only the shape is checked.
        if (values := getattr(step, name)) is not None or kind is Scaler:
            _require(values.shape == (step.n_features_in_,) and values.dtype.kind == "f", name)
    if kind is Scaler:
        _require(step.method in ("range", "standard"), "method")
    if kind is Columns:
        for place, categories in step.categories_.items():
            _require(place in range(step.n_features_in_) and len(categories), "categories_")
    return step


def _check_classes(model: Any, vectors: int) -> tuple[int, int]:
    """Return the rows of `dual_coef_`, and the number of scores, that the classes call for."""
    classes, coding = len(model.classes_), model._coding
    _require(model.classes_.ndim == 1 and classes >= 1, "classes_")
    _require(classes > 1 or coding == "ovr", "coding")
    _require((coding == "binary") == (classes == 2) or coding == "multilabel", "coding")
    rows, outputs = {
        "binary": (1, 1),
        "ovo": (classes - 1, classes * (classes - 1) // 2),
        "ovr": (classes, classes),
        "multilabel": (classes, classes),
    }[coding]
    _check(model.n_support_, (classes,), "n_support_", "iu")
    if coding == "multilabel":
        np.dtype(model._label_dtype)
    else:
        _require(model.n_support_.min() >= 0 and model.n_support_.sum() == vectors, "n_support_")
    for sigmoid in (model.probA_, model.probB_):
        _check(sigmoid, (outputs if model.probA_.size else 0,), "probA_ or probB_")
    return rows, outputs


def _check_layout(layout: dict[str, Any]) -> None:
    _require(layout.get("index_base", 1) in (0, 1), "file_layout_")
    _require(layout.get("decimal") in (None, ".", ","), "file_layout_")
    if "columns" in layout:
        places = [*layout["features"], layout["label"] or 0, *layout.get("ids", ())]
        _require(all(type(p) is int and 0 <= p < layout["columns"] for p in places), "file_layout_")


def _check_weights(model: Any) -> None:
    outputs, width = model.weights_by_output().shape[0], model.n_features_in_
    _check(model.weights_by_output(), (outputs, width), "coef_")
    _check(np.asarray(model.intercept_), (outputs,) * np.ndim(model.intercept_), "intercept_")
    _require(model.objective_.shape == (outputs,), "objective_")
    if is_classifier(model):
        _require(model.classes_.shape == (2 if model._coding == "binary" else outputs,), "classes_")
        _require(
            model._coding in (("binary",) if outputs == 1 else ("ovr", "multilabel")), "coding"
        )
        if model._coding == "multilabel":
            np.dtype(model._label_dtype)


def build_svm(record: Record) -> Any:
    """Undo `svm_record`. A record that contradicts itself raises."""
    fitted, parameters = dict(record.fitted), dict(record.parameters)
    kernel, layout = fitted.pop("kernel", None), fitted.get("file_layout_", {})
    _require(record.kind in MODELS, "the last step")
    _check_layout(layout)
    parameters.pop("checkpoint", None)  # a file must not choose where a later fit writes
    model = _restore(MODELS[record.kind], parameters, fitted)
    if "index_base" in layout:
        model._match_width = widths.any_width
    inputs.check_parameters(model)
    if inputs.is_linear_model(model):
        _check_weights(model)
        return model
    count, width = len(model.support_), model.n_features_in_
    _check(model.support_, (count,), "support_", "iu")
    if isinstance(kernel, Kernel):
        vectors = model.support_vectors_
        _check(vectors, (count, width), "support_vectors_")
        for leaf in jax.tree.leaves(kernel.astype(float)):
            _check(leaf, (width,) if leaf.ndim else (), "kernel")
    else:
        _require(kernel == "precomputed", "kernel")
        kernel, vectors = precomputed, model.support_
        _require(((vectors >= 0) & (vectors < width)).all(), "support_")
    rows = outputs = 1 if record.kind == "OneClassSVM" else max(len(model.intercept_), 1)
    if is_classifier(model):
        rows, outputs = _check_classes(model, count)
    _check(model.dual_coef_, (rows, count), "dual_coef_")
    _check(model.intercept_, (outputs,), "intercept_")
    if "shape_fit_" in fitted:  # only a model from svm-train has no record of its fit
        _require(type(model.shape_fit_[0]) is int, "shape_fit_")
        _require(model.objective_.shape == (outputs,), "objective_")
    model._assemble(kernel, vectors, model.dual_coef_, model.intercept_)
    if isinstance(kernel, Linear):
        # Centring needs weights that sum to zero. A LIBSVM model reduced to its w has none such.
        weights = model._expansion.weights
        if (abs(weights.sum(1)) > _BALANCED * abs(weights).sum(1)).any():
            model._expansion.is_balanced = False
    return model
