from functools import partial

import jax
import numpy as np
import pytest
from sklearn.metrics.pairwise import rbf_kernel

from jaxsmo.core.extrapolation import Position
from jaxsmo.core.inner import Goal, Matrix, descend
from jaxsmo.core.loops import at
from jaxsmo.qp import formulations
from tests.truth import box_gap

_r = np.random.default_rng(0)
X = _r.normal(size=(150, 2))
K = rbf_kernel(X, gamma=0.5)
y = X[:, 0] * X[:, 1] + 0.3 * _r.normal(size=150)
C = np.full(150, 1e3)


def solve(problem, tol, extrapolates, most=10**6):
    matrix = K[np.ix_(problem.sample, problem.sample)]
    start = Position(problem.start, problem.target - matrix @ problem.start)

    def run(matrix, problem, start):
        values = Matrix(partial(at, matrix), matrix.diagonal())
        return descend(values, problem, Goal(tol, 0.0, most), start, extrapolates=extrapolates)

    with jax.enable_x64(True):
        beta, _, steps = map(np.asarray, jax.jit(run)(matrix, problem, start)[:3])
    errors = problem.target - matrix @ beta
    assert np.abs(problem.groups @ (beta - problem.start)).max() < 1e-12 * np.abs(beta).sum()
    gaps = [box_gap(errors[g], beta[g], problem.lower[g], problem.upper[g]) for g in problem.groups]
    return max(gaps), steps


@pytest.mark.parametrize(
    "problem", [formulations.c_svc(np.sign(y), C), formulations.nu_svr(y + 100, C, 0.5)]
)
def test_extrapolation_reaches_the_optimum_in_fewer_steps(problem):
    (_, plain), (gap, steps) = (
        solve(problem, 1e-4, extrapolates) for extrapolates in (False, True)
    )
    assert gap <= 1.01e-4 and steps < 0.7 * plain


@pytest.mark.parametrize("offset", [0, 100])
def test_extrapolation_at_the_level_of_rounding_keeps_the_sums_and_the_optimum(offset):
    gap, _ = solve(formulations.epsilon_svr(y + offset, C / 100, 0.1), 0.0, True, most=200_000)
    assert gap < 1e-8
