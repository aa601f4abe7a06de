"""The parts of a round, against NumPy."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics.pairwise import rbf_kernel

from jaxsmo.engines.device import working_set
from jaxsmo.engines.device.cache import ColumnCache
from jaxsmo.engines.device.newton import newton_step
from jaxsmo.engines.device.products import Tile, product
from jaxsmo.engines.device.values import Computed, Dense, stored_by_squares
from jaxsmo.kernels import RBF
from jaxsmo.qp import formulations, optimality
from jaxsmo.qp.problem import make_feasible
from tests.quick_jit import quick_jit

ROWS = 90
X = np.random.default_rng(0).normal(size=(ROWS, 3))
K = rbf_kernel(X, gamma=2.0)
seeds = st.integers(0, 10_000)


@pytest.fixture(autouse=True, scope="module")
def float64():
    with jax.enable_x64():
        yield


@quick_jit
def products(X, *request):
    computed = Computed(RBF(2.0), Dense.of(X))
    sources = computed, computed, stored_by_squares(computed, ROWS, 32)
    tiles = Tile(16, 8, 1), Tile(16, 64, 3), Tile(50, 8, 2)
    return [
        product(values.strip, tile, *request) for values, tile in zip(sources, tiles, strict=True)
    ]


@given(seed=seeds)
def test_products_of_any_rows_and_columns_match_numpy(seed):
    r = np.random.default_rng(seed)
    rows, columns = r.integers(ROWS, size=(4, 50)), r.integers(ROWS, size=(4, 30))
    is_wanted = r.random(rows.shape) < r.choice([0, 0.3, 1], (4, 1))
    weights = r.normal(size=columns.shape) * (
        r.random(columns.shape) < r.choice([0, 0.3, 1], (4, 1))
    )
    expected = np.einsum("brc,bc->br", K[rows[..., None], columns[:, None]], weights)
    for found in products(X, rows, is_wanted, columns, weights):
        np.testing.assert_allclose(np.asarray(found)[is_wanted], expected[is_wanted], atol=1e-12)


def random_point(r):
    """Return a problem of two groups that starts at a random point, and its errors."""
    problem = formulations.nu_svc(np.resize([1.0, -1.0], ROWS), r.uniform(0.5, 2, ROWS), 0.4)
    beta = (problem.lower + problem.upper) * r.uniform(*r.choice([(-0.1, 1), (-3, 3)]), ROWS)
    problem = problem._replace(start=make_feasible(problem, beta))
    return problem, -K @ problem.start


@quick_jit
def choices(problem, errors, is_recent, moved):
    summary = working_set.summarise(problem, problem.start, errors)
    standing = working_set.stand(problem, problem.start, errors, summary, errors.dtype)
    return working_set.choose(standing, summary, is_recent, moved, moved, 32)


@given(seed=seeds, moved=st.sampled_from([0, 32]))
def test_a_working_set_is_full_has_no_repeats_and_holds_the_worst_pair(seed, moved):
    r = np.random.default_rng(seed)
    problem, errors = random_point(r)
    places = np.asarray(choices(problem, errors, np.arange(ROWS) < 16, moved))
    assert len(np.unique(places)) == 32 and places.max() < ROWS

    def gap(part, errors):
        return optimality.extremes(errors, optimality.masks(part, part.start)).gap

    assert gap(problem.take(places), errors[places]) == gap(problem, errors)


newton = quick_jit(lambda K, problem, errors: newton_step(K, problem, errors, 8))


@given(seed=seeds)
def test_a_newton_step_stays_feasible_and_lowers_the_objective(seed):
    problem, errors = random_point(np.random.default_rng(seed))
    beta, after = map(np.asarray, newton(K, problem, errors))
    assert (problem.lower <= beta).all() and (beta <= problem.upper).all()
    np.testing.assert_allclose(problem.groups @ beta, problem.groups @ problem.start, atol=1e-12)
    np.testing.assert_allclose(after, -K @ beta, atol=1e-12)
    gain = problem.start @ K @ problem.start - beta @ K @ beta
    assert gain > 0 if optimality.is_free(problem, problem.start).mean() > 0.5 else gain >= 0


@quick_jit
def cached_product(cache, X, index, weights):
    cache = cache.holding(Computed(RBF(2.0), Dense.of(X)), index, weights)
    return cache, cache.times(index, weights)


@given(seed=seeds)
def test_a_cache_gives_numpys_products_as_it_fills_and_is_emptied(seed):
    r, cache = np.random.default_rng(seed), ColumnCache.empty(45, ROWS, float)
    for _ in range(8):
        index = r.integers(r.choice([10, ROWS]), size=40)
        weights = r.normal(size=40) * (r.random(40) < r.choice([0, 0.3, 1]))
        cache, found = cached_product(cache, X, index, weights)
        np.testing.assert_allclose(found, K[:, index] @ weights, atol=1e-12)
        assert cache.used == (cache.slots >= 0).sum() <= 45
