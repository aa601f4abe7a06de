import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn import svm
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics.pairwise import laplacian_kernel

import jaxsmo
from jaxsmo.engines.cpu.cache import CachedGram
from jaxsmo.models.multiclass import rows_of_pairs
from jaxsmo.qp import joined
from jaxsmo.solvers import small
from jaxsmo.solvers.settings import Settings
from tests.spies import spy

TOL = 1e-7
RANDOM = np.random.default_rng(0)
LABELS = RANDOM.permutation(np.repeat(np.arange(13), RANDOM.integers(6, 15, 13)))
X = RANDOM.normal(size=(len(LABELS), 13)) + 2 * np.eye(13)[LABELS] + 5
WEIGHT = RANDOM.uniform(0.5, 2, len(LABELS))


@given(st.integers(2, 30), st.integers(0, 2**32 - 1))
def test_the_rows_of_pairs_are_listed_in_order(classes, seed):
    labels = np.random.default_rng(seed).integers(0, classes, 40)
    pairs = itertools.combinations(range(classes), 2)
    expected = [row for pair in pairs for row, label in enumerate(labels) if label in pair]
    assert rows_of_pairs(labels, classes).tolist() == expected


@pytest.mark.parametrize(
    ("name", "options", "rows"),
    [
        ("SVC", {"class_weight": {0: 3.0}}, X),
        ("SVC", {"kernel": "linear"}, X),
        ("SVC", {"kernel": "laplacian", "gamma": 0.1}, X),
        ("SVC", {}, sparse.csr_matrix((X - 5).clip(0))),
        ("NuSVC", {"nu": 0.2}, X),
    ],
)
def test_tiny_pairs_match_scikit_learn(name, options, rows, monkeypatch):
    calls = spy(monkeypatch, small, "solve_tiny")
    options = {"gamma": 0.05, "tol": TOL, "decision_function_shape": "ovo"} | options
    ours = getattr(jaxsmo, name)(**options, solver="block").fit(rows, LABELS, WEIGHT)
    if options.get("kernel") == "laplacian":
        options["kernel"] = lambda A, B: laplacian_kernel(A, B, gamma=0.1)
    theirs = getattr(svm, name)(**options).fit(rows, LABELS, WEIGHT)
    assert len(calls) == 1 and ours.converged_
    np.testing.assert_allclose(
        ours.decision_function(rows), theirs.decision_function(rows), atol=1e-3
    )
    np.testing.assert_array_equal(ours.support_, theirs.support_)


@pytest.mark.parametrize(("classes", "size"), [(40, 3), (24, 40)])
def test_pairs_that_take_several_calls_are_never_made_one_by_one(classes, size, monkeypatch):
    monkeypatch.setattr(joined._Joined, "_items", None)
    random, y = np.random.default_rng(2), np.arange(classes * size) % classes
    rows = random.normal(size=(len(y), 5)) + random.normal(size=(classes, 5))[y]
    options = {"tol": TOL, "decision_function_shape": "ovo"}
    ours = jaxsmo.SVC(**options, solver="block").fit(rows, y)
    expected = svm.SVC(**options).fit(rows, y).decision_function(rows[:20])
    np.testing.assert_allclose(ours.decision_function(rows[:20]), expected, atol=1e-4)


def test_tiny_pairs_resume_from_a_checkpoint(tmp_path):
    model = jaxsmo.SVC(tol=TOL, solver="block", checkpoint=tmp_path / "fit")
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        model.set_params(max_iter=20).fit(X, LABELS)
    model.set_params(max_iter=-1).fit(X, LABELS)
    cold = jaxsmo.SVC(tol=TOL, solver="block").fit(X, LABELS)
    assert model.n_iter_.sum() < cold.n_iter_.sum()
    np.testing.assert_allclose(model.objective_, cold.objective_, rtol=1e-9)


def test_tiny_pairs_stop_at_max_iter():
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        model = jaxsmo.SVC(max_iter=3).fit(X, LABELS)
    assert (model.n_iter_ == 3).all()


def test_tiny_pairs_keep_their_progress_when_time_runs_out_after_them(monkeypatch):
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        expected = jaxsmo.SVC(max_iter=8, tol=TOL, solver="block").fit(X, LABELS)
    solve_tiny = small.solve_tiny

    def until_the_deadline(source, problems, settings):
        ends = solve_tiny(source, problems, replace(settings, max_steps=8))
        monkeypatch.setattr(Settings, "limit_reached", lambda *_: jaxsmo.Status.MAX_TIME)
        return ends

    monkeypatch.setattr(small, "solve_tiny", until_the_deadline)
    with pytest.warns(ConvergenceWarning, match="max_time"):
        model = jaxsmo.SVC(max_time=1000, tol=TOL, solver="block").fit(X, LABELS)
    assert (model.n_iter_ == 8).all()
    np.testing.assert_allclose(model.objective_, expected.objective_, rtol=1e-9)


def test_an_overflow_in_tiny_pairs_is_one_clear_error():
    with pytest.raises(ValueError, match="too large to compute"):
        jaxsmo.SVC(kernel="poly", gamma=1).fit(1e60 * X[:30], np.arange(30) % 3)


def test_calibration_reads_the_same_scores_from_a_stored_matrix(monkeypatch):
    random, y = np.random.default_rng(1), np.arange(360) % 3
    rows = random.normal(size=(360, 400)) + 3 * np.eye(3, 400)[y]
    reads = spy(monkeypatch, CachedGram, "_read")
    recomputed = jaxsmo.SVC(probability=True, tol=TOL, cache_size=0.01).fit(rows, y)
    assert not reads
    stored = jaxsmo.SVC(probability=True, tol=TOL, solver="block").fit(rows, y)
    assert len(reads) == 3 * 5
    np.testing.assert_allclose(stored.probA_, recomputed.probA_, atol=1e-5)
    np.testing.assert_allclose(stored.probB_, recomputed.probB_, atol=1e-5)
