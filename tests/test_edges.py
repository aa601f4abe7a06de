"""Every accepted parameter at its edge ends in a model or an exception that says why.

A crash inside XLA takes the test run with it, and a hang never ends it.
"""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import svm

import jaxsmo
from jaxsmo import SVC, SVR, NuSVC, NuSVR, OneClassSVM
from jaxsmo.estimators.inputs import KERNEL_NAMES
from jaxsmo.kernels import RBF, Constant, Function, Linear, Polynomial

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X = np.random.default_rng(0).random((12, 2))
y = np.array([0, 1, 1] * 4)
MODELS = [SVC, NuSVC, SVR, NuSVR, OneClassSVM]
KERNELS = {name: name for name in KERNEL_NAMES} | {
    "constant": Constant(1.0),
    "zero": 0.0 * RBF(),
    "traced constant": Function(lambda A, B: jnp.ones((len(A), len(B)))),
    "called constant": lambda A, B: np.ones((A.shape[0], B.shape[0])),
}
TINY, HUGE = 1e-300, 1e300
EDGES = {
    "C": [TINY, HUGE, np.inf],
    "nu": [TINY, 1],
    "epsilon": [0, HUGE],
    "tol": [TINY, HUGE],
    "max_iter": [0, 1, 10**30],
    "max_time": [TINY, HUGE, np.inf],
    "cache_size": [TINY, HUGE, np.inf],
    "class_weight": [{0: 0}, {0: TINY}, {0: HUGE}],
    "probability": [True],
    "gamma": [0, TINY, 1, HUGE],
    "degree": [0, 1, 10**4, 10**30],
    "coef0": [-HUGE, HUGE],
}
# The kernels that read each of the kernel's parameters.
READERS = {
    "gamma": ("rbf", "laplacian", "chi2", "poly", "sigmoid"),
    "degree": ("poly",),
    "coef0": ("poly", "sigmoid"),
}
TABLES = {
    "one column": (X[:, :1], y),
    "two rows": (X[:2], y[:2]),
    "one row": (X[:1], y[:1]),
    "one number in each of two rows": (X[:2, :1], y[:2]),
    "zeros": (0 * X, y),
    "equal rows": (0 * X + 1, y),
    "tiny": (X * TINY, y),
    "huge": (X * HUGE, y),
    "large": (X * 1e100, y),
    "a class for each row": (X[:3], np.arange(3)),
}


def scores(model, rows):
    return getattr(model, "decision_function", model.predict)(rows)


def is_usable(model, rows, targets):
    """Return whether the fit gave a model, whose scores must then be finite."""
    if model.kernel == "precomputed":
        rows = np.minimum(rows, 1e100) @ np.minimum(rows, 1e100).T
    try:
        model.fit(rows, targets)
    except ValueError:
        return False
    assert np.isfinite(scores(model, rows)).all()
    assert len(model.predict(rows)) == len(targets)
    return True


@pytest.mark.parametrize("Model", MODELS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_each_parameter_and_table_at_its_edge(kernel, Model):
    accepted = Model().get_params()
    cases = [
        ({name: value}, (X, y))
        for name, values in EDGES.items()
        if name in accepted and kernel in READERS.get(name, [kernel])
        for value in values
    ]
    cases += [({}, table) for table in TABLES.values()]
    if isinstance(KERNELS[kernel], Function):  # each of these fits compiles, so take a sample
        cases = [cases[i] for i in np.random.default_rng(0).permutation(len(cases))[:1]]
    for parameters, table in cases:
        try:
            is_usable(Model(kernel=KERNELS[kernel], **parameters), *table)
        except Exception as error:
            error.add_note(f"With {parameters} on {table}.")
            raise
    # A constant kernel leaves NuSVC no margin, and every other plain fit must give a model.
    assert is_usable(Model(kernel=KERNELS[kernel]), X, y) or Model is NuSVC


@pytest.mark.parametrize("name", ["SVC", "SVR", "NuSVR", "OneClassSVM"])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_degree_zero_gives_the_constant_model_of_libsvm(name, form):
    ours, theirs = (getattr(home, name)(kernel="poly", degree=0) for home in (jaxsmo, svm))
    assert_allclose(scores(ours.fit(form(X), y), X), scores(theirs.fit(X, y), X), atol=2e-3)


@pytest.mark.parametrize("kernel", [Polynomial(degree=0), Constant(2.0), 0.0 * Linear()])
def test_a_constant_kernel_predicts_the_majority_by_blocks_and_in_a_search(kernel):
    rows = np.random.default_rng(0).normal(size=(2100, 2))
    labels = np.arange(len(rows)) % 3 > 0
    assert SVC(kernel=kernel).fit(rows, labels).predict(rows).all()
    folds = list(itertools.repeat((np.arange(9), np.arange(9, 12)), 70))
    assert_array_equal(jaxsmo.cross_val_score(SVC(kernel=kernel), X, y, cv=folds), 2 / 3)


def test_a_full_column_among_billions_takes_no_memory_for_the_others():
    columns = np.column_stack([np.zeros(40, int), 2**40 - 1 - np.arange(40) % 2])
    values = np.random.default_rng(0).normal(size=(40, 2)) + np.array([0, 9])
    X, y = (
        sparse.csr_array((values.ravel(), columns.ravel(), np.arange(0, 81, 2))),
        np.arange(40) % 2,
    )
    assert jaxsmo.SVC(gamma=0.1).fit(X, y).score(X, y) == 1
