"""Turns the statuses of a fit into errors and warnings that say what to do."""

import numpy as np

from jaxsmo.gram.sources import Source
from jaxsmo.kernels import Polynomial, parts
from jaxsmo.qp.problem import DualProblem
from jaxsmo.qp.solution import Solution, Status

# Rounding this large, in the units of the margin, leaves no model worth returning.
_HOPELESS_GAP = 0.1
# A kernel is blamed only if its values' rounding would defeat even the default tolerance.
_USUAL_TOL = 1e-3

_REMEDIES = {
    Status.MAX_STEPS: "it reached max_iter. Raise max_iter, or scale X",
    Status.MAX_TIME: "it reached max_time. Raise max_time, or continue with warm_start=True",
    Status.ROUNDING: "float64 rounding stops further progress. Raise tol, lower C or scale X",
    Status.STALLED: "it no longer makes progress. Raise tol, lower C or scale X",
}


def failure(source: Source, problem: DualProblem, solution: Solution, tol: float) -> str | None:
    """Say why a solution is of no use at all, if that is so."""
    if solution.status not in (Status.NONFINITE, Status.ROUNDING, Status.STALLED):
        return None
    is_hopeless = solution.status == Status.NONFINITE or not solution.gap < _HOPELESS_GAP
    largest = float(source.rounding_scale.max()) ** 2
    if is_hopeless and problem.margin.any():
        return (
            "nu is too small for classes that overlap this much: the margin collapses to zero. "
            "Raise nu, or use a more flexible kernel."
        )
    if is_hopeless and np.isinf(problem.upper).any():
        return "C=inf asks for a hard margin, but this kernel cannot fit every row. Use a finite C."
    is_power = any(isinstance(part, Polynomial) for part in parts(source.kernel))
    if solution.status == Status.NONFINITE or (
        is_power and largest * np.finfo(float).eps > max(tol, _USUAL_TOL)
    ):
        return (
            f"The kernel's values on X reach {largest:.1e}, too large to solve with in float64. "
            "Scale X and y, or lower gamma, degree or C."
        )
    return None


def shortfall(solutions: list[Solution], tol: float) -> str | None:
    """Describe the worst of the solutions that missed `tol`, if any did."""
    missed = [solution for solution in solutions if solution.status != Status.CONVERGED]
    if not missed:
        return None
    worst = max(missed, key=lambda solution: float(solution.gap))
    share = f" in {len(missed)} of {len(solutions)} problems" if len(solutions) > 1 else ""
    return (
        f"The solver could not verify tol={tol:g}{share}. It stopped at a KKT gap of "
        f"{float(worst.gap):.3g}, because {_REMEDIES[Status(int(worst.status))]}."
    )
