"""Plans the block driver's work: which problems share a cache, and which run side by side."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from jaxsmo.arrays import is_sparse
from jaxsmo.gram.base import WORTH_CACHING, Gram, union
from jaxsmo.gram.cache import CachedGram
from jaxsmo.gram.paged import PagedGram
from jaxsmo.gram.sources import Source
from jaxsmo.gram.tiled import TiledGram
from jaxsmo.qp.problem import DualProblem
from jaxsmo.qp.solution import Solution
from jaxsmo.solvers.block import run_tracks
from jaxsmo.solvers.resident import SplitTrack
from jaxsmo.solvers.settings import Settings
from jaxsmo.solvers.track import Track
from jaxsmo.solvers.whole import WHOLE_SIZES

# Nanoseconds per value above which finding repeated rows in each request pays.
_WORTH_MERGING = 0.5
# About how many columns a large problem computes: the yardstick for storing all of them at once.
_USUAL_COLUMNS = 1500
# Variables of the problems that advance together; each takes about a hundred bytes.
_TEAM_VARIABLES = 1 << 21
# Variables up to which float32 saves too little to compile it beside the whole problems' float64.
_MODEST = 4096

# Numbers of some problems, and the work that solves them or gives some up.
Job = tuple[list[int], Callable[[], Sequence[Solution | None]]]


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
    is_tiled = isinstance(fast, TiledGram) and not is_sparse(source.X)
    # Too few problems to give each device one are split by rows, errors and all.
    is_split = (
        is_tiled and min(sizes) > WHOLE_SIZES[-1] and len(numbers) < len(fast.backend.devices)
    )
    is_plain = not (source.is_linear or is_split)
    if is_plain and fast.cost > _WORTH_MERGING and source.originals is not None:
        problems = {number: problems[number].over(source.originals) for number in numbers}
    variables = sum(sizes)
    rows = union([problem.sample for problem in problems.values()])
    workers = min(source.workers, len(numbers))
    teams = max(workers, -(-variables * workers // _TEAM_VARIABLES))
    shared: Gram | None = None
    kind: Callable[..., Track] = Track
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
            kind = partial(SplitTrack, shared) if is_split else Track

    def track(number: int) -> Track:
        problem, steps = problems[number], 0
        if number in begun:
            problem, steps = problem._replace(start=begun[number].beta), int(begun[number].steps)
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
