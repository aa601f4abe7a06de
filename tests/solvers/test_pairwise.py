"""The pairwise driver, its rules and the textbook call."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from libsvm import svmutil
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import make_blobs

import jaxsmo
from jaxsmo import PairwiseSMO, Status, smo
from jaxsmo.core.rules import RULE_NAMES, Random
from tests.truth import binary_gap, true_gap

X, _blob = make_blobs(100, centers=2, random_state=0, cluster_std=0.8)
y = 2.0 * _blob - 1


@pytest.mark.parametrize("selection", [*RULE_NAMES, "block"])
@settings(max_examples=5)
@given(seed=st.integers(0, 10**6), C=st.sampled_from([0.1, 1.0, 10.0]))
def test_every_driver_and_rule_agrees_with_libsvm(selection, seed, C):
    r = np.random.default_rng(seed)
    rows, labels = r.normal(size=(40, 3)), np.tile([1, -1], 20)
    rows[:, 0] += labels
    options = {"solver": "block"} if selection == "block" else {"selection": selection}
    model = jaxsmo.SVC(C=C, gamma=0.5, tol=1e-5, **options).fit(rows, labels)
    theirs = svmutil.svm_train(labels, rows, f"-c {C} -g 0.5 -e 1e-7 -q")
    expected = np.ravel(svmutil.svm_predict([], rows, theirs, "-q")[2])
    assert_allclose(model.decision_function(rows), expected, atol=2e-4)
    assert true_gap(model, rows, labels) <= 1e-5


@pytest.mark.parametrize("selection", RULE_NAMES)
@pytest.mark.parametrize("name", ["NuSVC", "SVR", "NuSVR", "OneClassSVM"])
def test_every_rule_solves_every_formulation(name, selection):
    model = getattr(jaxsmo, name)(gamma=0.5, selection=selection).fit(X[:30], y[:30])
    assert model.converged_ and true_gap(model, X[:30], y[:30]) <= 1e-3


@pytest.mark.parametrize("selection", RULE_NAMES)
def test_the_caller_may_own_the_loop_and_sees_every_step(selection):
    driver = PairwiseSMO(selection, record=True)
    state = driver.init(X, y, C=1.0)
    assert not state.alpha.any()
    while state.status == Status.RUNNING:
        before = state.alpha
        state = driver.step(state)
        assert set(np.flatnonzero(state.alpha != before)) == set(state.trace[-1][:2])
    beta = state.alpha * y
    assert state.status == Status.CONVERGED and len(state.trace) == state.steps
    assert (np.diff([step.objective for step in state.trace]) <= 1e-12).all()
    assert state.trace[-1].objective == pytest.approx(beta @ X @ X.T @ beta / 2 - beta @ y)
    assert state.trace[-1].gap == pytest.approx(
        max(binary_gap(X @ X.T, y, state.alpha, 1), 0), abs=1e-9
    )


def textbook_pairs(C, tol, seed):
    """The simplified SMO in its usual unsigned form. Yields each pair that it changes."""
    alpha, b, r = np.zeros(len(X)), 0.0, np.random.default_rng(seed)
    K = (X - X.mean(0)) @ (X - X.mean(0)).T  # as in the library, where b belongs to centred rows
    for i in itertools.cycle(range(len(X))):
        E = K @ (alpha * y) + b - y
        if not (
            (y[i] * E[i] < -tol and alpha[i] < C - 1e-12)
            or (y[i] * E[i] > tol and alpha[i] > 1e-12)
        ):
            continue
        j = int(r.integers(len(X) - 1))
        j += j >= i
        shared = alpha[j] + y[i] * y[j] * alpha[i]
        low, high = (
            (max(0, shared - C), min(C, shared))
            if y[i] == y[j]
            else (max(0, shared), min(C, C + shared))
        )
        new = np.clip(
            alpha[j] + y[j] * (E[i] - E[j]) / (K[i, i] + K[j, j] - 2 * K[i, j]), low, high
        )
        if abs(new - alpha[j]) >= 1e-5:
            alpha[i], alpha[j] = alpha[i] + y[i] * y[j] * (alpha[j] - new), new
            candidates = (y - K @ (alpha * y))[[i, j]]
            is_free = [1e-12 < alpha[k] < C - 1e-12 for k in (i, j)]
            b = candidates[is_free][0] if any(is_free) else candidates.mean()
            yield {i, j}


def test_random_takes_the_textbooks_steps():
    driver = PairwiseSMO(Random(seed=3), record=True)
    state = driver.init(X, y)
    for expected in itertools.islice(textbook_pairs(1.0, 1e-3, 3), 60):
        assert set(driver.step(state).trace[-1][:2]) == expected


def test_a_rule_that_gives_up_hands_over_unless_told_not_to():
    class FirstFew(jaxsmo.Rule):
        def pairs(self, view):
            yield from itertools.combinations(range(6), 2)

    for rule in (FirstFew(), Random(max_passes=1)):
        studied, finished = (PairwiseSMO(rule, finish=finish) for finish in (False, True))
        short, whole = studied.run(studied.init(X, y)), finished.run(finished.init(X, y))
        assert short.status == Status.RULE_EXHAUSTED and short.gap > 1e-3
        assert whole.status == Status.CONVERGED and whole.has_handed_over
        assert binary_gap(X @ X.T, y, whole.alpha, 1) <= 1e-3


def test_a_faulty_rule_neither_hangs_nor_corrupts():
    class Stuck(jaxsmo.Rule):
        def __init__(self, pair):
            self.pair = pair

        def pairs(self, view):
            return itertools.repeat(self.pair)

    assert jaxsmo.SVC(selection=Stuck((0, 0))).fit(X, y).converged_
    with pytest.raises(ValueError, match="selection proposed"):
        jaxsmo.SVC(selection=Stuck((0, 100))).fit(X, y)


def test_smo_reproduces_the_two_blobs(capsys):
    alpha, b = smo(X, y, verbose=True)
    assert_allclose([*(alpha * y) @ X, b], [0.30164, -2.26843, 5.56810], atol=5e-3)
    assert type(alpha) is np.ndarray and type(b) is float and np.count_nonzero(alpha) == 9
    assert capsys.readouterr().out.startswith("sweep 1: ")
    assert_array_equal(smo(X, y)[0], alpha)


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"y": _blob}, "y"),
        ({"y": y[1:]}, "y"),
        ({"X": X * np.nan}, "X"),
        ({"X": X[:, 0]}, "X"),
        ({"X": "rows"}, "X"),
        ({"C": 0}, "C"),
        ({"tol": -1}, "tol"),
        ({"max_passes": 0}, "max_passes"),
        ({"seed": "a"}, "seed"),
    ],
)
def test_smo_names_bad_arguments(arguments, name):
    with pytest.raises(ValueError, match=rf"^{name} "):
        smo(**{"X": X, "y": y} | arguments)
