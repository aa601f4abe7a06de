"""A fitted SVM as a record of plain values, and back again with every shape checked."""

from typing import Any

import jax
import numpy as np
from sklearn.base import is_classifier, is_outlier_detector

from jaxsmo._util.arrays import as_dense
from jaxsmo.estimators import inputs
from jaxsmo.estimators.catalogue import COMPRESSED, MODELS, STORED
from jaxsmo.estimators.compressed import Compressed
from jaxsmo.files import widths
from jaxsmo.files.attributes import Record, check, record_of, require, restore
from jaxsmo.gram.sources import precomputed
from jaxsmo.kernels import Kernel, Linear

# The file's names for the private attributes that a prediction or a warm start needs.
_PRIVATE = {
    "coding": "_coding",
    "label_dtype": "_label_dtype",
    "scales": "_scales",
    "fitted_C": "_fitted_C",
}
# Weights whose sum is within this share of their size are balanced but for rounding.
_BALANCED = 1e-9


def svm_record(model: Any) -> Record:
    """Describe one of our estimators."""
    name = type(model).__name__
    if type(model) is not STORED.get(name):
        hint = " Pass its best_estimator_." if hasattr(model, "best_estimator_") else ""
        raise ValueError(
            f"model must be, or end in, jaxsmo's {', '.join(MODELS)}; got "
            f"{type(model).__module__}.{name}.{hint}"
        )
    record = record_of(model)
    record.fitted.update({k: vars(model)[own] for k, own in _PRIVATE.items() if own in vars(model)})
    if inputs.is_linear_model(model):
        return record
    record.parameters.pop("checkpoint", None)  # a path of this machine
    record.fitted["kernel"] = "precomputed" if model.kernel_ is precomputed else model.kernel_
    record.fitted["dual_coef_"] = as_dense(model.dual_coef_)
    return record


def _check_classes(model: Any, vectors: int) -> tuple[int, int]:
    """Return the rows of `dual_coef_`, and the number of scores, that the classes call for."""
    classes, coding = len(model.classes_), model._coding
    require(model.classes_.ndim == 1 and classes >= 1, "classes_")
    require(classes > 1 or coding == "ovr", "coding")
    require((coding == "binary") == (classes == 2) or coding == "multilabel", "coding")
    rows, outputs = {
        "binary": (1, 1),
        "ovo": (classes - 1, classes * (classes - 1) // 2),
        "ovr": (classes, classes),
        "multilabel": (classes, classes),
    }[coding]
    check(model.n_support_, (classes,), "n_support_", "iu")
    if coding == "multilabel":
        np.dtype(model._label_dtype)
    else:
        require(model.n_support_.min() >= 0 and model.n_support_.sum() == vectors, "n_support_")
    for sigmoid in (model.probA_, model.probB_):
        check(sigmoid, (outputs if model.probA_.size else 0,), "probA_ or probB_")
    return rows, outputs


def _check_layout(layout: dict[str, Any]) -> None:
    require(layout.get("index_base", 1) in (0, 1), "file_layout_")
    require(layout.get("decimal") in (None, ".", ","), "file_layout_")
    if "columns" in layout:
        places = [*layout["features"], layout["label"] or 0, *layout.get("ids", ())]
        require(all(type(p) is int and 0 <= p < layout["columns"] for p in places), "file_layout_")


def _check_weights(model: Any) -> None:
    outputs, width = model.weights_by_output().shape[0], model.n_features_in_
    check(model.weights_by_output(), (outputs, width), "coef_")
    check(np.asarray(model.intercept_), (outputs,) * np.ndim(model.intercept_), "intercept_")
    require(model.objective_.shape == (outputs,), "objective_")
    if is_classifier(model):
        require(model.classes_.shape == (2 if model._coding == "binary" else outputs,), "classes_")
        require(model._coding in (("binary",) if outputs == 1 else ("ovr", "multilabel")), "coding")
        if model._coding == "multilabel":
            np.dtype(model._label_dtype)


def _check_compressed(model: Any, kernel: Any) -> None:
    inputs.check_values(model, vars(model))
    require(isinstance(kernel, Kernel), "kernel")
    require(COMPRESSED.get(model.original_type_) is type(model), "original_type_")
    require(type(model.agreement_) is float and model.agreement_ <= 1, "agreement_")
    require(model.class_agreement_.ndim == 1, "class_agreement_")
    require(type(model.n_held_out_) is type(model.original_n_vectors_) is int, "n_held_out_")


def build_svm(record: Record) -> Any:
    """Undo `svm_record`. A record that contradicts itself raises."""
    fitted, parameters = dict(record.fitted), dict(record.parameters)
    kernel, layout = fitted.pop("kernel", None), fitted.get("file_layout_", {})
    require(record.kind in STORED, "the last step")
    _check_layout(layout)
    parameters.pop("checkpoint", None)  # a file must not choose where a later fit writes
    model = restore(STORED[record.kind], parameters, fitted, _PRIVATE)
    if "index_base" in layout:
        model._match_width = widths.any_width
    if isinstance(model, Compressed):
        _check_compressed(model, kernel)
    else:
        inputs.check_parameters(model)
    if inputs.is_linear_model(model):
        _check_weights(model)
        return model
    width = model.n_features_in_
    if isinstance(model, Compressed):
        count = model.support_vectors_.shape[0]
    else:
        check(model.support_, (count := len(model.support_),), "support_", "iu")
    if isinstance(kernel, Kernel):
        vectors = model.support_vectors_
        check(vectors, (count, width), "support_vectors_")
        for leaf in jax.tree.leaves(kernel.astype(float)):
            check(leaf, (width,) if leaf.ndim else (), "kernel")
    else:
        require(kernel == "precomputed", "kernel")
        kernel, vectors = precomputed, model.support_
        require(((vectors >= 0) & (vectors < width)).all(), "support_")
    rows = outputs = 1 if is_outlier_detector(model) else max(len(model.intercept_), 1)
    if is_classifier(model):
        rows, outputs = _check_classes(model, count)
    check(model.dual_coef_, (rows, count), "dual_coef_")
    check(model.intercept_, (outputs,), "intercept_")
    if "shape_fit_" in fitted:  # only a model from svm-train has no record of its fit
        require(type(model.shape_fit_[0]) is int, "shape_fit_")
        require(isinstance(model, Compressed) or model.objective_.shape == (outputs,), "objective_")
    model._assemble(kernel, vectors, model.dual_coef_, model.intercept_)
    if isinstance(kernel, Linear):
        # Centring needs weights that sum to zero. A LIBSVM model reduced to its w has none such.
        weights = model._expansion.weights
        if (abs(weights.sum(1)) > _BALANCED * abs(weights).sum(1)).any():
            model._expansion.is_balanced = False
    return model
