"""Decides which problems of a batch share a cache of kernel values, and which run side by side.

Only expensive values are cached. Cheap ones, and all values on an accelerator, are recomputed.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxsmo._util.arrays import Indices
from jaxsmo.engines.cpu.cache import CachedGram
from jaxsmo.engines.source import Source
from jaxsmo.engines.tuning import CPU, CPU_COSTS, HOST_DRIVERS
from jaxsmo.gram.base import Gram, union
from jaxsmo.qp.problem import DualProblem

# A large problem computes about this many columns, against which storing them all is weighed.
_USUAL_COLUMNS = 1500
# A regression is taken to have at most so many support vectors, and to read each one's column
# so many times.
_REGRESSION_VECTORS, _REGRESSION_READS = 8000, 2
# The most variables of the problems that advance together. Each takes about a hundred bytes.
_OPEN_VARIABLES = 1 << 21


class SharedValues(NamedTuple):
    """How the block driver deals its problems into groups, and where each reads its values."""

    groups: list[list[int]]  # the numbers of the problems that advance together
    threads: int  # how many groups run at once
    gram_for: Callable[[list[int]], Gram]  # gives a group its values in the working dtype
    fills_on_demand: bool = False  # whether each row that enters a block costs a cached column


def _regression_values(problem: DualProblem) -> int:
    """Estimate the kernel values that a regression reads. Any other problem counts as none."""
    count, target = problem.row_count, problem.target
    if count == len(target):
        return 0
    # On real data, most rows that a constant leaves outside the tube end as support vectors.
    errors = target - np.median(target)
    outside = np.count_nonzero(problem.upper[errors > 0]) + np.count_nonzero(
        problem.lower[errors < 0]
    )
    return _REGRESSION_READS * count * min(int(outside), _REGRESSION_VECTORS)


def _regression_repays_storing(source: Source, fast: Gram, problems: list[DualProblem]) -> bool:
    values = sum(map(_regression_values, problems))
    storing = source.count**2 * (fast.cost / 2 + HOST_DRIVERS.store_cost)
    repays = values * (fast.cost - CPU.read_cost) > storing
    return repays and source.can_cache and not source.is_linear


def share_values(
    source: Source, fast: Gram, problems: dict[int, DualProblem], budget: int
) -> SharedValues:
    """Return the block driver's groups, whose caches of `fast` take at most `budget` bytes."""
    numbers = list(problems)
    variables = sum(len(problem.sample) for problem in problems.values())
    threads = min(source.workers, len(numbers))

    def dealt(threads: int) -> list[list[int]]:
        count = min(max(threads, -(-variables * threads // _OPEN_VARIABLES)), len(numbers))
        return [numbers[first::count] for first in range(count)]

    def cache_for(group: list[int], budget: int) -> CachedGram:
        return CachedGram(fast, union([problems[number].sample for number in group]), budget)

    needs_all = _regression_repays_storing(source, fast, list(problems.values()))
    if not (source.is_expensive or needs_all):
        return SharedValues(dealt(threads), threads, lambda _: fast)
    cache = cache_for(numbers, budget)
    rows = len(cache.rows)
    if cache.capacity == rows and (needs_all or rows**2 / 2 < variables * _USUAL_COLUMNS):
        cache.fill()
        return SharedValues(dealt(threads), threads, lambda _: cache)
    if not source.is_expensive:
        return SharedValues(dealt(threads), threads, lambda _: fast)
    if variables > len(numbers) * rows / 2:
        # One thread fills the cache, because with several the rounding would depend on timing.
        return SharedValues(dealt(1), 1, lambda _: cache, fills_on_demand=True)
    # Problems over mostly different rows have few values in common, so each gets its own cache.
    alone = [[number] for number in numbers]
    return SharedValues(alone, threads, lambda one: cache_for(one, budget // threads), True)


def _by_first_use(rows: Indices, problems: list[DualProblem]) -> Indices:
    """Order rows by the first problem that has them, which puts those of a class side by side.

    A pair of classes then reads two runs of each stored column, in place of scattered values.
    """
    first = np.zeros(rows[-1] + 1, np.intp)
    for number in reversed(range(len(problems))):
        first[problems[number].sample] = number
    return rows[first[rows].argsort(kind="stable")]


def stored_if_cheaper(
    source: Source, problems: list[DualProblem], values: int, budget: int
) -> Gram:
    """Return the exact matrix of small problems, stored if that beats computing their `values`."""
    gram = source.exact
    if len(problems) == 1 or not source.can_cache:
        return gram
    rows = union([problem.sample for problem in problems])
    storing = len(rows) ** 2 * (gram.cost / 2 + HOST_DRIVERS.store_cost)
    # Problems over the same rows read a stored row in order, which costs next to nothing. Narrow
    # rows are the exception, because the inner loop computes just the values that it needs.
    is_in_order = not gram.is_narrow and all(len(p.sample) >= len(rows) for p in problems)
    if values * (gram.cost - (0 if is_in_order else CPU_COSTS.gather)) - storing > CPU_COSTS.call:
        cache = CachedGram(source.keeping_float64(), _by_first_use(rows, problems), budget)
        if cache.capacity == len(rows):
            cache.fill()
            source.stored = cache if source.keeps_stored and len(rows) == source.count else None
            return cache
    return gram
