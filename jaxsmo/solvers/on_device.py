"""Solves a batch on the device engine, with the limits and listeners of the `Settings`."""

import time
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from jaxsmo._util.arrays import capacity
from jaxsmo.engines.device.stretches import Run
from jaxsmo.engines.device.supply import supply
from jaxsmo.engines.device.target import target_for
from jaxsmo.engines.source import Source
from jaxsmo.qp.problem import DualProblem, in_float64
from jaxsmo.qp.solution import Solution, Status
from jaxsmo.solvers.ill_conditioned.progress import PROBLEM_STEPS
from jaxsmo.solvers.settings import Course, Settings, ignore_progress

# Padded variables in one run. Each takes about 200 bytes of the device's memory.
_RUN_VARIABLES = 1 << 22
# A stretch lasts about this long, so that Ctrl-C and `max_time` act promptly. No result depends
# on where stretches end.
_STRETCH_SECONDS = 0.25
# Rounds in a stretch. They rise by steps and stay few, since later ones may each cost more.
_FIRST_ROUNDS, _GROWTH, _MOST_ROUNDS = 8, 8, 1024
# A small problem may take the steps of one of this size before it counts as slow.
_SMALLEST = 256


def _runs(problems: dict[int, DualProblem], lengths: dict[int, int]) -> Iterator[list[int]]:
    """Group the problems by their formulation, longest first, in runs that fit the memory."""
    kinds = defaultdict(list)
    for number in sorted(problems, key=lambda number: -lengths[number]):
        problem = problems[number]
        kinds[len(problem.groups), len(problem.sample) // lengths[number]].append(number)
    for (_, copies), numbers in kinds.items():
        while numbers:
            count = max(_RUN_VARIABLES // (copies * capacity(lengths[numbers[0]])), 1)
            yield numbers[:count]
            numbers = numbers[count:]


def _drive(run: Run, sizes: dict[int, int], settings: Settings) -> None:
    """Start stretches until the run's problems, of so many variables each, have all ended."""
    rounds, reported = _FIRST_ROUNDS, 0
    while True:
        if settings.limit_reached(0):
            run.stop()
        began = time.monotonic()
        status, gap, steps, is_cut_off = run.advance(rounds)
        # A stretch that ended early says nothing about how long more rounds would take.
        growth = _GROWTH if is_cut_off.any() else 1
        pace = _STRETCH_SECONDS / max(time.monotonic() - began, 1e-6)
        rounds = int(np.clip(rounds * min(pace, growth), 1, _MOST_ROUNDS))
        if settings.note is not ignore_progress:
            for number, beta in zip(sizes, run.points(), strict=True):
                settings.note(number, beta)
        if settings.follow is not ignore_progress:
            for place, (number, size) in enumerate(sizes.items()):
                course = Course(1.0, float(steps[place]) / size, float(gap[place]))
                settings.follow(number, None if status[place] == Status.CONVERGED else course)
        converged = int(np.count_nonzero(status == Status.CONVERGED))
        settings.report(converged - reported, float(gap.max()))
        if not (status == Status.RUNNING).any():
            return
        reported = converged


def _outcome(problem: DualProblem, end: Solution, settings: Settings) -> Solution | None:
    """Return a final solution, or a `RUNNING` one for the block driver and its remedies."""
    if end.status == Status.NONFINITE:
        return None
    if end.beta.dtype != np.float64:  # the device could not verify it
        return end._replace(beta=in_float64(problem, end.beta), status=Status.RUNNING)
    if end.status == Status.CONVERGED:
        return end
    return end._replace(status=settings.limit_reached(int(end.steps)))


def solve(
    source: Source, problems: dict[int, DualProblem], settings: Settings
) -> dict[int, Solution]:
    """Return the problems' solutions. One that overflowed is left out."""
    backend, lengths = source.backend, {number: p.row_count for number, p in problems.items()}
    target = target_for(backend.platform, backend.device.device_kind)
    values = supply(
        source, target.tuning, list(lengths.values()), settings.cache_bytes, settings.tol
    )
    solutions = {}
    for numbers in _runs(problems, lengths):
        own = [problems[number] for number in numbers]
        slow = (PROBLEM_STEPS * max(len(problem.sample), _SMALLEST) for problem in own)
        run = Run(
            backend,
            target,
            values,
            own,
            scale=source.rounding_scale,
            tol=settings.tol,
            max_steps=[int(min(steps + 1, settings.max_steps, 2**30)) for steps in slow],
            may_shrink=settings.shrinking,
        )
        _drive(run, {number: len(problems[number].sample) for number in numbers}, settings)
        for number, problem, end in zip(numbers, own, run.solutions(), strict=True):
            if (outcome := _outcome(problem, end, settings)) is not None:
                solutions[number] = outcome
    return solutions
