"""Values that LIBSVM gives on public data."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_svmlight_file
from sklearn.preprocessing import MinMaxScaler

from jaxsmo import SVC, smo
from tests.truth import true_gap


def load(folder, name, *, scale=False):
    with np.load(folder / f"{name}.npz") as data:
        X, X_test = data["X"].astype(float), data["X_test"].astype(float)
        scaler = MinMaxScaler((-1, 1)).fit(X)
        X, X_test = (scaler.transform(X), scaler.transform(X_test)) if scale else (X, X_test)
        return X, data["y"], X_test, data["y_test"]


def test_the_textbook_example(data_folder):
    table = np.loadtxt(data_folder / "files" / "testSet.txt")
    X, y = table[:, :2], table[:, 2]
    alpha, b = smo(X, y, C=0.6)
    assert_allclose([*(alpha * y) @ X, b], [0.81440, -0.27250, -3.83785], atol=2e-3)
    assert np.flatnonzero(alpha).tolist() == [17, 29, 55]


def test_heart(data_folder):
    X, y = load_svmlight_file(data_folder / "files" / "heart_scale")
    model = SVC(gamma=1 / 13, tol=1e-8).fit(X, y)
    assert_allclose([*model.objective_, *-model.intercept_], [-100.877292, 0.424508], atol=4e-6)
    assert len(model.support_) == 132 and (abs(model.dual_coef_) == 1).sum() == 107
    assert (model.predict(X) == y).sum() == 234


@pytest.mark.parametrize(
    ("name", "C", "gamma", "objective"), [("a9a", 1, 0.05, -10725.85), ("ijcnn1", 32, 2, -33139.93)]
)
def test_objectives(data_folder, name, C, gamma, objective):
    X, y, _, _ = load(data_folder, name)
    assert SVC(C=C, gamma=gamma).fit(X, y).objective_[0] == pytest.approx(objective, rel=2e-6)


@pytest.mark.parametrize(
    ("name", "C", "gamma", "percent"),
    [
        ("svmguide1", 2, 2, 96.875),
        ("dna", 8, 2**-6, 95.447),
        ("satimage", 16, 1, 91.30),
        ("letter", 16, 4, 97.96),
        ("shuttle", 2048, 8, 99.93),
    ],
)
def test_accuracies(data_folder, name, C, gamma, percent):
    X, y, X_test, y_test = load(data_folder, name, scale=name != "dna")
    accuracy = SVC(C=C, gamma=gamma).fit(X, y).score(X_test[:10_000], y_test[:10_000])
    assert 100 * accuracy == pytest.approx(percent, abs=0.005)


@pytest.mark.parametrize(
    ("name", "C", "gamma"), [("ijcnn1", 32, 2), ("shuttle", 2048, 8), ("svmguide1", 32768, 2)]
)
def test_problems_on_which_float32_misses_the_tolerance(data_folder, name, C, gamma):
    X, y, _, _ = load(data_folder, name, scale=name != "ijcnn1")
    y = y == np.median(y)
    model = SVC(C=C, gamma=gamma).fit(X, y)
    assert model.converged_ and true_gap(model, X, y) <= 1e-3
