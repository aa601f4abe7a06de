"""How good predictions are, summed up piece by piece."""

import math
import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import is_classifier, is_regressor

from jaxsmo._util.arrays import Indices, Mask
from jaxsmo.cli.confusion import Confusion
from jaxsmo.files import cells, words


def class_places(labels: Iterable[Any], classes: np.ndarray) -> Indices:
    """Return the place in `classes` of each label as a user typed it, or −1."""
    texts = words.as_texts(labels)
    if classes.dtype.kind in "iuf":  # Among numbers, 007 can only be 7.
        values = [cells.class_label(re.sub(r"^([-+]?)0+(?=\d)", r"\1", text)) for text in texts]
    else:
        values = [cells.class_label(text) for text in texts]
    # A table's labels are text, in which a model's True may be written as 1.
    spellings = [*classes, *classes.astype(int)] if classes.dtype == bool else list(classes)
    as_typed, by_value = words.find(texts, spellings), words.find(values, spellings)
    places = np.where(as_typed >= 0, as_typed, by_value)
    places[places >= 0] %= len(classes)
    return places


def as_known(y: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Spell a file's labels as the model does. Those that it does not know stay as they are."""
    if y.ndim > 1 or (y.dtype.kind in "biuf" and classes.dtype.kind in "biuf"):
        return y
    codes, distinct = pd.factorize(y.astype(str) if y.dtype.kind == "S" else y)
    found = zip(distinct, class_places(distinct, classes), strict=True)
    known = [label if place < 0 else classes[place] for label, place in found]
    return np.asarray(np.array(known, object)[codes])


@dataclass
class Tally:
    svm: Any
    classes: np.ndarray | None = None  # in place of those of an `svm` that is not fitted
    confusion: Confusion | None = None
    rows: int = 0
    filled: int = 0  # rows with gaps
    labelled: int = 0
    correct: int = 0
    outliers: int = 0
    squared_error: float = 0.0
    # The targets' running mean, and their sum of squares about it, for each output.
    mean: Any = 0.0
    spread: Any = 0.0

    def add(
        self, predicted: np.ndarray, y: np.ndarray | None, has_label: Mask | None = None
    ) -> None:
        self.rows += len(predicted)
        is_one_class = not is_classifier(self.svm) and not is_regressor(self.svm)
        if is_one_class:
            self.outliers += int((predicted < 0).sum())
        if y is None or y.shape != predicted.shape:
            return
        if has_label is not None:
            predicted, y = predicted[has_label], y[has_label]
        if not len(y):
            return
        if is_regressor(self.svm):
            self._add_errors(predicted, y.astype(np.float64))
        elif is_one_class:
            if y.dtype.kind not in "iuf" or not np.isin(y, (-1, 1)).all():
                return  # only +1 and −1 say which rows are outliers
            self.correct += int((predicted == y).sum())
            self._count(predicted, y, np.array([-1, 1]))
        else:
            self._add_matches(predicted, y)
        self.labelled += len(y)

    def _add_errors(self, predicted: np.ndarray, y: np.ndarray) -> None:
        self.squared_error += float(((predicted - y) ** 2).sum())
        shift, share = y.mean(0) - self.mean, len(y) / (self.labelled + len(y))
        self.spread = self.spread + y.var(0) * len(y) + shift**2 * self.labelled * share
        self.mean = self.mean + shift * share

    def _count(self, predicted: np.ndarray, y: np.ndarray, classes: np.ndarray) -> None:
        self.confusion = self.confusion or Confusion(classes)
        self.confusion.add(predicted, y)

    def _add_matches(self, predicted: np.ndarray, y: np.ndarray) -> None:
        classes = self.svm.classes_ if self.classes is None else self.classes
        y = as_known(y, classes)
        self.correct += int((predicted == y).reshape(len(y), -1).all(1).sum())
        if y.ndim == 1:
            self._count(predicted, y, classes)
            known = set(classes.tolist())
            if unseen := sorted(words.plain(label) for label in pd.unique(y) if label not in known):
                message = (
                    f"labels that the model does not know count as wrong: {words.listed(unseen)}"
                )
                warnings.warn(message, stacklevel=1)

    def facts(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"rows": self.rows, "filled_rows": self.filled or None}
        if not is_classifier(self.svm) and not is_regressor(self.svm):
            facts["outliers"] = self.outliers
        if not self.labelled:
            return facts
        if self.labelled < self.rows:
            facts["rows_with_labels"] = self.labelled
        if not is_regressor(self.svm):
            facts |= {"correct": self.correct, "accuracy": self.correct / self.labelled}
            return facts | (self.confusion.facts() if self.confusion else {})
        spread = float(np.sum(self.spread))
        facts["mean_squared_error"] = self.squared_error / (self.labelled * np.size(self.mean))
        return facts | {"r2": 1 - self.squared_error / spread if spread else math.nan}
