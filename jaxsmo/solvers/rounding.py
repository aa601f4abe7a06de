"""How far rounding may have moved a problem's errors, and which variables that puts in doubt."""

import numpy as np

from jaxsmo.arrays import AnyArray, Floats, Indices, Mask, namespace
from jaxsmo.qp import optimality
from jaxsmo.qp.problem import DualProblem

# Bounds are this many times the typical error; measurement widens them where that is too few.
_SAFETY = 8.0
# Variables at each extreme that are always recomputed: they set the gap, and test the bound.
_PROBES = 16


def spread(scale: AnyArray, weights: AnyArray) -> AnyArray:
    """Return the size of a sum's rounding error in units of epsilon, as of independent terms."""
    return namespace(weights).sqrt(((scale * weights) ** 2).sum(-1))


def add_exactly(total: AnyArray, excess: AnyArray, term: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Add a term to Kahan's sum, whose `total` is too large by its `excess`."""
    following = total + (term - excess)
    return following, following - total - (term - excess)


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


class Drift:
    """Tracks the rounding that updates in the working dtype have put into a problem's errors."""

    def __init__(self, scale: Floats, dtype: type[np.floating]) -> None:
        self.scale, self._epsilon = scale, float(np.finfo(dtype).eps)
        self.is_float64 = dtype is np.float64
        self._usual_scale = float(scale.mean())
        self._safety = _SAFETY
        # In units of epsilon: what each error held at the last check, and what all got since.
        self._held, self._travelled = np.zeros_like(scale), 0.0
        self._checked_beta = np.zeros_like(scale)

    def add(self, variables: Indices, change: Floats) -> None:
        """Account for one update of the errors."""
        self._travelled = float(np.hypot(self._travelled, spread(self.scale[variables], change)))

    def catch_up(self, variables: Indices, change: Floats) -> None:
        """Account for one update of parked errors, in place of those that they missed."""
        self._travelled = max(self._travelled, float(spread(self.scale[variables], change)))

    @property
    def typical(self) -> float:
        """The usual error of a variable that the last check recomputed."""
        return self._epsilon * self._travelled * self._usual_scale

    @property
    def usual_doubt(self) -> float:
        """About how uncertain the check will take a pair's gap to be."""
        return 3 * self._safety * self.typical

    def begin_check(self, beta: Floats) -> None:
        # A kernel value is rounded the same way each time, so the net change counts as well.
        recent = np.hypot(self._travelled, spread(self.scale, beta - self._checked_beta))
        self._held, self._travelled, self._checked_beta = self._held + recent, 0.0, beta.copy()

    def bounds(self) -> Floats:
        """Return the (m,) bound on each error's rounding, during a check."""
        return self._safety * self._epsilon * self._held * self.scale

    def recomputed(self, variables: Indices, correction: Floats) -> None:
        """Clear some variables, keeping the others' bounds well above the errors found."""
        bounds = self.bounds()[variables]
        worst = np.max(np.abs(correction) / np.where(bounds > 0, bounds, np.inf))
        self._safety *= max(1.0, 4 * float(worst))
        self._held[variables] = 0


def in_doubt(
    errors: Floats, free: optimality.Freedom, bounds: Floats, tol: float, *, probe: bool
) -> Mask:
    """Mark the variables that could be in a pair violating `tol`, were their errors exact."""
    rising, falling = errors + bounds + free.rise, errors - bounds + free.fall
    with np.errstate(invalid="ignore"):
        excess = np.concatenate(
            [rising - falling.min(1)[:, None], rising.max(1)[:, None] - falling]
        )
    doubt = np.asarray((excess > tol).any(0))
    if probe:
        count = min(_PROBES, len(errors))
        doubt[np.argpartition(excess, -count, axis=1)[:, -count:]] = True
    return doubt
