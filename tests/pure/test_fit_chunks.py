import jax
import numpy as np
import pytest
from sklearn.svm import SVC

import jaxsmo


def test_a_searchlight_matches_libsvm_at_every_place():
    generator = np.random.default_rng(0)
    places, y = generator.normal(size=(11, 40, 5)), np.tile([-1, 1], 20)
    places[:, :, 0] += y

    def held_out(X):
        fit = jaxsmo.fit_svc(X[:30], y[:30], tol=1e-4)
        return {"scores": fit.decision_function(X[30:]), "converged": fit.converged}

    found = jaxsmo.chunked(held_out, chunk_size=4)(places)
    expected = [SVC(tol=1e-8).fit(X[:30], y[:30]).decision_function(X[30:]) for X in places]
    assert found["converged"].all()
    np.testing.assert_allclose(found["scores"], expected, atol=1e-3)


@pytest.mark.parametrize("count", [1, 4, 9])
def test_every_item_is_mapped_once_in_order_and_in_float64(count, tmp_path):
    first = np.memmap(tmp_path / "first", np.float64, "w+", shape=(count, 2))
    first[:], second = np.arange(count)[:, None], {"shift": np.full(count, 1e-12)}
    with jax.enable_x64():
        found = jaxsmo.chunked(lambda a, b: a + b["shift"], 4)(first, second)
    np.testing.assert_array_equal(found, first + 1e-12)


def test_a_second_call_is_not_traced_again():
    shapes = []
    doubled = jaxsmo.chunked(lambda row: shapes.append(row.shape) or 2 * row, 2)
    doubled(np.ones((5, 3)))
    assert (doubled(np.ones((8, 3))) == 2).all() and shapes == [(3,)]


@pytest.mark.parametrize("batches", [(), (1.0,), (np.ones(0),), (np.ones(2), np.ones(3))])
def test_arguments_must_share_a_first_axis(batches):
    with pytest.raises(ValueError, match="one first axis"):
        jaxsmo.chunked(lambda *items: 0)(*batches)


def test_a_bad_size_and_a_call_inside_jit_are_refused():
    with pytest.raises(ValueError, match="chunk_size"):
        jaxsmo.chunked(abs, 0)
    with pytest.raises(ValueError, match="inside jit"):
        jax.jit(jaxsmo.chunked(abs))(np.ones(3))
