"""Dense rows that are mostly zeros, which a large problem reads as CSR."""

import gc
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import svm

import jaxsmo
from jaxsmo import kernels
from jaxsmo.engines.cpu.threaded import SparseGram
from jaxsmo.engines.source import Source
from jaxsmo.gram.sparse import compressed
from jaxsmo.runtime.backend import Backend
from tests.spies import spy
from tests.truth import true_gap

_r = np.random.default_rng(0)
X = _r.normal(size=(2600, 90)) * (_r.random((2600, 90)) < 0.08)
X[::50], X[1] = 0, 0.3  # empty rows, and a full one
X[:, 0] = 1000 + _r.normal(size=len(X))  # a column that must be centred
signal = X[:, 1:40].sum(1) + X[:, 0] - 1000 + 0.5 * _r.normal(size=len(X))
y = signal > 0


@given(st.integers(0, 10**6), st.integers(1, 9000), st.integers(1, 70), st.floats(0, 1))
def test_compressing_keeps_every_value(seed, height, width, density):
    r = np.random.default_rng(seed)
    rows = r.normal(size=(height, width)) * (r.random((height, width)) < density)
    found = compressed(rows)
    assert found.has_canonical_format and found.nnz == np.count_nonzero(rows)
    assert_array_equal(found.toarray(), rows)


@pytest.mark.parametrize(
    ("kernel", "rows", "is_compressed"),
    [
        (kernels.RBF(0.1), X, True),
        (kernels.RBF(0.1), sparse.csr_array(X), True),
        (kernels.RBF(0.1), X + _r.normal(size=X.shape), False),
        (kernels.Laplacian(0.1), X, False),
        # Dot products would cancel, and sparse rows have no other formula.
        (kernels.RBF(1.0), X * 1e8, False),
    ],
)
def test_only_rows_that_gain_are_compressed(kernel, rows, is_compressed):
    source = Source(kernel, rows, Backend.named("cpu"))
    assert sparse.issparse(source.compressed().X) == is_compressed


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_standardised_rows_keep_their_zeros(kernel):
    rows = (X - X.mean(0)) / X.std(0)
    held = Source(kernels.RBF(0.01), rows, Backend.named("cpu")).compressed().X
    assert held.nnz <= np.count_nonzero(X)
    params = {"kernel": kernel, "gamma": 0.01, "C": 0.1, "tol": 1e-6}
    model = jaxsmo.SVC(**params, device="cpu").fit(rows, y)
    expected = svm.SVC(**params).fit(rows, y).decision_function(rows)
    for form in (np.asarray, sparse.csr_array):
        assert_allclose(model.decision_function(form(rows)), expected, atol=1e-3)
        assert_array_equal(model.predict(form(rows)), model.decision_function(rows) >= 0)


def test_the_copy_goes_with_its_source():
    source = Source(kernels.RBF(0.1), X, Backend.named("cpu"))
    copy = weakref.ref(source.compressed().X)
    gc.disable()
    try:
        del source
        assert copy() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("name", "params", "first"),
    [
        ("SVC", {"gamma": 0.1}, 0),
        ("SVC", {"kernel": "poly", "gamma": 0.1, "coef0": 1}, 1),
        ("SVC", {"kernel": "poly", "gamma": 1, "degree": 0}, 1),
        ("NuSVR", {"gamma": 0.1}, 0),
    ],
)
def test_a_fit_reaches_libsvms_optimum(name, params, first, monkeypatch):
    squares, rows = spy(monkeypatch, SparseGram, "square"), X[:, first:]
    labels = y if name == "SVC" else signal
    model = getattr(jaxsmo, name)(**params, tol=1e-5, solver="block", device="cpu")
    assert model.fit(rows, labels).converged_ and true_gap(model, rows, labels) <= 1e-5
    reference = getattr(svm, name)(**params, tol=1e-5).fit(rows, labels)
    method = "decision_function" if name == "SVC" else "predict"
    assert squares and isinstance(model.support_vectors_, np.ndarray)
    assert_allclose(getattr(model, method)(rows), getattr(reference, method)(rows), atol=1e-3)


def test_the_linear_kernel_keeps_its_intercept_far_from_the_origin():
    model = jaxsmo.SVC(kernel="linear", tol=1e-6, device="cpu").fit(X, y)
    near = X - 1000 * (np.arange(X.shape[1]) == 0)
    reference = svm.SVC(kernel="linear", tol=1e-6).fit(near, y)
    assert model.converged_
    assert_allclose(model.decision_function(X), reference.decision_function(near), atol=2e-3)


def test_a_complete_block_holds_the_true_values():
    gram = Source(kernels.RBF(0.1), X, Backend.named("cpu")).compressed().exact
    rows = np.arange(256)
    expected = np.exp(-0.1 * ((X[rows, None] - X[rows]) ** 2).sum(2))
    assert_allclose(gram.square(rows[None], True).store[:256, :256], expected, atol=1e-12)
