"""Plans a batch: which problems are solved whole, by Newton's method or by which engine."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from jaxsmo._util.arrays import Indices, retain_freed_memory
from jaxsmo._util.threads import Pool, free_cores, raise_if_cancelled
from jaxsmo.engines.blocks import lane_count
from jaxsmo.engines.cpu.cache import CachedGram
from jaxsmo.engines.source import Source
from jaxsmo.engines.tuning import CPU_COSTS
from jaxsmo.gram.base import Gram, union
from jaxsmo.qp.problem import DualProblem
from jaxsmo.qp.solution import Solution, Status
from jaxsmo.solvers import on_device
from jaxsmo.solvers.groups import Job, track_jobs
from jaxsmo.solvers.linear import proximal
from jaxsmo.solvers.settings import Settings, ignore_progress
from jaxsmo.solvers.small import by_size, is_small, solve_whole

# Small problems that repay compiling a program of their own.
_MANY = 12
# Nanoseconds to put a float64 value into memory that is new to the process.
_STORE_COST = 1.0
# Calls in one job of whole problems: enough to spread its cost, few enough to stop promptly.
_CALLS_PER_JOB = 4
# Kernel values of a batch below which starting threads costs more than it saves.
_WORTH_THREADS = 1 << 21

Attempt = Callable[[list[DualProblem], Settings], Sequence[Solution | None]]


def _run(jobs: list[Job], workers: int) -> dict[int, Solution]:
    """Run jobs on threads. They share no mutable state, so the order cannot change a result."""
    if workers == 1 or len(jobs) <= 1:
        results = [work() for _, work in jobs]
    else:
        with Pool(workers) as pool:
            results = list(pool.map(lambda job: job[1](), jobs))
    return {
        number: solution
        for (numbers, _), solutions in zip(jobs, results, strict=True)
        for number, solution in zip(numbers, solutions, strict=True)
        if solution is not None
    }


def _job(
    numbers: list[int], attempt: Attempt, problems: dict[int, DualProblem], settings: Settings
) -> Job:
    """Return a job that counts and notes its problems only when it is over."""

    def work() -> Sequence[Solution | None]:
        quiet = replace(
            settings, report=lambda _, gap: settings.report(0, gap), note=ignore_progress
        )
        ends = attempt([problems[number] for number in numbers], quiet)
        done = []
        for number, end in zip(numbers, ends, strict=True):
            if end is not None:
                settings.note(number, end.beta)
                done += [float(end.gap)] if end.status == Status.CONVERGED else []
        settings.report(len(done), max(done, default=np.inf))
        return ends

    return numbers, work


def _stored_if_cheaper(source: Source, rows: Indices, values: int, settings: Settings) -> Gram:
    """Return the exact matrix, stored whole if that beats computing so many `values` from it."""
    gram = source.exact
    saving = values * (gram.cost - CPU_COSTS.gather) - len(rows) ** 2 * (
        gram.cost / 2 + _STORE_COST
    )
    if source.can_cache and saving > CPU_COSTS.call:
        cache = CachedGram(gram, rows, settings.cache_bytes)
        if cache.capacity == len(rows):
            cache.fill()
            return cache
    return gram


def _whole_jobs(source: Source, problems: dict[int, DualProblem], settings: Settings) -> list[Job]:
    small = {number: p for number, p in problems.items() if is_small(source, len(p.sample))}
    # If the block driver is needed anyway, a few small problems repay no other programs, and
    # dear values are best read from its cache.
    large = 0 if source.is_linear else len(problems) - len(small)
    if not small or (large and len(small) < _MANY * (large if source.is_expensive else 1)):
        return []
    backend, groups = source.exact.backend, by_size(source.exact, small)
    values = sum(len(numbers) * size**2 for size, numbers in groups.items())
    gram, jobs = source.exact, []
    if len(small) > 1:
        rows = union([problem.sample for problem in small.values()])
        gram = _stored_if_cheaper(source, rows, values, settings)
    for size, numbers in sorted(groups.items(), reverse=True):
        lanes = lane_count(backend, size, len(numbers))
        attempt = partial(solve_whole, gram, source.rounding_scale, lanes, size)
        for start in range(0, len(numbers), step := _CALLS_PER_JOB * lanes):
            jobs.append(_job(numbers[start : start + step], attempt, problems, settings))
    return jobs


def _primal_jobs(source: Source, problems: dict[int, DualProblem], settings: Settings) -> list[Job]:
    def attempt(team: list[DualProblem], quiet: Settings) -> list[Solution | None]:
        return [proximal.solve(source, problem, quiet) for problem in team]

    suited = [
        number
        for number, problem in problems.items()
        if not is_small(source, len(problem.sample)) and proximal.suits(source, problem, settings)
    ]
    share = settings.cache_bytes // max(min(len(suited), source.workers), 1)
    settings = replace(settings, cache_bytes=share)
    return [_job([number], attempt, problems, settings) for number in suited]


def solve(source: Source, problems: list[DualProblem], settings: Settings) -> list[Solution]:
    """Solve host problems over the rows of `source`, each from its `start`, and verify each."""
    retain_freed_memory()
    listener = settings.report

    def report(finished: int, gap: float) -> None:
        raise_if_cancelled()  # another thread has failed, or the user has interrupted
        listener(finished, gap)

    settings = replace(settings, report=report)
    numbered = dict(enumerate(problems))
    is_on_device = on_device.suits(source, settings)
    jobs = [] if is_on_device else _whole_jobs(source, numbered, settings)
    jobs += _primal_jobs(source, numbered, settings)
    is_long = sum(len(problem.sample) ** 2 for problem in problems) > _WORTH_THREADS
    solutions = _run(jobs, free_cores(source.workers) if is_long else 1)
    if is_on_device and len(solutions) < len(problems):
        unsolved = {number: p for number, p in numbered.items() if number not in solutions}
        solutions |= on_device.solve(source, unsolved, settings)
    rest = {
        number: problem
        for number, problem in numbered.items()
        if number not in solutions or solutions[number].status == Status.RUNNING
    }
    if rest:
        solutions |= _run(*track_jobs(source, rest, solutions, settings))
    return [solutions[number] for number in range(len(problems))]
