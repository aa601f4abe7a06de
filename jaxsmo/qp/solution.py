"""What a driver returns, and the one place that decides convergence."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from jaxsmo._util.arrays import AnyArray, namespace
from jaxsmo.qp import optimality
from jaxsmo.qp.problem import DualProblem
from jaxsmo.qp.rounding import gap_rounding

# Solving to a little under `tol` leaves room for rounding, so that few rows need the check.
AIM = 0.9
# A gap this large, in the units of the margin, says nothing about where the optimum is.
UNUSABLE_GAP = 0.1


class Status(enum.IntEnum):
    """Why a driver stopped."""

    RUNNING = 0
    CONVERGED = 1
    MAX_STEPS = 2
    MAX_TIME = 3
    ROUNDING = 4  # rounding errors are as large as the gap
    STALLED = 5  # neither the gap nor the objective still improves
    NONFINITE = 6  # the problem is unbounded, or a value overflowed
    RULE_EXHAUSTED = 7  # the selection rule proposed no more pairs


class Solution(NamedTuple):
    """A point of a `DualProblem` and how good it is."""

    beta: AnyArray  # (m,)
    offsets: AnyArray  # (g,)
    scale: AnyArray  # () divides the decision function
    gap: AnyArray  # () in the units of the decision function
    objective: AnyArray  # ()
    steps: AnyArray  # ()
    status: AnyArray  # () a `Status` code

    @property
    def coefficients(self) -> AnyArray:
        """The (m,) weights of the kernel values in the decision function."""
        return self.beta / self.scale[..., None]

    @property
    def intercept(self) -> AnyArray:
        return self.offsets.sum(-1) / (self.offsets.shape[-1] * self.scale)


def unstacked(batch: Solution, problems: Sequence[DualProblem]) -> list[Solution]:
    """Return each problem's solution from a padded batch on the host."""
    # NumPy's integers are several times as slow to compare with a `Status`.
    elements = zip(problems, *batch[:-1], batch.status.tolist(), strict=False)
    return [Solution(beta[: len(problem.sample)], *rest) for problem, beta, *rest in elements]


def conclude(
    problem: DualProblem,
    beta: AnyArray,
    errors: AnyArray,
    *,
    tol: AnyArray,
    rounding: AnyArray,
    steps: AnyArray,
    otherwise: AnyArray = Status.RUNNING,
) -> Solution:
    """Judge a point whose gap is uncertain by `rounding`.

    It has converged only if the gap is within `tol` with that uncertainty added. A point that is
    neither converged nor broken gets the status `otherwise`.
    """
    xp = namespace(beta)
    ends = optimality.extremes(errors, optimality.masks(problem, beta))
    offsets = optimality.offsets(problem, beta, errors)
    unit = optimality.gap_unit(problem, offsets)
    has_unit = unit > 0
    unit = xp.where(has_unit, unit, 1)
    objective = optimality.objective(problem, beta, errors)
    is_converged = has_unit & (ends.gap + rounding <= tol * unit)
    status = xp.where(is_converged, int(Status.CONVERGED), otherwise)
    return Solution(
        beta=beta,
        offsets=offsets,
        scale=xp.where((problem.margin_weights != 0).any(-1), unit, 1),
        gap=xp.where(has_unit, xp.maximum(ends.gap, 0) / unit, xp.inf),
        objective=objective,
        steps=xp.asarray(steps),
        status=xp.where(xp.isfinite(objective), status, int(Status.NONFINITE)),
    )


def conclude_from_fresh_errors(
    problem: DualProblem,
    beta: AnyArray,
    errors: AnyArray,
    *,
    scale: AnyArray,
    tol: AnyArray,
    steps: AnyArray,
    otherwise: AnyArray = Status.RUNNING,
) -> Solution:
    """Like `conclude`, for errors just computed from β. See `gap_rounding` for `scale`."""
    floor = gap_rounding(problem, scale, beta)
    return conclude(
        problem, beta, errors, tol=tol, rounding=floor, steps=steps, otherwise=otherwise
    )
