import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import model_selection, svm
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.feature_selection import SelectKBest
from sklearn.model_selection import KFold, LeaveOneOut, ShuffleSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, RobustScaler, StandardScaler

import jaxsmo
from jaxsmo.engines.tiny import scaled
from jaxsmo.qp.solution import Status
from jaxsmo.search.batches import Batch
from jaxsmo.search.scalers import fit_scaler
from jaxsmo.solvers import followers
from tests.spies import spy

TOL = 1e-7
RANDOM = np.random.default_rng(0)
LABELS = RANDOM.permutation(np.arange(400) % 2)
X = (RANDOM.normal(size=(400, 3)) + 2.5 * np.eye(3)[LABELS]) * [1, 50, 0.01] + [0, 1e3, -4]
SCALERS = [
    StandardScaler(),
    StandardScaler(with_mean=False),
    StandardScaler(with_std=False),
    MinMaxScaler((-1, 3)),
    MaxAbsScaler(),
    RobustScaler(),
    RobustScaler(with_centering=False, quantile_range=(10, 80), unit_variance=True),
    RobustScaler(with_scaling=False),
]


def both(function, steps, name, options, *data, **more):
    def run(module, models):
        model = make_pipeline(*steps, getattr(models, name)(tol=TOL, **options))
        return getattr(module, function)(model, *data, **more)

    return run(jaxsmo, jaxsmo), run(model_selection, svm)


@given(st.sampled_from(SCALERS), st.integers(1, 30), st.integers(0, 2**32 - 1))
def test_a_formula_scales_as_the_scaler_does(scaler, count, seed):
    random = np.random.default_rng(seed)
    rows = random.normal(size=(count + 5, 5)) * 10.0 ** random.integers(-4, 5, 5)
    rows[:count, 0], rows[:, 1], rows[:, 2] = 0.1, rows[:, 1] > 0, rows[:, 2] + 100
    found = fit_scaler(scaler, rows[:count], np.finfo(float).eps)
    expected = clone(scaler).fit(rows[:count]).transform(rows)
    np.testing.assert_allclose(scaled(rows, found.terms), expected, rtol=1e-6, atol=1e-6)
    assert found.variance == pytest.approx(expected[:count].var(), rel=1e-6, abs=1e-12)


@pytest.mark.parametrize(
    ("scaler", "name", "options", "rows", "permutations"),
    [
        (StandardScaler(), "SVC", {}, X, 30),
        (MinMaxScaler(), "SVC", {"gamma": 2.0}, pd.DataFrame(X, columns=list("abc")), 30),
        (RobustScaler(), "SVC", {"kernel": "poly", "coef0": 1.0}, X, 30),
        (StandardScaler(), "SVC", {}, X, 4),
    ],
)
def test_scaled_permutations_fit_the_scaler_once(
    scaler, name, options, rows, permutations, monkeypatch
):
    fits = spy(monkeypatch, type(scaler), "fit")
    more = {"n_permutations": permutations, "scoring": "roc_auc"}
    ours, theirs = both(
        "permutation_test_score", [scaler], name, options, rows[:60], LABELS[:60], **more
    )
    np.testing.assert_allclose(np.hstack(ours), np.hstack(theirs), atol=1e-9)
    assert len(fits) == 1 + 5 * (permutations + 1)


@pytest.mark.parametrize("folds", [20, 130])
def test_a_shared_table_leaks_nothing_from_held_out_rows(folds):
    rows, y = X[:60].copy(), X[:60, 0]
    rows[0] = 1e12
    splits = [
        (train + 1, test + 1) for train, test in ShuffleSplit(folds, random_state=0).split(y[1:])
    ]
    cv = [(train, np.append(test, 0)) for train, test in splits]
    ours, theirs = both("cross_val_score", [StandardScaler()], "SVR", {}, rows, y, cv=cv)
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize(
    ("scaler", "rows", "message"),
    [
        (MinMaxScaler((1, 0)), X, "feature range"),
        (StandardScaler(with_mean="yes"), X, "with_mean"),
        (StandardScaler(), np.where(X > 1100, np.nan, X), "NaN"),
    ],
)
def test_what_a_pipeline_refuses_is_still_refused(scaler, rows, message):
    with pytest.raises(ValueError, match=message):
        jaxsmo.cross_val_score(
            make_pipeline(scaler, jaxsmo.SVC()), rows, LABELS, cv=20, error_score="raise"
        )


@pytest.mark.parametrize(("step", "our_fits"), [(PCA(2), 3), (SelectKBest(k=2), 3 * 91)])
def test_only_steps_that_ignore_y_are_shared_by_equal_folds(step, our_fits, monkeypatch):
    fits = spy(monkeypatch, type(step), "fit_transform")
    more = {"n_permutations": 90, "cv": KFold(3)}
    rows = (X[:45] - X.mean(0)) / X.std(0)
    ours, theirs = both("permutation_test_score", [step], "SVC", {}, rows, LABELS[:45], **more)
    np.testing.assert_allclose(np.hstack(ours), np.hstack(theirs), atol=1e-9)
    assert len(fits) == our_fits + 3 * 91


@pytest.mark.parametrize(
    ("steps", "name", "options"),
    [
        ([StandardScaler()], "SVC", {}),
        ([MinMaxScaler()], "NuSVC", {"nu": 0.3}),
        ([StandardScaler()], "SVR", {"epsilon": 0.3}),
    ],
)
def test_folds_that_follow_a_leader_reach_their_own_optimum(steps, name, options, monkeypatch):
    # With no spare variables, some followers need a row that they were not given.
    for constant, value in {"_SPARE_VARIABLES": 0, "_UNSEEN_VARIABLES": 0, "_GRAIN": 1}.items():
        monkeypatch.setattr(followers, constant, value)
    ends = spy(monkeypatch, followers.Follower, "completed")
    method = "predict" if name == "SVR" else "decision_function"
    ours, theirs = both(
        "cross_val_predict", steps, name, options, X, LABELS, cv=LeaveOneOut(), method=method
    )
    np.testing.assert_allclose(ours, theirs, atol=2e-4)
    assert {end.result.status for end in ends} == {Status.CONVERGED, Status.RUNNING}


def test_followers_of_several_classes_with_no_pipeline(monkeypatch):
    random = np.random.default_rng(1)
    y = np.arange(600) % 3
    rows = random.normal(size=(600, 3)) + 3 * np.eye(3)[y]
    seeded = spy(monkeypatch, Batch, "_solve_seeded")
    more = {"cv": KFold(60), "method": "decision_function"}
    ours = jaxsmo.cross_val_predict(jaxsmo.SVC(tol=TOL), rows, y, **more)
    theirs = model_selection.cross_val_predict(svm.SVC(tol=TOL), rows, y, **more)
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
    assert len(seeded) == 1
