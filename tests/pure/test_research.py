"""Precomputed kernels, warm starts, a caller's own dual, and what a returned `Fit` can do."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import minimize
from sklearn import svm
from sklearn.metrics.pairwise import rbf_kernel

import jaxsmo
from jaxsmo.kernels import RBF, Linear
from jaxsmo.pure import compiled
from tests.quick_jit import quick_jit
from tests.truth import box_gap

ROWS = 60
generator = np.random.default_rng(0)
X, NEW = generator.normal(size=(ROWS, 3)), generator.normal(size=(9, 3))
TARGET = X[:, 0] + 0.5 * generator.normal(size=ROWS)
SIGNS, CLASSES = np.sign(TARGET), np.digitize(TARGET, [-0.5, 0.5])
K, K_NEW = rbf_kernel(X, gamma=0.5), rbf_kernel(NEW, X, gamma=0.5)


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


def test_a_precomputed_kernel_matches_libsvm_and_has_a_gradient(float64):
    def scores(gamma):
        fit = jaxsmo.fit_svr(K**gamma, TARGET, 3.0, "precomputed", tol=1e-11)
        return fit.decision_function(K_NEW**gamma)

    def expected(gamma):
        peer = svm.SVR(C=3, gamma=0.5 * gamma, tol=1e-10)
        return peer.fit(X, TARGET).predict(NEW)

    found, slopes = quick_jit(lambda gamma: jax.jvp(scores, (gamma,), (1.0,)))(1.0)
    np.testing.assert_allclose(found, expected(1), atol=1e-5)
    np.testing.assert_allclose(slopes, (expected(1.001) - expected(0.999)) / 0.002, atol=3e-3)


@pytest.mark.parametrize(("matrix", "blamed"), [(X, "square"), (np.triu(K), "symmetric")])
def test_a_bad_precomputed_matrix_is_refused(matrix, blamed):
    with pytest.raises(ValueError, match=blamed):
        jaxsmo.fit_svc(matrix, SIGNS, kernel="precomputed")


@pytest.mark.parametrize(
    ("name", "y", "first", "second"),
    [
        ("fit_ovr", CLASSES, 5.0, 4.0),
        ("fit_nu_svc", SIGNS, 0.5, 0.55),
        ("fit_svr", TARGET, 4.0, 5.0),
    ],
)
def test_a_warm_start_saves_steps_and_changes_no_score(float64, name, y, first, second):
    def fit(value, start=None):
        return getattr(jaxsmo, name)(X, y, value, RBF(0.5), tol=1e-8, start=start)

    warm = quick_jit(fit)
    blank = jax.tree.map(
        lambda a: (
            np.full(a.shape, np.nan if a.ndim else 0, a.dtype)
            if a.dtype.kind == "f"
            else np.zeros(a.shape, a.dtype)
        ),
        jax.eval_shape(fit, first),
    )
    # A start that is no fit at all, such as one full of NaN, is as good as none.
    before, cold = warm(first, blank), warm(second, blank)
    near, again = warm(second, before), warm(first, before)
    assert cold.converged and near.converged and again.converged
    np.testing.assert_allclose(near.decision_function(NEW), cold.decision_function(NEW), atol=1e-5)
    assert near.steps.sum() < 1.1 * cold.steps.sum() and again.steps.sum() < 0.1 * cold.steps.sum()


def test_a_start_over_other_rows_is_refused():
    fit = jax.eval_shape(jaxsmo.fit_svc, X[:20], SIGNS[:20])
    with pytest.raises(ValueError, match=r"start must be a fit over the same rows.*\(60,\)"):
        jaxsmo.fit_svc(X, SIGNS, start=fit)
    with pytest.raises(ValueError, match="start must be a Fit"):
        jaxsmo.fit_svc(X, SIGNS, start=np.zeros(ROWS))


def test_coef_is_libsvms_for_a_batch_of_linear_fits_and_absent_otherwise():
    Cs = np.array([0.1, 2.0])
    fits = quick_jit(jax.vmap(lambda C: jaxsmo.fit_svc(X + 50, SIGNS, C, Linear(), tol=1e-4)))(Cs)
    expected = [svm.SVC(kernel="linear", C=C, tol=1e-8).fit(X, SIGNS).coef_[0] for C in Cs]
    np.testing.assert_allclose(fits.coef, expected, atol=1e-3)
    assert not hasattr(fits._replace(kernel=RBF()), "coef")


def test_a_dual_of_ones_own_matches_a_general_solver_and_has_gradients(float64):
    r = np.random.default_rng(1)
    lower = np.where(r.random(ROWS) < 0.1, -np.inf, r.uniform(-1, 0.2, ROWS))
    upper, ridged = np.maximum(lower, 0) + r.uniform(0.1, 1, ROWS), K + 0.1 * np.eye(ROWS)

    def objective(total, target):
        fit = jaxsmo.solve_dual(
            ridged, target, lower, upper, total, kernel="precomputed", tol=1e-10
        )
        return fit.objective, fit

    program = quick_jit(jax.value_and_grad(objective, (0, 1), has_aux=True))
    (value, fit), (by_total, by_target) = program(3.0, TARGET)
    peer = minimize(
        lambda beta: (beta @ ridged @ beta / 2 - TARGET @ beta, ridged @ beta - TARGET),
        np.zeros(ROWS),
        jac=True,
        bounds=list(zip(lower, upper, strict=True)),
        constraints={"type": "eq", "fun": lambda beta: beta.sum() - 3},
        tol=1e-13,
    )
    beta = np.asarray(fit.coefficients)
    assert fit.converged and box_gap(TARGET - ridged @ beta, beta, lower, upper) <= 1e-10
    assert value == pytest.approx(peer.fun, rel=1e-8) and beta.sum() == pytest.approx(3)
    # By the envelope theorem, these are the multiplier of the sum and the solution itself.
    assert by_total == pytest.approx(-fit.intercept)
    np.testing.assert_allclose(by_target, -peer.x, atol=1e-5)
    assert not program(1e6, TARGET)[0][1].converged


@pytest.mark.parametrize(
    ("box", "blamed"),
    [((1, 0, 0), "lower must be at most upper"), ((0, 1, 61), "total must lie between")],
)
def test_an_infeasible_dual_is_refused(box, blamed):
    with pytest.raises(ValueError, match=blamed):
        jaxsmo.solve_dual(X, TARGET, *box, kernel=RBF())


def test_a_fit_whose_kernel_closes_over_traced_values_scores_outside_its_jit():
    def fit(gamma):
        def kernel(A, B):
            return jnp.exp(-gamma * ((A[:, None] - B) ** 2).sum(-1))

        return jaxsmo.fit_svc(X, SIGNS, kernel=kernel, tol=1e-4)

    gammas = np.array([0.2, 0.5])
    expected = [svm.SVC(gamma=g, tol=1e-8).fit(X, SIGNS).decision_function(NEW) for g in gammas]
    found = quick_jit(jax.vmap(fit))(gammas).decision_function(NEW)
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_the_programs_of_old_kernel_functions_are_let_go():
    def program():
        kernel = jaxsmo.kernels.Function(lambda A, B: A @ B.T)
        jitted = compiled.compiled(jaxsmo.kernels.Function.__call__, kernel)
        jitted(kernel, X[:1], X[:1])
        return weakref.ref(jitted)

    references = [program() for _ in range(compiled._RECENT_KERNELS + 3)]
    gc.collect()
    assert references[0]() is None and references[-1]() is not None


def test_a_fit_and_its_gradient_work_under_strict_settings():
    def loss(C):
        return jaxsmo.fit_svc(X[:20], SIGNS[:20], C, RBF(0.5)).decision_function(NEW).sum()

    def peer(C):
        return (
            svm.SVC(C=C, gamma=0.5, tol=1e-10).fit(X[:20], SIGNS[:20]).decision_function(NEW).sum()
        )

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        slopes = quick_jit(jax.vmap(jax.grad(loss)))(np.float32([1.0]))
    assert slopes[0] == pytest.approx((peer(1.001) - peer(0.999)) / 0.002, rel=0.02)


@pytest.mark.parametrize(
    ("name", "rows", "kernel"),
    [
        ("fit_svc", 2, jaxsmo.kernels.Polynomial(degree=0)),
        ("fit_nu_svr", 2, jaxsmo.kernels.Constant(0.0)),
        ("fit_one_class", 1, jaxsmo.kernels.Laplacian(0.0)),
    ],
)
def test_a_constant_kernel_on_the_fewest_rows_gives_a_constant_model(name, rows, kernel):
    data = np.arange(rows)[:, None], np.array([-1, 1])
    fit = getattr(jaxsmo, name)(*data[:rows], kernel=kernel)
    assert fit.converged and fit.decision_function([[0.0], [7.0]]).tolist() == [0, 0]
