"""An offset that no free variable sets is the midpoint, whatever rounding has left behind."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxsmo.qp import formulations, optimality

SIGNS = np.array([1.0, 1, 1, -1, -1, -1])
# With every variable at C, any offset from -1 to 3 is optimal.
ERRORS = np.array([3.0, 4, 5, -1, -2, -3])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("xp", [np, jnp])
def test_only_a_distance_beyond_rounding_makes_a_variable_free(xp, dtype):
    beta = np.tile(SIGNS, (5, 1))
    beta[1, 0] -= 20 * np.finfo(dtype).eps
    beta[2, 3] += 20 * np.finfo(dtype).eps
    beta[3, 0] -= 1e-3
    beta[4, 3] += 1e-3
    with jax.enable_x64(dtype is np.float64):
        signs, errors, beta = (xp.asarray(a, dtype) for a in (SIGNS, ERRORS, beta))
        problem = formulations.c_svc(signs, abs(signs))
        together = optimality.offsets(problem, beta, errors)
        alone = [optimality.offsets(problem, row, errors) for row in beta]
        assert optimality.has_free(problem, beta).ravel().tolist() == [0, 0, 0, 1, 1]
    assert together.dtype == dtype
    assert_allclose([together, alone], [[[1], [1], [1], [3], [-1]]] * 2)


@pytest.mark.parametrize("C", [1.0, np.inf])
def test_what_is_left_of_a_warm_start_at_zero_is_not_free(C):
    problem = formulations.epsilon_svr(np.array([0.0, 1.0]), np.full(2, C), 5.0)
    assert optimality.offsets(problem, np.array([0, 1e-17, 0, 0]), problem.target) == 0.5


@pytest.mark.parametrize("C", [1e30, np.inf])
def test_small_multipliers_in_a_huge_box_are_free(C):
    problem = formulations.c_svc(SIGNS, np.full(6, C))
    assert optimality.has_free(problem, 1e-9 * SIGNS).all()
