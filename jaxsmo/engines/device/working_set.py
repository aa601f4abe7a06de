"""The choices in one problem's round: which variables stay active, and which are worked on."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsmo._util.arrays import AnyArray
from jaxsmo.qp import optimality
from jaxsmo.qp.optimality import Extremes, Masks
from jaxsmo.qp.problem import DualProblem

# The free variables must move to make room for any other, so all are in the working set while
# they fill at most the first share of it. Past that, the second is kept for those that just moved.
_ALL_FREE, _MOVED = 0.8, 0.5
# The worst violators can be so alike that a few steps satisfy them all. The next working set is a
# sample of all the violators if less than the first share of the last one moved, and the free
# variables would fill less than the second. With more free ones, the worst are varied enough.
_FEW_MOVED, _FEW_FREE = 0.5, 0.25
# Satisfied variables that stay active for each one that is free or violating, and at least.
_WATCHED_PER_LIVE, _WATCHED = 2.0, 512
# The distances from the offset at which shrinking may cut, as multiples of the gap.
_CUTS = tuple(2.0**power for power in range(-7, 5))


class Summary(NamedTuple):
    """How the active variables of a problem stand to the optimality conditions."""

    offsets: Array  # (g,)
    ends: Extremes  # of the errors less those offsets
    free_count: Array  # ()


class Standing(NamedTuple):
    """The same for each variable, in the dtype of the kernel values."""

    # Only differences within a group matter, and float32 resolves them best near zero.
    errors: Array  # (m,) less the offset of their group
    free: Masks  # a variable that is not active cannot move

    @property
    def violation(self) -> Array:
        """How far each variable is on the wrong side of its offset; negative if satisfied."""
        return jnp.maximum(self.errors + self.free.up, -self.errors - self.free.low).max(0)


def frozen(problem: DualProblem, beta: Array, is_active: Array) -> DualProblem:
    """Return the problem in which only the active variables can move."""
    lower, upper = (jnp.where(is_active, end, beta) for end in (problem.lower, problem.upper))
    return problem._replace(lower=lower, upper=upper)


def summarise(problem: DualProblem, beta: Array, errors: Array) -> Summary:
    is_free = optimality.is_free(problem, beta)
    ends = optimality.extremes(errors, optimality.masks(problem, beta))
    means, has_free = optimality.group_means(problem, is_free, errors)
    offsets = jnp.where(has_free, means, ends.middle)
    shifted = Extremes(ends.high - offsets, ends.low - offsets)
    return Summary(offsets, shifted, is_free.sum(dtype=jnp.int32))


def stand(
    problem: DualProblem, beta: Array, errors: Array, summary: Summary, dtype: Any
) -> Standing:
    errors -= jnp.where(problem.groups[0], summary.offsets[0], summary.offsets[-1])
    return Standing(errors.astype(dtype), optimality.masks(problem, beta, dtype))


def shrink(standing: Standing, ends: Extremes) -> Array:
    """Mark the variables that stay active: the free and violating ones, and those nearest to it."""
    violation = standing.violation
    live = (violation >= 0).sum()
    wanted = live + jnp.maximum(_WATCHED_PER_LIVE * live, _WATCHED)
    cuts = -ends.gap.astype(violation.dtype) * jnp.array(_CUTS, violation.dtype)
    is_enough = (violation >= cuts[:, None]).sum(1) >= wanted
    # Every group keeps its extremes, so that the gap stays what it is.
    extreme = jnp.minimum(ends.high, -ends.low).min().astype(violation.dtype)
    cut = jnp.minimum(jnp.where(is_enough, cuts, -jnp.inf).max(), extreme)
    return (violation >= cut) & (violation > -jnp.inf)


def _hashed(count: int, seed: Array) -> Array:
    """Return (count,) numbers between 0 and 1 that are spread evenly, and differ with the seed."""
    index = jnp.arange(count, dtype=jnp.uint32) + seed.astype(jnp.uint32) * np.uint32(7919)
    return (index * np.uint32(0x9E3779B1)).astype(jnp.float32) / 2.0**32


def choose(
    standing: Standing, summary: Summary, is_recent: Array, moved: Array, seed: Array, size: int
) -> Array:
    """Return the (size,) variables of the next working set, padded with m.

    It holds the free variables, and then violators of each group in each direction, which always
    include the worst. `moved` counts the variables that the last working set changed.
    """
    (errors, (rise, fall)), (high, low) = standing, summary.ends
    is_free = ((rise == 0) & (fall == 0)).any(0)
    is_kept = is_free & (is_recent | (summary.free_count <= _ALL_FREE * size))
    # A free variable stands only in the list of the direction in which it wants to go.
    rising = jnp.where(is_free & (errors < 0), -jnp.inf, errors + rise)
    falling = jnp.where(is_free & (errors >= 0), -jnp.inf, -errors - fall)
    violations = jnp.concatenate([rising, falling])
    worst, opposite = (
        jnp.concatenate(ends).astype(errors.dtype)[:, None] for ends in ([high, -low], [low, -high])
    )
    # In units of the gap, the violations fit float32, whose largest are the fastest to find.
    gap = jnp.maximum(summary.ends.gap.astype(errors.dtype), np.finfo(errors.dtype).tiny)
    keys = jnp.maximum(violations / gap, -1e30).astype(jnp.float32)
    is_varied = (moved < _FEW_MOVED * size) & (summary.free_count < _FEW_FREE * size)
    keys = jnp.where(is_varied & (violations > 0), _hashed(errors.size, seed), keys)
    keys = jnp.where(violations >= worst, 2 + _hashed(errors.size, seed), keys)
    keys = jnp.where(violations > -jnp.inf, jnp.where(is_kept, jnp.inf, keys), -jnp.inf)
    best, places = lax.top_k(keys, size)
    # The lists take turns, and one that runs out of violators leaves its places to the others.
    rank = jnp.arange(1, size + 1) - (best == jnp.inf).sum(1, keepdims=True)
    is_late = (rank > 0) & (best <= opposite / gap)
    turns = jnp.where(best > -jnp.inf, rank + size * is_late, 3 * size)
    order, chosen = lax.top_k(-turns.astype(jnp.float32).ravel(), size)
    return jnp.where(order > -3 * size, places.ravel()[chosen], errors.size)


def recent(part: DualProblem, beta: Array) -> AnyArray:
    """Mark the variables of a solved working set that have a place in the next, newcomers first."""
    has_moved = optimality.is_free(part, beta) & (beta != part.start)
    return has_moved & (lax.cumsum(has_moved.astype(jnp.int32), reverse=True) <= _MOVED * beta.size)
