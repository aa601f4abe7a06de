"""Plans a batch: which problems are solved whole, which share a cache, which run side by side."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np

from jaxsmo.arrays import Indices, is_sparse
from jaxsmo.gram.base import GATHER_COST, WORTH_CACHING, Gram, union
from jaxsmo.gram.cache import CachedGram
from jaxsmo.gram.paged import PagedGram
from jaxsmo.gram.sources import Source
from jaxsmo.gram.tiled import TiledGram
from jaxsmo.qp.problem import DualProblem
from jaxsmo.qp.solution import Solution, Status
from jaxsmo.solvers import primal
from jaxsmo.solvers.block import run_tracks
from jaxsmo.solvers.lanes import lane_count
from jaxsmo.solvers.resident import SplitTrack
from jaxsmo.solvers.settings import Settings, ignore_progress
from jaxsmo.solvers.track import Track
from jaxsmo.solvers.whole import WHOLE_SIZES, by_size, largest, solve_whole

# Nanoseconds per value above which finding repeated rows in each request pays.
_WORTH_MERGING = 0.5
# About how many columns a large problem computes: the yardstick for storing all of them at once.
_USUAL_COLUMNS = 1500
# Variables of the problems that advance together; each takes about a hundred bytes.
_TEAM_VARIABLES = 1 << 21
# Small problems that repay compiling a program of their own.
_MANY = 12
# Variables up to which float32 saves too little to compile it beside the whole problems' float64.
_MODEST = 4096
# Calls in one job of whole problems: enough to spread its cost, few enough to stop promptly.
_CALLS_PER_JOB = 4

# Numbers of some problems, and the work that solves them or gives some up.
Job = tuple[list[int], Callable[[], Sequence[Solution | None]]]
Attempt = Callable[[list[DualProblem], Settings], Sequence[Solution | None]]


def _run(jobs: list[Job], workers: int, stop: threading.Event) -> dict[int, Solution]:
    """Run jobs on threads. They share no mutable state, so the order cannot change a result."""
    if workers == 1 or len(jobs) <= 1:
        results = [work() for _, work in jobs]
    else:
        pool = ThreadPoolExecutor(workers)
        try:
            results = list(pool.map(lambda job: job[1](), jobs))
        except BaseException:
            stop.set()
            raise
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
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
    saving = values * (gram.cost - GATHER_COST) - len(rows) ** 2 * gram.cost / 2
    if len(rows) > WHOLE_SIZES[-1] and source.can_cache and saving > 0:
        cache = CachedGram(gram, rows, settings.cache_bytes)
        if cache.capacity == len(rows):
            cache.fill()
            return cache
    return gram


def _whole_jobs(source: Source, problems: dict[int, DualProblem], settings: Settings) -> list[Job]:
    backend, groups = source.exact.backend, by_size(source.exact, problems)
    count = sum(map(len, groups.values()))
    # If the block driver's programs are needed anyway, a few small problems repay no others.
    if not count or (count < min(len(problems), _MANY) and not source.is_linear):
        return []
    values = sum(len(numbers) * size**2 for size, numbers in groups.items())
    rows = union([problems[number].sample for numbers in groups.values() for number in numbers])
    gram, jobs = _stored_if_cheaper(source, rows, values, settings), []
    for size, numbers in sorted(groups.items(), reverse=True):
        lanes = lane_count(backend, size, len(numbers))
        attempt = partial(solve_whole, gram, source.rounding_scale, lanes, size)
        for start in range(0, len(numbers), step := _CALLS_PER_JOB * lanes):
            jobs.append(_job(numbers[start : start + step], attempt, problems, settings))
    return jobs


def _primal_jobs(source: Source, problems: dict[int, DualProblem], settings: Settings) -> list[Job]:
    def attempt(team: list[DualProblem], quiet: Settings) -> list[Solution | None]:
        return [primal.solve(source, problem, quiet) for problem in team]

    return [
        _job([number], attempt, problems, settings)
        for number, problem in problems.items()
        if len(problem.sample) > largest(source.exact) and primal.suits(source, problem, settings)
    ]


def _track_jobs(
    source: Source,
    problems: dict[int, DualProblem],
    begun: dict[int, Solution],
    settings: Settings,
) -> tuple[list[Job], int]:
    """Return the block driver's jobs, and how many of them may run at once."""
    fast, exact, scale = source.fast, source.exact, source.rounding_scale
    numbers = list(problems)
    if begun and exact.is_narrow and max(len(p.sample) for p in problems.values()) <= _MODEST:
        fast = exact
    is_tiled = isinstance(fast, TiledGram) and not is_sparse(source.X)
    # Too few problems to give each device one are split by rows, errors and all.
    is_large = min(len(problem.sample) for problem in problems.values()) > WHOLE_SIZES[-1]
    is_split = is_tiled and is_large and len(numbers) < len(fast.backend.devices)
    is_plain = not (source.is_linear or is_split)
    if is_plain and fast.cost > _WORTH_MERGING and source.originals is not None:
        problems = {number: problems[number].over(source.originals) for number in numbers}
    variables = sum(len(problem.sample) for problem in problems.values())
    rows = union([problem.sample for problem in problems.values()])
    workers = min(source.workers, len(numbers))
    teams = max(workers, -(-variables * workers // _TEAM_VARIABLES))
    shared: Gram | None = None
    is_frugal = source.is_dear  # a row that enters a block in vain then costs a column
    if source.is_dear:
        shared = cache = CachedGram(fast, rows, settings.cache_bytes)
        if cache.capacity == len(rows) and len(rows) ** 2 / 2 < variables * _USUAL_COLUMNS:
            cache.fill()
            is_frugal = False
        elif variables > len(numbers) * len(rows) / 2:
            # A cache that threads filled as they pleased would make the rounding depend on timing.
            workers, teams = 1, -(-variables // _TEAM_VARIABLES)
        else:  # problems over different rows have few values in common
            shared, teams = None, len(numbers)
    elif is_tiled:
        assert isinstance(fast, TiledGram)
        is_paged = fast.cost > WORTH_CACHING and not source.is_linear  # not on a lone CPU
        if is_paged or is_split:
            shared = PagedGram(fast, rows, settings.cache_bytes * is_paged)

    def track(number: int) -> Track:
        problem, steps = problems[number], 0
        if number in begun:
            problem, steps = problem._replace(start=begun[number].beta), int(begun[number].steps)
        kind = partial(SplitTrack, shared) if is_split else Track  # type: ignore[arg-type]
        return kind(
            problem,
            settings,
            scale=scale[problem.sample],
            diagonal=lambda: source.diagonal[problem.sample],
            dtype=fast.dtype,
            steps=steps,
            is_frugal=is_frugal,
            note=partial(settings.note, number),
        )

    def work(team: list[int]) -> list[Solution]:
        gram = shared or fast
        if source.is_dear and shared is None:
            own_rows = union([problems[number].sample for number in team])
            gram = CachedGram(fast, own_rows, settings.cache_bytes // workers)
        with np.errstate(all="ignore"):  # an unbounded problem ends with infinities
            return run_tracks(list(map(track, team)), gram, gram if fast is exact else exact)

    teams = min(teams, len(numbers))
    return [(numbers[k::teams], partial(work, numbers[k::teams])) for k in range(teams)], workers


def solve(source: Source, problems: list[DualProblem], settings: Settings) -> list[Solution]:
    """Solve host problems over the rows of `source`, each from its `start`, and verify each."""
    stop, listener = threading.Event(), settings.report

    def report(finished: int, gap: float) -> None:
        if stop.is_set():  # another thread has failed, or the user has interrupted
            raise InterruptedError("The fit was stopped.")
        listener(finished, gap)

    settings = replace(settings, report=report)
    numbered = dict(enumerate(problems))
    jobs = _whole_jobs(source, numbered, settings) + _primal_jobs(source, numbered, settings)
    solutions = _run(jobs, source.workers if settings.is_alone() else 1, stop)
    rest = {
        number: problem
        for number, problem in numbered.items()
        if number not in solutions or solutions[number].status == Status.RUNNING
    }
    if rest:
        solutions |= _run(*_track_jobs(source, rest, solutions, settings), stop)
    return [solutions[number] for number in range(len(problems))]
