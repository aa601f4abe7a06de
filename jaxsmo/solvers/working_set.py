"""How the block driver chooses its working sets, and the order in which it first meets the rows."""

import numpy as np

from jaxsmo._util.arrays import Floats, Indices, fitting
from jaxsmo.engines.tuning import HOST_DRIVERS
from jaxsmo.qp import optimality
from jaxsmo.qp.optimality import Extremes
from jaxsmo.solvers.shrinking import ActiveSet

BLOCK_SIZES = HOST_DRIVERS.block_sizes
# A block has this many places for each free variable: they must move to make room for any other.
_PLACES_PER_FREE = 1.25
MOST_FREE = BLOCK_SIZES[-1] / _PLACES_PER_FREE
# A block has room for half of the violators that are at a bound, within these limits.
_FEWEST_VIOLATORS, _MOST_VIOLATORS = 256, 640
# It has room for so many if each costs a whole column of a cache, because some of them never move.
_CACHED_VIOLATORS = 128
# The worst violators can be so alike that a few steps satisfy them all. If the last block took
# fewer steps than this share of a block's size, only this share is chosen from the worst.
_WORST_SHARE = 1 / 4
# One block of all the active variables saves rounds, so it may be this many times the usual size.
_WORTH_ALL = 2


def row_hash(samples: Indices) -> Indices:
    """Return a pseudo-random number for each row, which is the same in every problem over it."""
    mixed = samples.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
    return np.asarray(mixed >> np.uint64(33), np.int32)


def _worst(violations: Floats, count: int, above: float) -> Indices:
    """Return the places of up to `count` highest violations that exceed `above`."""
    places = np.flatnonzero(violations > above)
    if len(places) <= count:
        return places
    return places[
        np.argpartition(violations[places], len(places) - count - 1)[len(places) - count :]
    ]


def _varied(violations: Floats, count: int, above: float) -> Indices:
    """Like `_worst`, but most are spread evenly over all the violations that exceed `above`."""
    places = np.flatnonzero(violations > above)
    if len(places) <= count:
        return places
    worst = _worst(violations, int(count * _WORST_SHARE), above)
    rest = count - len(worst)
    return np.union1d(worst, places[np.arange(rest) * len(places) // rest])


def choose(
    active: ActiveSet, ends: Extremes, moved: Indices, *, last_steps: float, keeps_small: bool
) -> Indices:
    """Return the sorted active places of the next working set.

    It holds the free variables, and the worst violators of each group in each direction. `moved`
    lists the variables that the last working set changed, in `last_steps`. With `keeps_small` it
    takes few violators, for when each new row costs a whole column of a cache.
    """
    count = len(active.members)
    free = np.flatnonzero(optimality.is_free(active.problem, active.beta))
    offsets = ends.middle[:, None]
    rising, falling = active.errors + active.masks.up, -active.errors - active.masks.low
    violators = np.count_nonzero(rising > offsets) + np.count_nonzero(falling > -offsets)
    wanted = min(max(int(violators - len(free)) // 2, _FEWEST_VIOLATORS), _MOST_VIOLATORS)
    size = fitting(int(_PLACES_PER_FREE * len(free)) + wanted, BLOCK_SIZES)
    if keeps_small:
        size = min(size, max(int(_PLACES_PER_FREE * len(free)), len(free) + _CACHED_VIOLATORS))
    if count <= min(size if keeps_small else _WORTH_ALL * size, BLOCK_SIZES[-1]):
        return np.arange(count)
    if len(free) > size / _PLACES_PER_FREE:
        # They do not all fit, so those that moved last get up to half of the block.
        free = free[np.isin(active.members[free], moved, kind="table")]
        free = free[:: -(-2 * len(free) // size) or 1]
    chosen, room = np.zeros(count, bool), size - len(free)
    chosen[free] = True
    sides = [*zip(rising, ends.low, strict=True), *zip(falling, -ends.high, strict=True)]
    for violations, _ in sides:
        violations[free] = -np.inf
    # The side with the fewest violators goes first, and leaves its spare places to the others.
    sides.sort(key=lambda side: np.count_nonzero(side[0] > side[1]))
    pick = _varied if last_steps < _WORST_SHARE * size and not keeps_small else _worst
    for number, (violations, opposite) in enumerate(sides):
        picked = pick(violations, room // (len(sides) - number), opposite)
        chosen[picked] = True
        room -= len(picked)
    return np.flatnonzero(chosen)
