"""How large the rounding error of a freshly computed gap can be."""

from jaxsmo._util.arrays import AnyArray, namespace
from jaxsmo.qp.problem import DualProblem


def spread(scale: AnyArray, weights: AnyArray) -> AnyArray:
    """Return the size of a sum's rounding error in units of epsilon, as of independent terms."""
    return namespace(weights).sqrt(((scale * weights) ** 2).sum(-1))


def gap_rounding(problem: DualProblem, scale: AnyArray, beta: AnyArray) -> AnyArray:
    """Estimate the error of a gap computed afresh in the dtype of `beta`.

    `scale` (m,) is the magnitude of each variable's row; only rows in the solution can set the gap.
    """
    xp = namespace(beta)
    largest = xp.where(beta != 0, scale, 0).max(-1)
    targets = xp.where(beta != 0, xp.abs(problem.target), 0).max(-1)
    # Terms of one sign in a row make the running sum, and so its rounding, far larger than theirs.
    size = spread(scale, beta) + xp.abs(xp.cumsum(scale * beta, -1)).max(-1)
    return xp.finfo(beta.dtype).eps * (2 * largest * size + targets)
