"""How promising each variable is for the next pair, in NumPy or JAX.

Scores are (m,) and never negative; zero means that the variable is no use.
"""

from functools import reduce

from jaxsmo._util.arrays import AnyArray, namespace
from jaxsmo.qp.optimality import Masks


def violations(errors: AnyArray, masks: Masks, low: AnyArray, enough: AnyArray = 0) -> AnyArray:
    """Score each variable by the gap that it forms with the lowest error `low` of its group.

    A gap of no more than `enough` scores zero.
    """
    xp = namespace(errors)
    worst = reduce(xp.maximum, (errors + masks.up[k] - low[k] for k in range(len(low))))
    return xp.where(worst > enough, worst, worst.dtype.type(0))


def gains(slope: AnyArray, row: AnyArray, diagonal: AnyArray, own: AnyArray) -> AnyArray:
    """Score each partner of a variable by twice the fall in the objective if no bound is met.

    `slope` is −inf for a variable that cannot be its partner, `row` is the variable's kernel row
    and `own` its diagonal value.
    """
    xp = namespace(slope)
    limits = xp.finfo(row.dtype)
    # A flat direction ranks as the flattest that rounding can show, whatever the kernel's scale.
    flattest = limits.eps * xp.abs(own) + limits.tiny**0.5
    curvature = xp.maximum(own + diagonal - 2 * row, flattest)
    gain = slope.astype(row.dtype) ** 2 / curvature
    # An underflow must not rank as no use.
    return xp.where(slope > 0, gain + limits.tiny, gain.dtype.type(0))
