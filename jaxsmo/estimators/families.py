"""A family of fits: those over one table whose kernels differ at most in `gamma="scale"`."""

import copy
import threading
import time
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from jaxsmo.arrays import Floats, Indices
from jaxsmo.estimators import swarm
from jaxsmo.estimators.base import BaseSVM, Task
from jaxsmo.estimators.candidates import Candidate, grouped
from jaxsmo.estimators.folds import Fold
from jaxsmo.estimators.ladders import Engine, Ladders, Rung
from jaxsmo.estimators.tables import Table
from jaxsmo.gram.sources import AnyKernel, Source
from jaxsmo.qp.solution import Status
from jaxsmo.solvers.settings import Settings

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
    rung: Rung
    needs_model: bool

    @property
    def is_solved(self) -> bool:
        ends = self.rung.solutions
        return len(ends) == len(self.rung.problems) and all(
            int(end.status) == Status.CONVERGED for end in ends
        )

    def scores(self) -> Floats:
        """Return the model's (h, p) scores of the rung's rows."""
        task, rung = self.task, self.rung
        scores = np.empty((len(rung.scored), len(task.constants)))
        scores[:] = task.constants
        solved = zip(task.outputs, rung.problems, rung.solutions, rung.values, strict=True)
        for output, problem, end, values in solved:
            scores[:, output] = values / end.scale + self.model._intercept(problem, end)
        return scores

    def adopt(self, table: Table, source: Source) -> Any:
        """Return the fitted estimator, with every attribute that `fit` would have set."""
        model, task, ends = self.model, self.task, self.rung.solutions
        if self.candidate.kernel_varies:
            source = source.with_kernel(self.kernel)  # type: ignore[arg-type]
        model._adopt(table.describe(model, self.rows), source, task, ends[: len(task.problems)])
        if task.extras:
            model._use_extras(source, self.rows, task, ends[len(task.problems) :])
        return table.complete(model)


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
        if self._kernel is None or (candidate.kernel_varies and self._kernel[0] != number):
            self._kernel = number, table.kernel(model, rows, weight)
        key = None
        is_small = len(rows) <= swarm.LARGEST
        if is_small and not needs_model and y is not None and y.ndim == 1 and not table.is_weighted:
            # In the order of their labels, most folds and permutations pose the same problems.
            order = y.argsort(kind="stable")
            rows, y = rows[order], y[order]
            key = candidate.number, y.tobytes()
        if key in self._posed:
            model, task = self._posed[key]
        else:
            if not weight.any():
                raise ValueError("sample_weight is zero on all the training rows.")
            model = copy.copy(model)
            task = model._pose(y, weight)
            if key:
                self._posed[key] = model, task
        problems = [problem.over(rows) for problem in task.problems + task.extras]
        kin = id(fold.y), candidate.ladder_key
        rung = Rung(problems, scored[:0] if needs_model else scored, candidate.height, kin)
        return Job(candidate, number, fold, rows, model, task, self._kernel[1], rung, needs_model)


class Batch:
    """Jobs that are solved together. `kernels` counts those that the whole table will serve."""

    def __init__(self, table: Table, jobs: list[Job], kernels: int) -> None:
        self.table, self.jobs, self._kernels, self.seconds = table, jobs, kernels, 0.0
        self._model = jobs[0].candidate.model
        # The largest gamma rounds worst.
        widest = jobs[0].kernel
        if jobs[0].candidate.kernel_varies:
            widest = max((job.kernel for job in jobs), key=lambda kernel: kernel.gamma)
        self.source = self._model._source(widest, table.X)
        rungs = [job.rung for job in jobs]
        self._is_crowd = (
            isinstance(self._model.kernel, str)
            and swarm.can_serve(self.source)
            and swarm.is_crowd(
                [problem for rung in rungs for problem in rung.problems],
                [rung.scored for rung in rungs],
            )
        )

    def parts(self) -> list["Batch"]:
        """Split the batch by kernel, unless one program can take them all."""
        groups = grouped(self.jobs, lambda job: id(job.kernel))
        if self._is_crowd or len(groups) == 1:
            return [self]
        return [Batch(self.table, jobs, self._kernels * len(groups)) for jobs in groups]

    def solve(self, workers: int, stop: threading.Event) -> None:
        """Solve the jobs, beside other batches on `workers` threads, unless `stop` is set."""

        def report(finished: int, gap: float) -> None:
            if stop.is_set():
                raise InterruptedError("The search was stopped.")

        began, model, jobs = time.perf_counter(), self._model, self.jobs
        settings = model._settings()
        budget = settings.cache_bytes
        settings = replace(settings, report=report, cache_bytes=budget // workers)
        if self._is_crowd:
            self._solve_crowd(settings)
        else:
            sizes = [len(problem.sample) for job in jobs for problem in job.rung.problems]
            values = self._kernels * sum(n * min(n, _VALUES_PER_VARIABLE) for n in sizes)
            source = self.table.dots.serve(self.source, values, budget)
            engine: Engine = partial(model._solve, source)
            may_warm_start = jobs[0].candidate.may_warm_start
            is_direct = source is self.source and source.backend.is_cpu
            if may_warm_start and is_direct and swarm.can_serve(source):
                engine = partial(swarm.Swarm(source).solve, otherwise=engine)
            ladders = grouped(jobs, lambda job: (job.number, job.candidate.ladder_key))
            Ladders(source, engine, settings, may_warm_start).climb(
                [sorted((job.rung for job in jobs), key=lambda r: r.height) for jobs in ladders]
            )
        self.seconds = time.perf_counter() - began

    def _solve_crowd(self, settings: Settings) -> None:
        jobs = [job for job in self.jobs for _ in job.rung.problems]
        lanes = [
            swarm.Lane(job.kernel, problem, job.rung.scored)
            for job in self.jobs
            for problem in job.rung.problems
        ]
        results = swarm.Swarm(self.source).solve_crowd(lanes, settings)
        for job, lane, (end, values) in zip(jobs, lanes, results, strict=True):
            if int(end.status) == Status.RUNNING and job.candidate.may_warm_start:
                source, problem = self.source.with_kernel(lane.kernel), lane.problem
                steps, problem = end.steps, problem._replace(start=end.beta.copy())
                (end,) = self._model._solve(source, [problem], settings)
                end = end._replace(steps=steps + end.steps)
                values = source.expand(lane.scored, problem.sample, end.beta)
            job.rung.solutions.append(end)
            job.rung.values.append(values)
