"""An exact solve on the free variables, for where pair steps crawl."""

import numpy as np

from jaxsmo.arrays import Floats
from jaxsmo.qp import optimality
from jaxsmo.qp.problem import DualProblem

_EPSILON = np.finfo(float).eps
# Multiply-adds spent on bounds met along the way, so that a call stays well under a second.
_WORK = 4e8


def _inverse_factor(K: Floats) -> Floats:
    """Return B with B Bᵀ = (K + ridge)⁻¹, for nearly the smallest ridge that allows it."""
    largest = max(np.abs(K).max(), np.finfo(float).tiny ** 0.5)
    ridge = 4 * _EPSILON * largest * np.sqrt(len(K))
    while True:  # ends by the time the ridge makes the matrix diagonally dominant
        try:
            return np.linalg.inv(np.linalg.cholesky(K + ridge * np.eye(len(K)))).T.copy()
        except np.linalg.LinAlgError:
            ridge *= 30


def _constrain(factor: Floats, normal: Floats) -> None:
    """Remove from the factor's range the direction whose image is `normal`."""
    length = normal @ normal
    if length > 0:
        factor -= np.outer(factor @ normal, normal / length)


def polish(K: Floats, problem: DualProblem, beta: Floats, errors: Floats) -> tuple[Floats, Floats]:
    """Follow Newton directions on the free variables, fixing each that meets a bound.

    With a large C or a singular K, the optimum lies far along directions that involve many
    variables at once, and pair steps advance along them by a constant amount each. Every step here
    is an exact line search on the true K, so an inaccurate direction can never raise the objective.
    Returns the new β and errors.
    """
    free = np.flatnonzero(optimality.is_free(problem, beta))
    if len(free) < 3:
        return beta, errors
    part, inner = problem.take(free), K[np.ix_(free, free)]
    point, slopes = beta[free], errors[free]
    factor = _inverse_factor(inner)
    for members in part.groups:
        _constrain(factor, members @ factor)
    moving = part.groups.astype(float)

    def balanced(vector: Floats) -> Floats:
        means = moving @ vector / np.maximum(moving.sum(1), 1)
        return np.asarray(vector * moving.sum(0) - means @ moving)

    interior_steps = 0
    for _ in range(min(len(free) + 2, max(int(_WORK / len(free) ** 2), 4))):
        slopes = balanced(slopes)
        direction = balanced(balanced(factor @ (slopes @ factor)))
        slope, response = slopes @ direction, inner @ direction
        if not slope > 0:
            break
        bound = np.where(direction > 0, part.upper, part.lower)
        room = np.divide(bound - point, direction, np.full(len(free), np.inf), where=direction != 0)
        first, curvature = room.argmin(), direction @ response
        is_interior = curvature > 0 and slope < curvature * room[first]
        length = slope / curvature if is_interior else room[first]
        if not np.isfinite(length):
            break
        point = np.clip(point + length * direction, part.lower, part.upper)
        slopes = slopes - length * response
        if is_interior:
            # A second step removes most of what the ridge and rounding left of the first.
            interior_steps += 1
            if interior_steps == 2:
                break
        else:
            point[first], moving[:, first] = bound[first], 0
            _constrain(factor, factor[first].copy())
    polished = beta.copy()
    polished[free] = point
    return polished, errors - (point - beta[free]) @ K[free]
