import gc
import itertools
import pickle

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.metrics import pairwise
from sklearn.model_selection import GridSearchCV

from jaxsmo import SVC, SVR, kernels
from jaxsmo.kernels import RBF, ChiSquared, Cosine, Laplacian, Linear, Polynomial, Sigmoid, Tanimoto

_r = np.random.default_rng(0)
X = _r.random((50, 4)) * (_r.random((50, 4)) < 0.7)
X[0] = 0
y = X[:, 0] + X[:, 1] > 0.7
SCALES = np.array([0.1, 2.0, 0.0, 1.0])


def tanimoto(A):
    union = (A**2).sum(1)[:, None] + (A**2).sum(1) - A @ A.T
    return A @ A.T / np.where(union > 0, union, 1)


CASES = [
    (Linear(), X @ X.T),
    (Polynomial(0.5, 1.0, 2), pairwise.polynomial_kernel(X, degree=2, gamma=0.5)),
    (Sigmoid(0.1, -1.0), pairwise.sigmoid_kernel(X, gamma=0.1, coef0=-1)),
    (RBF(0.7), pairwise.rbf_kernel(X, gamma=0.7)),
    (RBF(SCALES), np.exp(-cdist(X, X, "sqeuclidean", w=SCALES))),
    (RBF(SCALES.tolist()), np.exp(-cdist(X, X, "sqeuclidean", w=SCALES))),
    (Laplacian(0.7), pairwise.laplacian_kernel(X, gamma=0.7)),
    (ChiSquared(0.7), pairwise.chi2_kernel(X, gamma=0.7)),
    (Cosine(), pairwise.cosine_similarity(X)),
    (Tanimoto(), tanimoto(X)),
    (2 * RBF(0.7) + Linear(), 2 * pairwise.rbf_kernel(X, gamma=0.7) + X @ X.T),
    (Laplacian(0.7) * Linear(), pairwise.laplacian_kernel(X, gamma=0.7) * (X @ X.T)),
]


@pytest.mark.parametrize(("kernel", "K"), CASES)
def test_a_kernel_fits_like_its_matrix(kernel, K, form):
    expected = SVR(kernel="precomputed", tol=1e-9).fit(K, y).predict(K)
    model = SVR(kernel=kernel, tol=1e-9).fit(form(X), y)
    assert_allclose(model.predict(form(X)), expected, atol=1e-6)


def test_kernel_classes_are_distinct_to_jit():
    simple = [Linear(), Cosine(), Tanimoto(), RBF(), Laplacian(), ChiSquared(), kernels.Constant()]
    for first, second in itertools.combinations([*simple, RBF() + RBF(), RBF() * RBF()], 2):
        assert jax.tree.structure(first) != jax.tree.structure(second)


def test_a_grid_search_reaches_nested_parameters():
    model = SVC(kernel=RBF(1.0) * Laplacian(0.1))
    search = GridSearchCV(model, {"kernel__first__gamma": [1e4, 1.0]}, cv=2).fit(X, y)
    assert search.best_params_ == {"kernel__first__gamma": 1.0}
    assert np.ptp(search.cv_results_["mean_test_score"]) > 0.1
    assert clone(model).kernel == model.kernel == RBF(1.0) * Laplacian(0.1)


@pytest.mark.parametrize(
    ("kernel", "rows", "message"),
    [
        ("chi2", X - 1, "Negative values"),
        (RBF(-1.0), X, "gamma"),
        (RBF(SCALES[:2]), X, "gamma"),
        (Polynomial(degree=2.5), X, "degree"),
        (kernels.Function(lambda A, B: A @ B.T + A[:, :1]), X, "not symmetric"),
    ],
)
def test_misuse_is_refused(kernel, rows, message):
    with pytest.raises(ValueError, match=message):
        SVC(kernel=kernel).fit(rows, y)


def test_a_traced_function_sees_every_column_and_its_current_closure(form):
    setting = {}

    def mean_distance(A, B):
        return jax.numpy.exp(-setting["gamma"] * ((A[:, None] - B) ** 2).mean(-1))

    for setting["gamma"] in (4.0, 40.0):
        model = SVR(kernel=kernels.Function(mean_distance), tol=1e-8).fit(form(X), y)
        expected = SVR(gamma=setting["gamma"] / 4, tol=1e-8).fit(X, y).predict(X)
        assert_allclose(model.predict(X), expected, atol=1e-6)


def test_the_programs_of_a_traced_function_end_with_its_model():
    kernel, client = kernels.Function(lambda A, B: (A @ B.T + 1) ** 2), jax.devices()[0].client

    def programs_after_a_fit():
        SVC(kernel=kernel).fit(X, y).predict(X)
        gc.collect()
        return len(client.live_executables())

    assert programs_after_a_fit() >= programs_after_a_fit()


@pytest.mark.parametrize(("kernel", "K"), CASES)
def test_numpy_rows_give_numpy_values_and_jax_rows_give_jax_values(kernel, K):
    kernel = pickle.loads(pickle.dumps(kernel.astype(np.float64)))
    in_numpy, in_jax = kernel(X, X), kernel(jax.numpy.asarray(X), jax.numpy.asarray(X))
    assert type(in_numpy) is np.ndarray and isinstance(in_jax, jax.Array)
    assert_allclose(in_numpy, K, atol=1e-14)
    assert_allclose(in_jax, K, atol=1e-5)
