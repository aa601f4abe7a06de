import jax
import numpy as np
import pytest

from jaxsmo.kernels.exponential import decay


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_values_and_slopes_are_accurate_down_to_underflow(dtype):
    limits, r = np.finfo(dtype), np.random.default_rng(0)
    x = (np.log(limits.tiny) * 0.99 * r.random(20_000) ** 4).astype(dtype)
    with jax.enable_x64(True):
        values, slopes = map(np.asarray, jax.jit(jax.vmap(jax.value_and_grad(decay)))(x))
        ends = np.asarray(decay(np.array([0, -1e4, -np.inf, np.nan], dtype)))
    assert values.dtype == dtype and np.array_equal(values, slopes)
    assert (np.abs(values / np.exp(x.astype(np.longdouble)) - 1) < limits.eps * (1 - x)).all()
    np.testing.assert_array_equal(ends, [1, 0, 0, np.nan])
