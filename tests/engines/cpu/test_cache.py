import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.metrics.pairwise import rbf_kernel

from jaxsmo import SVR
from jaxsmo.core.loops import Window
from jaxsmo.engines.cpu.cache import CachedGram
from jaxsmo.engines.cpu.store import CachedRows
from jaxsmo.engines.source import Source
from jaxsmo.gram.base import MatVec
from jaxsmo.gram.external import ExternalGram
from jaxsmo.kernels import RBF
from jaxsmo.runtime.backend import Backend
from tests.spies import spy
from tests.truth import true_gap

X = np.random.default_rng(0).normal(size=(2300, 3))
K = rbf_kernel(X, gamma=0.5)


@given(seed=st.integers(0, 10**6), columns=st.sampled_from([0, 5, 70, 10**4]))
def test_any_run_of_requests_gives_the_true_products(seed, columns):
    r = np.random.default_rng(seed)
    held = np.sort(r.choice(len(X), 2100, replace=False))
    source = ExternalGram(lambda rows, others: K[np.ix_(rows, others)], Backend.named("cpu"))
    cache = CachedGram(source, held, columns * 4096 * 8)
    for _ in range(6):
        rows, others = r.choice(held, r.choice([3, 2000])), r.choice(held[:150], 30, replace=False)
        weights = r.normal(size=30)
        assert_allclose(
            cache.times(MatVec(rows, others, weights)),
            K[np.ix_(rows, others)] @ weights,
            atol=1e-12,
        )


def test_the_whole_matrix_is_filled_from_one_triangle():
    rows = np.arange(len(X))
    cache = CachedGram(Source(RBF(0.5), X, Backend.named("cpu")).exact, rows, 1 << 30)
    cache.fill()
    assert_allclose(cache.times(MatVec(rows, rows, X[:, 0])), K @ X[:, 0], atol=1e-10)


def test_values_past_two_to_the_31_are_indexed_correctly():
    """The store is 8.6 GB of address space, of which only the last columns are touched."""

    class Numbered(ExternalGram):
        dtype = np.float32

    rows = np.arange(47_000)
    source = Numbered(
        lambda r, c: (r[:, None] % 97 + c % 89).astype(np.float32), Backend.named("cpu")
    )
    cache = CachedGram(source, rows, 4 * (2**31 + 2**23))
    cache._filled = cache.capacity - 64
    chosen = rows[-64:]
    cache.fetch(chosen)
    assert cache._slot[chosen].min() * 47_104 > 2**31
    reader = cache.square(chosen[None], is_complete=False).reader
    values = cache.backend.run(CachedRows.values, reader, np.int32(5), Window())
    assert_allclose(values[:64], source.tile(chosen, chosen)[:, 5])
    assert_allclose(
        cache.times(MatVec(rows, chosen, np.ones(64))), source.tile(rows, chosen).sum(1)
    )


@pytest.mark.parametrize(("epsilon", "is_stored"), [(0.1, True), (2.0, False)])
def test_a_wide_regression_stores_its_matrix_if_most_rows_are_outside_the_tube(
    epsilon, is_stored, monkeypatch
):
    random, fills = np.random.default_rng(0), spy(monkeypatch, CachedGram, "fill")
    rows, y = random.normal(size=(1200, 320)), random.normal(size=1200)
    model = SVR(epsilon=epsilon, gamma=0.003, solver="block", device="cpu").fit(rows, y)
    assert bool(fills) == is_stored and true_gap(model, rows, y) <= model.tol
