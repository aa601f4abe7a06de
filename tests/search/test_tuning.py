"""`tune` against scikit-learn's folds, central differences and a grid search."""

import numpy as np
import optax
import pandas as pd
import pytest
from scipy import sparse
from sklearn import svm
from sklearn.base import clone
from sklearn.datasets import make_moons
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold

import jaxsmo
from jaxsmo import kernels
from jaxsmo.pure.derivatives import SETTLED

ROWS, STEP = 100, 1e-4
generator = np.random.default_rng(0)
USEFUL, LABELS = make_moons(ROWS + 1000, noise=0.15, random_state=0)
WIDE = np.hstack([USEFUL / USEFUL.std(0), generator.normal(size=(len(LABELS), 10))])
X, y = WIDE[:ROWS], LABELS[:ROWS]
TARGET = np.sin(2 * X[:, 0]) + 0.2 * generator.normal(size=ROWS)
NAMES = np.array(["a", "b", "c"])[np.digitize(TARGET, [-0.5, 0.3])]
WEIGHT = generator.uniform(0.5, 2, ROWS)


def peer_loss(peer, y, C, gamma):
    """The default loss at the start, from LIBSVM's fits to each training fold alone."""
    losses, weights = [], []
    for train, test in KFold(5).split(X):
        model = clone(peer).set_params(gamma=gamma, tol=1e-10, **{"C": C} if C else {})
        model.fit(X[train], y[train], WEIGHT[train])
        if y is TARGET:
            variance = np.cov(y, aweights=WEIGHT, ddof=0)
            losses.append((model.predict(X[test]) - y[test]) ** 2 / variance)
            weights.append(WEIGHT[test])
            continue
        scores = model.set_params(decision_function_shape="ovo").decision_function(X[test])
        for pair, (first, second) in enumerate(["ab", "ac", "bc"]):
            signs = 1.0 * (y[test] == first) - (y[test] == second)
            losses.append(np.logaddexp(0, -2 * signs * scores[:, pair]))
            weights.append(WEIGHT[test] * (signs != 0))
    return np.average(np.concatenate(losses), weights=np.concatenate(weights))


@pytest.mark.parametrize(
    ("name", "y", "C"), [("SVC", NAMES, 2.0), ("NuSVC", NAMES, None), ("SVR", TARGET, 2.0)]
)
def test_the_loss_is_libsvms_and_a_step_follows_its_gradient(name, y, C):
    estimator = getattr(jaxsmo, name)(gamma=0.1, tol=1e-10, **{"C": C} if C else {"nu": 0.4})
    peer = getattr(svm, name)(**{} if C else {"nu": 0.4})

    def history(steps, **changes):
        model = clone(estimator).set_params(**changes)
        options = {"optimizer": optax.sgd(1.0), "cv": KFold(5), "sample_weight": WEIGHT}
        return jaxsmo.tune(model, X, y, steps=steps, **options).history

    found = history(1)
    assert found["loss"][0] == pytest.approx(peer_loss(peer, y, C, 0.1), rel=1e-5)
    for parameter, key in [("gamma", "kernel__gamma"), ("C", "C")][: 2 if C else 1]:
        before, after = found[key]
        above, below = (history(0, **{parameter: before * np.exp(h)}) for h in (STEP, -STEP))
        slope = (above["loss"][0] - below["loss"][0]) / (2 * STEP)
        assert np.log(before / after) == pytest.approx(slope, rel=1e-4)


def test_a_scale_per_column_beats_the_best_single_gamma_on_new_rows():
    grid = {"C": np.logspace(-1, 3, 5), "gamma": np.logspace(-3, 0, 7)}
    # The grid may even choose on the test rows.
    split = [(np.arange(ROWS), np.arange(ROWS, len(WIDE)))]
    best = GridSearchCV(svm.SVC(), grid, cv=split, refit=False).fit(WIDE, LABELS).best_score_
    estimator = jaxsmo.SVC()
    model, history = jaxsmo.tune(estimator, X, y, per_column=True)
    assert model.score(WIDE[ROWS:], LABELS[ROWS:]) > best
    assert history["kernel__gamma"].shape == (41, 12) and history["C"].shape == (41,)
    np.testing.assert_array_equal(
        model.kernel.gamma, history["kernel__gamma"][history["loss"].argmin()]
    )
    assert vars(estimator) == vars(jaxsmo.SVC())


def test_a_step_starts_from_the_last_solutions():
    # The step is a tenth of the tolerance to which the folds are solved.
    optimizer = optax.adam(1e-4 * SETTLED)
    _, history = jaxsmo.tune(jaxsmo.SVC(), X, y, optimizer=optimizer, steps=1, per_column=True)
    assert history["smo_steps"][1] < history["smo_steps"][0] / 10


def test_an_optimiser_with_a_line_search_works():
    history = jaxsmo.tune(jaxsmo.SVC(), X, y, optimizer=optax.lbfgs(), steps=2, per_column=True)[1]
    assert (np.diff(history["loss"]) < 0).all() and len(history["loss"]) == 3


def test_frames_sparse_rows_and_groups_give_a_plain_estimator():
    options = {"cv": GroupKFold(5), "groups": np.arange(ROWS) // 20, "steps": 2}
    frame = pd.DataFrame(X).add_prefix("x")
    named = jaxsmo.tune(jaxsmo.SVR(), frame, TARGET, **options).estimator
    other = jaxsmo.tune(jaxsmo.SVR(), sparse.csr_array(X), TARGET, **options).estimator
    assert named.kernel == "rbf" and named.feature_names_in_[0] == "x0" and named.C != 1
    assert (other.C, other.gamma) == pytest.approx((named.C, named.gamma), rel=1e-3)


def test_a_loss_of_ones_own_and_a_combined_kernel():
    kernel = kernels.RBF(0.1) + 0.5 * kernels.Linear()
    model, history = jaxsmo.tune(
        jaxsmo.SVR(kernel=kernel), X, TARGET, steps=3, loss=lambda f, t: abs(f - t)
    )
    learned = {"C", "kernel__first__gamma", "kernel__second__second__value"}
    assert set(history) == {"loss", "smo_steps", *learned}
    for name in learned:
        assert (
            model.get_params()[name] == history[name][history["loss"].argmin()] != history[name][0]
        )
    assert kernel.first.gamma == 0.1


@pytest.mark.parametrize(("step", "reason"), [(-12.0, "margin collapses"), (np.nan, "not finite")])
def test_a_step_to_an_unusable_setting_keeps_the_best_so_far(step, reason):
    # Far enough down, the kernel is flat to rounding.
    plunge = optax.stateless(lambda slopes, _: dict.fromkeys(slopes, step))
    with pytest.warns(ConvergenceWarning, match=f"tune stopped after 0 of 3 steps.*{reason}"):
        model, history = jaxsmo.tune(
            jaxsmo.NuSVC(nu=0.4, gamma=1e-3), X, NAMES, optimizer=plunge, steps=3, cv=KFold(5)
        )
    assert model.gamma == 1e-3 and len(history["loss"]) == 1


@pytest.mark.parametrize(
    ("changes", "blamed"),
    [
        ({"estimator": svm.SVC()}, "estimator must be"),
        ({"estimator": jaxsmo.OneClassSVM()}, "estimator must be"),
        ({"estimator": jaxsmo.SVC(C=-1)}, "'C' parameter"),
        ({"estimator": jaxsmo.SVC(kernel=np.inner)}, "kernel must be"),
        ({"estimator": jaxsmo.SVC(kernel="linear"), "per_column": True}, "per_column needs"),
        ({"X": X * np.nan}, "X contains NaN"),
        ({"y": y[1:]}, "X and y have inconsistent"),
        ({"steps": -1}, "steps must be"),
        ({"optimizer": optax.adam}, "optimizer must be"),
        ({"loss": "hinge"}, "loss must be"),
        ({"loss": lambda scores, signs: scores.sum()}, "loss must return one value for each row"),
        ({"cv": [(np.arange(60), np.arange(50, ROWS))]}, "cv tests on rows that it trains on"),
        ({"cv": []}, "cv holds out no row"),
    ],
)
def test_bad_input_names_the_argument(changes, blamed):
    with pytest.raises(ValueError, match=blamed):
        jaxsmo.tune(**{"estimator": jaxsmo.SVC(), "X": X, "y": y} | changes)
