"""The same answers as scikit-learn, in its shapes, signs and order."""

import pickle
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import config_context, svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_iris
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_selection import RFE
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import jaxsmo
from tests.truth import dense, true_gap

NAMES = ["SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM"]
IRIS = load_iris(return_X_y=True)


def draw(seed, n, classes):
    r = np.random.default_rng(seed)
    y = r.permutation(n) % classes
    X = (r.normal(size=(n, 5)) + r.normal(size=(classes, 5))[y]) * (r.random((n, 5)) < 0.7)
    return X, y, r.uniform(0.5, 2, n)


def assert_same_model(ours, theirs, X, atol):
    method = "decision_function" if hasattr(theirs, "decision_function") else "predict"
    expected = getattr(theirs, method)(X)
    assert_allclose(getattr(ours, method)(X), expected, atol=atol * max(1, np.abs(expected).max()))


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=20)
@given(
    seed=st.integers(0, 10**6),
    kernel=st.sampled_from(["linear", "poly", "rbf", "precomputed"]),
    is_sparse=st.booleans(),
    is_weighted=st.booleans(),
    classes=st.integers(2, 4),
)
def test_decision_values_match(name, seed, kernel, is_sparse, is_weighted, classes):
    X, y, weight = draw(seed, 60, classes)
    params = {"kernel": kernel, "gamma": 0.3, "coef0": 1.0, "tol": 1e-8}
    if "SVC" in name:
        params["decision_function_shape"] = "ovo"
    # If nu x rows is a whole number, no variable need be free and the intercept is not unique.
    params |= {"nu": 0.87} if name.startswith("Nu") else {}
    y = y + X[:, 0] ** 2 if "SVR" in name else y
    X = X + 1 if name == "OneClassSVM" else X
    X = (
        (X @ X.T + 1) ** 2 / 9
        if kernel == "precomputed"
        else sparse.csr_matrix(X)
        if is_sparse
        else X
    )
    weight = weight if is_weighted else None
    ours = getattr(jaxsmo, name)(**params).fit(X, y, sample_weight=weight)
    theirs = getattr(svm, name)(**params).fit(X, y, sample_weight=weight)
    assert ours.converged_
    assert_same_model(ours, theirs, X, 2e-4)  # LIBSVM keeps kernel values in float32


@pytest.mark.parametrize("name", NAMES)
def test_the_block_driver_matches_at_size(name, form):
    X, y, weight = draw(1, 2400, 2 if "Nu" in name else 3)
    y = y + X[:, 0] if "SVR" in name else y
    ours = getattr(jaxsmo, name)(gamma=0.5, tol=1e-6).fit(form(X), y, sample_weight=weight)
    theirs = getattr(svm, name)(gamma=0.5, tol=1e-6).fit(X, y, sample_weight=weight)
    assert ours.converged_ and true_gap(ours, X, y, weight) <= 1e-6
    assert_same_model(ours, theirs, X[:300], 2e-4)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_attributes_match(name, classes, kernel, form):
    X, y, _ = draw(2, 48, classes)
    X, y = form(X + 2), y + X[:, 1] ** 2 if "SVR" in name else y * 10 - 5
    params = {"kernel": kernel, "tol": 1e-9}
    params |= {"SVC": {"class_weight": {-5: 2.0}}, "NuSVC": {"nu": 0.8}}.get(name, {})
    ours, theirs = (getattr(library, name)(**params).fit(X, y) for library in (jaxsmo, svm))
    names = {key for key in vars(theirs) if key[0] != "_" == key[-1] and key != "n_iter_"} | {
        "n_support_"
    }
    for attribute in names | ({"coef_"} if kernel == "linear" else set()):
        actual, expected = getattr(ours, attribute), getattr(theirs, attribute)
        assert type(actual) is type(expected) and np.shape(actual) == np.shape(expected), attribute
        assert getattr(actual, "dtype", None) == getattr(expected, "dtype", None), attribute
        assert_allclose(dense(actual), dense(expected), rtol=1e-3, atol=1e-3, err_msg=attribute)
    assert type(ours.n_iter_) is type(theirs.n_iter_) and np.shape(ours.n_iter_) == np.shape(
        theirs.n_iter_
    )
    assert hasattr(ours, "coef_") == (kernel == "linear")
    copied = type(ours)(**theirs.get_params()).fit(X, y)
    assert_array_equal(copied.support_, ours.support_)
    assert not hasattr(copied, "predict_proba")


@pytest.mark.parametrize("break_ties", [False, True])
def test_votes_and_ties_match(break_ties):
    X, y, _ = draw(3, 60, 5)
    grid = np.random.default_rng(0).normal(size=(500, 5)) * 2
    params = {"kernel": "linear", "tol": 1e-9, "break_ties": break_ties}
    ours, theirs = (library.SVC(**params).fit(X, y) for library in (jaxsmo, svm))
    assert_array_equal(ours.predict(grid), theirs.predict(grid))
    assert_same_model(ours, theirs, grid, 1e-4)


@pytest.mark.parametrize(("n", "width"), [(60, 5), (1700, 5), (1700, 500)])
def test_one_vs_rest_matches_the_wrapper(n, width):
    X, y, _ = draw(4, n, 4)
    X = X @ np.random.default_rng(0).normal(size=(5, width))
    ours = jaxsmo.SVC(multi_class="ovr", tol=1e-6).fit(X, y)
    assert_same_model(ours, OneVsRestClassifier(svm.SVC(tol=1e-6)).fit(X, y), X[:100], 1e-4)
    assert ours.dual_coef_.shape == (4, len(ours.support_))


def _infeasible(model):
    reason = "its class weights make nu infeasible"
    return {"check_class_weight_classifiers": reason} if isinstance(model, jaxsmo.NuSVC) else {}


@parametrize_with_checks(
    [getattr(jaxsmo, n)(tol=1e-10, **({"nu": 0.3} if n == "NuSVC" else {})) for n in NAMES],
    expected_failed_checks=_infeasible,
)
def test_estimator_checks(estimator, check):
    with warnings.catch_warnings():
        if isinstance(estimator, jaxsmo.NuSVC):
            # On the checks' random labels its margin is so thin that 1e-10 of it is below rounding.
            warnings.filterwarnings("ignore", ".*because float64 rounding", ConvergenceWarning)
        check(estimator)


def test_works_inside_scikit_learns_tools():
    X, y = IRIS
    searches = [
        GridSearchCV(
            make_pipeline(StandardScaler(), library.SVC()), {"svc__C": [0.05, 1]}, n_jobs=2
        )
        for library in (jaxsmo, svm)
    ]
    assert_allclose(*(search.fit(X, y).cv_results_["mean_test_score"] for search in searches))
    assert_array_equal(*(RFE(lib.SVC(kernel="linear")).fit(X, y).ranking_ for lib in (jaxsmo, svm)))
    calibrated = [CalibratedClassifierCV(lib.SVC(tol=1e-8)).fit(X, y) for lib in (jaxsmo, svm)]
    assert_allclose(*(model.predict_proba(X) for model in calibrated), atol=1e-3)
    model = jaxsmo.SVC().fit(X, y)
    assert_array_equal(
        pickle.loads(pickle.dumps(model)).decision_function(X), model.decision_function(X)
    )


def test_weights_are_routed():
    X, y = IRIS
    weight = 1.0 + np.arange(150) % 3
    with config_context(enable_metadata_routing=True):
        routed = make_pipeline(jaxsmo.SVC().set_fit_request(sample_weight=True))
        routed.fit(X, y, sample_weight=weight)
    assert_array_equal(routed[0].dual_coef_, jaxsmo.SVC().fit(X, y, weight).dual_coef_)
