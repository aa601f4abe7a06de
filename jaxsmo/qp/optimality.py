"""The KKT conditions, written once for NumPy and JAX and for any leading batch axes.

`errors` is target − Kβ. At the optimum each group has an offset that is at least the error of
every variable that can rise and at most that of every variable that can fall.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxsmo._util.arrays import AnyArray, namespace
from jaxsmo.qp.problem import DualProblem

# Rounding moves a group's sum by up to this many epsilons of its terms. Float64 can afford the
# larger share, which also covers sums of a million weights that were added up in order.
_SUM_ULPS, _SUM_SHARE = 16, 1e-11


class Masks(NamedTuple):
    """The index sets I_up and I_low of each group, as (g, m) terms to add to the errors.

    They are 0 for a member of the group that can move and infinite otherwise. Adding them is
    several times as fast in NumPy as selecting by a mask.
    """

    up: AnyArray  # 0 where a variable can rise, else −inf
    low: AnyArray  # 0 where a variable can fall, else +inf


def masks(problem: DualProblem, beta: AnyArray, dtype: Any = None) -> Masks:
    xp, dtype = namespace(beta), dtype or beta.dtype
    zero, infinity = xp.zeros((), dtype), xp.asarray(xp.inf, dtype)
    can_rise, can_fall = (beta < problem.upper)[..., None, :], (beta > problem.lower)[..., None, :]
    if problem.groups.shape[-2] > 1:
        can_rise, can_fall = can_rise & problem.groups, can_fall & problem.groups
    if xp is np:  # Its `where` branches on each element, which is slower than this.
        low, high = (np.asarray(end).view(f"i{infinity.itemsize}") for end in (-infinity, infinity))
        return Masks((~can_rise * low).view(dtype), (~can_fall * high).view(dtype))
    return Masks(xp.where(can_rise, zero, -infinity), xp.where(can_fall, zero, infinity))


def is_free(problem: DualProblem, beta: AnyArray) -> AnyArray:
    """Mark the variables strictly inside their box."""
    return (beta > problem.lower) & (beta < problem.upper)


class Extremes(NamedTuple):
    high: AnyArray  # (g,) largest error among variables that can rise
    low: AnyArray  # (g,) smallest error among variables that can fall

    @property
    def gap(self) -> AnyArray:
        """The worst violation of any pair; negative or −inf when there is none."""
        return (self.high - self.low).max(-1)

    @property
    def middle(self) -> AnyArray:
        """The (g,) offsets midway between the extremes, or at the only finite one."""
        xp = namespace(self.high)
        high = xp.where(xp.isfinite(self.high), self.high, self.low)
        low = xp.where(xp.isfinite(self.low), self.low, high)
        return xp.where(xp.isfinite(high), high, 0) / 2 + xp.where(xp.isfinite(low), low, 0) / 2


def extremes(errors: AnyArray, movable: Masks) -> Extremes:
    errors = errors[..., None, :]
    return Extremes((errors + movable.up).max(-1), (errors + movable.low).min(-1))


def _is_near_bound(problem: DualProblem, beta: AnyArray) -> AnyArray:
    """Mark the variables no further from a bound than the rounding of a group's sum explains.

    When bounds alone meet that sum, as with balanced class weights, one variable is left to absorb
    its rounding. Which one it is depends on the route that the solver took.
    """
    xp = namespace(beta)
    share = max(_SUM_ULPS * float(np.finfo(beta.dtype).eps), _SUM_SHARE)
    # Steps as large as a box may have left more in a sum of zero than its present terms explain.
    widest = (problem.upper - problem.lower).max(-1, keepdims=True)
    drift = xp.minimum(xp.abs(beta.sum(-1, keepdims=True)), share * widest)
    tolerance = share * xp.abs(beta).sum(-1, keepdims=True) + drift
    return xp.minimum(beta - problem.lower, problem.upper - beta) <= tolerance


def has_free(problem: DualProblem, beta: AnyArray) -> AnyArray:
    """Mark the (g,) groups whose offset is set by a variable that is free beyond rounding."""
    return (~_is_near_bound(problem, beta)[..., None, :] & problem.groups).any(-1)


def group_means(
    problem: DualProblem, chosen: AnyArray, errors: AnyArray
) -> tuple[AnyArray, AnyArray]:
    """Return the (g,) mean error of each group's `chosen` variables, and whether it has any."""
    members = chosen[..., None, :] & problem.groups
    count = members.sum(-1).astype(errors.dtype)
    return (members * errors[..., None, :]).sum(-1) / namespace(errors).maximum(count, 1), count > 0


def offsets(problem: DualProblem, beta: AnyArray, errors: AnyArray) -> AnyArray:
    """Return each group's (g,) offset: the mean error of its free variables.

    Without any that is free beyond rounding, an interval is optimal and the offset is its midpoint.
    """
    xp, is_near = namespace(beta), _is_near_bound(problem, beta)
    means, is_set = group_means(problem, ~is_near, errors)
    if xp is np and is_set.all():  # the rest would be a noticeable share of a tiny fit
        return means
    is_lower = beta - problem.lower < problem.upper - beta
    at_bounds = xp.where(is_near, xp.where(is_lower, problem.lower, problem.upper), beta)
    return xp.where(is_set, means, extremes(errors, masks(problem, at_bounds)).middle)


def gap_unit(problem: DualProblem, offsets: AnyArray) -> AnyArray:
    """Return what a gap is divided by to be in the units of the decision function."""
    # Term by term: in a device loop a reduction would be an operation of its own.
    terms = (problem.margin_weights[..., k] * offsets[..., k] for k in range(offsets.shape[-1]))
    return sum(terms, problem.unit)


def objective(problem: DualProblem, beta: AnyArray, errors: AnyArray) -> AnyArray:
    """Return ½ βᵀKβ − targetᵀβ."""
    return -(beta * (problem.target + errors)).sum(-1) / 2
