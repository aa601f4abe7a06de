"""Kinds of input on which SVM libraries have returned wrong models, hung or crashed."""

import _thread
import pickle
import threading

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics.pairwise import rbf_kernel

from jaxsmo import SVC, SVR, NuSVC, NuSVR, OneClassSVM
from jaxsmo.kernels import RBF
from jaxsmo.solvers.settings import Settings
from tests.truth import true_gap

_r = np.random.default_rng(0)
X = _r.normal(size=(60, 2))
y = (X[:, 0] + 0.5 * _r.normal(size=60) > 0).astype(int)
MODELS = [SVC, NuSVC, SVR, NuSVR, OneClassSVM]
every_model = pytest.mark.parametrize("Model", MODELS)
every_solver = pytest.mark.parametrize("solver", ["block", "pairwise"])


def scores(model, rows):
    return getattr(model, "decision_function", model.predict)(rows)


def large(n=2500, seed=1):
    """Too many rows to be solved whole, so that the block driver works in float32."""
    r = np.random.default_rng(seed)
    rows = r.normal(size=(n, 2))
    return rows, (rows[:, 0] + 0.5 * r.normal(size=n) > 0).astype(int)


@every_solver
@pytest.mark.parametrize("Model", [SVC, NuSVC, SVR, NuSVR])
def test_linear_kernel_ignores_an_offset(Model, solver, form):
    model = Model(kernel="linear", tol=1e-6, solver=solver)
    expected = scores(clone(model).fit(X, y), X)
    assert_allclose(scores(model.fit(form(X + 1e5), y), form(X + 1e5)), expected, atol=1e-4)


@every_solver
@every_model
def test_rbf_ignores_a_timestamp_offset(Model, solver, form):
    model = Model(gamma=0.5, tol=1e-6, solver=solver)
    expected = scores(clone(model).fit(X, y), X)
    assert_allclose(scores(model.fit(form(X + 1e8), y), form(X + 1e8)), expected, atol=1e-4)


def test_rbf_on_clusters_far_apart(form):
    rows = X + 1e8 * (np.arange(60) % 2)[:, None]
    model = SVC(gamma=0.5).fit(form(rows), y)
    assert model.converged_ and true_gap(model, rows, y) <= 1e-3


@every_solver
@pytest.mark.parametrize("Model", [SVC, SVR, NuSVR])
def test_unscaled_linear_reaches_the_optimum(Model, solver):
    model = Model(kernel="linear", solver=solver).fit(X * 1000, y)
    assert model.converged_ and true_gap(model, X * 1000, y) <= 1e-3


@pytest.mark.parametrize("Model", [SVC, SVR])
def test_columns_of_very_different_scales(Model):
    rows, labels = large()
    rows = rows * [1e-2, 1e3]
    model = Model(kernel="linear", C=100).fit(rows, labels)
    assert model.converged_ and true_gap(model, rows, labels) <= 1e-3


@every_solver
def test_tiny_gamma_with_huge_c_tends_to_the_linear_fit(solver):
    linear = SVC(kernel="linear", C=2).fit(X, y).decision_function(X)
    model = SVC(C=1e8, gamma=1e-8, solver=solver).fit(X, y)
    assert_allclose(model.decision_function(X), linear, atol=0.05)


@every_model
@pytest.mark.parametrize("degree", [30, 300])
def test_huge_polynomial_is_solved_or_refused(Model, degree):
    try:
        model = Model(kernel="poly", degree=degree, gamma=1).fit(X * 10, y)
    except ValueError as error:
        assert "kernel's values" in str(error)
    else:
        assert model.converged_ and true_gap(model, X * 10, y) <= 1e-3


@every_solver
@every_model
def test_tolerance_below_rounding_ends_and_says_so(Model, solver):
    with pytest.warns(ConvergenceWarning, match="KKT gap of .*rounding"):
        model = Model(tol=1e-17, gamma=0.5, solver=solver).fit(X, y)
    assert not model.converged_ and model.fit_status_ == 1
    assert true_gap(model, X, y) < 1e-12


@every_model
@pytest.mark.parametrize("kernel", ["rbf", "precomputed"])
def test_zero_weights_leave_rows_out(Model, kernel):
    weight = np.r_[np.zeros(5), -np.ones(5), np.ones(50)]
    data = rbf_kernel(X) if kernel == "precomputed" else X
    rest = data[10:, 10:] if kernel == "precomputed" else X[10:]
    model = Model(kernel=kernel, tol=1e-9).fit(data, y, sample_weight=weight)
    expected = Model(kernel=kernel, tol=1e-9).fit(rest, y[10:])
    assert_array_equal(model.support_, expected.support_ + 10)
    assert_allclose(scores(model, data[10:]), scores(expected, rest), atol=1e-7)


@every_model
def test_scale_gamma_follows_the_weights(Model, form):
    rows, weight = X.copy(), np.arange(60) % 4
    rows[0] = 1e3
    model = Model(tol=1e-9).fit(form(rows), y, sample_weight=weight)
    repeated = Model(tol=1e-9).fit(rows.repeat(weight, 0), y.repeat(weight))
    assert_allclose(scores(model, X), scores(repeated, X), atol=1e-6)


@pytest.mark.parametrize("Model", [SVC, NuSVC])
@pytest.mark.parametrize("multi_class", ["ovo", "ovr"])
def test_a_class_with_no_weight_is_never_predicted(Model, multi_class):
    labels = np.where(np.arange(60) < 15, 0, y + 1)
    model = Model(multi_class=multi_class, probability=True, tol=1e-8)
    model.fit(X, labels, sample_weight=labels != 0)
    assert_array_equal(model.classes_, [0, 1, 2])
    assert_array_equal(model.predict(X), Model(tol=1e-8).fit(X[15:], labels[15:]).predict(X))
    assert_array_equal(model.decision_function(X).argmax(1), model.predict(X))
    assert model.predict_proba(X)[:, 0].max() < 1e-5


def test_nu_svc_honours_class_weights():
    model = NuSVC(class_weight={1: 2}, gamma=0.5, tol=1e-9).fit(X, y)
    repeated = NuSVC(gamma=0.5, tol=1e-9).fit(X.repeat(y + 1, 0), y.repeat(y + 1))
    assert_allclose(model.decision_function(X), repeated.decision_function(X), atol=1e-6)


def test_infeasible_nu_names_the_largest_feasible():
    labels = np.arange(60) < 5
    with pytest.raises(ValueError, match=r"largest feasible nu is 0\.166667"):
        NuSVC().fit(X, labels)
    assert NuSVC(nu=1 / 6, gamma=5).fit(X, labels).converged_


@every_solver
def test_collapsed_margin_is_refused(solver):
    with pytest.raises(ValueError, match="nu is too small"):
        NuSVC(kernel="linear", nu=0.05, solver=solver).fit(X, y)


@every_solver
def test_one_class_tolerance_scales_with_a_tiny_nu(solver):
    model = OneClassSVM(nu=1e-5, gamma=0.5, solver=solver).fit(X)
    assert model.n_iter_ > 0 and true_gap(model, X) <= 1e-3
    assert (model.predict(X) == 1).all()


def test_one_class_with_nu_one():
    model = OneClassSVM(nu=1).fit(X)
    assert model.converged_ and len(model.support_) == 60
    assert_allclose(model.decision_function(X).max(), 1e-3)


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_no_support_vectors_is_a_valid_model(form, kernel):
    model = SVR(kernel=kernel).fit(form(X), np.r_[np.zeros(59), 0.1])
    assert model.dual_coef_.shape == (1, 0)
    assert_allclose(pickle.loads(pickle.dumps(model)).predict(form(X)), 0.05)


def _with_duplicate_entries(rows):
    csr = sparse.csr_array(rows)
    return sparse.csr_array((csr.data.repeat(2) / 2, csr.indices.repeat(2), csr.indptr * 2))


def _unsorted_int64(rows):
    csr = sparse.csr_array(rows[:, ::-1])
    csr.indices, csr.indptr = 1 - csr.indices.astype(np.int64), csr.indptr.astype(np.int64)
    return sparse.csr_array((csr.data, csr.indices, csr.indptr))


def _read_only(rows):
    rows = rows.copy()
    rows.flags.writeable = False
    return rows


SPARSE_FORMS = [_with_duplicate_entries, _unsorted_int64, sparse.coo_array, sparse.csc_matrix]


@pytest.mark.parametrize("form", [*SPARSE_FORMS, _read_only, np.asfortranarray, np.ndarray.tolist])
@pytest.mark.parametrize("kernel", ["rbf", "linear", "laplacian"])
def test_every_container_gives_the_dense_result(form, kernel):
    reference = SVC(kernel=kernel, tol=1e-9).fit(X, y)
    expected, data = reference.decision_function(X), form(X)
    before = pickle.dumps(data.data if sparse.issparse(data) else data)
    model = SVC(kernel=kernel, tol=1e-9).fit(data, y)
    for fitted, rows in ((model, data), (model, X), (reference, data)):
        assert_allclose(fitted.decision_function(rows), expected, atol=1e-7)
    assert pickle.dumps(data.data if sparse.issparse(data) else data) == before


@pytest.mark.parametrize(
    "rows",
    [(X * 50 + 128).astype(np.uint8), X > 0, jnp.asarray(X), pd.DataFrame(X, columns=["a", "b"])],
)
def test_every_dtype_is_read_as_float64(rows):
    plain = np.asarray(rows, float)
    expected = SVC().fit(plain, y).decision_function(plain)
    assert_array_equal(SVC().fit(rows, y).decision_function(rows), expected)


def test_asymmetric_kernels_are_refused_but_rounding_is_not():
    K = rbf_kernel(X)
    with pytest.raises(ValueError, match="not symmetric"):
        SVC(kernel="precomputed").fit(K + np.triu(K, 1), y)
    with pytest.raises(ValueError, match="not symmetric"):
        SVC(kernel=lambda A, B: A @ B.T + A[:, :1]).fit(X, y)
    assert SVC(kernel="precomputed").fit(K + 1e-7 * np.triu(K, 1), y).converged_


@every_solver
@pytest.mark.parametrize("Model", [SVC, SVR, OneClassSVM])
def test_indefinite_and_flat_problems_end_at_a_kkt_point(Model, solver):
    noise = np.random.default_rng(1).normal(size=(60, 60))
    twins = np.r_[X[:30], X[:30]], np.arange(60) // 30
    for kernel, data in (
        ("precomputed", (noise + noise.T, y)),
        ("sigmoid", (X * 3, y)),
        ("rbf", twins),
    ):
        model = Model(kernel=kernel, gamma=1.0, solver=solver).fit(*data)
        assert model.converged_ and true_gap(model, *data) <= 1e-3


@pytest.mark.parametrize(
    "labels",
    [
        np.array(["no", "yes"])[y],
        np.array(["no", "yes"], object)[y],
        y.astype(bool),
        pd.Series(np.array(["no", "yes"])[y], dtype="category"),
        y + 2**62,
    ],
)
def test_labels_come_back_unchanged(labels):
    classes = np.unique(np.asarray(labels))
    predicted = SVC().fit(X, labels).predict(X)
    assert predicted.dtype == classes.dtype
    assert_array_equal(predicted, classes[SVC().fit(X, y).predict(X)])


def test_a_row_scores_the_same_alone_or_among_many():
    model = SVC(C=1000, gamma=0.5).fit(*large())
    many = np.random.default_rng(2).normal(size=(100_000, 2))
    together = model.decision_function(many)
    alone = [model.decision_function(many[[row]])[0] for row in (0, 4321, 99_999)]
    assert_allclose(alone, together[[0, 4321, 99_999]], atol=1e-8)
    # Labels are found in float32, and must still be those of the float64 scores.
    assert_array_equal(model.predict(many), together >= 0)


@pytest.mark.parametrize("classes", [2, 3])
def test_an_interrupt_ends_the_fit_and_the_next_one_works(classes, monkeypatch):
    rows, labels = large(5000)
    labels[: 1500 * (classes - 2)] = 2
    once, original = threading.Lock(), Settings.limit_reached

    def interrupt(self, steps):
        if once.acquire(blocking=False):
            _thread.interrupt_main()
        return original(self, steps)

    model = SVC().fit(X, y)
    before = model.decision_function(X)
    monkeypatch.setattr(Settings, "limit_reached", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fit(rows, labels)
    assert_array_equal(model.decision_function(X), before)
    assert model.fit(rows, labels).converged_


@pytest.mark.parametrize(
    ("params", "data", "name"),
    [
        ({}, (np.where(X > 2, np.nan, X), y), "X"),
        ({}, (np.where(X > 2, np.inf, X), y), "X"),
        ({}, (X[:0], y[:0]), "X"),
        ({}, (X[:, 0], y), "X"),
        ({}, (X.astype(str).astype(object) + "x", y), "X"),
        ({}, (X * 1e200, y), "X"),
        ({}, (X, np.where(y, np.nan, 0)), "y"),
        ({}, (X, 0 * y), "y"),
        ({}, (X, y[1:]), "y"),
        ({}, (X, X[:, 0]), "y"),
        ({}, (X, y, np.ones(3)), "sample_weight"),
        ({}, (X, y, np.full(60, np.nan)), "sample_weight"),
        ({}, (X, y, np.zeros(60)), "sample_weight"),
        *(
            ({name: value}, (X, y), name)
            for name, value in [
                ("C", 0),
                ("C", -1),
                ("C", np.nan),
                ("tol", 0),
                ("gamma", -1),
                ("kernel", "gaussian"),
                ("multi_class", "all"),
                ("selection", "best"),
                ("cache_size", 0),
                ("class_weight", {0: -1}),
                ("device", "abacus"),
            ]
        ),
    ],
)
def test_bad_input_is_named(params, data, name):
    with pytest.raises(ValueError, match=rf"\b{name}\b"):
        SVC(**params).fit(*data)


@pytest.mark.parametrize(("multi_class", "limit"), [("ovo", "1,000"), ("ovr", "10,000")])
def test_an_id_column_as_the_label_is_refused(multi_class, limit):
    with pytest.raises(ValueError, match=f"20,000 classes.*{limit}"):
        SVC(multi_class=multi_class).fit(np.zeros((20_000, 1)), np.arange(20_000))


@every_solver
def test_hard_margin(solver):
    separable = X[:, 0] > 0
    model = SVC(C=np.inf, kernel="linear", solver=solver).fit(X, separable)
    assert_allclose(np.min((2 * separable - 1) * model.decision_function(X)), 1, atol=1e-3)
    for data in ((X, y), large()):
        with pytest.raises(ValueError, match="hard margin"):
            SVC(C=np.inf, kernel="linear").fit(*data)
    with pytest.raises(ValueError, match="hard margin"):
        SVC(C=np.inf, solver=solver).fit(np.r_[X, X[:1]], np.r_[y, 1 - y[0]])


@pytest.mark.parametrize("kernel", ["rbf", "laplacian"])
@pytest.mark.parametrize("far", [slice(1), slice(40)])
def test_outliers_do_not_spoil_the_other_rows(kernel, form, far):
    rows, near = X.copy(), X.copy()
    rows[far, 0], near[far, 0] = 9.97e36, 1e3
    model, expected = (SVC(kernel=kernel, gamma=0.5, tol=1e-8) for _ in range(2))
    scored = model.fit(form(rows), y).decision_function(form(rows))
    assert_allclose(scored, expected.fit(near, y).decision_function(near), atol=1e-6)


@pytest.mark.parametrize("count", [300, 2500])
@pytest.mark.parametrize("distance", [80, 400, 3000])
def test_a_few_far_support_vectors_leave_the_optimum_verified(count, distance):
    rows, labels = large(count)
    rows[:4] = 0.3 * rows[:4] + distance
    labels[:4] = labels.min(), labels.max(), labels.min(), labels.max()
    model = SVC(gamma=0.5, C=100, tol=1e-6).fit(rows, labels)
    assert {0, 1, 2, 3} & set(model.support_)
    assert model.converged_ and true_gap(model, rows, labels) <= 1e-6


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_many_classes_on_few_wide_rows(form):
    generator = np.random.default_rng(0)
    rows = generator.normal(size=(150, 3000)) * (generator.random((150, 3000)) < 0.01)
    labels = np.arange(150) % 15
    model = SVC(gamma=0.02, C=3).fit(form(rows), labels)
    assert model.converged_ and true_gap(model, rows, labels) <= 1e-3


def test_a_far_row_on_the_right_side_leaves_the_linear_fit_alone():
    model = SVC(kernel="linear", tol=1e-6).fit(np.r_[X, [[1e10, 0]]], np.r_[y, 1])
    assert_allclose(model.coef_, SVC(kernel="linear", tol=1e-6).fit(X, y).coef_, atol=1e-4)


def test_sparse_rows_with_an_offset_and_a_gamma_for_each_column(kept_sparse):
    model = SVC(kernel=RBF(np.array([0.5, 0.5])), tol=1e-6).fit(sparse.csr_array(X + 1e8), y)
    expected = SVC(gamma=0.5, tol=1e-6).fit(X, y).decision_function(X)
    assert_allclose(model.decision_function(X + 1e8), expected, atol=1e-4)


@pytest.mark.parametrize("count", [300, 1700])
def test_a_matrix_with_rounding_asymmetry_is_verified_as_given(count):
    rows, labels = large(count)
    K = rbf_kernel(rows, gamma=5) + 1e-6 * np.random.default_rng(0).normal(size=(count, count))
    model = SVC(kernel="precomputed", C=100).fit(K, labels)
    assert model.converged_ and true_gap(model, K, labels) <= 1e-3


def test_a_tolerance_below_rounding_is_not_blamed_on_a_polynomial():
    with pytest.warns(ConvergenceWarning, match="rounding"):
        SVC(kernel="poly", tol=1e-17).fit(X, y)


def test_sparse_scale_gamma_equals_dense_on_a_constant_and_an_ignored_outlier():
    assert SVC().fit(sparse.csr_array(0 * X + 0.1), y).kernel_.gamma == 1
    rows, weight = np.r_[[[1e200, 0]], X[1:]], np.arange(60) > 0
    model = SVC().fit(sparse.csr_array(rows), y, weight)
    assert model.kernel_.gamma == pytest.approx(0.5 / X[1:].var())


def test_cosine_labels_ignore_a_tiny_scale():
    model, many = SVC(kernel="cosine").fit(*large()), large(40_000, seed=2)[0]
    assert_array_equal(model.predict(many * 1e-25), model.decision_function(many) >= 0)
