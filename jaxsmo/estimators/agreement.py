"""How closely a compressed model's predictions follow the original's on some rows."""

from typing import Any, NamedTuple

import numpy as np
from sklearn.base import is_regressor

from jaxsmo._util.arrays import Floats, Mask, Matrix

# No class may lose more than this many times `tol` of its rows, or a rare one could vanish.
_CLASS_ALLOWANCE = 10
# So many rows of a class are enough to tell that most of it is lost.
_TELLING_ROWS = 5


class Comparison(NamedTuple):
    losses: Floats  # (n,) whose mean is the disagreement
    counts: Floats  # (k,) the rows that the original gives each class; empty for a regression
    missed: Floats  # (k,) those of them that the other model does not

    @property
    def disagreement(self) -> float:
        """The share of predictions that differ, or for a regression 1 − R²."""
        return float(self.losses.mean())

    @property
    def upper_bound(self) -> float:
        """The disagreement plus its standard error."""
        return self.disagreement + float(self.losses.std() / len(self.losses) ** 0.5)

    @property
    def class_agreement(self) -> Floats:
        """The (k,) shares of each class's rows that keep it, and NaN for a class with none."""
        shares: Floats = 1 - self.missed / np.where(self.counts > 0, self.counts, np.nan)
        return shares

    @property
    def is_lost(self) -> Mask:
        """Mark the (k,) classes that have lost most of their rows."""
        return np.asarray((self.counts >= _TELLING_ROWS) & (2 * self.missed > self.counts))

    def is_within(self, tol: float) -> bool:
        """Whether other rows are likely to meet `tol` too, with no class given up."""
        keeps_classes = (self.missed <= 1 + _CLASS_ALLOWANCE * tol * self.counts).all()
        return bool(self.upper_bound <= tol and keeps_classes)


class Reference:
    """The original's predictions on the rows X."""

    def __init__(self, original: Any, X: Matrix) -> None:
        self._X, self._expected = X, original.predict(X).reshape(X.shape[0], -1)
        self.classes = np.asarray(getattr(original, "classes_", [-1, 1]))
        if is_regressor(original):
            self.classes = self.classes[:0]

    def compare(self, model: Any) -> Comparison:
        expected = self._expected
        found = model.predict(self._X).reshape(expected.shape)
        if not len(self.classes):
            # A constant prediction has no variance, so its own size is the unit.
            sizes = np.where(expected[0] != 0, abs(expected[0]), 1.0)
            units = np.where(np.ptp(expected, axis=0) > 0, expected.std(0), sizes)
            return Comparison((((found - expected) / units) ** 2).mean(1), np.empty(0), np.empty(0))
        differs = found != expected
        is_member = expected == (self.classes if expected.shape[1] == 1 else 1)
        return Comparison(1.0 * differs.any(1), is_member.sum(0), (is_member & differs).sum(0))
