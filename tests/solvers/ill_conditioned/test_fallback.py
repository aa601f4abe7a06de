"""Where float64 cannot reach the optimum, a fit gives a usable model and a gap above `tol`."""

import numpy as np
import pytest
from sklearn.datasets import load_iris
from sklearn.exceptions import ConvergenceWarning

from jaxsmo import SVC, SVR, NuSVR
from tests.truth import true_gap

X, y = load_iris(return_X_y=True)
X = X[:, :2]


def fitted(model, rows=X):
    with pytest.warns(ConvergenceWarning, match="rounding") as caught:
        model.fit(rows, y)
    assert not model.converged_ and model.kkt_gap_ > model.tol
    assert f"gap of {model.kkt_gap_:.3g}," in str(caught[0].message)
    return model


@pytest.mark.parametrize("degree", [7, 8, 12, 20])
def test_a_high_degree_classifies_as_well_as_a_low_one(degree):
    assert fitted(SVC(kernel="poly", degree=degree, gamma="auto")).score(X, y) > 0.75


@pytest.mark.parametrize("Model", [SVR, NuSVR])
def test_a_high_degree_regresses_better_than_a_constant(Model):
    assert fitted(Model(kernel="poly", degree=12, gamma="auto")).score(X, y) > 0.3


def test_huge_columns_classify_as_well_as_scaled_ones():
    assert fitted(SVC(kernel="linear"), X * 1e10).score(X * 1e10, y) > 0.78


def test_the_gap_is_that_of_the_problem_as_it_was_posed():
    model = fitted(SVC(kernel="poly", degree=12, gamma=0.5))
    assert np.isclose(model.kkt_gap_, true_gap(model, X, y), rtol=0.02)
