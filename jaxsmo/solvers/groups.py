"""Plans the block driver's work: which problems share a cache, and which run side by side."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxsmo._util.arrays import Indices
from jaxsmo.engines.cpu.cache import CachedGram
from jaxsmo.engines.source import Source
from jaxsmo.gram.base import Gram, union
from jaxsmo.qp.problem import DualProblem
from jaxsmo.qp.solution import Solution
from jaxsmo.solvers.block import run_tracks
from jaxsmo.solvers.decomposition import Track
from jaxsmo.solvers.settings import Settings

# About how many columns a large problem computes: the yardstick for storing all of them at once.
_USUAL_COLUMNS = 1500
# Variables of the problems that advance together; each takes about a hundred bytes.
_TEAM_VARIABLES = 1 << 21
# Variables up to which float32 saves too little to compile it beside the whole problems' float64.
_MODEST = 4096

# Numbers of some problems, and the work that solves them or gives some up.
Job = tuple[list[int], Callable[[], Sequence[Solution | None]]]


class _Plan(NamedTuple):
    """How the problems are dealt out, and where their values come from."""

    workers: int
    teams: int
    shared: Gram | None = None  # a cache for all teams; without it, dear values get one for each
    is_frugal: bool = False  # whether a row that enters a block in vain costs a column


def _plan_on_host(gram: Gram, rows: Indices, sizes: list[int], plan: _Plan, budget: int) -> _Plan:
    """Adapt a plan to values that are worth caching on the host."""
    cache, variables = CachedGram(gram, rows, budget), sum(sizes)
    if cache.capacity == len(rows) and len(rows) ** 2 / 2 < variables * _USUAL_COLUMNS:
        cache.fill()
        return plan._replace(shared=cache)
    if variables > len(sizes) * len(rows) / 2:
        # A cache that threads filled as they pleased would make the rounding depend on timing.
        return _Plan(1, -(-variables // _TEAM_VARIABLES), cache, is_frugal=True)
    # Problems over different rows have few values in common.
    return plan._replace(teams=len(sizes), is_frugal=True)


def _plan(source: Source, gram: Gram, problems: list[DualProblem], budget: int) -> _Plan:
    sizes = [len(problem.sample) for problem in problems]
    workers = min(source.workers, len(sizes))
    plan = _Plan(workers, max(workers, -(-sum(sizes) * workers // _TEAM_VARIABLES)))
    if not source.is_expensive:
        return plan
    rows = union([problem.sample for problem in problems])
    return _plan_on_host(gram, rows, sizes, plan, budget)


def track_jobs(
    source: Source,
    problems: dict[int, DualProblem],
    begun: dict[int, Solution],
    settings: Settings,
) -> tuple[list[Job], int]:
    """Return the block driver's jobs, and how many of them may run at once."""
    fast, exact, scale = source.fast, source.exact, source.rounding_scale
    numbers, sizes = list(problems), [len(problem.sample) for problem in problems.values()]
    if begun and exact.is_narrow and max(sizes) <= _MODEST:
        fast = exact
    plan = _plan(source, fast, list(problems.values()), settings.cache_bytes)

    def track(number: int) -> Track:
        problem, steps = problems[number], 0
        if number in begun:
            problem, steps = problem._replace(start=begun[number].beta), int(begun[number].steps)
        return Track(
            problem,
            settings,
            scale=scale[problem.sample],
            diagonal=lambda: source.diagonal[problem.sample],
            dtype=fast.dtype,
            steps=steps,
            is_frugal=plan.is_frugal,
            note=partial(settings.note, number),
            finish=partial(settings.finish, number),
        )

    def work(team: list[int]) -> list[Solution]:
        gram = plan.shared or fast
        if source.is_expensive and plan.shared is None:
            own_rows = union([problems[number].sample for number in team])
            gram = CachedGram(fast, own_rows, settings.cache_bytes // plan.workers)
        with np.errstate(all="ignore"):  # an unbounded problem ends with infinities
            return run_tracks(list(map(track, team)), gram, gram if fast is exact else exact)

    teams = [numbers[k :: plan.teams] for k in range(min(plan.teams, len(numbers)))]
    return [(team, partial(work, team)) for team in teams], plan.workers
