import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist

from jaxsmo.kernels.operations import absolute
from jaxsmo.kernels.termwise import summed

generator = np.random.default_rng(0)


def distance(a, b):
    return absolute(a - b)


@pytest.mark.parametrize("width", [3, 8, 9, 24, 130])
def test_sums_over_constant_rows_are_right_in_a_callers_jit(width):
    A, B = (generator.normal(size=(count, width)).astype(np.float32) for count in (200, 210))
    program = jax.jit(lambda weights: summed(distance, weights, jnp.asarray(A), jnp.asarray(B)))
    for weights in (0.5, generator.random(width)):
        expected = cdist(A * weights, B * weights, "cityblock")
        np.testing.assert_allclose(program(weights), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("width", [3, 11])
def test_gradients_have_no_slope_at_a_tie(width):
    A, B = generator.integers(3, size=(2, 5, width)).astype(np.float32)
    weights = generator.random(width).astype(np.float32)
    found = jax.grad(lambda w, rows: summed(distance, w, rows, B).sum(), (0, 1))(weights, A)
    differences = A[:, None] - B
    np.testing.assert_allclose(found[0], np.abs(differences).sum((0, 1)), rtol=1e-5)
    np.testing.assert_allclose(found[1], weights * np.sign(differences).sum(1), atol=1e-5)
