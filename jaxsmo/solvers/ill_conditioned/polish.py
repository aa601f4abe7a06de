"""An exact solve on the free variables, for where pair steps converge slowly."""

import numpy as np

from jaxsmo._util.arrays import Floats
from jaxsmo.qp import optimality
from jaxsmo.qp.problem import DualProblem

_EPSILON = np.finfo(float).eps
# Multiply-adds spent on bounds met along the way, so that a call stays well under a second.
_WORK = 2e8


def _inverse_factor(K: Floats) -> Floats:
    """Return B with B Bᵀ = (K + ridge)⁻¹, for nearly the smallest ridge that allows it."""
    largest = max(np.abs(K).max(), np.finfo(float).tiny ** 0.5)
    ridge = 4 * _EPSILON * largest * np.sqrt(len(K))
    while True:  # ends by the time the ridge makes the matrix diagonally dominant
        try:
            return np.linalg.inv(np.linalg.cholesky(K + ridge * np.eye(len(K)))).T.copy()
        except np.linalg.LinAlgError:
            ridge *= 30


def _times(matrix: Floats, vector: Floats) -> Floats:
    # Not BLAS: waking its threads for each of hundreds of small products costs more than they do.
    return np.asarray(np.einsum("ij,j->i", matrix, vector))


class _Directions:
    """Newton directions B Bᵀ slopes, under a growing set of linear constraints."""

    def __init__(self, K: Floats, most_constraints: int) -> None:
        self.factor = _inverse_factor(K)
        self._normals, self._count = np.empty((most_constraints, len(K))), 0

    def _project(self, vector: Floats) -> Floats:
        normals = self._normals[: self._count]
        for _ in range(2):  # once leaves too much rounding when little of the vector remains
            vector = vector - _times(normals.T, _times(normals, vector))
        return vector

    def constrain(self, normal: Floats) -> None:
        """Forbid directions B v whose v has a part along `normal`."""
        normal = self._project(normal)
        if normal.any():
            self._normals[self._count] = normal / np.linalg.norm(normal)
            self._count += 1

    def __call__(self, slopes: Floats) -> Floats:
        return _times(self.factor, self._project(_times(self.factor.T, slopes)))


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
    turns = min(len(free) + 2, max(int(_WORK / len(free) ** 2), 4))
    newton = _Directions(inner, turns + len(part.groups))
    for members in part.groups:
        newton.constrain(newton.factor[members].sum(0))
    moving = part.groups.astype(float)

    def balanced(vector: Floats) -> Floats:
        means = moving @ vector / np.maximum(moving.sum(1), 1)
        return np.asarray(vector * moving.sum(0) - means @ moving)

    interior_steps = 0
    for _ in range(turns):
        slopes = balanced(slopes)
        direction = balanced(balanced(newton(slopes)))
        slope, response = slopes @ direction, _times(inner, direction)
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
            newton.constrain(newton.factor[first])
    polished = beta.copy()
    polished[free] = point
    return polished, errors - (point - beta[free]) @ K[free]
