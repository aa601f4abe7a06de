"""A fitted estimator as a `Fit`, whose scores JAX can differentiate."""

import io

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import clone, is_regressor
from sklearn.exceptions import NotFittedError

from jaxsmo import SVC, SVR, NuSVC, NuSVR, OneClassSVM
from jaxsmo.files import libsvm_model

_r = np.random.default_rng(0)
X, TEST = _r.normal(size=(40, 3)) + 2, _r.normal(size=(4, 3)) + 2
signal = X[:, 0] - X[:, 1] + 0.3 * _r.normal(size=len(X))
y, classes = signal > 0, np.digitize(signal, [-0.6, 0.6])
STEP = 1e-5

CASES = {
    "binary": (SVC(), X, y),
    "one-vs-one": (SVC(decision_function_shape="ovo"), X, classes),
    "one-vs-rest": (SVC(kernel="linear", multi_class="ovr"), X, classes),
    "nu-SVC": (NuSVC(), sparse.csr_array(X), y),
    "SVR": (SVR(kernel="poly"), X, signal),
    "nu-SVR": (NuSVR(), X, np.column_stack([signal, -signal])),
    "one-class": (OneClassSVM(), X, None),
    "precomputed": (SVC(kernel="precomputed"), X @ X.T, y),
}


@pytest.mark.parametrize("name", CASES)
def test_scores_and_their_gradients_are_the_estimators(name):
    model, rows, labels = CASES[name]
    model = clone(model).fit(rows, labels)
    scores = model.predict if is_regressor(model) else model.decision_function
    test = TEST @ X.T if name == "precomputed" else TEST
    with jax.enable_x64(True):
        fit = model.as_fit()
        assert_allclose(fit.decision_function(test), scores(test), atol=1e-9)
        gradient = jax.grad(lambda row: fit.decision_function(row[None]).ravel()[-1])(test[0])
        assert fit.converged and fit.gap == model.kkt_gap_
        assert_allclose(np.ravel(fit.objective), model.objective_)
    shifts = STEP * np.eye(test.shape[1])
    slopes = (scores(test[0] + shifts) - scores(test[0] - shifts)) / (2 * STEP)
    assert_allclose(gradient, slopes.reshape(len(shifts), -1)[:, -1], atol=1e-6)


def test_a_model_from_libsvm_text_scores_in_float32():
    model = SVC().fit(X, y.astype(int))
    text = "\n".join(line.rstrip("\n") for line in libsvm_model.model_lines(model))
    loaded = libsvm_model.read(io.BytesIO(f"{text}\n".encode()))
    fit = loaded.as_fit()
    assert fit.converged and np.isnan(fit.gap) and fit.coefficients.dtype == np.float32
    assert_allclose(fit.decision_function(TEST), model.decision_function(TEST), atol=1e-5)


def test_an_unfitted_model_is_refused():
    with pytest.raises(NotFittedError):
        SVC().as_fit()
