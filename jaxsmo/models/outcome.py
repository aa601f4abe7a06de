"""Turns the statuses of a fit into errors and warnings that say what to do."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxsmo.engines.source import Source
from jaxsmo.kernels import Polynomial, parts
from jaxsmo.qp.problem import DualProblem
from jaxsmo.qp.solution import UNUSABLE_GAP, Solution, Status

# A problem whose true margin is zero ends with a margin and a gap that are both only rounding, and
# so of about one size. If the gap is below this share of the margin, the margin is real.
_RESOLVED_MARGIN = 0.25

_REMEDIES = {
    Status.MAX_STEPS: "it reached max_iter. Raise max_iter, or scale X",
    Status.MAX_TIME: "it reached max_time. Raise max_time, or continue with warm_start=True",
    Status.ROUNDING: "float64 rounding stops further progress. Raise tol, lower C or scale X",
    Status.STALLED: "it no longer makes progress. Raise tol, lower C or scale X",
}


def _rounding_exceeds_most_rows(source: Source) -> bool:
    """Whether a power makes the usual row's kernel values less than the largest's rounding."""
    if not any(isinstance(part, Polynomial) for part in parts(source.kernel)):
        return False
    scale = source.rounding_scale[source.rounding_scale > 0]
    return bool(scale.size and np.median(scale) < scale.max() * np.sqrt(np.finfo(float).eps))


def failure(source: Source, problem: DualProblem, solution: Solution, tol: float) -> str | None:
    """Say why a solution is of no use at all, if that is so."""
    is_broken = solution.status == Status.NONFINITE
    is_stuck = solution.status in (Status.ROUNDING, Status.STALLED)
    widest = _RESOLVED_MARGIN if solution.status == Status.ROUNDING else UNUSABLE_GAP
    if not (is_broken or (is_stuck and not solution.gap < max(widest, tol))):
        return None
    if problem.margin_weights.any():
        return (
            "nu is too small for classes that overlap this much: the margin collapses. "
            "Raise nu, use a more flexible kernel, or use SVC with a finite C."
        )
    if np.isinf(problem.upper).any():
        return (
            "C=inf asks for a hard margin, but this kernel cannot fit every row with a usable one. "
            "Use a finite C."
        )
    if is_broken or _rounding_exceeds_most_rows(source):
        largest = float(source.rounding_scale.max()) ** 2
        return (
            f"The kernel's values on X reach {largest:.1e}, too large to solve with in float64. "
            "Scale X and y, or lower gamma, degree or C."
        )
    return None


def shortfall(solutions: Sequence[Any], tol: float, measure: str = "KKT gap") -> str | None:
    """Describe the worst of the solutions that missed `tol`, if any did."""
    missed = [solution for solution in solutions if solution.status != Status.CONVERGED]
    if not missed:
        return None
    worst = max(missed, key=lambda solution: float(solution.gap))
    share = f" in {len(missed)} of {len(solutions)} problems" if len(solutions) > 1 else ""
    return (
        f"The solver could not verify tol={tol:g}{share}. It stopped at a {measure} of "
        f"{float(worst.gap):.3g}, because {_REMEDIES[Status(int(worst.status))]}."
    )
