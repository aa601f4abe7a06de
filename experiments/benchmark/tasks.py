"""The calls that are timed, from NumPy input to NumPy result, and how each result is judged."""

from typing import Any

import numpy as np
from sklearn.base import clone, is_outlier_detector
from sklearn.calibration import CalibratedClassifierCV
from sklearn.model_selection import LeaveOneOut
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from experiments.benchmark.cases import Case
from experiments.benchmark.check import primal_objective, true_gap
from experiments.benchmark.contestants import Contestant
from experiments.benchmark.data import TEST_ROWS, Split

_FOLDS = 5


class Fit:
    """Fit a new estimator. The other tasks change what is timed."""

    calls = 1  # how many calls one `run` makes; the time reported is for one
    is_a_process = False  # whether `run` starts a process, whose memory is then the one to report

    def __init__(self, case: Case, contestant: Contestant, data: Split) -> None:
        self.case, self.contestant, self.data = case, contestant, data
        dtype = case.dtype or contestant.dtype
        self.X, self.X_test = (X.astype(dtype, copy=False) for X in data[::2])
        self.y = data.y
        self.template = self.model = contestant.estimator(case)
        self.options = dict(case.options)
        if self.options.pop("has_scaler", False):
            self.template = make_pipeline(StandardScaler(), self.template)
        self.prepare()

    def prepare(self) -> None:
        """Do what comes before the timed call."""

    def run(self) -> None:
        self.model = None  # a model that is kept would count towards the next one's peak memory
        self.model = self._fresh().fit(self.X, self.y)

    def _fresh(self) -> Any:
        return self.contestant.estimator(self.case)

    def score(self) -> float:
        """Return the test accuracy, R² or share of inliers."""
        if is_outlier_detector(self.template):
            return float(np.mean(self.model.predict(self.X_test) == 1))
        return float(self.model.score(self.X_test, self.data.y_test))

    def gap(self) -> tuple[float, bool] | None:
        """Return `true_gap` of the result, if it has one."""
        return true_gap(self.model, self.data.X, self.y)

    def objective(self) -> float | None:
        """Return the primal objective, if the result is judged by that."""
        return None

    def floor_values(self) -> int | None:
        """Count the kernel values that the call cannot do without, where that is known."""
        is_linear = self.case.params.get("kernel") == "linear"
        return None if is_linear else self._rows() * len(self.model.support_)

    def _rows(self) -> int:
        return len(self.y)

    def remark(self) -> str | None:
        """Say what else the call found."""
        return None


class Predict(Fit):
    """Predict 10,000 rows: the test rows, over again if there are fewer."""

    def prepare(self) -> None:
        super().run()
        self.rows = self.X_test[np.arange(self._rows()) % self.X_test.shape[0]]

    def run(self) -> None:
        self.model.predict(self.rows)

    def _rows(self) -> int:
        return TEST_ROWS

    def gap(self) -> None:
        return None


class PredictOne(Predict):
    """Predict a single row, many times over since one call is too short to time."""

    calls = 200

    def run(self) -> None:
        for row in range(self.calls):
            self.model.predict(self.rows[row : row + 1])

    def floor_values(self) -> None:
        return None


class Unfloored(Fit):
    """A task whose least number of kernel values is not known."""

    def floor_values(self) -> None:
        return None


class Probability(Unfloored):
    """Fit with `probability=True`."""

    def _fresh(self) -> Any:
        return super()._fresh().set_params(probability=True)


class Calibration(Unfloored):
    """A peer's way to probabilities. The score and the gap are those of the SVM within."""

    def run(self) -> None:
        calibrated = CalibratedClassifierCV(self._fresh(), cv=_FOLDS, ensemble=False)
        self.model = calibrated.fit(self.X, self.y).calibrated_classifiers_[0].estimator


class Grid(Unfloored):
    """Search a grid by cross-validation and refit. The gap and the score are the refit's."""

    def prepare(self) -> None:
        self.search = self.contestant.model_selection().GridSearchCV
        prefix = "svc__" if hasattr(self.template, "steps") else ""
        self.grid = {prefix + name: values for name, values in self.options["grid"].items()}

    def _fresh(self) -> Any:
        return self.search(self.template, self.grid, cv=_FOLDS, n_jobs=self.contestant.jobs)

    def gap(self) -> tuple[float, bool]:
        best, X = self.model.best_estimator_, self.data.X
        if hasattr(best, "steps"):
            best, X = best[-1], best[:-1].transform(X)
        return true_gap(best, X, self.y)

    def remark(self) -> str:
        best = self.model.best_params_.items()
        return "best " + ", ".join(f"{key.removeprefix('svc__')}={value:g}" for key, value in best)


class Linear(Unfloored):
    """Fit a `LinearSVC` or `LinearSVR`. It has no multipliers from which to compute a gap."""

    def gap(self) -> None:
        return None

    def objective(self) -> float:
        model = getattr(self.model, "best_estimator_", self.model)
        return primal_objective(model, self.data.X, self.y)


class LinearGrid(Linear, Grid):  # type: ignore[misc]
    """Search a grid of such models."""


class _CrossValidation(Unfloored):
    """A task whose result is a score that it has `found`, and no model."""

    found: float

    def score(self) -> float:
        return float(self.found)

    def gap(self) -> None:
        return None


class LeftOut(_CrossValidation):
    """Score each row by a model of all the others."""

    def prepare(self) -> None:
        self.validate = self.contestant.model_selection().cross_val_score

    def run(self) -> None:
        self.found = self.validate(
            self.template, self.X, self.y, cv=LeaveOneOut(), n_jobs=self.contestant.jobs
        ).mean()


class Permutation(_CrossValidation):
    """Test a cross-validated score against those of shuffled targets, by default 1,000."""

    def prepare(self) -> None:
        self.test = self.contestant.model_selection().permutation_test_score

    def run(self) -> None:
        options = {"n_permutations": 1000} | self.options
        self.found, _, self.p_value = self.test(
            self.template, self.X, self.y, cv=_FOLDS, n_jobs=self.contestant.jobs, **options
        )

    def remark(self) -> str:
        return f"p={self.p_value:.3f}"


class Refits(Unfloored):
    """After one fit, fit with another C, another gamma and another tol."""

    calls = 3

    def prepare(self) -> None:
        super().run()

    def run(self) -> None:
        for name, factor in (("C", 4), ("gamma", 2), ("tol", 0.5)):
            changed = {name: factor * getattr(self.template, name)}
            self.model = clone(self.template).set_params(**changed).fit(self.X, self.y)


class Sizes(Unfloored):
    """Twenty fits, from a twentieth of the rows to all of them."""

    def run(self) -> None:
        for count in np.linspace(len(self.y) / 20, len(self.y), 20).astype(int):
            self.model = self._fresh().fit(self.X[:count], self.y[:count])
