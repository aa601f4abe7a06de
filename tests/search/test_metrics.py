import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import check_scoring

import jaxsmo
from jaxsmo.estimators.predictor import Scored
from jaxsmo.search.metrics import by_formula

COUNTING = [a + b for a in ("f1", "precision", "recall") for b in ("", "_macro", "_weighted")]
CLASSIFICATION = [*COUNTING, "accuracy", "balanced_accuracy", "roc_auc", "average_precision"]
REGRESSION = [
    None,
    "r2",
    "neg_mean_squared_error",
    "neg_root_mean_squared_error",
    "neg_mean_absolute_error",
]
CLASSES = [(0, 1), (-1.0, 1.0), (1, 2), (False, True), ("a", "b"), (0, 1, 2)]


def fitted(model, y):
    return model.fit(np.arange(len(y))[:, None], np.array(y))


def assert_agrees(name, model, X, y):
    """A formula may decline. If it does not, the scorer gives its value and has no complaint."""
    if (found := by_formula(name, model, X, y)) is not None:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert found == pytest.approx(check_scoring(model, name)(model, X, y), abs=1e-12)
    return found


@given(st.sampled_from(CLASSES), st.integers(1, 12), st.booleans(), st.integers(0, 2**32 - 1))
def test_classification_formulas_agree_or_decline(classes, count, has_unseen, seed):
    random, model = np.random.default_rng(seed), fitted(jaxsmo.SVC(), classes)
    X = Scored(random.integers(-2, 3, (count, len(model.intercept_))) / 2)
    y = random.choice([*classes, *[classes[1] * 5] * has_unseen], count)
    for name in CLASSIFICATION:
        assert_agrees(name, model, X, y)


@given(st.integers(1, 6), st.integers(0, 2**32 - 1))
def test_regression_formulas_agree_or_decline(count, seed):
    random, model = np.random.default_rng(seed), fitted(jaxsmo.SVR(), [0.0, 1.0])
    X, y = Scored(random.normal(size=(count, 1))), random.integers(0, 3, count)
    for name in REGRESSION:
        assert_agrees(name, model, X, y)


@pytest.mark.parametrize("name", CLASSIFICATION + REGRESSION)
def test_an_ordinary_fold_needs_no_scorer(name):
    random = np.random.default_rng(0)
    model = fitted(jaxsmo.SVR() if name in REGRESSION else jaxsmo.SVC(), [0, 1])
    X, y = Scored(random.normal(size=(40, 1))), random.integers(0, 2, 40)
    assert assert_agrees(name, model, X, y) is not None
