"""The five kernel models: their parameters, and the dual problem that each poses.

docs/api.md describes every parameter and fitted attribute.
"""

from typing import Any, Self

import numpy as np

from jaxsmo._util.arrays import AnyArray, Floats
from jaxsmo._util.writing import FilePath
from jaxsmo.estimators import inputs
from jaxsmo.estimators.answers import NoveltyPredictor
from jaxsmo.estimators.base import BaseSVM
from jaxsmo.estimators.classifier import BaseClassifier
from jaxsmo.estimators.fitting import Task
from jaxsmo.estimators.regressor import BaseRegressor
from jaxsmo.qp import formulations
from jaxsmo.qp.problem import DualProblem
from jaxsmo.qp.solution import Solution


class SVC(BaseClassifier):
    """C-support vector classification, with the parameters of `sklearn.svm.SVC`.

    `multi_class="ovr"` trains one SVM for each class in place of one for each pair. After a fit,
    `converged_` says whether the KKT gap `kkt_gap_` was verified to be within `tol`.

    >>> SVC(kernel="linear").fit([[0.0], [2.0]], ["no", "yes"]).predict([[1.5]]).tolist()
    ['yes']
    """

    C: float
    _is_separable = True

    def __init__(
        self,
        *,
        C: float = 1.0,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        probability: bool = False,
        tol: float = 1e-3,
        cache_size: float | None = None,
        class_weight: Any = None,
        verbose: bool = False,
        max_iter: int = -1,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: Any = None,
        multi_class: str = "ovo",
        solver: str = "auto",
        selection: Any = "second_order",
        warm_start: bool = False,
        max_time: float | None = None,
        device: str | None = None,
        n_devices: int = 1,
        checkpoint: FilePath | None = None,
        checkpoint_interval: float = 60.0,
    ) -> None:
        inputs.store(self, locals())

    def _binary(self, signs: Floats, weight: Floats, *, is_fold: bool = False) -> DualProblem:
        return formulations.c_svc(signs, self.C * weight)


class NuSVC(BaseClassifier):
    """nu-support vector classification, with the parameters of `sklearn.svm.NuSVC`.

    `nu` bounds the share of margin errors from above and of support vectors from below.
    """

    nu: float

    def __init__(
        self,
        *,
        nu: float = 0.5,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        probability: bool = False,
        tol: float = 1e-3,
        cache_size: float | None = None,
        class_weight: Any = None,
        verbose: bool = False,
        max_iter: int = -1,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: Any = None,
        multi_class: str = "ovo",
        solver: str = "auto",
        selection: Any = "second_order",
        warm_start: bool = False,
        max_time: float | None = None,
        device: str | None = None,
        n_devices: int = 1,
        checkpoint: FilePath | None = None,
        checkpoint_interval: float = 60.0,
    ) -> None:
        inputs.store(self, locals())

    def _binary(self, signs: Floats, weight: Floats, *, is_fold: bool = False) -> DualProblem:
        largest = formulations.largest_nu(signs, weight)
        # A calibration fold may be a little less balanced than the whole.
        if self.nu > largest.min() * (1 + 1e-12) and not is_fold:
            raise ValueError(
                f"The specified nu is infeasible: with classes of these weights nu={self.nu:g} "
                f"is too large. The largest feasible nu is {largest.min():.6g}."
            )
        return formulations.nu_svc(signs, weight, np.minimum(self.nu, largest))


class SVR(BaseRegressor):
    """Epsilon-support vector regression, with the parameters of `sklearn.svm.SVR`."""

    C: float
    epsilon: float

    def __init__(
        self,
        *,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        tol: float = 1e-3,
        C: float = 1.0,
        epsilon: float = 0.1,
        shrinking: bool = True,
        cache_size: float | None = None,
        verbose: bool = False,
        max_iter: int = -1,
        solver: str = "auto",
        selection: Any = "second_order",
        warm_start: bool = False,
        max_time: float | None = None,
        device: str | None = None,
        n_devices: int = 1,
        checkpoint: FilePath | None = None,
        checkpoint_interval: float = 60.0,
    ) -> None:
        inputs.store(self, locals())

    def _single(self, y: Floats, weight: Floats) -> DualProblem:
        return formulations.epsilon_svr(y, self.C * weight, self.epsilon)


class NuSVR(BaseRegressor):
    """nu-support vector regression, with the parameters of `sklearn.svm.NuSVR`."""

    C: float
    nu: float

    def __init__(
        self,
        *,
        nu: float = 0.5,
        C: float = 1.0,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        tol: float = 1e-3,
        cache_size: float | None = None,
        verbose: bool = False,
        max_iter: int = -1,
        solver: str = "auto",
        selection: Any = "second_order",
        warm_start: bool = False,
        max_time: float | None = None,
        device: str | None = None,
        n_devices: int = 1,
        checkpoint: FilePath | None = None,
        checkpoint_interval: float = 60.0,
    ) -> None:
        inputs.store(self, locals())

    def _single(self, y: Floats, weight: Floats) -> DualProblem:
        if np.isinf(self.C):
            raise ValueError(
                "C must be finite for NuSVR, whose multipliers sum to a multiple of it."
            )
        return formulations.nu_svr(y, self.C * weight, self.nu)


class OneClassSVM(NoveltyPredictor, BaseSVM):
    """Novelty detection, with the parameters of `sklearn.svm.OneClassSVM`.

    Rows on the boundary are inliers: `offset_` allows for the tolerance.
    """

    _is_balanced = False
    nu: float

    def __init__(
        self,
        *,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        tol: float = 1e-3,
        nu: float = 0.5,
        shrinking: bool = True,
        cache_size: float | None = None,
        verbose: bool = False,
        max_iter: int = -1,
        solver: str = "auto",
        selection: Any = "second_order",
        warm_start: bool = False,
        max_time: float | None = None,
        device: str | None = None,
        n_devices: int = 1,
        checkpoint: FilePath | None = None,
        checkpoint_interval: float = 60.0,
    ) -> None:
        inputs.store(self, locals())

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Learn the region where the rows of X lie. `y` is ignored."""
        return super().fit(X, None, sample_weight)

    def _pose(self, y: Any, weight: Floats) -> Task:
        rows = np.flatnonzero(weight)
        return Task([formulations.one_class(weight[rows], self.nu).over(rows)], [0], np.zeros(1))

    def _intercept(self, unit: AnyArray, solution: Solution) -> AnyArray:
        return solution.intercept + np.maximum(self.tol, solution.gap) * unit
