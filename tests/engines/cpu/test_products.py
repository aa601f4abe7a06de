"""Products and columns of every shape, against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.metrics.pairwise import rbf_kernel

from jaxsmo.engines import tiled
from jaxsmo.engines.source import Source
from jaxsmo.gram.base import MatVec
from jaxsmo.kernels import RBF
from jaxsmo.runtime.backend import Backend

SPARSE = sparse.random_array((4300, 900), density=0.01, format="csr", rng=0)
TABLES = {
    "sparse": SPARSE,
    "narrow sparse": SPARSE[:, :300],
    "dense": np.random.default_rng(0).normal(size=(4300, 3)),
}
GRAMS = {name: Source(RBF(0.2), X, Backend.named("cpu")).exact for name, X in TABLES.items()}
LENGTHS = st.sampled_from([1, 2, 129, 700, 4200])


@pytest.mark.parametrize("name", TABLES)
@settings(max_examples=12)
@given(
    seed=st.integers(0, 10**6), height=LENGTHS, width=LENGTHS, outputs=st.sampled_from([(), (3,)])
)
def test_any_request_gives_the_true_values(name, seed, height, width, outputs):
    r, X = np.random.default_rng(seed), TABLES[name]
    rows, columns = r.choice(4300, height), r.choice(4300, width, replace=False)
    weights, K = r.normal(size=(width, *outputs)), rbf_kernel(X[rows], X[columns], gamma=0.2)
    assert_allclose(GRAMS[name].times(MatVec(rows, columns, weights)), K @ weights, atol=1e-11)
    assert_allclose(GRAMS[name].columns(columns[:300], rows), K.T[:300], atol=1e-13)


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("outputs", [(), (3,)])
def test_products_do_not_depend_on_the_number_of_threads(monkeypatch, name, dtype, outputs):
    # Every request is then worth splitting.
    monkeypatch.setattr(tiled, "CPU_COSTS", tiled.CPU_COSTS._replace(call=1.0))
    gram = Source(RBF(0.2), TABLES[name], Backend.named("cpu")).gram(dtype)
    weights = np.random.default_rng(0).normal(size=(641, *outputs))
    for height in (100, 300, 1300, 4300):
        product, results = MatVec(np.arange(height), np.arange(641), weights), []
        for workers in (1, 2, 3, 7):
            monkeypatch.setattr(Backend, "workers", workers)
            results.append(gram.times(product))
            assert_array_equal(results[-1], results[0])


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_sparse_columns_are_right_however_threads_share_them(monkeypatch, kept_sparse, workers):
    monkeypatch.setattr(tiled, "CPU_COSTS", tiled.CPU_COSTS._replace(call=1.0))
    monkeypatch.setattr(Backend, "workers", workers)
    X = sparse.random_array((4300, 500), density=0.02, format="csr", rng=0)
    gram = Source(RBF(0.2), X, Backend.named("cpu")).gram(np.float64)
    expected = rbf_kernel(X[:300], X, gamma=0.2)
    for width, height in ((0, 5), (5, 0), (17, 4300), (300, 4097)):
        found = gram.columns(np.arange(width), np.arange(height))
        assert_allclose(found, expected[:width, :height], atol=1e-12)
