"""The benchmark's judge is itself judged by LIBSVM, whose stopping rule is the same gap."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn import svm

import jaxsmo
from experiments.benchmark.check import true_gap
from experiments.benchmark.data import Clusters

MODELS = ["SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM"]


def problem(name, classes=2, seed=0):
    X, y, _, _ = Clusters(90, 4, classes, distance=1.5, test_rows=1).load(seed=seed)
    return X, y + np.sin(X[:, 0]) if "SVR" in name else y


@given(
    name=st.sampled_from(MODELS),
    classes=st.integers(2, 4),
    seed=st.integers(0, 1000),
    form=st.sampled_from([np.asarray, sparse.csr_matrix]),
)
def test_a_tight_fit_has_no_gap_and_a_loose_one_has(name, classes, seed, form):
    X, y = problem(name, classes, seed)
    tight, loose = (getattr(svm, name)(gamma=0.5, tol=tol).fit(form(X), y) for tol in (1e-7, 0.1))
    gap, is_exact = true_gap(tight, form(X), y)
    assert gap < 1e-4 and is_exact
    assert true_gap(loose, form(X), y)[0] > 1e-2


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_the_gap_equals_the_textbook_formula(kernel):
    X, y = problem("SVC")
    model = svm.SVC(kernel=kernel, gamma=0.5, C=2, tol=0.3).fit(X, y)
    signs, alpha = 2 * y - 1, np.zeros(len(y))
    alpha[model.support_] = np.abs(model.dual_coef_[0])
    errors = signs - model.decision_function(X)
    up, low = np.where(y, alpha < 2, alpha > 0), np.where(y, alpha > 0, alpha < 2)
    assert true_gap(model, X, y)[0] == pytest.approx(errors[up].max() - errors[low].min())


@pytest.mark.parametrize(
    ("name", "options"), [*((name, {}) for name in MODELS), ("SVC", {"multi_class": "ovr"})]
)
def test_it_agrees_with_the_gap_that_jaxsmo_reports(name, options):
    X, y = problem(name, classes=3)
    model = getattr(jaxsmo, name)(gamma=0.5, tol=0.02, **options).fit(X, y)
    assert true_gap(model, X, y)[0] == pytest.approx(model.kkt_gap_, abs=2e-4)


@pytest.mark.parametrize("fault", [lambda c: 2 * c, np.abs, lambda c: c * np.nan])
def test_an_infeasible_model_has_an_infinite_gap(fault):
    X, y = problem("SVC")
    model = svm.SVC(gamma=0.5).fit(X, y)
    model.dual_coef_ = fault(model.dual_coef_)
    assert true_gap(model, X, y)[0] == np.inf


def test_a_sample_of_the_rows_gives_a_lower_bound_and_says_so():
    X, y = problem("SVC", classes=3)
    model = svm.SVC(gamma=0.5, tol=0.3).fit(X, y)
    gap, is_exact = true_gap(model, X, y, most_values=45 * len(model.support_))
    assert 0 < gap <= true_gap(model, X, y)[0] and not is_exact
