"""The KKT conditions, written once for NumPy and JAX and for any leading batch axes.

`errors` is target − Kβ. At the optimum each group has an offset that is at least the error of
every variable that can rise and at most that of every variable that can fall.
"""

from typing import Any, NamedTuple

from jaxsmo.arrays import AnyArray, namespace
from jaxsmo.qp.problem import DualProblem


class Freedom(NamedTuple):
    """Which way each variable can move, as (g, m) terms to add to the errors.

    They are 0 for a member of the group that can move and infinite otherwise. Adding them is
    several times as fast in NumPy as selecting by a mask.
    """

    rise: AnyArray  # 0 or −inf
    fall: AnyArray  # 0 or +inf


def freedom(problem: DualProblem, beta: AnyArray, dtype: Any = None) -> Freedom:
    xp, dtype = namespace(beta), dtype or beta.dtype
    zero, infinity = xp.zeros((), dtype), xp.asarray(xp.inf, dtype)
    can_rise, can_fall = (beta < problem.upper)[..., None, :], (beta > problem.lower)[..., None, :]
    if problem.groups.shape[-2] > 1:
        can_rise, can_fall = can_rise & problem.groups, can_fall & problem.groups
    return Freedom(xp.where(can_rise, zero, -infinity), xp.where(can_fall, zero, infinity))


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


def extremes(errors: AnyArray, free: Freedom) -> Extremes:
    errors = errors[..., None, :]
    return Extremes((errors + free.rise).max(-1), (errors + free.fall).min(-1))


def offsets(problem: DualProblem, beta: AnyArray, errors: AnyArray, ends: Extremes) -> AnyArray:
    """Return each group's (g,) offset: the mean error of its free variables, if it has any."""
    xp = namespace(beta)
    free = is_free(problem, beta)[..., None, :] & problem.groups
    count = free.sum(-1).astype(errors.dtype)
    mean = (free * errors[..., None, :]).sum(-1) / xp.maximum(count, 1)
    return xp.where(count > 0, mean, ends.middle)


def gap_unit(problem: DualProblem, offsets: AnyArray) -> AnyArray:
    """Return what a gap is divided by to be in the units of the decision function."""
    # Term by term: in a device loop a reduction would be an operation of its own.
    terms = (problem.margin[..., k] * offsets[..., k] for k in range(offsets.shape[-1]))
    return sum(terms, problem.unit)


def objective(problem: DualProblem, beta: AnyArray, errors: AnyArray) -> AnyArray:
    """Return ½ βᵀKβ − targetᵀβ."""
    return -(beta * (problem.target + errors)).sum(-1) / 2
