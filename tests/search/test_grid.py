import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from scipy import sparse
from sklearn import model_selection, svm
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.exceptions import ConvergenceWarning, FitFailedWarning
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import accuracy_score, make_scorer
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GroupKFold, KFold
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler, TargetEncoder

import jaxsmo
from jaxsmo.engines import stored_dots
from jaxsmo.estimators.base import BaseSVM
from jaxsmo.kernels import RBF
from jaxsmo.solvers import batch

TOL = 1e-7
GRID = {"C": [0.3, 30.0, 3.0], "gamma": ["scale", 0.5]}


def data(count=75, classes=2, width=3, seed=0):
    random = np.random.default_rng(seed)
    y = random.permutation(np.arange(count) % classes)
    return random.normal(size=(count, width)) + 1.5 * np.eye(classes, width)[y], y


@pytest.fixture
def single_fits(monkeypatch):
    """Lists the fits that went through `fit` and not through a batch."""
    calls, fit = [], BaseSVM.fit
    monkeypatch.setattr(BaseSVM, "fit", lambda *a, **k: calls.append(a[0]) or fit(*a, **k))
    return calls


def compare(make, grid, X, y, fit=None, atol=1e-5, reference=svm, **options):
    """Search with `make(jaxsmo)`, and check all of `cv_results_` against scikit-learn's."""
    ours = jaxsmo.GridSearchCV(make(jaxsmo), grid, **options).fit(X, y, **fit or {})
    theirs = model_selection.GridSearchCV(make(reference), grid, **options).fit(X, y, **fit or {})
    assert list(ours.cv_results_) == list(theirs.cv_results_)
    for key, expected in theirs.cv_results_.items():
        found = ours.cv_results_[key]
        if key == "params":
            assert found == expected
            continue
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), key
        if key.startswith("param_"):
            assert found.tolist() == expected.tolist()
        elif not key.endswith("_time"):
            np.testing.assert_allclose(found, expected, atol=atol, err_msg=key)
    for name in ("best_params_", "best_index_", "n_splits_", "multimetric_"):
        assert getattr(ours, name, None) == getattr(theirs, name, None)
    return ours, theirs


@pytest.mark.parametrize(
    ("name", "classes", "grid", "scoring"),
    [
        ("SVC", 2, GRID, "roc_auc"),
        ("SVC", 3, GRID | {"class_weight": [None, {0: 3.0}]}, None),
        ("SVC", 3, [{"kernel": ["linear"], "C": [0.1, 1]}, {"gamma": [0.5]}], "f1_macro"),
        ("NuSVC", 3, {"nu": [0.6, 0.4, 0.5], "gamma": ["scale", 0.5]}, "balanced_accuracy"),
        ("SVR", 3, GRID | {"epsilon": [0.1, 0.4]}, None),
        ("NuSVR", 3, {"C": [0.3, 3.0], "nu": [0.3, 0.6]}, "neg_mean_absolute_error"),
    ],
)
def test_results_match_scikit_learn(name, classes, grid, scoring, single_fits):
    X, y = data(classes=classes)
    ours, theirs = compare(
        lambda m: getattr(m, name)(tol=TOL), grid, X, y, scoring=scoring, return_train_score=True
    )
    assert single_fits == [ours.best_estimator_]
    np.testing.assert_allclose(ours.predict(X), theirs.predict(X), atol=1e-4)
    assert ours.score(X, y) == pytest.approx(theirs.score(X, y), abs=1e-5)
    assert ours.n_features_in_ == 3
    assert ours.best_score_ == pytest.approx(theirs.best_score_, abs=1e-5)


def test_one_class_needs_no_y(single_fits):
    def mean_score(model, X):
        return model.decision_function(X).mean()

    grid = {"nu": [0.2, 0.5], "gamma": ["scale", 0.5]}
    compare(lambda m: m.OneClassSVM(tol=TOL), grid, data()[0], None, scoring=mean_score)
    assert len(single_fits) == 1


@pytest.mark.parametrize("form", ["csr", "frame", "list", "precomputed", "callable"])
def test_forms_of_input(form, single_fits):
    X, y = data(classes=3)
    y = np.array(["a", "b", "c"])[y]
    kernel = {"precomputed": "precomputed", "callable": rbf_kernel}.get(form, "rbf")
    if form == "frame":
        index = np.arange(len(y))[::-1]
        X, y = pd.DataFrame(X, index, list("uvw")), pd.Series(y, index, "category")
    X = {"csr": sparse.csr_matrix, "list": np.ndarray.tolist, "precomputed": rbf_kernel}.get(
        form, lambda X: X
    )(X)
    ours, _ = compare(lambda m: m.SVC(kernel=kernel, tol=TOL), {"C": [0.3, 3.0]}, X, y)
    assert len(single_fits) == 1
    assert hasattr(ours, "feature_names_in_") == (form == "frame")


def test_several_metrics_and_ways_to_refit():
    X, y = data()
    scoring = {"auc": "roc_auc", "hits": make_scorer(accuracy_score), "f": "f1"}

    def both(model, X, y):
        return {"auc": model.decision_function(X).mean(), "vectors": len(model.support_)}

    def make(module):
        return module.SVC(tol=TOL)

    ours, _ = compare(make, GRID, X, y, scoring=scoring, refit="auc")
    assert set(ours.scorer_) == set(scoring)
    ours, _ = compare(make, GRID, X, y, scoring=["f1", "recall"], refit=False)
    assert not hasattr(ours, "predict")
    ours, _ = compare(make, GRID, X, y, scoring=both, refit=lambda results: 3)
    assert not hasattr(ours, "best_score_")
    for bad in (scoring, both):
        with pytest.raises(ValueError, match="refit must be one of"):
            jaxsmo.GridSearchCV(jaxsmo.SVC(), GRID, scoring=bad).fit(X, y)
    with pytest.raises(IndexError, match="refit"):
        jaxsmo.GridSearchCV(jaxsmo.SVC(), GRID, refit=lambda results: 6).fit(X, y)


def test_groups_and_weights_reach_splitter_model_and_scorers():
    X, y = data()
    fit = {"groups": np.arange(75) % 7, "sample_weight": 1.0 + np.arange(75) % 3}
    options = {"cv": GroupKFold(3), "scoring": ["accuracy", "roc_auc"], "refit": "accuracy"}
    compare(lambda m: m.SVC(gamma=0.5, tol=TOL), {"C": [0.3, 3.0]}, X, y, fit, **options)
    search = jaxsmo.GridSearchCV(jaxsmo.SVC(), {}, scoring=lambda model, X, y: 1.0)
    with pytest.warns(UserWarning, match="does not support sample_weight"):
        search.fit(X, y, sample_weight=fit["sample_weight"])


def test_metadata_routing(single_fits):
    X, y = data()
    fit = {"groups": np.arange(75) % 7, "a": 1.0 + np.arange(75) % 3, "b": 1.0 + np.arange(75) % 5}

    def make(module):
        return make_pipeline(
            StandardScaler().set_fit_request(sample_weight="b"),
            module.SVC(gamma=0.5, tol=TOL).set_fit_request(sample_weight="a"),
        )

    with sklearn.config_context(enable_metadata_routing=True):
        scorer = make_scorer(accuracy_score).set_score_request(sample_weight="b")
        compare(make, {"svc__C": [0.3, 3.0]}, X, y, fit, cv=GroupKFold(3), scoring=scorer)
    assert len(single_fits) == 1


class CountedScaler(TransformerMixin, BaseEstimator):
    fits = 0

    def __init__(self, power=1.0):
        self.power = power

    def fit(self, X, y=None):
        CountedScaler.fits += 1
        self.scale_ = X.std(0) ** self.power
        return self

    def transform(self, X):
        return X / self.scale_


def test_earlier_steps_are_fitted_once_for_each_fold_and_setting(single_fits, monkeypatch):
    X, y = data(classes=3)
    grid = {"scale__power": [1.0, 0.5], "svc__C": [0.3, 3.0], "svc__gamma": ["scale", 0.5]}

    def make(module):
        return Pipeline([("scale", CountedScaler()), ("svc", module.SVC(tol=TOL))])

    compare(make, grid, X * [1, 5, 25], y, scoring="f1_macro", return_train_score=True)
    monkeypatch.setattr(CountedScaler, "fits", 0)
    jaxsmo.GridSearchCV(make(jaxsmo), grid, refit=False).fit(X, y)
    assert (CountedScaler.fits, len(single_fits)) == (2 * 5, 1)


def test_a_step_that_transforms_training_rows_differently(single_fits):
    X, y = data()

    def make(module):
        return make_pipeline(TargetEncoder(cv=KFold(3)), module.SVC(gamma=0.5, tol=TOL))

    def score(pipeline, X, y):
        return pipeline.decision_function(X).mean() + pipeline[0].target_mean_

    fit = {"svc__sample_weight": 1.0 + np.arange(75) % 3}
    for scoring in ("roc_auc", score):
        grid = {"svc__C": [0.3, 3.0]}
        compare(make, grid, X.round(), y, fit, scoring=scoring, return_train_score=True)
    assert len(single_fits) == 2


def test_other_estimators_alone_and_among_ours():
    X, y = data()
    compare(lambda m: RidgeClassifier(), {"alpha": [0.1, 1.0]}, X, y)
    grid = [{"svc": [RidgeClassifier()], "svc__alpha": [0.1]}, {"svc__C": [0.3, 3.0]}]
    compare(lambda m: make_pipeline(StandardScaler(), m.SVC(tol=TOL)), grid, X, y)


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (jaxsmo.SVC(multi_class="ovr", probability=True, random_state=0), data(classes=3)[1]),
        (jaxsmo.SVC(kernel="linear"), data(classes=3)[1]),
        (jaxsmo.SVC(kernel=RBF(0.5)), np.eye(3, dtype=int)[data(classes=3)[1]]),
        (jaxsmo.SVR(), data(seed=1)[0]),
    ],
)
def test_a_scorer_sees_the_model_that_fit_would_give(model, y, single_fits):
    X = pd.DataFrame(data(classes=3)[0] + 10, columns=list("uvw"))
    weight, seen = np.arange(75.0) % 4, []

    def keep(model, X, y, sample_weight):
        seen.append((model, np.setdiff1d(np.arange(75), X.index)))
        return 0.0

    search = jaxsmo.GridSearchCV(model, {"C": [0.3, 3.0], "tol": [TOL]}, scoring=keep, refit=False)
    search.set_params(cv=3).fit(X, y, sample_weight=weight)
    assert (len(seen), single_fits) == (6, [])
    for found, train in seen:
        expected = clone(found).fit(X.iloc[train], y[train], weight[train])
        assert set(vars(found)) == set(vars(expected))
        for name in ("support_", "dual_coef_", "intercept_", "support_vectors_", "objective_"):
            np.testing.assert_allclose(getattr(found, name), getattr(expected, name), atol=1e-3)
        method = "predict_proba" if hasattr(found, "predict_proba") else "predict"
        np.testing.assert_allclose(
            getattr(found, method)(X), getattr(expected, method)(X), atol=1e-4
        )


@pytest.mark.parametrize(
    ("name", "grid"),
    [
        ("SVC", {"C": [1.0, 10.0, 100.0, 400.0]}),
        ("NuSVC", {"nu": [0.2, 0.3]}),
        ("SVR", {"C": [1.0, 8.0], "epsilon": [0.4]}),
    ],
)
def test_points_solved_on_a_part_of_the_rows_are_optimal_on_all(name, grid, single_fits):
    X, y = data(900)
    X[:, 0] -= y
    gaps = []

    def true_gap(model, held, _):
        train = np.flatnonzero(~np.isin(X[:, 0], held[:, 0]))
        beta = np.bincount(model.support_, model.dual_coef_[0], len(train))
        values = rbf_kernel(X[train], gamma=0.2) @ beta + model.intercept_[0]
        if name == "SVR":
            excess, top = np.abs(y[train] - values) - model.epsilon, model.C
        else:
            excess, top = 1 - (2 * y[train] - 1) * values, np.abs(beta).max()
        is_below = np.abs(beta) < top * (1 - 1e-9)
        gaps.append(max(excess[is_below].max(), -excess[beta != 0].min()))
        return 0.0

    model = getattr(jaxsmo, name)(gamma=0.2)
    jaxsmo.GridSearchCV(model, grid, scoring=true_gap, cv=3, refit=False).fit(X, y)
    assert single_fits == []
    assert len(gaps) >= 6
    assert max(gaps) <= 1e-3


def test_wide_rows_share_their_dot_products(monkeypatch, single_fits):
    X, y = data(width=600)
    calls, all_dots = [], stored_dots._all_dots
    monkeypatch.setattr(stored_dots, "_all_dots", lambda s: calls.append(s) or all_dots(s))
    grid = {"C": [0.3, 3.0], "gamma": ["scale", 0.001]}

    def mean_score(model, X, y):
        return model.decision_function(X).mean()

    for scoring in ("roc_auc", mean_score):
        compare(lambda m: m.SVC(tol=TOL), grid, X + 100, y, scoring=scoring, refit=False)
    assert (len(calls), single_fits) == (2, [])


def test_a_small_budget_cuts_the_batches_and_changes_nothing(monkeypatch):
    X, y = data()
    sizes, solve = [], batch.solve
    monkeypatch.setattr(batch, "solve", lambda s, p, t: sizes.append(len(p)) or solve(s, p, t))
    for cache_size, largest in ((200, 15), (0.001, 1)):
        sizes.clear()
        options = {"gamma": 0.5, "tol": TOL, "max_iter": 10**6, "cache_size": cache_size}
        compare(lambda m, o=options: m.SVC(**o), {"C": GRID["C"]}, X, y, scoring="roc_auc")
        assert max(sizes) == largest


@pytest.mark.filterwarnings("ignore:.*scores are non-finite")
def test_a_failing_candidate_spoils_no_other():
    X, y = data()
    y[:30] = 0
    grid = {"nu": [0.3, 0.95, -1.0]}
    with pytest.warns(FitFailedWarning):
        compare(lambda m: m.NuSVC(tol=TOL), grid, X, y, return_train_score=True)
    with pytest.raises(ValueError, match="infeasible"):
        jaxsmo.GridSearchCV(jaxsmo.NuSVC(), {"nu": [0.3, 0.95]}, error_score="raise").fit(X, y)
    with pytest.raises(ValueError, match="All the 5 fits failed"):
        jaxsmo.GridSearchCV(jaxsmo.NuSVC(), {"nu": [0.95]}).fit(X, y)
    search = jaxsmo.GridSearchCV(jaxsmo.SVC(kernel="linear"), {"C": [1.0, np.inf]}, error_score=-1)
    with pytest.warns(FitFailedWarning, match="hard margin"):
        means = search.fit(X, y).cv_results_["mean_test_score"]
    assert means.tolist() == [model_selection.cross_val_score(search.estimator, X, y).mean(), -1]


def test_a_failing_scorer_gets_the_error_score():
    search = jaxsmo.GridSearchCV(jaxsmo.SVC(), {}, scoring="neg_log_loss", error_score=-7)
    with pytest.warns(UserWarning, match="Scoring failed"):
        assert search.fit(*data()).best_score_ == -7


def test_limits_and_other_drivers_act_as_in_a_fit():
    X, y = data()
    grid = [{"max_iter": [3]}, {"solver": ["pairwise"]}, {"kernel": ["sigmoid"], "C": [0.3, 3.0]}]
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        compare(lambda m: m.SVC(), grid, X, y, reference=jaxsmo, cv=2)
    with pytest.raises(ValueError, match="n_devices"):
        jaxsmo.GridSearchCV(jaxsmo.SVC(n_devices=999), GRID, refit=False).fit(X, y)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"error_score": "skip"}, "error_score"),
        ({"refit": 3.5}, "refit"),
        ({"scoring": "best"}, "scoring"),
        ({"cv": []}, "cv"),
        ({"param_grid": {"c": [1]}}, "Invalid parameter 'c'"),
        ({"param_grid": []}, "param_grid"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        jaxsmo.GridSearchCV(jaxsmo.SVC(), **{"param_grid": GRID} | options).fit(*data())


def test_clone_pickle_nesting_and_the_bar(capsys):
    X, y = data()
    search = jaxsmo.GridSearchCV(jaxsmo.SVC(tol=TOL), GRID, cv=3)
    theirs = model_selection.GridSearchCV(svm.SVC(tol=TOL), GRID, cv=3)
    nested = [model_selection.cross_val_score(s, X, y, cv=3) for s in (search, theirs)]
    np.testing.assert_array_equal(*nested)
    assert capsys.readouterr().err == ""
    fitted = clone(search).set_params(verbose=1).fit(X, y)
    shown = capsys.readouterr().err
    assert "18/18" in shown and shown.count("SMO: solving fits") == 1
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fitted)).predict(X), fitted.predict(X))
    assert not hasattr(search.estimator, "classes_")
