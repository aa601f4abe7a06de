"""The usual scores by their formulas, because a scorer's checks cost more than a small fit.

A formula gives `None` wherever scikit-learn would warn or raise, and its scorer is then called.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin

from jaxsmo._util.arrays import Floats, Mask
from jaxsmo.estimators.predictor import Scored


def _roc_auc(positive: Floats, negative: Floats) -> Any:
    """The share of pairs of a positive and a negative row that are in order. A tie counts half."""
    below = negative.searchsorted(positive, "left") + negative.searchsorted(positive, "right")
    return below.sum() / (2 * len(positive) * len(negative))


def _average_precision(positive: Floats, negative: Floats) -> Any:
    right, wrong = (len(side) - side.searchsorted(positive) for side in (positive, negative))
    return (right / (right + wrong)).mean()


def _r2(y: Floats, errors: Floats) -> Any:
    total = ((y - y.mean()) ** 2).sum()
    return 1 - (errors**2).sum() / total if total > 0 else None


def _averaged(ratio: Callable[..., tuple[Any, Any]], average: str, matrix: np.ndarray) -> Any:
    """Average over the classes a `ratio` of their right, true and predicted counts."""
    true = matrix.sum(1)
    numerator, denominator = ratio(matrix.diagonal(), true, matrix.sum(0))
    if not denominator.all():
        return None
    values = numerator / denominator
    if average == "":
        return values[1]
    return values.mean() if average == "_macro" else (values * true).sum() / true.sum()


_RATIOS = {
    "precision": lambda right, true, predicted: (right, predicted),
    "recall": lambda right, true, predicted: (right, true),
    "f1": lambda right, true, predicted: (2 * right, true + predicted),
}
# Functions of the confusion matrix, whose rows are the true classes.
_COUNTING = {
    name + average: partial(_averaged, ratio, average)
    for name, ratio in _RATIOS.items()
    for average in ("", "_macro", "_weighted")
}
_COUNTING["balanced_accuracy"] = _COUNTING["recall_macro"]
# Functions of the sorted scores of the positive rows, and of the negative ones.
_RANKING = {"roc_auc": _roc_auc, "average_precision": _average_precision}
# Functions of the targets and the errors of their predictions. `None` is the model's own score.
_REGRESSION: dict[str | None, Callable[[Floats, Floats], Any]] = {
    None: _r2,
    "r2": _r2,
    "neg_mean_squared_error": lambda y, errors: -(errors**2).mean(),
    "neg_root_mean_squared_error": lambda y, errors: -np.sqrt((errors**2).mean()),
    "neg_mean_absolute_error": lambda y, errors: -np.abs(errors).mean(),
}
_ACCURACY = (None, "accuracy")
# These take the label 1 for the positive one of two.
_NEED_LABEL_ONE = (*_RATIOS, "average_precision")


def _classification_score(name: str | None, model: Any, X: Scored, y: np.ndarray) -> Any:
    classes = model.classes_
    if name in _ACCURACY:  # The scorer refuses labels with a fraction.
        is_whole = y.dtype.kind != "f" or (y == y.round()).all()
        return np.count_nonzero(model.predict(X) == y) / len(y) if is_whole else None
    if name in _NEED_LABEL_ONE and classes[1:].tolist() != [1]:
        return None
    if name in _RANKING and len(classes) == 2:
        scores: Floats = model.decision_function(X)
        sides: list[Mask] = [y == classes[1], y == classes[0]]
        positive, negative = (np.sort(scores[side]) for side in sides)
        is_defined = 0 < len(positive) < len(y) == len(positive) + len(negative)
        return _RANKING[name](positive, negative) if is_defined else None
    if name not in _COUNTING:
        return None
    count, true = len(classes), classes.searchsorted(y)
    if not (classes.take(true, mode="clip") == y).all():
        return None
    cells = true * count + classes.searchsorted(model.predict(X))
    return _COUNTING[name](np.bincount(cells, minlength=count**2).reshape(count, count))


def by_formula(name: str | None, model: Any, X: Scored, y: np.ndarray) -> float | None:
    """Return the unweighted score that `name` stands for, or `None` to leave it to the scorer."""
    if y.ndim != 1 or not len(y) or (y.dtype.kind == "O" and name not in _ACCURACY):
        return None
    score = None
    if isinstance(model, ClassifierMixin):
        score = _classification_score(name, model, X, y)
    elif isinstance(model, RegressorMixin) and name in _REGRESSION and y.dtype.kind in "fiu":
        y = y.astype(np.float64)
        score = _REGRESSION[name](y, y - model.predict(X))
    return float(score) if score is not None and math.isfinite(score) else None
