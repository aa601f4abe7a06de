"""Binary features, whose dot products a CPU takes by counting bits."""

import jax
import numpy as np
import pytest
from sklearn import svm

import jaxsmo
from jaxsmo.engines.device.values import Dense
from jaxsmo.kernels import RBF, Kernel, Polynomial, Tanimoto, kernel_class
from jaxsmo.pure.binary import WIDTHS, BitsOrRows
from tests.pure.test_large import true_gap
from tests.quick_jit import quick_jit

_r = np.random.default_rng(0)
BITS = (_r.random((40, 70)) < 0.4).astype(np.float32)


def with_entry(value):
    rows = BITS.copy()
    rows[-1, -1] = value
    return rows


@quick_jit
def values_of(kernel, X, rows, columns, weights):
    values = BitsOrRows.of(kernel, Dense.of(X))
    product = values.strip(rows)(columns, weights)
    return values.is_binary, [values.between(rows, columns), values.columns(columns)], product


@pytest.mark.parametrize("kernel", [RBF(0.03), Polynomial(0.1, 1.0), Tanimoto()])
@pytest.mark.parametrize(
    ("X", "is_binary"),
    [
        (BITS, True),
        (BITS - BITS[3], True),
        (with_entry(-1), False),
        (with_entry(2), False),
        (with_entry(0.5), False),
    ],
)
def test_only_binary_rows_are_counted_and_all_get_numpys_values(kernel, X, is_binary):
    rows, columns, weights = np.arange(40), np.arange(39, 0, -3), np.linspace(1, 2, 13)
    found = values_of(kernel, X, rows, columns, weights)
    expected = kernel(X.astype(float), X[columns].astype(float))
    assert found[0] == is_binary
    np.testing.assert_allclose(found[1], [expected] * 2, rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(found[2], expected @ weights, rtol=1e-5, atol=1e-5)


def test_binary_and_other_rows_reach_libsvms_optimum_in_one_batch():
    bits = (np.random.default_rng(1).random((700, 40)) < np.linspace(0.1, 0.9, 40)).astype("f4")
    y = np.where(bits[:, 15:25].sum(1) + np.cos(np.arange(700)) > 5, 1.0, -1.0)
    tables = np.stack([bits, 1.5 * bits])
    fits = quick_jit(jax.vmap(lambda X: jaxsmo.fit_svc(X, y, 1.0, RBF(0.05))))(tables)
    for lane, X in enumerate(tables):
        assert fits.converged[lane] and true_gap(fits, X, y, 1, 0.05, lane) <= 1e-3
        peer = svm.SVC(gamma=0.05).fit(X, y)
        assert fits.intercept[lane] == pytest.approx(peer.intercept_[0], abs=5e-3)


def test_a_kernel_that_widens_its_values_is_cast_back():
    @kernel_class
    class Wide(Kernel):
        def from_dots(self, dot, left, right):
            return dot / np.sqrt(40.0)

    with jax.enable_x64():
        index = np.arange(40)
        found = values_of(Wide(), BITS, index, index, np.ones(40, np.float32))[1][0]
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, BITS @ BITS.T / np.sqrt(40), rtol=1e-6)


def test_the_widest_counted_rows_need_no_memory_for_each_word_of_each_value():
    def square(X, index):
        return BitsOrRows.of(RBF(0.1), Dense.of(X)).between(index, index)

    X, index = np.zeros((1024, WIDTHS[-1]), np.float32), np.arange(1024)
    assert (
        jax.jit(square).lower(X, index).compile().memory_analysis().temp_size_in_bytes
        < 8 * X.nbytes
    )
