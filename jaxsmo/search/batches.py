"""Poses and solves fits over one table whose kernel parameters are the same.

Their kernels can still differ, because `gamma="scale"` depends on the training rows of a fold.
So does a pipeline's scaler, whose scaling each fit then carries.
"""

import copy
import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxsmo._util.arrays import Floats, Indices
from jaxsmo._util.threads import raise_if_cancelled
from jaxsmo.engines import tiny
from jaxsmo.engines.source import Source
from jaxsmo.engines.tuning import HOST_DRIVERS
from jaxsmo.estimators import fitting
from jaxsmo.estimators.base import BaseSVM
from jaxsmo.estimators.fitting import Task
from jaxsmo.estimators.svm import SVC
from jaxsmo.gram.sources import AnyKernel
from jaxsmo.kernels import Kernel, Linear
from jaxsmo.qp.problem import DualProblem, started_near
from jaxsmo.qp.solution import Solution, Status
from jaxsmo.runtime.backend import Backend
from jaxsmo.search.candidates import Candidate, grouped
from jaxsmo.search.folds import Fold
from jaxsmo.search.tables import Table
from jaxsmo.solvers import small, warm_start
from jaxsmo.solvers.followers import Leader
from jaxsmo.solvers.plan import Sharing, plan_search, uses_device_engine
from jaxsmo.solvers.settings import Settings
from jaxsmo.solvers.warm_start import Point

# A solve reads about this many kernel values for each variable, unless the problem is smaller.
_VALUES_PER_VARIABLE = 1500
# Folds that each train on this share of the rows have nearly the same support vectors.
_NEIGHBOURS_SHARE = 0.98
# In these, one program takes fits with different kernels.
_IN_CALLS = (Sharing.TINY, Sharing.SEEDED)


@dataclass(slots=True)
class PosedFit:
    """One candidate on one fold. `model` is posed: it knows its classes, but has no solution."""

    candidate: Candidate
    number: int  # of the fold
    fold: Fold
    rows: Indices  # the table's row for each of the task's
    model: BaseSVM
    task: Task
    kernel: AnyKernel
    point: Point
    needs_model: bool
    scaling: Floats | None  # see `Table.scaling`

    @property
    def is_solved(self) -> bool:
        ends = self.point.solutions
        return len(ends) == len(self.point.problems) and all(
            int(end.status) == Status.CONVERGED for end in ends
        )

    def own(self, source: Source) -> Source:
        """Return the batch's `source` with this fit's kernel."""
        if self.kernel is source.kernel:
            return source
        assert isinstance(self.kernel, Kernel)
        return source.with_kernel(self.kernel)

    def element(self, problem: DualProblem, scored: Indices) -> tiny.Element:
        is_own = self.candidate.kernel_varies or self.scaling is not None
        return tiny.Element(self.kernel if is_own else None, problem, scored, self.scaling)

    def scores(self) -> Floats:
        """Return the model's (h, p) scores of the point's rows."""
        task, point = self.task, self.point
        scores = np.empty((len(point.scored), len(task.constants)))
        scores[:] = task.constants
        solved = zip(task.outputs, point.problems, point.solutions, point.values, strict=True)
        for output, problem, end, values in solved:
            scores[:, output] = values / end.scale + fitting.intercept(self.model, problem, end)
        return scores

    def adopt(self, table: Table, source: Source) -> Any:
        """Return the fitted estimator, with every attribute that `fit` would have set."""
        model, X = self.model, table.describe(self.model, self.rows)
        fitting.adopt(model, X, self.own(source), self.rows, self.task, self.point.solutions)
        return table.complete(model)


def _at_bounds(problem: DualProblem) -> DualProblem:
    """Start with nearly every row a support vector, as it is when the labels mean nothing."""
    bounds = problem.lower + problem.upper
    return started_near(problem, bounds) if np.isfinite(bounds).all() else problem


class Poser:
    """Poses candidates that have one `kernel_key`, and shares what it can among their folds."""

    def __init__(self, table: Table, scores_train: bool, folds: int) -> None:
        self.table, self.scores_train = table, scores_train
        is_many = folds >= HOST_DRIVERS.tiny_batch
        self._most_rows = HOST_DRIVERS.seeded_variables if is_many else HOST_DRIVERS.tiny_variables
        self._posed: dict[Any, tuple[BaseSVM, Task]] = {}
        self._kernel: tuple[int, AnyKernel] | None = None

    def pose(self, candidate: Candidate, number: int, fold: Fold, needs_model: bool) -> PosedFit:
        table, model = self.table, candidate.model
        rows, scored = table.locate(fold, self.scores_train)
        y = None if fold.y is None else np.asarray(fold.y)[fold.train]
        weight = table.weight[rows]
        if not weight.any():
            raise ValueError("sample_weight is zero on all the training rows.")
        is_small, scaling = len(rows) <= self._most_rows, table.scaling(rows)
        if self._kernel is None:
            self._kernel = number, table.kernel(model, rows, weight)
        elif candidate.kernel_varies and self._kernel[0] != number:
            gamma = table.scale_gamma(rows, weight) if is_small else None
            last: Any = self._kernel[1]
            kernel = replace(last, gamma=gamma) if gamma else table.kernel(model, rows, weight)
            self._kernel = number, kernel
        key = None
        if is_small and not needs_model and y is not None and y.ndim == 1 and not table.is_weighted:
            # Once sorted by label, most folds and permutations pose the same problems.
            order = y.argsort(kind="stable")
            rows, y = rows[order], y[order]
            key = candidate.number, fold.is_permuted, y.tobytes()
        if key in self._posed:
            model, task = self._posed[key]
        else:
            model = copy.copy(model)
            task = fitting.pose(model, y, weight)
            if key:
                if fold.is_permuted and candidate.may_warm_start and isinstance(model, SVC):
                    task.problems = list(map(_at_bounds, task.problems))
                self._posed[key] = model, task
        problems = [problem.over(rows) for problem in task.with_extras]
        series = id(fold.y), candidate.path_key
        point = Point(problems, scored[:0] if needs_model else scored, candidate.position, series)
        return PosedFit(
            candidate, number, fold, rows, model, task, self._kernel[1], point, needs_model, scaling
        )


def _are_neighbours(fits: list[PosedFit], count: int) -> bool:
    """Whether there are many folds with the same labels, each on nearly all of `count` rows."""
    return len({fit.number for fit in fits}) >= HOST_DRIVERS.tiny_batch // 4 and all(
        fit.fold.y is fits[0].fold.y and len(fit.rows) >= _NEIGHBOURS_SHARE * count for fit in fits
    )


class Batch:
    """Fits that are solved together, on a `source` with the kernel that rounds worst.

    `values` is about how many kernel values all the batches over the table will read.
    """

    def __init__(self, table: Table, fits: list[PosedFit], source: Source, values: float) -> None:
        self.table, self.fits, self.source, self.seconds = table, fits, source, 0.0
        self._candidate, self._served = fits[0].candidate, source
        settings = fitting.settings_for(fits[0].model, source.backend)
        # The engine stores values itself, and each scaling has dot products of its own.
        if not uses_device_engine(source, settings) and fits[0].scaling is None:
            self._served = table.dots.serve(source, values, settings.cache_bytes // 2)
        self._cache_bytes = settings.cache_bytes // (1 if self._served is source else 2)
        self.sharing = plan_search(
            self._served,
            [problem for fit in fits for problem in fit.point.problems],
            [fit.point.scored for fit in fits],
            settings,
            may_warm_start=self._candidate.may_warm_start,
            are_neighbours=_are_neighbours(fits, len(table.weight)),
        )

    def solve(self, threads: int) -> None:
        """Solve the fits, with a share of the cache that leaves room for the other `threads`."""
        # A batch that ends within one fit's time limit has met that of each of its fits.
        began = time.perf_counter()
        settings = replace(
            fitting.settings_for(self._candidate.model, self.source.backend),
            report=lambda finished, gap: raise_if_cancelled(),
            cache_bytes=self._cache_bytes // threads,
        )
        in_calls = {Sharing.TINY: self._solve_tiny, Sharing.SEEDED: self._solve_seeded}
        in_calls.get(self.sharing, self._solve_paths)(settings)
        self.seconds = time.perf_counter() - began

    def _solve_paths(self, settings: Settings) -> None:
        source, model = self._served, self._candidate.model
        paths = [
            sorted((fit.point for fit in fits), key=lambda point: point.position)
            for fits in grouped(self.fits, lambda fit: (fit.number, fit.candidate.path_key))
        ]
        is_warm = self.sharing is Sharing.WARM
        solve = warm_start.solve_along if is_warm else warm_start.solve_together
        solve(source, paths, lambda batch: list(fitting.solve(model, source, batch, settings)))

    def _own_source(self, fit: PosedFit) -> Source:
        if fit.scaling is None:
            return fit.own(self.source)
        rows = self.table.scaled(fit.scaling).X
        return fitting.source_for(fit.model, fit.kernel, rows, self.source.backend)

    def _solve_alone(
        self, fit: PosedFit, problem: DualProblem, scored: Indices, settings: Settings
    ) -> tuple[Solution, Floats]:
        source = self._own_source(fit)
        (end,) = fitting.solve(fit.model, source, [problem], settings)
        # The β of a problem that did not converge is never used, and may not be finite.
        beta = end.beta if end.status == Status.CONVERGED else np.zeros(len(end.beta))
        return end, source.expand(scored, problem.sample, beta)

    def _finish(self, fit: PosedFit, end: Solution, values: Floats, settings: Settings) -> None:
        """Record the result of a fit's next problem, first completing one that a call left open."""
        point = fit.point
        if int(end.status) == Status.RUNNING and fit.candidate.may_warm_start:
            problem = point.problems[len(point.solutions)]._replace(start=end.beta.copy())
            rest, values = self._solve_alone(fit, problem, point.scored, settings)
            end = rest._replace(steps=end.steps + rest.steps)
        point.solutions.append(end)
        point.values.append(values)

    def _solve_tiny(self, settings: Settings) -> None:
        work = [(fit, problem) for fit in self.fits for problem in fit.point.problems]
        elements = [fit.element(problem, fit.point.scored) for fit, problem in work]
        results = small.solve_and_score(self._served, elements, settings)
        for (fit, _), result in zip(work, results, strict=True):
            self._finish(fit, *result, settings)

    def _solve_seeded(self, settings: Settings) -> None:
        """Solve a candidate's problems on one fold, and on the others from those solutions."""
        work, rows = [], np.arange(len(self.table.weight))
        for fits in grouped(self.fits, lambda fit: (fit.candidate.number, len(fit.point.problems))):
            for place, problem in enumerate(fits[0].point.problems):
                end, values = self._solve_alone(fits[0], problem, rows, settings)
                if end.status == Status.CONVERGED:
                    leader = Leader(problem, end, values)
                    work += [(fit, leader.follower(fit.point.problems[place])) for fit in fits]
                else:  # The fits then lack a solution, so each is done by itself.
                    break
        elements = [
            fit.element(follower.part, np.concatenate([follower.unchecked, fit.point.scored]))
            for fit, follower in work
        ]
        results = small.solve_and_score(self._served, elements, settings) if work else ()
        for (fit, follower), (end, values) in zip(work, results, strict=True):
            edge = len(follower.unchecked)
            self._finish(fit, follower.completed(end, values[:edge]), values[edge:], settings)


def backend_for(table: Table, fit: PosedFit, candidates: int, folds: int) -> Backend:
    """Return where to solve so many candidates on so many folds, given one of its fits."""
    # Only the problems of one kernel share a call of the device engine.
    together = candidates * (1 if fit.candidate.kernel_varies else folds)
    return fitting.backend_for(
        fit.model, table.X, [len(p.sample) for p in fit.point.problems] * together
    )[0]


def batches(table: Table, fits: list[PosedFit], kernel_count: int, backend: Backend) -> list[Batch]:
    """Group the fits by kernel, unless one program can take them all.

    The search has `kernel_count` settings of the kernel parameters on this table. Fits with
    scalings give no batch unless one program takes them: each then needs its scaled table.
    """
    if fits[0].scaling is not None:
        whole = Batch(table, fits, Source(Linear(), table.X, backend), 0)
        return [whole] if whole.sharing in _IN_CALLS else []
    groups = grouped(fits, lambda fit: id(fit.kernel))
    kernels: list[Any] = [group[0].kernel for group in groups]
    widest = max(kernels, key=lambda kernel: kernel.gamma) if len(groups) > 1 else kernels[0]
    sizes = [len(problem.sample) for fit in fits for problem in fit.point.problems]
    source = fitting.source_for(fits[0].model, widest, table.X, backend, table.uploads)
    values = kernel_count * sum(size * min(size, _VALUES_PER_VARIABLE) for size in sizes)
    whole = Batch(table, fits, source, values)
    if whole.sharing in _IN_CALLS or len(groups) == 1:
        return [whole]
    return [Batch(table, group, group[0].own(source), values) for group in groups]
