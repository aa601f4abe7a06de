import inspect

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn import model_selection, svm
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GroupKFold, KFold, ShuffleSplit, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxsmo
from jaxsmo.estimators.base import BaseSVM
from jaxsmo.search.folds import permuted_folds
from tests.spies import spy

TOL = 1e-7
NAMES = ["cross_val_score", "cross_val_predict", "permutation_test_score"]
RANDOM = np.random.default_rng(0)
LABELS = RANDOM.permutation(np.arange(75) % 3)
X = RANDOM.normal(size=(75, 3)) + 1.5 * np.eye(3)[LABELS]
WIDE = RANDOM.normal(size=(75, 300)) + 1
BINARY = (LABELS == 0).astype(int)


@pytest.fixture
def only_batches(monkeypatch):
    monkeypatch.setattr(BaseSVM, "fit", lambda *a, **k: pytest.fail("fitted outside a batch"))


def both(name, make, *data, **options):
    return (
        getattr(jaxsmo, name)(make(jaxsmo), *data, **options),
        getattr(model_selection, name)(make(svm), *data, **options),
    )


@pytest.mark.parametrize("name", NAMES)
def test_signatures_and_other_estimators(name):
    ours, theirs = (
        inspect.signature(getattr(m, name)).parameters for m in (jaxsmo, model_selection)
    )
    assert [str(p.replace(annotation=p.empty)) for p in ours.values()] == [
        *map(str, theirs.values()),
        "device=None",
        "n_devices=1",
    ]
    assert ours["device"].kind is inspect.Parameter.KEYWORD_ONLY
    options = {"n_permutations": 2} if "permutation" in name else {}
    np.testing.assert_equal(*both(name, lambda m: RidgeClassifier(), X, LABELS, **options))


@pytest.mark.parametrize(
    "cv",
    [
        4,
        ShuffleSplit(3, train_size=0.5, test_size=0.2, random_state=0),
        model_selection.TimeSeriesSplit(3),
        [(RANDOM.integers(50, size=60), np.arange(50, 75)) for _ in range(2)],
        [(np.arange(75) < 50, np.arange(75) >= 50)],
    ],
)
@pytest.mark.parametrize("gamma", ["scale", 0.5])
@pytest.mark.parametrize("name", ["SVC", "SVR"])
def test_scores_match_for_any_splitter(name, gamma, cv, only_batches):
    def make(module):
        return getattr(module, name)(gamma=gamma, tol=TOL)

    np.testing.assert_allclose(*both("cross_val_score", make, X, LABELS, cv=cv), atol=1e-5)


@pytest.mark.parametrize("method", ["predict", "decision_function"])
@pytest.mark.parametrize("y", [BINARY, pd.Series(np.array(["x", "y", "z"])[LABELS])])
def test_predictions_match(method, y, only_batches):
    def make(module):
        return make_pipeline(StandardScaler(), module.SVC(gamma=0.5, tol=TOL))

    params = {"svc__sample_weight": 1.0 + np.arange(75) % 3}
    options = {"cv": GroupKFold(3), "groups": np.arange(75) % 7, "params": params}
    ours, theirs = both("cross_val_predict", make, X, y, method=method, **options)
    assert ours.ravel().tolist() == pytest.approx(theirs.ravel().tolist(), abs=1e-4)


def test_a_class_missing_from_a_fold_gets_its_column():
    y = np.where(np.arange(75) < 3, 0, LABELS + 1)
    model = jaxsmo.SVC(probability=True, random_state=0, tol=TOL)
    for method in ("predict_proba", "decision_function"):
        with pytest.warns(RuntimeWarning):
            results = both("cross_val_predict", lambda m: model, X, y, cv=KFold(3), method=method)
        np.testing.assert_allclose(*results, atol=1e-4)
    with pytest.warns(RuntimeWarning), pytest.raises(ValueError, match="decision_function"):
        jaxsmo.cross_val_predict(model, X, y.clip(0, 2), cv=KFold(3), method="decision_function")


def test_one_class_predictions(only_batches):
    results = both("cross_val_predict", lambda m: m.OneClassSVM(tol=TOL), X)
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("outlier", [30.0, 1e9])
@pytest.mark.parametrize(
    "model",
    [
        jaxsmo.SVC(tol=TOL),
        jaxsmo.SVC(kernel="linear", tol=TOL),
        make_pipeline(StandardScaler(), jaxsmo.SVC(tol=TOL)),
    ],
)
def test_held_out_rows_leak_nothing(model, outlier):
    spoilt, train = X.copy(), np.arange(60)
    spoilt[70:] = outlier
    scores = jaxsmo.cross_val_score(
        model,
        spoilt,
        BINARY,
        cv=[(train, np.arange(60, 75))],
        scoring=lambda model, rows, y: model.decision_function(rows[:10]).sum(),
    )
    expected = clone(model).fit(X[train], BINARY[train]).decision_function(X[60:70]).sum()
    assert scores[0] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "y", "options"),
    [
        ("SVC", BINARY, {}),
        ("SVC", BINARY, {"scoring": "f1", "random_state": 3}),
        ("SVC", BINARY, {"scoring": lambda model, X, y: model.decision_function(X)[y == 1].mean()}),
        ("SVC", pd.Series(LABELS), {"n_permutations": 9}),
        ("SVC", BINARY, {"n_permutations": 3, "cv": GroupKFold(3), "groups": np.arange(75) % 7}),
        ("NuSVC", BINARY, {"scoring": "roc_auc"}),
        ("SVR", X[:, 0] ** 2, {"n_permutations": 3}),
    ],
)
def test_permutation_scores_match(name, y, options, only_batches):
    ours, theirs = both(
        "permutation_test_score",
        lambda m: getattr(m, name)(tol=TOL),
        X,
        y,
        **{"n_permutations": 30} | options,
    )
    for found, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("kernel", "rows"),
    [
        ("rbf", WIDE),
        ("linear", WIDE),
        ("rbf", sparse.csr_matrix(X.clip(0))),
        ("precomputed", rbf_kernel(X)),
        ("rbf", np.full((75, 3), 0.1)),
    ],
)
def test_permutations_of_other_forms_of_rows(kernel, rows, only_batches):
    def make(module):
        return module.SVC(kernel=kernel, C=0.1, tol=TOL)

    def score(model, X, y):
        return model.decision_function(X)[y == 1].mean()

    options = {"n_permutations": 26, "scoring": score}
    ours, theirs = both("permutation_test_score", make, rows, BINARY, **options)
    np.testing.assert_allclose(ours[1], theirs[1], atol=1e-3)


@given(st.lists(st.integers(3, 9), min_size=2, max_size=4), st.sampled_from([None, 0, 1]))
def test_remembered_stratified_folds_are_the_splitters_own(sizes, seed):
    y = np.repeat(np.arange(len(sizes)), sizes)
    cv = StratifiedKFold(3, shuffle=seed is not None, random_state=seed)
    for folds in permuted_folds(cv, y[:, None], y, {}, None, 12, 0):
        np.testing.assert_equal([fold[1:3] for fold in folds], list(cv.split(y, folds[0].y)))


def test_regularization_path():
    Cs = [10.0, 0.1, 1.0]
    model = make_pipeline(StandardScaler(), jaxsmo.SVC(tol=TOL))
    path = jaxsmo.regularization_path(model, X, BINARY, Cs, cv=3, scoring="roc_auc")
    assert path.Cs.tolist() == Cs
    for C, found, vectors, scores in zip(*path, strict=True):
        theirs = make_pipeline(StandardScaler(), svm.SVC(C=C, tol=TOL)).fit(X, BINARY)
        np.testing.assert_allclose(
            found.decision_function(X), theirs.decision_function(X), atol=1e-4
        )
        assert vectors == len(theirs[-1].support_)
        expected = model_selection.cross_val_score(theirs, X, BINARY, cv=3, scoring="roc_auc")
        np.testing.assert_allclose(scores, expected)


def test_a_path_reuses_a_solution_that_no_bound_touches(only_batches):
    path = jaxsmo.regularization_path(jaxsmo.SVC(), X + 9 * BINARY[:, None], BINARY, [1e3, np.inf])
    assert path.test_scores is None
    assert [int(model.n_iter_[0]) > 0 for model in path.models] == [True, False]
    np.testing.assert_array_equal(*(model.dual_coef_ for model in path.models))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("cross_val_score", {"scoring": ["f1", "recall"]}, "scoring"),
        ("cross_val_score", {"X": X * np.nan}, "NaN"),
        ("cross_val_score", {"y": BINARY[1:]}, "inconsistent"),
        ("cross_val_score", {"params": {"weights": BINARY}}, "weights"),
        ("cross_val_predict", {"cv": ShuffleSplit(2)}, "partition"),
        ("cross_val_predict", {"method": "predict_proba"}, "method"),
        ("cross_val_predict", {"y": 0 * BINARY}, "number of classes"),
        ("permutation_test_score", {"n_permutations": 0}, "n_permutations"),
        ("regularization_path", {"Cs": [1.0, 0.0]}, "Cs"),
        ("regularization_path", {"Cs": 3}, "Cs"),
        ("regularization_path", {"estimator": jaxsmo.NuSVC()}, "estimator"),
    ],
)
def test_bad_arguments(name, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(jaxsmo, name)(**{"estimator": jaxsmo.SVC(), "X": X, "y": BINARY} | options)


def test_a_time_limit_that_is_not_reached_costs_nothing(only_batches):
    scores = jaxsmo.cross_val_score(jaxsmo.SVC(max_time=1e3), X, LABELS)
    np.testing.assert_array_equal(scores, jaxsmo.cross_val_score(jaxsmo.SVC(), X, LABELS))


def test_each_fit_of_a_batch_that_runs_out_of_time_gets_its_own_limit(monkeypatch):
    fits = spy(monkeypatch, BaseSVM, "fit")
    with pytest.warns(ConvergenceWarning, match="max_time"):
        jaxsmo.cross_val_score(jaxsmo.SVC(max_time=1e-9), X, LABELS, cv=3)
    assert len(fits) == 3


def test_a_callable_kernel_gets_a_pipelines_data_frames(only_batches):
    def kernel(A, B):
        return rbf_kernel(A[["a", "c"]], B[["a", "c"]])

    scaler = StandardScaler().set_output(transform="pandas")
    model = make_pipeline(scaler, jaxsmo.SVC(kernel=kernel, tol=TOL))
    plain = make_pipeline(StandardScaler(), svm.SVC(gamma=0.5, tol=TOL))
    found = jaxsmo.cross_val_score(model, pd.DataFrame(X, columns=list("abc")), LABELS)
    np.testing.assert_array_equal(found, model_selection.cross_val_score(plain, X[:, ::2], LABELS))
