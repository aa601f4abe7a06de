import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.spatial.distance import cdist

from jaxsmo import SVC, kernels
from jaxsmo.engines.cpu import wide
from jaxsmo.engines.source import Source
from jaxsmo.gram import external
from jaxsmo.gram.base import MatVec
from jaxsmo.runtime.backend import Backend

_r = np.random.default_rng(0)
WIDTH = 33_000
TABLES = {
    "real": _r.normal(size=(23, WIDTH)) + 5,
    "coded": _r.integers(3, size=(23, WIDTH)) / 2,
    "sparse": sparse.csr_array(_r.random((23, WIDTH)) * (_r.random((23, WIDTH)) < 0.5)),
}


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kernel", [kernels.RBF(1 / WIDTH), kernels.Linear()])
def test_strips_add_up_to_the_values_and_products(name, dtype, kernel, monkeypatch):
    monkeypatch.setattr(external, "TILE", 10)
    monkeypatch.setattr(wide, "_STRIP_VALUES", 70_000)
    X = sparse.csr_array(TABLES[name]).toarray()
    is_linear = isinstance(kernel, kernels.Linear)
    K = X @ X.T if is_linear else np.exp(-cdist(X, X, "sqeuclidean") / WIDTH)
    gram = Source(kernel, TABLES[name], Backend.named("cpu")).gram(dtype)
    rows, columns, weights = (
        np.arange(23),
        np.arange(22, 0, -2),
        np.linspace(1, 2, 22).reshape(11, 2),
    )
    assert isinstance(gram, wide.WideGram)
    close = 500 * np.finfo(dtype).eps
    assert_allclose(gram.columns(columns, rows), K[columns], rtol=close)
    for w in (weights, weights[:, 0]):
        assert_allclose(gram.times(MatVec(rows, columns, w)), K[:, columns] @ w, rtol=close)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(
    "kernel", ["rbf", "linear", "laplacian", kernels.Function(lambda A, B: A @ B.T)]
)
def test_no_operand_grows_with_the_width(kernel, form, monkeypatch):
    sizes, run = [], Backend.run

    def recording(self, function, *arguments, **static):
        sizes.extend(np.size(leaf) for leaf in jax.tree.leaves(arguments))
        return run(self, function, *arguments, **static)

    monkeypatch.setattr(Backend, "run", recording)
    X, y = np.zeros((10, 300_000)), np.arange(10) % 2
    X[:, ::100] = np.random.default_rng(0).normal(size=(10, 3000))
    assert SVC(kernel=kernel, C=100).fit(form(X), y).score(form(X), y) == 1
    assert max(sizes) <= 1 << 23
