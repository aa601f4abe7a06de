"""The host's choices for the block driver: the next block, and what stays active."""

import numpy as np

from jaxsmo._util.arrays import AnyArray, Floats, Indices, Mask, fitting
from jaxsmo.qp import optimality
from jaxsmo.qp.optimality import Extremes
from jaxsmo.solvers.shrinking import ActiveSet

# Each size is a compiled program. A step costs in proportion to the size, a block to its square.
BLOCK_SIZES = (256, 512, 1024, 2048)
# A block has this many places for each free variable: they must move to make room for any other.
_PLACES_PER_FREE = 1.25
MOST_FREE = BLOCK_SIZES[-1] / _PLACES_PER_FREE
# A block has room for half of the violators, within these limits.
_FEWEST_NEWCOMERS, _MOST_NEWCOMERS = 256, 640
# The worst violators can be so alike that a few steps satisfy them all. After a block of fewer
# steps than one in this many places, only one in this many newcomers is of the worst.
_VARIETY = 4
# One block of all the active variables saves rounds, and may be this much larger for it.
_WORTH_ALL = 2
# Satisfied variables kept active for each one that is free or violating, and at least.
_WATCHED_PER_LIVE, _WATCHED = 2.0, 512
# Compaction costs a pass over the active set, so it waits until this share can go.
_WORTH_PARKING = 0.25


def _best(scores: Floats, count: int, above: float) -> Indices:
    """Return the places of up to `count` highest scores that exceed `above`."""
    places = np.flatnonzero(scores > above)
    if len(places) <= count:
        return places
    return places[np.argpartition(scores[places], len(places) - count - 1)[len(places) - count :]]


def _varied(scores: Floats, count: int, above: float) -> Indices:
    """Like `_best`, but most are spread evenly over all the scores that exceed `above`."""
    places = np.flatnonzero(scores > above)
    if len(places) <= count:
        return places
    worst = _best(scores, count // _VARIETY, above)
    rest = count - len(worst)
    return np.union1d(worst, places[np.arange(rest) * len(places) // rest])


def pressure(active: ActiveSet, ends: Extremes) -> Floats:
    """Return how far each active variable is on the wrong side of its group's offset.

    It is negative for one that rests at a bound, and never for a free one.
    """
    is_free = optimality.is_free(active.problem, active.beta)
    means, has_free = optimality.group_means(active.problem, is_free, active.errors)
    offsets: AnyArray = np.where(has_free, means, ends.middle)
    errors = active.errors - offsets[:, None]
    scores: Floats = np.maximum(errors + active.masks.up, -errors - active.masks.low).max(0)
    return scores


def shrink(active: ActiveSet, ends: Extremes) -> None:
    """Park all but the free and violating variables and those nearest to it, if many would go."""
    count = len(active.members)
    if count <= 2 * _WATCHED:
        return
    scores = pressure(active, ends)
    live = int(np.count_nonzero(scores >= 0))
    kept = live + max(int(_WATCHED_PER_LIVE * live), _WATCHED)
    if kept > (1 - _WORTH_PARKING) * count:
        return
    keep = optimality.is_free(active.problem, active.beta)
    keep[np.argpartition(scores, count - kept)[count - kept :]] = True
    # Every group keeps its extremes, so that the gap stays what it is.
    keep[(active.errors + active.masks.up).argmax(1)] = True
    keep[(active.errors + active.masks.low).argmin(1)] = True
    active.park(keep)


def choose_block(
    active: ActiveSet, ends: Extremes, recent: Mask, *, last_steps: float, is_frugal: bool
) -> Indices:
    """Return the sorted active places of the next block.

    It holds the free variables, those that moved `recent`ly first, and the worst violators of each
    group in each direction. A frugal one takes few of those, and leaves its spare places empty.
    """
    count = len(active.members)
    free = np.flatnonzero(optimality.is_free(active.problem, active.beta))
    offsets = ends.middle[:, None]
    rising, falling = active.errors + active.masks.up, -active.errors - active.masks.low
    violators = np.count_nonzero(rising > offsets) + np.count_nonzero(falling > -offsets)
    newcomers = min(max(int(violators - len(free)) // 2, _FEWEST_NEWCOMERS), _MOST_NEWCOMERS)
    size = fitting(int(_PLACES_PER_FREE * len(free)) + newcomers, BLOCK_SIZES)
    if is_frugal:
        size = min(size, max(int(_PLACES_PER_FREE * len(free)), len(free) + _FEWEST_NEWCOMERS))
    if count <= min(size if is_frugal else _WORTH_ALL * size, BLOCK_SIZES[-1]):
        return np.arange(count)
    chosen = np.zeros(count, bool)
    if len(free) > size / _PLACES_PER_FREE:
        free = free[recent[active.members[free]]]
        free = free[:: -(-2 * len(free) // size) or 1]
    chosen[free] = True
    sides = [*zip(rising, ends.low, strict=True), *zip(falling, -ends.high, strict=True)]
    room = size - len(free)
    for scores, _ in sides:
        scores[free] = -np.inf
    # The scarcest side goes first, and leaves the places that it cannot fill to the others.
    sides.sort(key=lambda side: np.count_nonzero(side[0] > side[1]))
    pick = _varied if _VARIETY * last_steps < size and not is_frugal else _best
    for number, (scores, opposite) in enumerate(sides):
        best = pick(scores, room // (len(sides) - number), opposite)
        chosen[best] = True
        room -= len(best)
    return np.flatnonzero(chosen)
