"""What a fitted SVM's methods return, as tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import is_classifier, is_regressor

from jaxsmo._util.arrays import is_sparse
from jaxsmo.estimators.inputs import is_linear_model
from jaxsmo.gram.sources import precomputed
from jaxsmo.models import multiclass, probability
from jaxsmo.models.expansion import Expansion
from jaxsmo.onnx import kernels
from jaxsmo.onnx.graph import Tensor, joined
from jaxsmo.onnx.matrices import products

# The dtype in which ONNX holds each kind of NumPy's labels.
_LABEL_DTYPES = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float64, "U": object}


def has_probabilities(svm: Any) -> bool:
    return hasattr(svm, "predict_proba") and bool(svm.probA_.size)


def is_multilabel(svm: Any) -> bool:
    return getattr(svm, "_coding", None) == "multilabel"


def labels_of(svm: Any) -> np.ndarray:
    """Return the values that `predict` chooses from, in a dtype that ONNX has."""
    if not is_classifier(svm):
        return np.array([-1, 1])
    labels = np.arange(2).astype(svm._label_dtype) if is_multilabel(svm) else svm.classes_
    if labels.dtype == object:
        labels = np.array(labels.tolist())
    if labels.dtype.kind not in _LABEL_DTYPES:
        raise ValueError(f"ONNX has no type for labels of dtype {labels.dtype}.")
    return labels.astype(
        np.uint64 if labels.dtype == np.uint64 else _LABEL_DTYPES[labels.dtype.kind]
    )


def width_of(svm: Any, method: str) -> int | None:
    """Return the number of columns that a method gives, or `None` if it gives a vector."""
    outputs = np.size(svm.intercept_)
    if is_linear_model(svm):
        outputs = svm.weights_by_output().shape[0]
    if not is_classifier(svm):
        return outputs if outputs > 1 else None
    if method == "predict_proba" or is_multilabel(svm):
        return len(svm.classes_)
    if method == "predict" or svm._coding == "binary":
        return None
    return len(svm.classes_) if _shows_votes(svm) else outputs


def _shows_votes(svm: Any) -> bool:
    return getattr(svm, "_coding", None) == "ovo" and svm.decision_function_shape == "ovr"


def _weighed(values: Tensor, expansion: Expansion) -> Tensor:
    """Return the (n, p) weighted sums of (n, vectors) kernel values."""
    terms = [term for term in expansion.terms if len(term.vectors)]
    order = np.concatenate([term.vectors for term in terms])
    if not np.array_equal(order, np.arange(expansion.vectors.shape[0])):
        values = values.take(order)
    blocks = values.split([len(term.vectors) for term in terms])
    sums = joined([products(b, term.weights.T) for b, term in zip(blocks, terms, strict=True)])
    outputs, count = np.concatenate([term.outputs for term in terms]), len(expansion.intercept)
    if np.array_equal(outputs, np.arange(count)):
        return sums
    entries = np.ones(len(outputs)), (outputs, np.arange(len(outputs)))
    return products(sums, sparse.csr_array(entries, (count, len(outputs))))


def _sums(svm: Any, rows: Tensor) -> Tensor:
    """Return the (n, p) score of each of the model's problems, without its intercept."""
    if is_linear_model(svm):
        return products(rows, svm.weights_by_output())
    expansion = svm._expansion
    kernel, vectors = expansion.kernel, expansion.vectors
    kernels.check_exportable(kernel)
    if not vectors.shape[0]:
        return rows.take([0] * len(expansion.intercept)) * 0
    if expansion._has_coef:
        return products(rows, expansion.coef)
    if kernel is precomputed:
        return _weighed(rows.take(vectors), expansion)
    rows.graph.check_room(8 * vectors.size)  # The formulas make copies before any constant.
    vectors = sparse.csr_array(vectors) if is_sparse(vectors) else vectors
    return _weighed(kernels.values(kernel.astype(np.float64), rows, vectors), expansion)


def _scores(svm: Any, rows: Tensor) -> Tensor:
    """Return the (n, p) scores, or fail if any is NaN, which would still give a label."""
    scores: Tensor = _sums(svm, rows) + svm.intercept_
    total = rows.op("ReduceSum", keepdims=0) + scores.op("ReduceSum", keepdims=0)
    is_wrong = (total - total).test("IsNaN")
    return scores.refusing(is_wrong, "X holds NaN, infinity or values that overflow")


def _votes(first_wins: Tensor, classes: int) -> Tensor:
    incidence = multiclass._incidence(classes)
    return products(first_wins.cast(np.float64), incidence) + np.arange(classes)


def _decision_function(svm: Any, scores: Tensor) -> Tensor:
    if not _shows_votes(svm):
        return scores
    classes = len(svm.classes_)
    confidence = products(scores, multiclass._incidence(classes))
    votes = _votes(scores.test("GreaterOrEqual", 0), classes)
    return votes + confidence / ((abs(confidence) + 1) * 3)


def _predict(svm: Any, scores: Tensor) -> Tensor:
    """Return regression targets, or else places among `labels_of` the model."""
    if is_regressor(svm):
        return scores
    coding = getattr(svm, "_coding", "binary")
    if coding == "ovr":
        return scores.argmax()
    if coding != "ovo":
        is_strict = is_linear_model(svm) or coding == "multilabel"
        return scores.test("Greater" if is_strict else "GreaterOrEqual", 0).cast(np.int64)
    if not svm.break_ties:
        return _votes(scores.test("Greater", 0), len(svm.classes_)).argmax()
    if not _shows_votes(svm):
        raise ValueError("break_ties must be False when decision_function_shape is 'ovo'")
    return _decision_function(svm, scores).argmax()


def _coupled(first_wins: Tensor, classes: int) -> Tensor:
    """Do what `probability.couple` does, by Gauss-Jordan elimination, as ONNX has no solver.

    The minimum of pᵀQp with Σ p = 1 is a multiple of the solution of (Q + 1) p = 1. That matrix
    is positive definite, so no rows need to be exchanged.
    """
    (first, second), identity = multiclass.class_pairs(classes), np.eye(classes)
    wins = first_wins.op("Clip", probability._SMALLEST, 1 - probability._SMALLEST)
    places = np.full((classes, classes), 2 * len(first))
    places[first, second], places[second, first] = np.arange(2 * len(first)).reshape(2, -1)
    beats = joined([wins, 1 - wins]).extended(1).take(places)
    system = (beats * beats).sum() * identity - beats * beats.op("Transpose", perm=[0, 2, 1]) + 1
    system = system.extended(1, 1.0, rank=3)
    wins.graph.holds(classes * (classes + 1))
    for pivot in range(classes):
        row = system.take([pivot])
        factors = system.take([pivot], axis=2) - identity[:, [pivot]]
        system = system - factors * (row / row.take([pivot], axis=2))
    shares = system.take(classes, axis=2).op("Max", 0)
    return shares / shares.sum()


def _predict_proba(svm: Any, scores: Tensor) -> Tensor:
    if svm._coding == "binary":
        first = scores * svm.probA_ - svm.probB_
        return joined([first, -first]).op("Sigmoid")
    logits: Tensor = -(scores * svm.probA_ + svm.probB_)
    if svm._coding == "multilabel":
        return logits.op("Sigmoid")
    if svm._coding == "ovo":
        return _coupled(logits.op("Sigmoid"), len(svm.classes_))
    # In logarithms, a row that every class rejects does not come to 0 / 0.
    return (logits.op("Min", 0) - ((-abs(logits)).op("Exp") + 1).op("Log")).op("Softmax")


_METHODS = {
    "predict": _predict,
    "decision_function": _decision_function,
    "predict_proba": _predict_proba,
}


def _for_width(svm: Any, width: int) -> tuple[Any, int]:
    """Return the model that scores rows of this width, and the width that it takes them at."""
    if svm._match_width is not None and width != svm.n_features_in_:
        svm, row = svm._match_width(svm, sparse.csr_array(np.ones((1, width))))
        return svm, row.shape[1]
    if width != getattr(svm, "n_features_in_", width):
        raise ValueError(f"X has {width} columns, and the model takes {svm.n_features_in_}.")
    return svm, width


def results(svm: Any, rows: Tensor, width: int, methods: Sequence[str]) -> list[Tensor]:
    """Return a matrix for each method, with a row for each of the (n, width) rows.

    All arithmetic is in float64: at large C, the terms of a score cancel past float32's digits.
    A class is given as its place among `labels_of` the model.
    """
    svm, taken = _for_width(svm, width)

    def of_tile(tile: Tensor) -> list[Tensor]:
        scores = _scores(svm, tile.cast(np.float64).extended(taken - width))
        return [_METHODS[method](svm, scores) for method in methods]

    return rows.graph.in_tiles(rows, of_tile)
