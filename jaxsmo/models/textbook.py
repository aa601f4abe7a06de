"""The textbook call."""

import itertools
import warnings
from numbers import Integral
from typing import Any

from sklearn.exceptions import ConvergenceWarning

from jaxsmo._util.arrays import Floats
from jaxsmo.core.rules import Random
from jaxsmo.models import outcome
from jaxsmo.solvers.pairwise import PairwiseSMO


def smo(
    X: Any,
    y: Any,
    C: float = 1.0,
    tol: float = 1e-3,
    max_passes: int = 100,
    seed: int | None = 0,
    verbose: bool = False,
) -> tuple[Floats, float]:
    """Train a linear SVM on (n, d) rows and labels ±1 by the simplified SMO; return alpha and b.

    The weights are `w = (alpha * y) @ X`. Random partners are drawn until `max_passes` sweeps in a
    row change nothing; if that is short of the optimum, better pairs finish the job.

    >>> alpha, b = smo([[0.0], [2.0]], [-1, 1])
    >>> alpha, b
    (array([0.5, 0.5]), -1.0)
    """
    if not isinstance(max_passes, Integral) or int(max_passes) < 1:
        raise ValueError(f"max_passes must be a positive integer; got {max_passes!r}.")
    if seed is not None and (not isinstance(seed, Integral) or int(seed) < 0):
        raise ValueError(f"seed must be a non-negative integer or None; got {seed!r}.")
    sweeps = itertools.count(1)

    def print_sweep(changed: int) -> None:
        print(f"sweep {next(sweeps)}: {changed} pairs changed")

    driver = PairwiseSMO(Random(seed, max_passes, print_sweep if verbose else None), tol)
    state = driver.run(driver.init(X, y, C))
    if reason := outcome.failure(state.source, state.view.problem, state.solution, tol):
        raise ValueError(reason)
    if reason := outcome.shortfall([state.solution], tol):
        warnings.warn(reason, ConvergenceWarning, stacklevel=2)
    return state.alpha, state.b
