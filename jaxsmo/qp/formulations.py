"""The five support vector models, each as a `DualProblem`.

Every function takes (n,) float arrays, NumPy or JAX, and returns the same kind. A zero in `C` or
`weight` leaves that sample out. `nu_svc` also takes the (p, n) arrays of several problems.
"""

from jaxsmo._util.arrays import AnyArray, namespace
from jaxsmo.qp.problem import DualProblem, fill


def _problem(target: AnyArray, bound: AnyArray, sample: AnyArray) -> DualProblem:
    """Build a one-group problem whose variables run from zero to their signed `bound`."""
    xp = namespace(target)
    return DualProblem(
        target=target,
        lower=xp.where(bound < 0, bound, 0),
        upper=xp.where(bound > 0, bound, 0),
        start=xp.zeros(target.shape, target.dtype),
        groups=xp.ones((1, *target.shape), bool),
        sample=sample,
        unit=xp.ones((), target.dtype),
        margin_weights=xp.zeros(1, target.dtype),
    )


def _in_two_groups(problem: DualProblem, is_first: AnyArray, total: AnyArray) -> DualProblem:
    """Fix the sum of the positive variables at `total`, and of the others at minus that."""
    xp = namespace(is_first)
    return problem._replace(
        start=fill(problem.upper, total) - fill(-problem.lower, total),
        groups=xp.stack([is_first, ~is_first]),
        margin_weights=xp.zeros(2, problem.target.dtype),
    )


def c_svc(y: AnyArray, C: AnyArray) -> DualProblem:
    """Classification with labels ±1 and a penalty per sample."""
    return _problem(y, y * C, namespace(y).arange(y.size))


def nu_svc(y: AnyArray, weight: AnyArray, nu: AnyArray) -> DualProblem:
    """Classification with labels ±1; `nu` must not exceed `largest_nu`."""
    xp = namespace(y)
    box = _problem(xp.zeros_like(y), y * weight, xp.arange(y.shape[-1]))
    problem = _in_two_groups(box, y > 0, (nu * weight.sum(-1) / 2)[..., None])
    return problem._replace(unit=0 * box.unit, margin_weights=xp.asarray([-0.5, 0.5], y.dtype))


def largest_nu(y: AnyArray, weight: AnyArray) -> AnyArray:
    """Return the largest `nu` for which `nu_svc` is feasible."""
    positive, negative = (weight * (y > 0)).sum(-1), (weight * (y < 0)).sum(-1)
    return 2 * namespace(y).minimum(positive, negative) / (positive + negative)


def epsilon_svr(y: AnyArray, C: AnyArray, epsilon: AnyArray) -> DualProblem:
    """Regression with a tube of half-width `epsilon`. Variables i and n + i share sample i."""
    xp = namespace(y)
    return _problem(
        xp.concatenate([y - epsilon, y + epsilon]),
        xp.concatenate([C, -C]),
        xp.tile(xp.arange(y.size), 2),
    )


def nu_svr(y: AnyArray, C: AnyArray, nu: AnyArray) -> DualProblem:
    """Regression in which `nu` sets the width of the tube."""
    is_first = namespace(y).arange(2 * y.size) < y.size
    return _in_two_groups(epsilon_svr(y, C, 0), is_first, nu * C.sum() / 2)


def one_class(weight: AnyArray, nu: AnyArray) -> DualProblem:
    """Novelty detection. Scores shrink with a total below one, so the tolerance does too."""
    xp = namespace(weight)
    total = nu * weight.sum()
    box = _problem(xp.zeros_like(weight), weight, xp.arange(weight.size))
    return box._replace(start=fill(weight, total), unit=xp.minimum(box.unit, total))
