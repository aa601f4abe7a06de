"""Every route to a model gives the same scores: to 1e-4, in float64 at tol=1e-8.

A small gap does not show that. Where no variable is free, a whole interval of intercepts has a gap
of zero, and each route must take its midpoint.
"""

import functools
import inspect
import pickle
from typing import Any, NamedTuple

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import svm
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.datasets import load_wine
from sklearn.metrics import make_scorer
from sklearn.preprocessing import scale

import jaxsmo
from jaxsmo import SVC, SVR, NuSVC, NuSVR, OneClassSVM
from tests import random_problems
from tests.truth import kernel_matrix

SOLVERS = ("auto", "block", "device", "pairwise")
TOL, AGREEMENT = 1e-8, 1e-4
# The last rows of a case are scored, and never trained on.
SCORED = 4
# The first is solved whole, and the second by blocks or by Newton's method.
SMALL, LARGE = 60, 2200


class Case(NamedTuple):
    model: Any
    count: int
    has_free: bool

    @property
    def data(self):
        """X, y and weights. Their sums are inexact, so that rounding is left over."""
        r = np.random.default_rng(0)
        X = r.normal(size=(self.count + SCORED, 3)) + 2 * isinstance(self.model, OneClassSVM)
        y = X[:, 0] + 0.2 * X[:, 1] ** 2 + 0.5 * r.normal(size=len(X))
        if is_classifier(self.model):
            y = np.where(y > np.quantile(y, 0.55), 1, -1)
        return X, y, r.uniform(0.5, 2, len(X)) if self.has_free else np.full(len(X), 0.7)

    @property
    def training(self):
        return tuple(part[: self.count] for part in self.data)

    @property
    def setting(self):
        """The name and value of the parameter that warm starts and searches vary."""
        name = "C" if hasattr(self.model, "C") else "nu"
        return name, getattr(self.model, name)

    @property
    def method(self):
        return "predict" if is_regressor(self.model) else "decision_function"

    def fit(self, **changes):
        return clone(self.model).set_params(**changes).fit(*self.training)

    def scores(self, fitted):
        assert fitted.converged_
        return getattr(fitted, self.method)(self.data[0][self.count :])


def case(Model, kernel, count=SMALL, has_free=True, **params):
    model = Model(kernel=kernel, gamma=0.1, coef0=1.0, tol=TOL, **params)
    name = f"{Model.__name__}-{kernel}-{count}-{'free' if has_free else 'bound'}"
    return pytest.param(Case(model, count, has_free), id=name)


BALANCED = {"has_free": False, "class_weight": "balanced"}
CASES = [
    case(SVC, "rbf"),
    case(SVC, "rbf", C=0.01, **BALANCED),
    case(SVC, "linear", C=0.001, **BALANCED),
    case(NuSVC, "poly", nu=0.6),
    case(NuSVC, "linear", nu=22 / 30, has_free=False),
    case(SVR, "linear"),
    case(SVR, "linear", C=0.003, has_free=False),
    case(NuSVR, "rbf"),
    case(NuSVR, "rbf", C=0.003, has_free=False),
    case(OneClassSVM, "poly", nu=0.3),
    case(OneClassSVM, "poly", nu=0.3, has_free=False),
    case(SVC, "rbf", LARGE),
    case(SVC, "rbf", LARGE, C=1e-4, **BALANCED),
    case(SVC, "linear", LARGE, C=1e-5, **BALANCED),
]
every_case = pytest.mark.parametrize("case", CASES)


@functools.cache
def cold(case):
    return case.fit()


def assert_agrees(case, scores, route=""):
    assert_allclose(scores, case.scores(cold(case)), rtol=0, atol=AGREEMENT, err_msg=route)


def midpoint(errors, beta, lower, upper):
    """The middle of the offsets that are optimal for a group with every variable at a bound."""
    is_low = beta - lower < upper - beta
    assert_allclose(beta, np.where(is_low, lower, upper), atol=1e-9 * (upper - lower).max())
    assert errors[~is_low].min() - errors[is_low].max() > 2 * AGREEMENT
    return (errors[is_low].max() + errors[~is_low].min()) / 2


def intercept_between_bounds(model, X, y, weight):
    beta = np.zeros(len(X))
    beta[model.support_] = model.dual_coef_[0]
    scores, zero = kernel_matrix(model, X, X) @ beta, 0 * weight
    if isinstance(model, OneClassSVM):
        return midpoint(-scores, beta, zero, weight)
    errors = y - scores
    if is_classifier(model):
        bound = y * weight * model.class_weight_[(y > 0).astype(int)]
        bound *= model.C if isinstance(model, SVC) else np.abs(beta / bound).max()
        box = errors, beta, np.minimum(bound, 0), np.maximum(bound, 0)
        groups = [slice(None)] if isinstance(model, SVC) else [y > 0, y < 0]
    else:
        tube, C = getattr(model, "epsilon", 0), model.C * weight
        both = np.r_[np.maximum(beta, 0), np.minimum(beta, 0)]
        box = np.r_[errors - tube, errors + tube], both, np.r_[zero, -C], np.r_[C, zero]
        groups = [slice(None)] if isinstance(model, SVR) else [slice(len(X)), slice(len(X), None)]
    return np.mean([midpoint(*(part[group] for part in box)) for group in groups])


@every_case
def test_a_cold_fit_is_libsvms_or_else_at_the_midpoint(case):
    if case.has_free:
        Theirs = getattr(svm, type(case.model).__name__)
        params = case.model.get_params()
        shared = inspect.signature(Theirs).parameters.keys() - {"cache_size", "probability"}
        theirs = Theirs(**{name: params[name] for name in shared}).fit(*case.training)
        assert_agrees(case, getattr(theirs, case.method)(case.data[0][case.count :]))
    else:
        expected = intercept_between_bounds(cold(case), *case.training)
        assert_allclose(cold(case).intercept_, expected, atol=1e-7)


@every_case
@pytest.mark.parametrize("solver", SOLVERS)
def test_each_solver_cold_and_warm(case, solver):
    name, value = case.setting
    assert_agrees(case, case.scores(case.fit(solver=solver)), "cold")
    for factor in (0.7, 1.1 if name == "nu" else 300):
        model = case.fit(**{name: factor * value})
        model.set_params(solver=solver, warm_start=True, **{name: value}).fit(*case.training)
        assert_agrees(case, case.scores(model), f"from {factor} times {name}")


@every_case
def test_rows_in_another_order(case):
    for seed in range(3):
        order = np.random.default_rng(seed).permutation(case.count)
        model = clone(case.model).fit(*(part[order] for part in case.training))
        assert_agrees(case, case.scores(model))


def score_of_row(y, scores, row, sample_weight=None):
    return scores[row]


@every_case
@pytest.mark.parametrize("has_many_folds", [False, True])
def test_in_a_search(case, has_many_folds):
    """A few folds start from each other, and very many small ones share one call."""
    (name, value), (X, y, weight) = case.setting, case.data
    rows, scored = np.split(np.arange(len(X)), [case.count])
    copies = 44 if has_many_folds and case.count == SMALL else 1
    folds = [(np.roll(rows, shift), scored) for shift in range(copies)]
    folds.insert(copies if has_many_folds else 0, (rows[5:], scored))
    scoring = {
        str(row): make_scorer(score_of_row, response_method=case.method, row=row)
        for row in range(SCORED)
    }
    grid = {name: [0.7 * value, value, 1.05 * value]}
    search = jaxsmo.GridSearchCV(
        case.model, grid, scoring=scoring, cv=folds, refit=False, error_score="raise"
    )
    results = search.fit(X, y, sample_weight=weight).cv_results_
    for number, (train, _) in enumerate(folds):
        if len(train) == case.count:
            assert_agrees(case, [results[f"split{number}_test_{row}"][1] for row in scoring])


@pytest.mark.parametrize("case", [c for c in CASES if c.values[0].setting[0] == "C"])
def test_along_a_path(case):
    X, y, weight = case.training
    Cs = case.model.C * np.array([0.3, 0.7, 1])
    path = jaxsmo.regularization_path(case.model, X, y, Cs, params={"sample_weight": weight})
    assert_agrees(case, case.scores(path.models[-1]))


@every_case
def test_a_pure_function(case):
    X, y, weight = case.training
    if is_classifier(case.model):
        weight = weight * cold(case).class_weight_[(y > 0).astype(int)]
    with jax.enable_x64(True):
        fit = random_problems.fit_pure(case.model, X, y, weight)
        assert fit.converged
        assert_agrees(case, fit.decision_function(case.data[0][case.count :]))


@every_case
def test_saved_and_loaded(case, tmp_path):
    jaxsmo.save(cold(case), tmp_path / "model")
    assert_agrees(case, case.scores(jaxsmo.load(tmp_path / "model")), "saved")
    assert_agrees(case, case.scores(pickle.loads(pickle.dumps(cold(case)))), "pickled")


def test_float32_takes_the_midpoint_too_in_a_batch():
    bound = Case(SVC(gamma=0.1, C=0.01, tol=TOL, class_weight="balanced"), SMALL, False)
    X, y, weight = bound.training
    weight = weight * cold(bound).class_weight_[(y > 0).astype(int)]
    orders = np.array([np.random.default_rng(seed).permutation(SMALL) for seed in range(8)])
    fit = functools.partial(random_problems.fit_pure, clone(bound.model).set_params(tol=1e-3))
    for scores in jax.vmap(fit)(X[orders], y[orders], weight[orders]).decision_function(
        bound.data[0][SMALL:]
    ):
        assert_agrees(bound, scores)


@pytest.mark.parametrize("multi_class", ["ovo", "ovr"])
def test_a_search_hands_back_the_model_that_it_scored(multi_class):
    X, y = load_wine(return_X_y=True)
    model = SVC(class_weight="balanced", multi_class=multi_class)
    search = jaxsmo.GridSearchCV(model, {"C": [0.001, 0.01]}).fit(scale(X), y)
    assert search.best_score_ > 0.9 and search.score(scale(X), y) > 0.9
