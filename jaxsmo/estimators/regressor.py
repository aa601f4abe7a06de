"""What the two regressors share: one problem for each column of y."""

from abc import abstractmethod
from typing import Any

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils import Tags

from jaxsmo._util.arrays import Floats
from jaxsmo.estimators import inputs
from jaxsmo.estimators.base import BaseSVM, refuse_if_too_large
from jaxsmo.estimators.fitting import Task
from jaxsmo.qp.problem import DualProblem


class BaseRegressor(RegressorMixin, BaseSVM):  # type: ignore[misc]
    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    @abstractmethod
    def _single(self, y: Floats, weight: Floats) -> DualProblem:
        """Build the problem for one (n,) target."""

    def _pose(self, y: Any, weight: Floats) -> Task:
        targets = inputs.check_targets(self, y, len(weight), np.float64).reshape(len(weight), -1)
        rows, outputs = np.flatnonzero(weight), targets.shape[1]
        refuse_if_too_large(2 * len(rows) * outputs, outputs)
        problems = [self._single(target, weight[rows]).over(rows) for target in targets[rows].T]
        return Task(problems, list(range(outputs)), np.zeros(outputs))

    def predict(self, X: Any) -> Floats:
        """Return (n,) predictions, or (n, outputs) if y had several columns."""
        scores = self._scores(X)
        return scores[:, 0] if scores.shape[1] == 1 else scores
