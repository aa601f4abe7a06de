"""`LinearSVC` and `LinearSVR`, against LIBLINEAR and an independent minimiser."""

import pickle
import tracemalloc
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse
from sklearn import datasets, model_selection, svm
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import jaxsmo
from experiments.benchmark.check import primal_objective
from jaxsmo import LinearSVC, LinearSVR
from jaxsmo.engines.device.linear import DeviceLinearEngine
from jaxsmo.solvers import plan
from jaxsmo.solvers.linear import coordinates, driver, stages
from tests.pretence import Tensor, pretend, pretend_tensors
from tests.spies import spy

LOSSES = [(kind, loss) for kind in (LinearSVC, LinearSVR) for loss in kind.losses]
every_loss = pytest.mark.parametrize(("kind", "loss"), LOSSES)


def table(kind, seed=0, count=120, width=6, classes=3):
    r = np.random.default_rng(seed)
    X = r.normal(size=(count, width)) * (r.random((count, width)) < 0.7)
    signal = X @ r.normal(size=width) + r.normal(size=count) + 1
    edges = np.quantile(signal, np.arange(1, classes) / classes)
    return X, np.digitize(signal, edges) if kind is LinearSVC else signal


def documents(kind, count=1500, width=6000, classes=4):
    """Return rows like TF-IDF, which are too wide for Newton's method."""
    r = np.random.default_rng(0)
    y = r.integers(classes, size=count)
    words = (r.zipf(1.1, (count, 40)) + 7 * y[:, None] * (r.random((count, 40)) < 0.2)) % width
    entries = np.full(words.size, 40**-0.5), (np.repeat(np.arange(count), 40), words.ravel())
    return sparse.csr_array(entries, (count, width)), y if kind is LinearSVC else y + r.random(
        count
    )


def liblinear(model, **changes):
    names = getattr(svm, type(model).__name__)().get_params()
    params = {name: getattr(model, name) for name in names}
    params |= {"tol": 1e-10, "max_iter": 10**6, "random_state": 0} | changes
    return getattr(svm, type(model).__name__)(**params)


def with_small_indices(X):
    return sparse.csr_array((X.data, np.int32(X.indices), np.int32(X.indptr)), X.shape)


@pytest.fixture
def matrix_free(monkeypatch):
    monkeypatch.setattr(driver, "WIDEST_HESSIAN", 0)


@parametrize_with_checks([kind(loss=loss) for kind, loss in LOSSES])
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("kind", [LinearSVC, LinearSVR])
def test_the_defaults_are_scikit_learns(kind):
    assert getattr(svm, kind.__name__)().get_params().items() <= kind().get_params().items()


@every_loss
@given(
    seed=st.integers(0, 999),
    C=st.sampled_from([0.03, 1, 5]),
    scaling=st.sampled_from([None, 0.3, 1, 4]),
    classes=st.integers(2, 4),
    class_weight=st.sampled_from([None, "balanced", {1: 3.0}]),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_the_weights_are_liblinears(kind, loss, seed, C, scaling, classes, class_weight, flags):
    (X, y), (is_sparse, is_weighted, is_matrix_free) = table(kind, seed, classes=classes), flags
    weight = np.random.default_rng(seed).uniform(0.2, 3, len(X)) if is_weighted else None
    own = {"class_weight": class_weight} if kind is LinearSVC else {"epsilon": seed % 3 / 4}
    intercept = {"fit_intercept": bool(scaling), "intercept_scaling": scaling or 1}
    model = kind(loss=loss, C=C, tol=1e-11, **own, **intercept)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(driver, "WIDEST_HESSIAN", 0 if is_matrix_free else driver.WIDEST_HESSIAN)
        model.fit(sparse.csr_array(X) if is_sparse else X, y, weight)
    expected = liblinear(model, dual=True).fit(X, y, weight)
    assert model.converged_ and model.duality_gap_ <= 1e-11
    assert_allclose(model.coef_, expected.coef_, atol=1e-4, strict=True)
    assert_allclose(model.intercept_, expected.intercept_, atol=1e-4, strict=True)


@every_loss
def test_the_gap_bounds_the_distance_from_the_optimum_on_text(kind, loss):
    X, y = documents(kind)
    model = kind(loss=loss).fit(X, y)
    found = primal_objective(model, X, y)
    best = primal_objective(liblinear(model, tol=1e-7).fit(with_small_indices(X), y), X, y)
    assert model.converged_ and model.duality_gap_ <= model.tol
    assert found == pytest.approx(model.objective_.sum(), rel=1e-10)
    assert found - best <= model.duality_gap_ * found


@pytest.mark.parametrize("is_matrix_free", [False, True])
@every_loss
def test_the_defaults_converge_on_unscaled_columns(kind, loss, is_matrix_free, request):
    if is_matrix_free:
        request.getfixturevalue("matrix_free")
    X, y = datasets.load_breast_cancer(return_X_y=True)
    X, y = (X, y) if kind is LinearSVC else (X[:, 1:], 1e4 * X[:, 0])
    model = kind(loss=loss).fit(X, y)
    assert model.converged_
    # A general minimiser that starts at the result finds nothing better, in scaled coordinates.
    probe, unit = clone(model).fit(X, y), np.r_[X.std(0), 1]

    def objective(point):
        probe.coef_[...], probe.intercept_ = (point / unit)[:-1], point[-1:]
        return primal_objective(probe, X, y)

    start = np.r_[model.coef_.ravel(), model.intercept_] * unit
    best = optimize.minimize(objective, start, method="BFGS", options={"maxiter": 50}).fun
    assert objective(start) - best <= model.tol * best


@pytest.mark.parametrize("loss", LinearSVC.losses)
def test_few_rows_of_many_unscaled_columns_get_the_hard_margin(loss):
    r = np.random.default_rng(0)
    X, y = (5 + r.normal(size=(60, 5000))) * np.exp(2 * r.normal(size=5000)), np.arange(60) % 2
    model, K = LinearSVC(loss=loss).fit(X, y), X @ X.T + 1
    signs = 2 * y - 1
    factor = np.linalg.cholesky(K * signs * signs[:, None])
    alpha, _ = optimize.nnls(factor.T, np.linalg.solve(factor, np.ones(60)))
    assert model.converged_ and model.objective_[0] == pytest.approx(alpha.sum() / 2, rel=1e-4)


def test_a_column_of_timestamps_converges():
    X, y = table(LinearSVC, count=2000)
    X[:, 0] = 1.7e12 + 1e9 * X[:, 0]
    assert LinearSVC().fit(X, y).converged_


def test_newtons_method_takes_over_from_slow_conjugate_gradients(monkeypatch):
    X, y = datasets.load_digits(return_X_y=True)
    monkeypatch.setattr(driver, "steps_before_newton", lambda *_: 90)
    begun = spy(monkeypatch, stages.Stages, "__init__")
    model = LinearSVC(loss="hinge").fit(X[:600], y[:600] == 8)
    assert [call.keywords["is_newton"] for call in begun] == [False, True] and model.converged_


@pytest.mark.parametrize("kind", [LinearSVC, LinearSVR])
def test_each_column_of_y_is_its_own_model(kind):
    X, y = documents(kind)
    Y = np.column_stack([y == 1, y >= 2, y < 0] if kind is LinearSVC else [y, 3 - y, 0 * y])
    model = kind(tol=1e-9).fit(X, Y)
    for column, weights in zip(Y.T[:2], model.coef_, strict=False):
        assert_allclose(weights, kind(tol=1e-9).fit(X, column).coef_.ravel(), atol=1e-3)
    predicted = model.predict(X)
    assert predicted.shape == Y.shape and predicted.dtype == Y.dtype and not predicted[:, 2].any()


def test_a_fitted_model_holds_only_its_weights():
    X, y = table(LinearSVC, count=5000)
    model = LinearSVC().fit(X, y)
    assert len(pickle.dumps(model)) < 2000
    assert_array_equal(model.decision_function(X), X @ model.coef_.T + model.intercept_)
    assert_allclose(model.sparsify().decision_function(X), model.densify().decision_function(X))


def test_memory_follows_the_non_zeros_and_the_weights():
    X, y = documents(LinearSVC, count=2000, width=2_000_000, classes=2)
    tracemalloc.start()
    model = LinearSVC().fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert model.converged_ and peak < 2 * model.coef_.nbytes + 150 * X.nnz


def test_weights_that_cannot_fit_the_memory_are_refused():
    X = sparse.csr_array((np.ones(200), np.arange(200), np.arange(201)), (200, 2**30))
    with pytest.raises(ValueError, match=r"100 outputs and 1,073,741,824 columns"):
        LinearSVC().fit(X, np.arange(200) // 2)


@pytest.mark.parametrize(
    ("limit", "words"),
    [({"max_iter": 1}, "max_iter"), ({"max_time": 1e-9}, "max_time"), ({"tol": 1e-18}, "rounding")],
)
def test_a_limit_gives_a_warning_and_the_true_gap(limit, words):
    X, y = table(LinearSVC, classes=2)
    with pytest.warns(ConvergenceWarning, match=f"duality gap.*{words}"):
        model = LinearSVC(loss="hinge", **limit).fit(X, y)
    best = primal_objective(liblinear(model).fit(X, y), X, y)
    assert not model.converged_ and model.n_iter_ <= limit.get("max_iter", 99)
    assert 1 - best / primal_objective(model, X, y) <= model.duality_gap_ + 1e-12


@every_loss
def test_a_warm_start_reaches_the_same_optimum(kind, loss):
    X, y = documents(kind)
    cold = kind(loss=loss, C=2).fit(X, y)
    warm = kind(loss=loss, C=1.5, warm_start=True).fit(X, y).set_params(C=2).fit(X, y)
    assert_allclose(warm.objective_, cold.objective_, rtol=1e-4)
    assert warm.fit(X[:, :50], y).coef_.shape[-1] == 50


@given(
    seed=st.integers(0, 99),
    classes=st.sampled_from([2, 3, 7, 40]),
    C=st.sampled_from([0.01, 1, 5]),
    scaling=st.sampled_from([0, 0.1, 1, 30]),
    is_sorted=st.booleans(),
)
@settings(max_examples=12)
def test_coordinate_descent_alone_reaches_liblinears_objective(
    seed, classes, C, scaling, is_sorted
):
    r = np.random.default_rng(seed)
    X = sparse.random_array((400, 5000), density=0.004, rng=r, format="csr") / 3
    X = with_small_indices(sparse.csr_array(X * (r.random((400, 1)) > 0.02)))
    y, weight = r.permutation(400) % classes, r.choice([0.3, 1, 2], 400)
    y = np.sort(y) if is_sorted else y
    model = LinearSVC(C=C, fit_intercept=bool(scaling), intercept_scaling=scaling or 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "_WORTH_SWEEPS", 0)
        patch.delattr(driver, "solve")
        model.set_params(device="cpu").fit(X, y, weight)
    expected = liblinear(model, dual=False).fit(X, y, weight)
    distances = ((model.coef_ - expected.coef_) ** 2).sum(1)
    assert model.converged_ and (distances <= 2 * model.tol * model.objective_).all()


@pytest.mark.parametrize(
    ("change", "scale"), [({"tol": 1e-11}, 1), ({"C": 1e4}, 1), ({}, 300), ({"C": 1e-50}, 1)]
)
def test_gradient_steps_finish_what_coordinate_descent_cannot(change, scale, monkeypatch):
    X, y = documents(LinearSVC, count=600, classes=8)
    monkeypatch.setattr(plan, "_HARDEST_FOR_SWEEPS", np.inf)
    sweeps, steps = spy(monkeypatch, coordinates, "descend"), spy(monkeypatch, driver, "solve")
    model = LinearSVC(device="cpu", **change).fit(scale * X, y)
    assert sweeps and steps and model.converged_
    assert primal_objective(model, scale * X, y) == pytest.approx(model.objective_.sum(), rel=1e-9)


def test_coordinate_descent_keeps_to_a_limit_and_skips_rows_without_weight():
    X, y = documents(LinearSVC)
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        assert LinearSVC(max_iter=3).fit(X, y).n_iter_ == 3
    used = np.arange(len(y)) % 5 > 0
    weighted, part = LinearSVC().fit(X, y, used * 1.0), LinearSVC().fit(X[used], y[used])
    assert_allclose(weighted.objective_, part.objective_, rtol=1e-4)


@every_loss
def test_an_intercept_that_is_hardly_penalised_converges(kind, loss, monkeypatch):
    monkeypatch.setattr(plan, "_WORTH_SWEEPS", np.inf)
    X, y = documents(kind, classes=2)
    model = kind(loss=loss, intercept_scaling=1000).fit(X, y)
    assert model.converged_ and model.n_iter_ < 40


def test_a_warm_start_from_the_optimum_takes_no_iteration():
    X, y = documents(LinearSVC)
    model = LinearSVC(warm_start=True, tol=1e-8).fit(X, y)
    assert model.n_iter_ and not model.set_params(tol=1e-4).fit(X, y).n_iter_


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (LinearSVC(penalty="l1"), "penalty='l1', use scikit-learn"),
        (LinearSVC(multi_class="crammer_singer"), "'crammer_singer' scikit-learn"),
        (LinearSVC(loss="epsilon_insensitive"), "'loss'.*squared_hinge"),
        (LinearSVC(C=np.inf), "'C'.*finite"),
        (LinearSVR(epsilon=-1), "'epsilon'"),
        (LinearSVR(intercept_scaling=0), "'intercept_scaling'"),
    ],
)
def test_unusable_parameters_are_named(model, words):
    with pytest.raises(ValueError, match=words):
        model.fit(*table(LinearSVC))


def test_a_failed_fit_leaves_the_model_as_it_was():
    X, y = table(LinearSVC)
    model = LinearSVC().fit(X, y)
    expected = model.decision_function(X)
    with pytest.raises(ValueError, match="too large"):
        model.fit(1e200 * X[:, :3], y > 0)
    assert_array_equal(model.decision_function(X), expected)


@every_loss
def test_degenerate_data(kind, loss):
    X, y = table(kind)
    for rows in (0 * X, sparse.csr_array(X.shape), 1e-200 * X, np.ones_like(X), X[:, :1]):
        assert kind(loss=loss).fit(rows, y).converged_
    assert_allclose(LinearSVR().fit(X, np.zeros(len(X))).predict(X), 0)


@pytest.mark.parametrize("has_scaler", [False, True])
@pytest.mark.parametrize("kind", [LinearSVC, LinearSVR])
def test_a_search_starts_each_c_from_the_last_and_gives_the_plain_scores(
    kind, has_scaler, monkeypatch
):
    (X, y), model = table(kind, classes=2), kind(tol=1e-10)
    estimator = make_pipeline(StandardScaler(), model) if has_scaler else model
    prefix = f"{kind.__name__.lower()}__" * has_scaler
    grid = {f"{prefix}C": [3, 0.01, 0.3], f"{prefix}loss": kind.losses}
    options = {"cv": 3, "return_train_score": True}
    expected = model_selection.GridSearchCV(estimator, grid, **options).fit(X, y)
    solves = spy(monkeypatch, driver, "solve")
    found = jaxsmo.GridSearchCV(estimator, grid, **options).fit(X, y)
    for name in ("mean_test_score", "mean_train_score"):
        assert_allclose(found.cv_results_[name], expected.cv_results_[name], atol=1e-5)
    assert [call.arguments[2].any() for call in solves] == [False, True, True] * 6 + [False]


def test_the_other_searches_take_linear_models():
    (X, y), model, weight = table(LinearSVC), LinearSVC(tol=1e-10), 1 + np.arange(120) % 3
    for name, options in {
        "cross_val_score": {"params": {"sample_weight": weight}, "scoring": "f1_macro"},
        "cross_val_predict": {"method": "decision_function"},
        "permutation_test_score": {"n_permutations": 3},
    }.items():
        found, expected = (
            np.hstack(getattr(library, name)(model, X, y, **options))
            for library in (jaxsmo, model_selection)
        )
        assert_allclose(found, expected, atol=1e-6)
    path = jaxsmo.regularization_path(model, X, y, [0.1, 5], cv=3)
    assert_allclose(path.models[1].coef_, LinearSVC(C=5, tol=1e-10).fit(X, y).coef_, atol=1e-4)


def test_a_search_records_a_candidate_that_fails_or_stops_short():
    X, y = table(LinearSVC)
    grid = [{"penalty": ["l1", "l2"]}, {"max_iter": [0]}, {"class_weight": [{7: 2}]}]
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        scores = jaxsmo.GridSearchCV(LinearSVC(), grid).fit(X, y).cv_results_["mean_test_score"]
    assert np.isnan(scores).tolist() == [True, False, False, True]
    assert sum(warning.category is ConvergenceWarning for warning in seen) == 5


@pytest.mark.parametrize(
    ("model", "is_sparse"),
    [
        (LinearSVC(), True),
        (LinearSVC(loss="hinge", fit_intercept=False), False),
        (LinearSVR(), True),
    ],
)
def test_an_accelerator_reaches_the_hosts_optimum(model, is_sparse, monkeypatch, matrix_free):
    X, y = documents(type(model), 300, 500)
    X = X if is_sparse else X.toarray()
    expected = clone(model).set_params(device="cpu", tol=1e-8).fit(X, y).objective_
    pretend(monkeypatch, "gpu")
    runs = spy(monkeypatch, DeviceLinearEngine, "run")
    found = clone(model).set_params(device="gpu").fit(X, y)
    assert runs and found.converged_
    assert_allclose(found.objective_, expected, rtol=1e-4)
    assert found.objective_.sum() == pytest.approx(primal_objective(found, X, y), rel=1e-10)


def test_a_tensor_on_the_accelerator_is_used_in_place(monkeypatch, matrix_free):
    X, y = table(LinearSVC)
    expected = LinearSVC(tol=1e-10, device="cpu").fit(X, y).decision_function(X)
    pretend(monkeypatch, "gpu")
    pretend_tensors(monkeypatch)
    copies = spy(monkeypatch, jaxsmo.gram.remote.DeviceMatrix, "fetch")
    model = LinearSVC(tol=1e-10).fit(Tensor(X), Tensor(y))
    assert_allclose(model.decision_function(Tensor(X)), expected, atol=1e-4)
    assert not copies
