"""A family of fits: those over one table whose kernels differ at most in `gamma="scale"`."""

import copy
import threading
import time
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from jaxsmo._util.arrays import Floats, Indices
from jaxsmo._util.threads import SPARE_THREADS, Pool
from jaxsmo.engines.source import Source
from jaxsmo.estimators.base import BaseSVM, Task
from jaxsmo.estimators.svm import SVC
from jaxsmo.gram.sources import AnyKernel
from jaxsmo.kernels import Kernel
from jaxsmo.qp.problem import DualProblem, started_near
from jaxsmo.qp.solution import Status
from jaxsmo.runtime.backend import Backend
from jaxsmo.search.candidates import Candidate, grouped
from jaxsmo.search.folds import Fold
from jaxsmo.search.tables import Table
from jaxsmo.solvers import on_device, tiny
from jaxsmo.solvers.settings import Settings
from jaxsmo.solvers.warm_start import Engine, Paths, Point

# About how many kernel values a solve reads for each variable, unless the problem is smaller.
_VALUES_PER_VARIABLE = 1500


@dataclass(slots=True)
class Job:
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

    @property
    def is_solved(self) -> bool:
        ends = self.point.solutions
        return len(ends) == len(self.point.problems) and all(
            int(end.status) == Status.CONVERGED for end in ends
        )

    def own(self, source: Source) -> Source:
        """Return the family's `source` with this job's kernel."""
        if self.kernel is source.kernel:
            return source
        assert isinstance(self.kernel, Kernel)
        return source.with_kernel(self.kernel)

    def scores(self) -> Floats:
        """Return the model's (h, p) scores of the point's rows."""
        task, point = self.task, self.point
        scores = np.empty((len(point.scored), len(task.constants)))
        scores[:] = task.constants
        solved = zip(task.outputs, point.problems, point.solutions, point.values, strict=True)
        for output, problem, end, values in solved:
            scores[:, output] = values / end.scale + self.model._intercept(problem, end)
        return scores

    def adopt(self, table: Table, source: Source) -> Any:
        """Return the fitted estimator, with every attribute that `fit` would have set."""
        model, task, ends = self.model, self.task, self.point.solutions
        source = self.own(source)
        model._adopt(table.describe(model, self.rows), source, task, ends[: len(task.problems)])
        if task.extras:
            model._use_extras(source, self.rows, task, ends[len(task.problems) :])
        return table.complete(model)


def _at_bounds(problem: DualProblem) -> DualProblem:
    """Start with nearly every row a support vector, as it is when the labels mean nothing."""
    bounds = problem.lower + problem.upper
    return started_near(problem, bounds) if np.isfinite(bounds).all() else problem


class Poser:
    """Turns a family's candidates and folds into jobs."""

    def __init__(self, table: Table, scores_train: bool) -> None:
        self.table, self.scores_train = table, scores_train
        self._posed: dict[Any, tuple[BaseSVM, Task]] = {}
        self._kernel: tuple[int, AnyKernel] | None = None

    def job(self, candidate: Candidate, number: int, fold: Fold, needs_model: bool) -> Job:
        table, model = self.table, candidate.model
        rows, scored = table.locate(fold, self.scores_train)
        y = None if fold.y is None else np.asarray(fold.y)[fold.train]
        weight = table.weight[rows]
        if not weight.any():
            raise ValueError("sample_weight is zero on all the training rows.")
        if self._kernel is None:
            self._kernel = number, table.kernel(model, rows, weight)
        elif candidate.kernel_varies and self._kernel[0] != number:
            gamma = table.quick_gamma(rows, weight) if len(rows) <= tiny.LARGEST else None
            last: Any = self._kernel[1]
            kernel = replace(last, gamma=gamma) if gamma else table.kernel(model, rows, weight)
            self._kernel = number, kernel
        key = None
        is_small = len(rows) <= tiny.LARGEST
        if is_small and not needs_model and y is not None and y.ndim == 1 and not table.is_weighted:
            # In the order of their labels, most folds and permutations pose the same problems.
            order = y.argsort(kind="stable")
            rows, y = rows[order], y[order]
            key = candidate.number, fold.is_permuted, y.tobytes()
        if key in self._posed:
            model, task = self._posed[key]
        else:
            model = copy.copy(model)
            task = model._pose(y, weight)
            if key:
                if fold.is_permuted and candidate.may_warm_start and isinstance(model, SVC):
                    task.problems = list(map(_at_bounds, task.problems))
                self._posed[key] = model, task
        problems = [problem.over(rows) for problem in task.problems + task.extras]
        series = id(fold.y), candidate.path_key
        point = Point(problems, scored[:0] if needs_model else scored, candidate.position, series)
        return Job(candidate, number, fold, rows, model, task, self._kernel[1], point, needs_model)


def thread_count(backend: Backend) -> int:
    """Return how many batches a backend solves at once."""
    return backend.workers + SPARE_THREADS * (backend.workers > 1)


class Crew:
    """The threads that solve a search's batches, and what they share."""

    def __init__(self, threads: int) -> None:
        self.threads, self.pool = threads, Pool(threads)
        self.cache_lock, self.stop = threading.Lock(), threading.Event()

    def close(self) -> None:
        """Stop the work in progress, without waiting for it."""
        self.stop.set()
        self.pool.shutdown(wait=False, cancel_futures=True)


class Batch:
    """Jobs that are solved together, on a `source` with the kernel that rounds worst.

    `values` is about how many kernel values all the batches over the table will read.
    """

    def __init__(self, table: Table, jobs: list[Job], source: Source, values: float) -> None:
        self.table, self.jobs, self.source, self.seconds = table, jobs, source, 0.0
        self._candidate, self._served = jobs[0].candidate, source
        settings = jobs[0].model._settings(source.backend)
        if not on_device.suits(source, settings):  # the engine stores values itself
            self._served = table.dots.serve(source, values, settings.cache_bytes // 2)
        self._cache_bytes = settings.cache_bytes // (1 if self._served is source else 2)
        self.is_tiny = tiny.suits(
            self._served,
            [problem for job in jobs for problem in job.point.problems],
            [job.point.scored for job in jobs],
        )

    def solve(self, crew: Crew) -> None:
        """Solve the jobs, beside the other batches of the `crew`."""
        threads = crew.threads

        def report(finished: int, gap: float) -> None:
            if crew.stop.is_set():
                raise InterruptedError("The search was stopped.")

        source, budget = self._served, self._cache_bytes
        # Dear values that overflow a thread's share of the cache get all of it, in turn.
        is_greedy = source.is_dear and 8 * source.count**2 > budget // threads
        budget //= 1 if is_greedy else threads
        with crew.cache_lock if is_greedy else nullcontext():
            report(0, 0.0)
            # A batch that ends within one fit's time limit has met that of each of its fits.
            began, limits = time.perf_counter(), self._candidate.model._settings(source.backend)
            settings = replace(limits, report=report, cache_bytes=budget)
            (self._solve_tiny if self.is_tiny else self._solve_paths)(settings)
            self.seconds = time.perf_counter() - began

    def _solve_paths(self, settings: Settings) -> None:
        source, may_warm_start = self._served, self._candidate.may_warm_start
        engine: Engine = partial(self._candidate.model._solve, source)
        paths = grouped(self.jobs, lambda job: (job.number, job.candidate.path_key))
        Paths(source, engine, settings, may_warm_start).solve(
            [
                sorted((job.point for job in jobs), key=lambda point: point.position)
                for jobs in paths
            ]
        )

    def _solve_tiny(self, settings: Settings) -> None:
        jobs = [job for job in self.jobs for _ in job.point.problems]
        elements = [
            tiny.Element(job.kernel if job.candidate.kernel_varies else None, p, job.point.scored)
            for job in self.jobs
            for p in job.point.problems
        ]
        results = tiny.solve(self._served, elements, settings)
        for job, element, (end, values) in zip(jobs, elements, results, strict=True):
            if int(end.status) == Status.RUNNING and job.candidate.may_warm_start:
                source = job.own(self.source)
                steps, problem = end.steps, element.problem._replace(start=end.beta.copy())
                (end,) = job.model._solve(source, [problem], settings)
                end = end._replace(steps=steps + end.steps)
                values = source.expand(element.scored, problem.sample, end.beta)
            job.point.solutions.append(end)
            job.point.values.append(values)


def backend_for(table: Table, job: Job, candidates: int, folds: int) -> Backend:
    """Return where to solve a family of so many candidates and folds, given one of its jobs."""
    # Only the problems of one kernel share a call of the device engine.
    together = candidates * (1 if job.candidate.kernel_varies else folds)
    return job.model._backend(table.X, [len(p.sample) for p in job.point.problems] * together)


def batches(table: Table, jobs: list[Job], families: int, backend: Backend) -> list[Batch]:
    """Group one of the table's `families` by kernel, unless one program can take it all."""
    groups = grouped(jobs, lambda job: id(job.kernel))
    kernels: list[Any] = [group[0].kernel for group in groups]
    widest = max(kernels, key=lambda kernel: kernel.gamma) if len(groups) > 1 else kernels[0]
    sizes = [len(problem.sample) for job in jobs for problem in job.point.problems]
    source = jobs[0].model._source(widest, table.X, backend, table.uploads)
    values = families * sum(size * min(size, _VALUES_PER_VARIABLE) for size in sizes)
    whole = Batch(table, jobs, source, values)
    if whole.is_tiny or len(groups) == 1:
        return [whole]
    return [Batch(table, group, group[0].own(source), values) for group in groups]
