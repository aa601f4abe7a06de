"""The `fit` that the five kernel models share."""

import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags

from jaxsmo._util.arrays import AnyArray, Floats, Indices, row_count, select
from jaxsmo._util.jax_settings import standard_settings
from jaxsmo._util.memory import require_memory
from jaxsmo._util.writing import FilePath
from jaxsmo.engines.source import Source
from jaxsmo.estimators import fitting, inputs
from jaxsmo.estimators.fitting import LIMITS, Task
from jaxsmo.estimators.predictor import Predictor
from jaxsmo.estimators.progress import showing_progress
from jaxsmo.gram.base import merged, union
from jaxsmo.gram.remote import accelerator_of
from jaxsmo.gram.sources import AnyKernel, precomputed, subset
from jaxsmo.models import outcome
from jaxsmo.qp.joined import Solutions, field_of, sizes_of
from jaxsmo.qp.problem import DualProblem, started_near
from jaxsmo.qp.solution import Solution, Status
from jaxsmo.runtime.backend import Backend
from jaxsmo.solvers import checkpoint

# What a problem, its solution and the model keep for each variable.
_BYTES_PER_VARIABLE = 64


def refuse_if_too_large(variables: int, problems: int) -> None:
    """Raise before any work if a batch's bookkeeping alone would exhaust the memory."""
    subject = f"y makes {problems:,} problems with {variables:,} variables in all. They"
    require_memory(variables * _BYTES_PER_VARIABLE, subject)


def _without_unused_rows(
    X: Any, kernel: AnyKernel, task: Task
) -> tuple[Any, Sequence[DualProblem], Indices]:
    """Return the rows that some problem uses, all the problems over those, and each row's place.

    The other rows must not sway the centre or the precision.
    """
    rows = union([field_of(task.problems, "sample")])
    problems, places = task.with_extras, np.searchsorted(rows, np.arange(row_count(X)))
    if len(rows) == row_count(X):
        return X, problems, places
    return subset(X, rows, kernel), [problem.over(places) for problem in problems], places


def _entries(
    task: Task, ends: Solutions, scales: Floats, count: int
) -> tuple[Floats, Indices, Indices]:
    """Return the model's non-zero weights, each with its output and its row out of `count`."""
    owners, beta = np.repeat(task.outputs, np.diff(ends.edges)), ends.whole.beta
    rows = field_of(task.problems, "sample")
    cells, weights = merged(owners * count + rows, beta / scales[owners])
    return weights, cells // count, cells % count


class BaseSVM(Predictor, ABC):
    """A subclass poses its dual problems; this class solves them and keeps the result."""

    kernel: Any
    tol: float
    shrinking: bool
    cache_size: float | None
    verbose: bool
    max_iter: int
    solver: str
    selection: Any
    warm_start: bool
    max_time: float | None
    n_devices: int
    checkpoint: FilePath | None
    checkpoint_interval: float

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        tags.input_tags.sparse = self.kernel != "precomputed"
        return tags

    @abstractmethod
    def _pose(self, y: Any, weight: Floats) -> Task:
        """Validate y and build the problems. Rows of weight zero take no part."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train on (n, d) rows, or on an (n, n) matrix if `kernel="precomputed"`.

        `sample_weight` (n,) multiplies each row's C; a whole number acts like repeating the row.
        A fit that fails or is interrupted leaves the estimator as it was.
        """
        with fitting.restored_on_failure(self), standard_settings():
            inputs.check_parameters(self)
            began = time.monotonic()
            named = Backend.named(self.device, self.n_devices, accelerator_of(X))
            X = inputs.check_rows(self, X, reset=True, stays_on=named)
            weight = inputs.check_weights(sample_weight, row_count(X))
            task = fitting.pose(self, y, weight)
            if self.warm_start and self.__sklearn_is_fitted__():
                self._start_from_last_fit(task, row_count(X))
            kernel = inputs.make_kernel(self, X, weight)
            used, problems, places = _without_unused_rows(X, kernel, task)
            backend, reason = fitting.backend_for(self, used, sizes_of(problems))
            source = fitting.source_for(self, kernel, used, backend)
            source.keeps_stored = bool(task.extras)

            def finish(number: int, solution: Solution) -> None:
                # One problem without a solution fails the fit, so the others need not go on.
                if number < len(task.problems):
                    self._refuse_if_useless(source, problems[number], solution)

            settings = replace(fitting.settings_for(self, backend, began), finish=finish)
            with (
                showing_progress(settings, len(problems), self.verbose) as settings,
                checkpoint.kept_current(self.checkpoint, self.checkpoint_interval, problems) as run,
            ):
                settings.explain(f"running on the {backend.platform.upper()}: {reason}")
                settings = replace(settings, note=run.note)
                ends = Solutions.of(fitting.solve(self, source, run.problems, settings))
                run.is_done = set(ends.whole.status.tolist()).isdisjoint(LIMITS)
            fitting.adopt(self, X, source, places, task, ends)
        return self

    def _use_extras(
        self, source: Source, places: Indices, task: Task, ends: Sequence[Solution]
    ) -> None:
        """Take in the solutions of `task.extras`; the caller's row i is `places[i]` of `source`."""
        raise NotImplementedError

    def _start_from_last_fit(self, task: Task, count: int) -> None:
        """Move each problem's start near the last solution. Any feasible start is a right one."""
        last = self._expansion.weights
        if last.shape[0] != len(task.constants):
            return
        # Scaling down with C keeps the sums, where clipping would not.
        ratio = getattr(self, "C", 1.0) / self._fitted_C
        shrink = ratio if 0 < ratio < 1 else 1.0
        started = []
        for problem, output in zip(task.problems, task.outputs, strict=True):
            span = slice(*last.indptr[output : output + 2])
            beta = np.bincount(self.support_[last.indices[span]], last.data[span], count)
            beta = beta[problem.sample] * (shrink * self._scales[output])
            started.append(started_near(problem, beta))
        task.problems = started

    def _refuse_if_useless(self, source: Source, problem: DualProblem, solution: Solution) -> None:
        if reason := outcome.failure(source, problem, solution, self.tol):
            raise ValueError(reason)

    def _adopt(
        self,
        X: Any,
        source: Source,
        task: Task,
        solutions: Sequence[Solution],
        others: Sequence[Solution],
    ) -> None:
        """Set the fitted attributes, or raise if a problem has no usable solution."""
        solutions = Solutions.of(solutions)
        ends = solutions.whole
        missed = np.flatnonzero(ends.status != Status.CONVERGED)
        for number in missed.tolist():
            self._refuse_if_useless(source, task.problems[number], solutions[number])
        outputs, own = len(task.constants), np.array(task.outputs)
        intercept, self._scales = task.constants.copy(), np.ones(outputs)
        steps, objective = np.zeros(outputs, np.int64), np.zeros(outputs)
        intercept[own] = self._intercept(field_of(task.problems, "unit"), ends)
        self._scales[own], steps[own], objective[own] = ends.scale, ends.steps, ends.objective
        weights, owners, rows = _entries(task, solutions, self._scales, row_count(X))
        support = union([rows])
        if task.classes is not None:
            support = support[np.argsort(task.classes[support], kind="stable")]
        self.support_ = support.astype(np.int32)
        self.shape_fit_ = X.shape if hasattr(X, "shape") else (len(X),)
        vectors = support if source.kernel is precomputed else select(X, support)
        place = np.zeros(row_count(X), np.intp)
        place[support] = np.arange(len(support))
        dual_coef = self._arrange(weights, owners, place[rows], task)
        self._assemble(source.kernel, vectors, dual_coef, intercept)
        if source.is_linear and source.centre is not None:
            intercept -= self._expansion.coef @ source.centre
        self._fitted_C = getattr(self, "C", 1.0)
        self.n_iter_: Any = steps if outputs > 1 or task.classes is not None else int(steps[0])
        self.objective_ = objective
        self.kkt_gap_ = float(max([ends.gap.max(), *(end.gap for end in others)]))
        self.converged_ = not len(missed) and all(end.status == Status.CONVERGED for end in others)
        self.fit_status_ = int(not self.converged_)
        if not self.converged_:
            reason = outcome.shortfall([*solutions, *others], self.tol)
            warnings.warn(str(reason), ConvergenceWarning, stacklevel=4)

    def _intercept(self, unit: AnyArray, solution: Solution) -> AnyArray:
        """Return the model's intercept for a solution or a batch, given its problem's `unit`."""
        return solution.intercept

    def _arrange(self, weights: Floats, outputs: Indices, vectors: Indices, task: Task) -> Floats:
        """Set `n_support_` and return `dual_coef_`, given each weight's output and vector."""
        self.n_support_ = np.bincount(outputs, minlength=len(task.constants)).astype(np.int32)
        dual_coef = np.zeros((len(task.constants), len(self.support_)))
        dual_coef[outputs, vectors] = weights
        return dual_coef
