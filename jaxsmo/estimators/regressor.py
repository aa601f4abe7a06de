"""What the two regressors share: one problem for each column of y."""

from abc import abstractmethod
from typing import Any

import numpy as np

from jaxsmo._util.arrays import Floats
from jaxsmo.estimators import inputs
from jaxsmo.estimators.answers import TargetPredictor
from jaxsmo.estimators.base import BaseSVM, refuse_if_too_large
from jaxsmo.estimators.fitting import Task
from jaxsmo.qp.problem import DualProblem


class BaseRegressor(TargetPredictor, BaseSVM):
    @abstractmethod
    def _single(self, y: Floats, weight: Floats) -> DualProblem:
        """Build the problem for one (n,) target."""

    def _pose(self, y: Any, weight: Floats) -> Task:
        targets = inputs.check_targets(self, y, len(weight), np.float64).reshape(len(weight), -1)
        rows, outputs = np.flatnonzero(weight), targets.shape[1]
        refuse_if_too_large(2 * len(rows) * outputs, outputs)
        problems = [self._single(target, weight[rows]).over(rows) for target in targets[rows].T]
        return Task(problems, list(range(outputs)), np.zeros(outputs))
