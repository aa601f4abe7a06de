"""How far rounding may have moved a problem's errors, and which variables that puts in doubt."""

import numpy as np

from jaxsmo._util.arrays import Floats, Indices, Mask
from jaxsmo.qp import optimality
from jaxsmo.qp.rounding import spread

# Bounds are this many times the typical error; measurement widens them where that is too few.
_SAFETY = 8.0
# Variables at each extreme that are always recomputed: they set the gap, and test the bound.
_PROBES = 16


class Drift:
    """Estimates the rounding that updates in the working dtype have put into a problem's errors."""

    def __init__(self, scale: Floats, dtype: type[np.floating]) -> None:
        self.scale, self._epsilon = scale, float(np.finfo(dtype).eps)
        self.is_float64 = dtype is np.float64
        self._usual_scale = float(scale.mean())
        self._safety = _SAFETY
        # In units of epsilon: each error's rounding at the last check, and what all gained since.
        self._held, self._recent = np.zeros_like(scale), 0.0
        self._checked_beta = np.zeros_like(scale)

    def add(self, variables: Indices, change: Floats) -> None:
        """Account for one update of the errors."""
        self._recent = float(np.hypot(self._recent, spread(self.scale[variables], change)))

    def catch_up(self, variables: Indices, change: Floats) -> None:
        """Account for one update of shrunk errors, in place of those that they missed."""
        self._recent = max(self._recent, float(spread(self.scale[variables], change)))

    @property
    def typical(self) -> float:
        """The usual error of a variable that the last check recomputed."""
        return self._epsilon * self._recent * self._usual_scale

    @property
    def usual_doubt(self) -> float:
        """About how uncertain the check will take a pair's gap to be."""
        return 3 * self._safety * self.typical

    def begin_check(self, beta: Floats) -> None:
        # A kernel value is rounded the same way each time, so the net change counts as well.
        recent = np.hypot(self._recent, spread(self.scale, beta - self._checked_beta))
        self._held, self._recent, self._checked_beta = self._held + recent, 0.0, beta.copy()

    def bounds(self) -> Floats:
        """Return the (m,) bound on each error's rounding, during a check."""
        return np.asarray(self._safety * self._epsilon * self._held * self.scale)

    def recomputed(self, variables: Indices, correction: Floats) -> None:
        """Clear some variables, keeping the others' bounds well above the errors found."""
        bounds = self.bounds()[variables]
        worst = np.max(np.abs(correction) / np.where(bounds > 0, bounds, np.inf))
        self._safety *= max(1.0, 4 * float(worst))
        self._held[variables] = 0


def in_doubt(
    errors: Floats, masks: optimality.Masks, bounds: Floats, tol: float, *, probe: bool
) -> Mask:
    """Mark the variables that could be in a pair violating `tol`, were their errors exact."""
    rising, falling = errors + bounds + masks.up, errors - bounds + masks.low
    with np.errstate(invalid="ignore"):
        excess = np.concatenate(
            [rising - falling.min(1)[:, None], rising.max(1)[:, None] - falling]
        )
    doubt = np.asarray((excess > tol).any(0))
    if probe:
        count = min(_PROBES, len(errors))
        doubt[np.argpartition(excess, -count, axis=1)[:, -count:]] = True
    return doubt
