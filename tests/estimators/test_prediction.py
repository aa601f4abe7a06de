"""Scores by each route: in NumPy, in tiles, and in a forked child that has no XLA."""

import multiprocessing
import os
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn import svm
from sklearn.metrics import pairwise

import jaxsmo
from jaxsmo import SVC, SVR, NuSVC, NuSVR, OneClassSVM, kernels
from jaxsmo.runtime.backend import Backend

_r = np.random.default_rng(0)
X = _r.random((90, 5)) * (_r.random((90, 5)) < 0.8)
signal = X[:, 0] + X[:, 1] ** 2
y = np.digitize(signal, [0.4, 0.9])
TRUTHS = [
    (kernels.Linear(), pairwise.linear_kernel),
    (kernels.RBF(0.2), pairwise.rbf_kernel),
    (kernels.Polynomial(0.2, 1.0, 3), pairwise.polynomial_kernel),
    (kernels.Sigmoid(0.2, 1.0), pairwise.sigmoid_kernel),
    (kernels.Laplacian(0.2), pairwise.laplacian_kernel),
    (kernels.ChiSquared(1.0), pairwise.chi2_kernel),
    (kernels.Cosine(), pairwise.cosine_similarity),
    (
        kernels.RBF(jnp.asarray([1.0, 2, 0, 1, 3])),
        lambda A, B: np.exp(-cdist(A, B, "sqeuclidean", w=[1, 2, 0, 1, 3])),
    ),
    (2 * kernels.RBF(0.2) + kernels.Linear(), lambda A, B: 2 * pairwise.rbf_kernel(A, B) + A @ B.T),
]
forks = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*fork"),
]


def forking(test):
    return forks[0](forks[1](test))


def scores(model, rows):
    return getattr(model, "decision_function", model.predict)(rows)


def in_child(work):
    """Return what `work` returns, or raises, in a forked child."""
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)

    def run():
        try:
            writer.send(work())
        except Exception as error:
            writer.send(error)

    child = context.Process(target=run)
    child.start()
    try:
        assert reader.poll(60), "The child hangs."
        return reader.recv()
    finally:
        child.kill()
        child.join()


@forking
@pytest.mark.parametrize(("kernel", "truth"), TRUTHS)
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_every_route_gives_the_kernels_scores(kernel, truth, form):
    model, many = SVR(kernel=kernel).fit(form(X), signal), np.tile(X, (40, 1))
    weights = sparse.csr_array(model.dual_coef_).toarray()[0]
    expected = truth(many, X[model.support_]) @ weights + model.intercept_
    for rows in (many[:1], many, sparse.csr_array(many[:3]), sparse.csr_array(many)):
        for found in (model.predict(rows), in_child(lambda rows=rows: model.predict(rows))):
            assert_allclose(found, expected[: rows.shape[0]], atol=1e-10)


@forking
def test_every_model_and_method_works_in_a_forked_child(tmp_path):
    many = np.tile(X, (50, 1))
    cases = [(Model().fit(X, y), many) for Model in (SVC, NuSVC, SVR, NuSVR, OneClassSVM)]
    cases += [
        (SVC(multi_class="ovr", probability=True).fit(X, y), many),
        (SVC(kernel="precomputed").fit(X @ X.T, y), many @ X.T),
        (SVC(kernel=pairwise.rbf_kernel).fit(X, y), many),
        (SVC(kernel="linear").fit(X, y), jnp.asarray(many)),
    ]
    jaxsmo.save(cases[0][0], tmp_path / "model")
    expected = [(m.predict(rows), scores(m, rows)) for m, rows in cases]

    def work():
        models = [jaxsmo.load(tmp_path / "model")] + [
            pickle.loads(pickle.dumps(m)) for m, _ in cases[1:]
        ]
        found = [
            (m.predict(rows), scores(m, rows)) for m, (_, rows) in zip(models, cases, strict=True)
        ]
        return found, cases[5][0].predict_proba(many)

    found, probabilities = in_child(work)
    for ours, theirs in zip(found, expected, strict=True):
        assert_allclose(ours[0], theirs[0], atol=1e-10)
        assert_allclose(ours[1], theirs[1], atol=1e-10)
    assert_allclose(probabilities, cases[5][0].predict_proba(many), atol=1e-10)


@forking
def test_what_needs_jax_raises_in_a_forked_child():
    def in_jax(A, B):
        return jnp.dot(A, B.T)

    called, traced = (SVC(kernel=k).fit(X, y) for k in (in_jax, kernels.Function(in_jax)))
    called.predict(X)
    for work in (
        lambda: called.predict(X),
        lambda: traced.predict(X[:1]),
        lambda: SVR().fit(X, signal),
        lambda: jaxsmo.cross_val_score(SVC(), X, y),
        lambda: jaxsmo.tune(SVC(), X, y > 0),
        lambda: jaxsmo.smo(X, 2 * (y > 0) - 1),
    ):
        error = in_child(work)
        assert isinstance(error, RuntimeError) and '"spawn"' in str(error)


FORKING_PROGRAM = """
import os, signal, sys
import jax

def fit_in_child():
    if not os.fork():
        signal.alarm(120)
        import jaxsmo
        try:
            print(jaxsmo.SVC().fit([[0], [1]], [0, 1]).predict([[1]]), flush=True)
        except RuntimeError as error:
            print("spawn" in str(error), flush=True)
        os._exit(0)
    os.wait()

fit_in_child()
jax.numpy.ones(2).block_until_ready()
fit_in_child()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the threads' names from /proc")
def test_a_child_that_imports_late_fits_only_if_its_parent_had_not_started_jax():
    done = subprocess.run([sys.executable, "-c", FORKING_PROGRAM], capture_output=True, text=True)
    assert done.stdout.split() == ["[1]", "True"]


@pytest.mark.parametrize("kernel", ["rbf", "linear", "poly", "laplacian", "tanimoto"])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_one_row_runs_no_program(kernel, form, monkeypatch):
    model = SVC(kernel=kernel).fit(form(X), y)
    expected = model.decision_function(form(np.tile(X, (50, 1))))[:1]
    monkeypatch.setattr(Backend, "run", None)
    assert_allclose(model.decision_function(form(X[:1])), expected, atol=1e-10)


def test_one_row_is_validated_like_many():
    frame = pd.DataFrame(X, columns=list("abcde"))
    named, plain = SVC().fit(frame, y), SVC().fit(X, y)
    assert_array_equal(named.decision_function(frame[:1]), plain.decision_function(X[:1].tolist()))
    with pytest.raises(ValueError, match="feature names"):
        named.predict(frame[list("bacde")][:1])
    for row in (frame[:1] * np.nan, [[np.inf] * 5], [[1.0] * 4], sparse.csr_array([[np.nan] * 5])):
        with pytest.raises(ValueError, match="X"):
            (named if hasattr(row, "columns") else plain).predict(row)


def _far_rows(count):
    """The largest numbers, as `np.nan_to_num` makes them, and then ordinary rows."""
    far = np.nan_to_num([[np.inf, 0, 0, 0, 0], [0, -np.inf, np.inf, 0, 0], [1e160, 0, 0, 0, 0]])
    return np.r_[far, np.resize(X, (count, 5))]


@pytest.mark.parametrize("count", [0, 60_000])
@pytest.mark.parametrize("name", ["SVC", "SVR", "OneClassSVM"])
def test_rows_that_overflow_get_the_limit_of_the_rbf(name, count, form):
    ours, theirs = (getattr(home, name)(tol=1e-8).fit(form(X), y > 0) for home in (jaxsmo, svm))
    rows = form(_far_rows(count))
    assert_allclose(scores(ours, rows)[:3], theirs.intercept_[0], atol=1e-5)
    assert_allclose(ours.predict(rows)[:3], theirs.predict(form(np.full((3, 5), 1e9))), atol=1e-5)


@pytest.mark.parametrize("kernel", ["linear", "poly", "sigmoid", "cosine", "tanimoto"])
def test_other_kernels_refuse_rows_that_overflow(kernel):
    with pytest.raises(ValueError, match="large"):
        SVC(kernel=kernel, C=100).fit(X, y).predict(_far_rows(0))
    with pytest.raises(ValueError, match="large"):
        SVC(kernel=kernel, gamma=1.0).fit(X * 1e200, y)


def test_cosine_refuses_what_float64_cannot_square_and_ignores_any_other_scale():
    model, many = SVC(kernel="cosine").fit(X, y), np.tile(X, (3000, 1))
    assert_array_equal(model.predict(many * 1e25), np.tile(model.predict(X), 3000))
    with pytest.raises(ValueError, match="too small"):
        model.predict(X * 1e-200)


@pytest.mark.parametrize("kernel", [kernels.RBF(), kernels.Cosine(), kernels.Tanimoto()])
def test_a_formula_never_passes_off_an_overflow_as_a_value(kernel):
    row = jnp.full((1, 2), 3e38, jnp.float32)
    assert jnp.isnan(jax.jit(kernel.__call__)(row, jnp.ones((1, 2)))).all()


BITS = X > 0.4
GRAM = pairwise.rbf_kernel(BITS)


@pytest.mark.parametrize(
    ("rows", "kernel"),
    [
        (BITS, lambda A, B: (A[:, None] & B).sum(2)),
        (np.arange(90)[:, None], lambda A, B: GRAM[np.ix_(A[:, 0], B[:, 0])]),
        ([[i] for i in range(90)], lambda A, B: [[GRAM[a[0], b[0]] for b in B] for a in A]),
        (pd.DataFrame(X, range(90, 0, -1), list("abcde")), lambda A, B: np.outer(A["a"], B["a"])),
        (pd.Series(range(90), range(90, 0, -1)), lambda A, B: GRAM[np.ix_(A.values, B.values)]),
        (sparse.csr_array(BITS.astype(np.int32)), lambda A, B: A @ B.T),
        (np.where(BITS, 1, np.nan), lambda A, B: np.isnan(A) * 1.0 @ np.isnan(B).T),
    ],
)
@pytest.mark.parametrize("name", ["SVC", "SVR"])
def test_a_callable_kernel_gets_rows_as_they_were_given(rows, kernel, name):
    def checked(A, B):
        for side in (A, B):
            assert type(side) is type(rows)
            assert getattr(side, "dtype", None) == getattr(rows, "dtype", None)
        return kernel(A, B)

    weight, K = (
        np.arange(90) > 4,
        sparse.csr_array(
            np.asarray(kernel(rows, rows)) if isinstance(rows, list) else kernel(rows, rows)
        ).toarray(),
    )
    ours = getattr(jaxsmo, name)(kernel=checked, tol=1e-9).fit(rows, y > 0, weight)
    theirs = getattr(svm, name)(kernel="precomputed", tol=1e-9).fit(K[5:, 5:], y[5:] > 0)
    assert_allclose(scores(ours, rows), scores(theirs, K[:, 5:]), atol=1e-4)


def test_a_callable_kernel_that_was_fitted_on_an_array_gets_one_for_a_list():
    model = SVC(kernel=lambda A, B: A[:, :2] @ B[:, :2].T).fit(X, y)
    assert_array_equal(model.predict(X.tolist()), model.predict(X))
