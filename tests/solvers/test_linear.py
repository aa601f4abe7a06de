import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import svm
from sklearn.exceptions import ConvergenceWarning

import jaxsmo
from jaxsmo import Status
from jaxsmo.gram.design import Design
from jaxsmo.solvers.linear import driver, dual
from jaxsmo.solvers.settings import Settings
from tests.spies import spy
from tests.truth import true_gap

_r = np.random.default_rng(0)
X = _r.normal(size=(3000, 6)) + 2
signal = X[:, 0] - X[:, 1] + 0.5 * _r.normal(size=3000)
weight = _r.uniform(0.2, 2, 3000) * (_r.random(3000) > 0.1)


@pytest.fixture
def ends(monkeypatch):
    """What the linear solver returned for each problem."""
    found, solve = [], driver.solve
    monkeypatch.setattr(driver, "solve", lambda *args: found.extend(own := solve(*args)) or own)
    return found


@pytest.mark.parametrize("name", ["SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM"])
def test_every_model_matches_libsvm(name, form, ends):
    y = signal > 0 if "SVC" in name else signal
    ours = getattr(jaxsmo, name)(kernel="linear", tol=1e-6).fit(form(X), y, sample_weight=weight)
    kept = weight > 0
    theirs = getattr(svm, name)(kernel="linear", tol=1e-6).fit(X[kept], y[kept], weight[kept])
    assert len(ends) == 1 and None not in ends
    assert ours.converged_ and true_gap(ours, X, y, weight) <= 1e-6
    expected = theirs.coef_[0]
    assert_allclose(ours.coef_ @ np.eye(6), [expected], atol=1e-3 * np.abs(expected).max())


@pytest.mark.parametrize("multi_class", ["ovo", "ovr"])
def test_each_problem_of_a_batch_is_solved(multi_class, ends):
    rows, y = np.tile(X, (2, 1)), np.tile(np.digitize(signal, [-1.2, -0.4, 0.4, 1.2]), 2)
    model = jaxsmo.SVC(kernel="linear", C=30, multi_class=multi_class).fit(rows, y)
    assert len(ends) == len(model.intercept_)
    assert model.converged_ and true_gap(model, rows, y) <= 1e-3


def test_pair_steps_take_over_where_an_offset_spoils_the_products(ends):
    model = jaxsmo.SVC(kernel="linear").fit(X + 1e9, signal > 0)
    assert ends == [None]
    assert model.converged_ and true_gap(model, X + 1e9, signal > 0) <= 1e-3


@pytest.mark.parametrize(
    ("model", "y", "most"),
    [
        (jaxsmo.SVR(kernel="linear", epsilon=0), X @ np.arange(6.0), 100),
        (jaxsmo.NuSVR(kernel="linear"), np.ones(3000), 0),
        (jaxsmo.SVC(kernel="linear"), np.arange(3000) % 20 == 0, 600),
    ],
)
def test_an_optimum_that_is_not_unique_keeps_few_support_vectors(model, y, most):
    assert model.fit(X, y).converged_ and len(model.support_) <= most


def test_the_block_solver_and_a_reached_max_iter_use_pair_steps(ends):
    jaxsmo.SVC(kernel="linear", solver="block").fit(X, signal > 0)
    assert not ends
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        assert jaxsmo.SVC(kernel="linear", max_iter=7).fit(X, signal > 0).n_iter_ == 7
    assert ends == [None]


@pytest.mark.parametrize("limit", [{"max_time": 3600}, {"max_iter": 10**6}, {"cache_size": 0.01}])
def test_a_limit_that_is_not_reached_changes_nothing(limit, ends):
    free, limited = (jaxsmo.SVC(kernel="linear", **p).fit(X, signal > 0) for p in ({}, limit))
    assert len(ends) == 2 and None not in ends
    assert limited.n_iter_ == free.n_iter_ and np.array_equal(limited.coef_, free.coef_)


def test_rows_that_do_not_fit_the_cache_are_not_copied(ends, monkeypatch):
    monkeypatch.setattr(dual, "_LEAST_BUDGET", 0)
    monkeypatch.setattr("jaxsmo.gram.design._CHUNK_VALUES", 7 * 200)
    copies, rows, y = spy(monkeypatch, Design, "take"), np.tile(X, (3, 1)), np.tile(signal > 0, 3)
    model = jaxsmo.SVC(kernel="linear", cache_size=0.001).fit(rows, y)
    assert len(ends) == 1 and None not in ends
    assert max(len(call.arguments[1]) for call in copies) <= 200
    assert model.converged_ and true_gap(model, rows, y) <= 1e-3


@pytest.mark.parametrize("name", ["SVC", "SVR"])
def test_wide_sparse_rows_are_solved_through_w(name, ends):
    rows = sparse.random_array((2500, 6000), density=0.004, format="csr", rng=0)
    target = rows @ np.cos(np.arange(6000.0))
    y, own = (
        (np.digitize(target, [-1, 1]), {"multi_class": "ovr"}) if name == "SVC" else (target, {})
    )
    model = getattr(jaxsmo, name)(kernel="linear", **own).fit(rows, y)
    assert len(ends) == len(model.intercept_) and None not in ends
    assert model.converged_ and true_gap(model, rows.toarray(), y) <= 1e-3


@pytest.mark.parametrize("name", ["SVC", "NuSVC", "SVR", "NuSVR"])
def test_a_deadline_during_newtons_method_leaves_a_usable_model(name, ends, monkeypatch):
    y, Model = signal > 0 if "SVC" in name else signal, getattr(jaxsmo, name)
    best = Model(kernel="linear").fit(X, y).score(X, y)
    monkeypatch.setattr(
        Settings, "limit_reached", lambda _, steps: Status.MAX_TIME if steps else Status.RUNNING
    )
    with pytest.warns(ConvergenceWarning, match="max_time"):
        model = Model(kernel="linear", max_time=3600, tol=1e-9).fit(X, y)
    assert ends[-1].status == Status.MAX_TIME and model.score(X, y) > best - 0.01
    assert true_gap(model, X, y) == pytest.approx(model.kkt_gap_, rel=1e-6)
