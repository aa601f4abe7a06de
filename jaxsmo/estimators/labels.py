"""The classes in y, and their weights."""

from typing import Any

import numpy as np
from sklearn.utils.multiclass import check_classification_targets

from jaxsmo._util.arrays import Floats, Indices

MOST_CLASSES = {"ovo": 1_000, "ovr": 10_000}


def encode(y: np.ndarray, multi_class: str) -> tuple[np.ndarray, Indices]:
    """Return the sorted classes of an (n,) y, and each row's place among them."""
    try:
        classes, labels = np.unique(y, return_inverse=True)
    except TypeError as error:
        raise ValueError(f"y holds labels that cannot be ordered: {error}") from error
    is_whole = y.dtype == np.float64 and np.array_equal(classes, np.fmod(classes, 2**53) // 1)
    if y.dtype.kind not in "biuU" and not is_whole:
        try:
            check_classification_targets(np.repeat(classes, 3))
        except ValueError as error:
            raise ValueError(f"y does not hold classes. {error}") from error
    if len(classes) > MOST_CLASSES[multi_class]:
        raise ValueError(
            f"y has {len(classes):,} classes, and the limit for multi_class={multi_class!r} is "
            f"{MOST_CLASSES[multi_class]:,}. Is y an ID column or a regression target?"
        )
    return classes, labels


def label_columns(y: np.ndarray) -> Indices:
    """Return an (n, labels) y as (labels, n) zeros and ones."""
    if not np.isin(y, (0, 1)).all():
        raise ValueError(
            "Unknown label type: a 2-D y must hold 0 and 1, one column for each label."
        )
    return y.T.astype(np.int8)


def require_two_classes(labels: Indices) -> None:
    """Raise unless the `labels` of the rows that have weight differ."""
    if (count := np.count_nonzero(np.bincount(labels))) < 2:
        raise ValueError(
            "The number of classes in y has to be greater than one; got "
            f"{count} class with a positive weight."
        )


def class_weights(
    class_weight: Any, classes: np.ndarray, labels: Indices, weight: Floats
) -> Floats:
    """Return what the `class_weight` parameter comes to for each of the classes."""
    if class_weight is None:
        return np.ones(len(classes))
    if class_weight == "balanced":
        totals = np.bincount(labels, weight, len(classes))
        mean = totals.sum() / np.count_nonzero(totals)
        return np.asarray(np.divide(mean, totals, np.zeros(len(totals)), where=totals > 0))
    # scikit-learn's compute_class_weight would look the class "007" up under 7.
    names = classes.tolist()
    unweighted = [name for name in names if name not in class_weight]
    if unweighted and len(names) - len(unweighted) != len(class_weight):
        raise ValueError(f"The classes, {unweighted}, are not in class_weight")
    weights = np.array([class_weight.get(name, 1.0) for name in names], np.float64)
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError(f"class_weight must be finite and not negative; got {class_weight}.")
    return np.asarray(weights)
