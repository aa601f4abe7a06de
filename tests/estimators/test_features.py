"""What the estimators offer beyond scikit-learn's, and the promises that every fit keeps."""

import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from libsvm import svmutil
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.datasets import load_iris, make_classification
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import log_loss
from sklearn.metrics.pairwise import rbf_kernel

from jaxsmo import SVC, SVR, NuSVC, NuSVR, OneClassSVM
from jaxsmo.runtime.backend import Backend
from tests import random_problems
from tests.truth import true_gap

_r = np.random.default_rng(0)
X = _r.normal(size=(2400, 5))
signal = X[:, 0] * X[:, 1] + X[:, 2] + 0.3 * _r.normal(size=len(X))
y = signal > 0
classes = np.digitize(signal, [-0.6, 0.6])


@pytest.mark.parametrize("seed", range(100, 150))
def test_no_false_convergence_on_random_hard_problems(seed):
    result = random_problems.outcome(*random_problems.draw(seed, sizes=(8, 20, 60, 150)))
    assert result == "converged" or "rounding" in result or "nu is too small" in result


@pytest.mark.parametrize("C", [1, 3e3])
def test_reported_gap_is_the_true_one(C):
    model = SVC(C=C, gamma=0.1).fit(X, y)
    assert model.converged_ and model.kkt_gap_ == pytest.approx(true_gap(model, X, y), abs=2e-5)
    assert true_gap(model, X, y) <= 1e-3


def test_multi_label_and_multi_output_equal_separate_fits():
    labels, targets = np.c_[y, X[:, 3] > 0, 0 * y][:200], np.c_[signal, X[:, 3]][:200]
    rows = X[:200]
    classifier = SVC(tol=1e-8, probability=True).fit(rows, labels)
    regressor = SVR(tol=1e-8).fit(rows, targets)
    for k in range(2):
        alone = SVC(tol=1e-8).fit(rows, labels[:, k])
        assert_allclose(
            classifier.decision_function(X)[:, k], alone.decision_function(X), atol=1e-6
        )
        assert_array_equal(classifier.predict(X)[:, k], alone.predict(X))
        expected = SVR(tol=1e-8).fit(rows, targets[:, k]).predict(X)
        assert_allclose(regressor.predict(X)[:, k], expected, atol=1e-6)
    assert not classifier.predict(X)[:, 2].any() and classifier.predict_proba(X)[:, 2].max() < 1e-9


@pytest.mark.parametrize(
    ("Model", "targets"),
    [(SVC, y), (SVC, classes), (NuSVC, y), (SVR, signal), (NuSVR, signal), (OneClassSVM, y)],
)
def test_warm_start_reaches_the_same_optimum_sooner(Model, targets):
    model = Model(warm_start=True, gamma=0.2).fit(X[:1000], targets[:1000])
    assert np.sum(model.fit(X[:1000], targets[:1000]).n_iter_) == 0
    if hasattr(model, "C"):
        model.C = 0.95
    model.fit(X[:1010], targets[:1010])
    cold = Model(**model.get_params()).fit(X[:1010], targets[:1010])
    assert true_gap(model, X[:1010], targets[:1010]) <= 1e-3
    assert model.objective_ == pytest.approx(cold.objective_, rel=1e-4)
    assert np.sum(model.n_iter_) < np.sum(cold.n_iter_)
    assert model.fit(X[:40], targets[:40]).converged_


@pytest.mark.parametrize("solver", ["block", "pairwise"])
@pytest.mark.parametrize("count", [100, 2400])
@pytest.mark.parametrize(("limit", "value"), [("max_time", 1e-9), ("max_iter", 20)])
def test_limits_give_a_usable_model_marked_as_not_converged(limit, value, count, solver):
    with pytest.warns(ConvergenceWarning, match=limit):
        model = SVC(gamma=0.2, solver=solver, **{limit: value}).fit(X[:count], y[:count])
    assert not model.converged_ and model.fit_status_ == 1 and model.n_iter_[0] <= 20
    assert model.kkt_gap_ == pytest.approx(true_gap(model, X[:count], y[:count]), rel=1e-4)
    assert model.score(X, y) > (0.6 if limit == "max_iter" else 0.45)


@pytest.mark.parametrize("count", [2, 4])
def test_probabilities_are_as_good_as_libsvms(count):
    data, labels = make_classification(900, 6, n_informative=4, n_classes=count, random_state=0)
    theirs = svmutil.svm_train(labels[:400], data[:400], "-b 1 -g 0.1 -q")
    expected = np.array(svmutil.svm_predict([], data[400:], theirs, "-b 1 -q")[2])
    expected = expected[:, np.argsort(theirs.get_labels())]
    for multi_class in ("ovr", "ovo"):
        model = SVC(gamma=0.1, probability=True, multi_class=multi_class).fit(
            data[:400], labels[:400]
        )
        probabilities = model.predict_proba(data[400:])
        assert_allclose(probabilities.sum(1), 1)
        assert log_loss(labels[400:], probabilities) < 1.15 * log_loss(labels[400:], expected)
    assert np.abs(probabilities - expected).mean() < 0.02
    assert_allclose(np.exp(model.predict_log_proba(data[400:])), probabilities)
    assert not hasattr(SVC(), "predict_proba")


@pytest.mark.parametrize("Model", [SVC, NuSVC])
def test_probabilities_with_a_class_of_one_row(Model):
    data, labels = load_iris(return_X_y=True)
    model = Model(probability=True, **({"nu": 0.03} if Model is NuSVC else {}))
    assert_allclose(model.fit(data[:101], labels[:101]).predict_proba(data).sum(1), 1)


@pytest.mark.parametrize("count", [100, 1700])
def test_callable_kernels_in_numpy_and_jax(count):
    def in_jax(A, B):
        return jnp.exp(-0.2 * ((jnp.asarray(A)[:, None] - B) ** 2).sum(-1))

    def in_numpy(A, B):
        assert max(len(A), len(B)) <= 1024
        return rbf_kernel(A, B, gamma=0.2)

    expected = SVC(gamma=0.2, tol=1e-8).fit(X[:count], y[:count]).decision_function(X[:50])
    for kernel, form in (
        (in_jax, np.asarray),
        (in_numpy, np.asarray),
        (in_numpy, np.ndarray.tolist),
    ):
        model = SVC(kernel=kernel, tol=1e-8).fit(form(X[:count]), y[:count])
        assert_allclose(model.decision_function(form(X[:50])), expected, atol=1e-6)


def test_a_callable_kernel_on_strings():
    def shared_letters(A, B):
        return [[len(set(a) & set(b)) for b in B] for a in A]

    model = SVC(kernel=shared_letters).fit(["abc", "abd", "xyz", "wxy"], [0, 0, 1, 1])
    assert model.predict(["cab", "zyx"]).tolist() == [0, 1]
    with pytest.raises(ValueError, match="kernel returned shape"):
        SVC(kernel=lambda A, B: A).fit(X[:50], y[:50])


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_a_million_columns_are_never_made_dense(kernel):
    r, n = np.random.default_rng(0), 1700
    labels = r.integers(2, size=n)
    words = np.c_[
        r.integers(10**6, size=(n, 20)), r.integers(30, size=(n, 5)) + 30 * labels[:, None]
    ]
    data = sparse.csr_array(
        (np.full(words.size, 0.2), words.ravel(), np.arange(n + 1) * 25), (n, 10**6)
    )
    tracemalloc.start()
    model = SVC(kernel=kernel, gamma=1.0).fit(data, labels)
    accuracy, peak = model.score(data, labels), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert model.converged_ and accuracy == 1 and peak < 8 * n * 10**6 / 50
    assert sparse.issparse(model.support_vectors_) and sparse.issparse(model.dual_coef_)


@pytest.mark.parametrize("multi_class", ["ovo", "ovr"])
def test_any_cache_size_gives_the_optimum(multi_class):
    wide = X @ np.random.default_rng(1).normal(size=(5, 500))
    for options in ({"cache_size": 0.001}, {"cache_size": 3}, {"shrinking": False}):
        model = SVC(gamma=1e-3, multi_class=multi_class, **options).fit(wide, classes)
        assert model.converged_ and true_gap(model, wide, classes) <= 1e-3


def test_fits_repeat_exactly_and_are_safe_in_threads():
    def fit(C):
        model = SVC(C=C, probability=True).fit(X, classes)
        return np.r_[model.dual_coef_.ravel(), model.probA_]

    expected = [fit(C) for C in (1, 2)]
    with ThreadPoolExecutor(4) as pool:
        for actual, wanted in zip(pool.map(fit, [1, 2] * 2), expected * 2, strict=True):
            assert_array_equal(actual, wanted)


def test_new_parameters_and_similar_shapes_compile_nothing(caplog):
    SVC(gamma=0.2).fit(X[:200], y[:200]).predict(X[:100])
    with jax.log_compiles():
        SVC(C=1.5, gamma=0.25, tol=1e-4).fit(X[:190, :3], y[:190]).predict(X[:90, :3])
    assert not [record for record in caplog.records if "ompil" in record.getMessage()]


def test_a_batch_that_cannot_fit_is_refused_with_its_size(monkeypatch):
    monkeypatch.setattr("jaxsmo._util.memory.host_memory", lambda: 10**8)
    with pytest.raises(ValueError, match=r"would take about 0\.1 GiB"):
        SVC(multi_class="ovr").fit(X, np.arange(len(X)) % 800)


def test_verbose_shows_the_path_and_a_bar_with_the_gap(capsys):
    SVC(verbose=True).fit(X, classes)
    shown = capsys.readouterr().err
    assert "3/3" in shown and "gap=" in shown
    assert "running on the" in shown and "3 problems by the" in shown


def test_importing_starts_no_back_end_and_fitting_changes_no_setting():
    program = """
import sys, jaxsmo
assert "jax" not in sys.modules
import jax
before = dict(jax.config.values)
from jaxsmo import *
jax.config.update("jax_num_cpu_devices", 2)  # an error once a back end has started
SVC().fit([[0.0], [1.0]], [0, 1])
assert dict(jax.config.values) == before | {"jax_num_cpu_devices": 2}
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_probability_folds_that_are_cut_short_are_reported():
    model = SVC(probability=True, warm_start=True).fit(X[:200], y[:200])
    with pytest.warns(ConvergenceWarning, match="max_time"):
        assert not model.set_params(max_time=1e-9).fit(X[:200], y[:200]).converged_


def test_a_callable_kernel_on_lists_of_numbers_gets_lists_for_one_row_too():
    def shared(A, B):
        assert all(type(row) is list for row in A)
        return [[len(set(a) & set(b)) for b in B] for a in A]

    model = SVC(kernel=shared).fit([[1, 2], [1, 2, 3], [7], [7, 8]], [0, 0, 1, 1])
    assert model.predict([[7, 9]]).tolist() == [1]


def test_few_very_wide_rows_need_operands_of_only_their_own_size(monkeypatch):
    sizes, run = [], Backend.run

    def recording(self, function, *arguments, **static):
        sizes.extend(np.size(leaf) for leaf in jax.tree.leaves(arguments))
        return run(self, function, *arguments, **static)

    monkeypatch.setattr(Backend, "run", recording)
    X, y = np.random.default_rng(0).normal(size=(10, 60_000)), np.arange(10) % 2
    assert true_gap(SVC(gamma=1e-5).fit(X, y), X, y) <= 1e-3
    assert max(sizes) <= 128 * 62_000


def test_a_fit_works_with_jit_disabled():
    X, y = np.array([[0.0], [1.0], [3.0], [4.0]]), [0, 0, 1, 1]
    with jax.disable_jit():
        model = SVC(kernel="linear", C=10).fit(X, y)
    np.testing.assert_allclose([model.coef_[0, 0], model.intercept_[0]], [1, -2], atol=1e-3)
