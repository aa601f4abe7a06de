"""The pure functions against LIBSVM and an independent float64 gap."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn import svm
from sklearn.multiclass import OneVsRestClassifier

import jaxsmo
from jaxsmo import Status, kernels
from jaxsmo.kernels import RBF, Linear
from tests.quick_jit import quick_jit
from tests.truth import box_gap

ROWS = 200
generator = np.random.default_rng(0)
X = generator.normal(size=(ROWS, 3))
TARGET = X[:, 0] + 0.5 * generator.normal(size=ROWS)
SIGNS, CLASSES = np.sign(TARGET), np.digitize(TARGET, [-0.5, 0.5])
WEIGHT, NEW = generator.uniform(0.5, 2, ROWS), generator.normal(size=(20, 3))


def true_gap(fit, X, y, bound, is_linear=False):
    rows = np.asarray(X, float) - np.mean(X, 0, dtype=float)
    if is_linear:
        K = rows @ rows.T
    else:
        K = np.exp(-float(fit.kernel.gamma) * cdist(rows, rows, "sqeuclidean"))
    beta, bound = np.asarray(fit.coefficients, float), y * np.float32(bound).astype(float)
    assert abs(beta.sum()) <= 1e-4 * np.abs(beta).sum()
    return box_gap(y - K @ beta, beta, np.minimum(bound, 0), np.maximum(bound, 0))


@pytest.mark.parametrize(
    ("name", "peer", "y", "options"),
    [
        ("fit_svc", svm.SVC, SIGNS, {"C": 3.0}),
        ("fit_nu_svc", svm.NuSVC, SIGNS, {"nu": 0.45}),
        ("fit_svr", svm.SVR, TARGET, {"C": 3.0, "epsilon": 0.2}),
        ("fit_nu_svr", svm.NuSVR, TARGET, {"C": 3.0, "nu": 0.3}),
        ("fit_one_class", svm.OneClassSVM, None, {"nu": 0.2}),
    ],
)
def test_models_match_libsvm(name, peer, y, options):
    data = (X,) if y is None else (X, y)
    expected = peer(gamma=0.5, tol=1e-9, **options).fit(*data, sample_weight=WEIGHT)
    scores = getattr(expected, "decision_function", expected.predict)(NEW)
    with jax.enable_x64():
        fit = quick_jit(getattr(jaxsmo, name))(
            *data, kernel=RBF(0.5), sample_weight=WEIGHT, tol=1e-9, **options
        )
        assert fit.converged and fit.gap <= 1e-9 and fit.coefficients.dtype == np.float64
        np.testing.assert_allclose(fit.decision_function(NEW), scores, atol=1e-4)
    np.testing.assert_allclose(
        fit.coefficients[expected.support_], expected.dual_coef_[0], atol=0.01
    )
    assert fit.intercept == pytest.approx(expected.intercept_[0], abs=1e-4)


def test_one_vs_rest_and_the_default_kernel_match_libsvm():
    fit = quick_jit(lambda X: jaxsmo.fit_ovr(X, CLASSES, tol=1e-4))(2 * X + 1)
    expected = OneVsRestClassifier(svm.SVC(tol=1e-8)).fit(2 * X + 1, CLASSES)
    assert fit.converged and fit.coefficients.shape == (ROWS, 3) and fit.objective.shape == (3,)
    np.testing.assert_allclose(
        fit.decision_function(NEW), expected.decision_function(NEW), atol=1e-3
    )


def test_the_objective_is_that_of_the_dual():
    fit = jaxsmo.fit_svc(X, SIGNS, kernel=RBF(0.5))
    beta, K = np.asarray(fit.coefficients, float), np.exp(-0.5 * cdist(X, X, "sqeuclidean"))
    assert fit.objective == pytest.approx(beta @ K @ beta / 2 - beta @ SIGNS, rel=1e-5)


@given(
    C=st.sampled_from([1e-3, 1, 100, 1e4, 1e8]),
    gamma=st.sampled_from([1e-8, 0.01, 1, 1e4]),
    offset=st.sampled_from([0, 1e3, 1e5]),
    tol=st.sampled_from([1e-2, 1e-3, 1e-5, 1e-7]),
)
def test_converged_is_never_claimed_falsely_in_float32(C, gamma, offset, tol):
    order = np.argsort(TARGET)  # sorted labels make the largest partial sums
    rows, y = (X[order] + offset).astype(np.float32), SIGNS[order]
    fit = jaxsmo.fit_svc(rows, y, C, RBF(gamma), tol=tol, max_steps=50_000)
    assert not fit.converged or true_gap(fit, rows, y, C) <= tol
    assert fit.converged or C > 1 or tol < 1e-3


@pytest.mark.parametrize("C", [1, 100])
def test_float32_reaches_the_default_tolerance_far_from_the_origin(C):
    rows = (X + 1e4).astype(np.float32)
    fit = jaxsmo.fit_svc(rows, SIGNS, C, RBF(0.5))
    assert fit.converged and true_gap(fit, rows, SIGNS, C) <= 1e-3


def test_clusters_far_apart_are_not_blurred_by_centring():
    rows = (X + 3000 * (np.arange(ROWS) % 3 > 0)[:, None]).astype(np.float32)
    fit = jaxsmo.fit_svc(rows, SIGNS, 1, RBF(2), tol=2e-5)
    assert fit.converged and true_gap(fit, rows, SIGNS, 1) <= 2e-5


def test_a_tolerance_out_of_reach_ends_promptly_and_says_so():
    fit = jaxsmo.fit_svc(X, SIGNS, kernel=RBF(0.5), tol=1e-12)
    assert fit.status == Status.ROUNDING and fit.gap < 1e-5 and fit.steps < 50 * ROWS


def test_float64_rows_that_float32_blurs_do_not_count_as_converged():
    assert jaxsmo.fit_svc(X + 1e7, SIGNS, kernel=RBF(0.5)).status == Status.ROUNDING


def test_the_linear_kernel_is_centred_and_its_intercept_restored():
    rows = (X + 1e3).astype(np.float32)
    fit = jaxsmo.fit_svc(rows, SIGNS, kernel=Linear(), tol=1e-4)
    expected = svm.SVC(kernel="linear", tol=1e-8).fit(rows - 1e3, SIGNS)
    assert fit.converged and true_gap(fit, rows, SIGNS, 1, is_linear=True) <= 1e-4
    scores = expected.decision_function(NEW)
    np.testing.assert_allclose(fit.decision_function(NEW + 1e3), scores, atol=2e-3)
    intercept = expected.intercept_[0] - 1e3 * expected.coef_.sum()
    assert fit.intercept == pytest.approx(intercept, rel=1e-3)


def test_an_unbounded_problem_and_a_step_limit_both_end():
    assert not jaxsmo.fit_svc(X, SIGNS, np.inf, Linear()).converged
    fit = jaxsmo.fit_svc(X, SIGNS, kernel=Linear(), max_steps=7)
    assert fit.status == Status.MAX_STEPS and fit.steps == 7


def test_a_weight_of_zero_leaves_out_even_a_wild_row():
    rows, weight = X.copy(), np.ones(ROWS)
    rows[:10], weight[:10] = 1e6, 0
    fit = jaxsmo.fit_svc(rows, SIGNS, 1, RBF(0.5), weight)
    expected = svm.SVC(gamma=0.5).fit(X[10:], SIGNS[10:]).decision_function(NEW)
    assert fit.converged and not fit.coefficients[:10].any()
    np.testing.assert_allclose(fit.decision_function(NEW), expected, atol=3e-3)


def test_new_values_compile_nothing():
    @kernels.kernel_class
    class Counted(Linear):
        scale: float

        def __call__(self, A, B):
            traces.append(A.shape)
            return self.scale * A @ B.T

    traces = []
    jaxsmo.fit_svc(X[:9], SIGNS[:9], kernel=Counted(1.0))
    first = len(traces)
    jaxsmo.fit_svc(
        X[:9].tolist(), SIGNS[:9].astype(int), 5, Counted(2), WEIGHT[:9], np.float64(0.1)
    )
    assert 0 < first == len(traces)


@quick_jit
def fit_each(X, y, C, gamma, weight):
    return jax.vmap(lambda X, y, C, gamma, w: jaxsmo.fit_svc(X, y, C, RBF(gamma), w))(
        X, y, C, gamma, weight
    )


def lanes():
    return {
        "X": np.stack([X, 2 * X[::-1]]),
        "y": np.stack([SIGNS, -SIGNS[::-1]]),
        "C": np.array([1.0, 5.0]),
        "gamma": np.array([0.5, 0.1]),
        "weight": np.stack([WEIGHT, np.arange(ROWS) % 3]),
    }


def test_vmap_over_every_argument_equals_a_loop():
    batch = lanes()
    fits = fit_each(**batch)
    assert fits.converged.all()
    common, own = fits.decision_function(NEW), fits.decision_function(np.stack([NEW, -NEW]))
    for lane, (X, y, C, gamma, weight) in enumerate(zip(*batch.values(), strict=True)):
        alone = jaxsmo.fit_svc(X, y, C, RBF(gamma), weight)
        np.testing.assert_allclose(common[lane], alone.decision_function(NEW), atol=3e-3)
        np.testing.assert_allclose(
            own[lane], alone.decision_function(NEW * (-1) ** lane), atol=3e-3
        )


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("X", np.nan), ("X", np.inf), ("y", 0), ("y", 1), ("C", 0), ("C", -1), ("C", np.nan)],
        *[("gamma", -1), ("gamma", np.nan), ("weight", -1), ("weight", 0), ("weight", np.inf)],
    ],
)
def test_bad_traced_input_spoils_only_its_own_lane(name, value):
    batch = lanes()
    batch[name][1] = value
    fits = fit_each(**batch)
    assert fits.converged.tolist() == [True, False] and fits.steps[1] == 0
    assert np.isnan(fits.decision_function(NEW)).all(1).tolist() == [False, True]


def test_constant_arguments_work_inside_a_callers_jit():
    shifted = quick_jit(lambda shift: jaxsmo.fit_svc(X, SIGNS, kernel=RBF(0.5)).intercept + shift)
    assert shifted(1.0) == pytest.approx(
        svm.SVC(gamma=0.5).fit(X, SIGNS).intercept_[0] + 1, abs=2e-3
    )


def test_folds_under_vmap_share_one_kernel_matrix():
    folds = quick_jit(jax.vmap(lambda w: jaxsmo.fit_svc(X, SIGNS, 1, RBF(0.5), w).intercept))
    used = folds.lower(np.ones((50, ROWS))).compile().memory_analysis().temp_size_in_bytes
    assert used < 50 * ROWS**2 * 4 / 3


def test_memory_grows_no_faster_than_the_rows():
    def loss(X, y):
        return jaxsmo.fit_svc(X, y).decision_function(X).sum()

    rows = 100_000  # their kernel matrix would take 40 GB
    shapes = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(rows, 4), (rows,)])
    program = quick_jit(jax.grad(loss)).lower(*shapes).compile()
    assert program.memory_analysis().temp_size_in_bytes < 400e6


@pytest.mark.parametrize(
    ("function", "changes", "blamed"),
    [
        ("fit_svc", {"X": X[:, 0]}, "X must be 2-D"),
        ("fit_svc", {"X": X[:0]}, "X must be 2-D"),
        ("fit_svc", {"X": np.where(X > 2, np.nan, X)}, "X must hold no NaN"),
        ("fit_svc", {"X": X * 1e300}, "X must hold no NaN"),
        ("fit_svc", {"X": X.astype(str)}, "X must be a dense array"),
        ("fit_svc", {"X": [[1.0], [1.0, 2.0]]}, "X must be a dense array"),
        ("fit_svc", {"y": SIGNS > 0}, r"y must hold only the labels -1 and \+1"),
        ("fit_svc", {"y": SIGNS[1:]}, r"y must have shape \(200,\)"),
        ("fit_svc", {"y": None}, "y must be a dense array"),
        ("fit_svc", {"sample_weight": SIGNS > 0}, "y must hold two classes"),
        ("fit_svc", {"sample_weight": SIGNS}, "sample_weight must be finite and not negative"),
        ("fit_svc", {"sample_weight": 0 * WEIGHT}, "sample_weight must hold a positive"),
        ("fit_svc", {"C": 0}, "C must be positive; got 0"),
        ("fit_svc", {"C": [1, 2]}, r"C must have shape \(\)"),
        ("fit_svc", {"tol": 0}, "tol must be positive"),
        ("fit_svc", {"max_steps": -1}, "max_steps must not be negative"),
        ("fit_svc", {"kernel": "rbf"}, "kernel must be one of"),
        ("fit_svc", {"kernel": RBF}, "kernel must be one of"),
        ("fit_svc", {"kernel": RBF(-1)}, "kernel must have no negative gamma"),
        ("fit_svc", {"kernel": RBF("scale")}, "parameter of kernel must be"),
        ("fit_svc", {"kernel": RBF([1, 2])}, "parameters of kernel"),
        ("fit_svc", {"kernel": kernels.ChiSquared()}, "X must not be negative"),
        ("fit_ovr", {}, "y must hold whole numbers from 0"),
        ("fit_ovr", {"y": CLASSES, "n_classes": 2}, "y must hold whole numbers from 0"),
        ("fit_ovr", {"y": CLASSES * 10**6}, "n_classes"),
        ("fit_nu_svc", {"nu": 1.5}, r"nu must be in the range \(0, 1\]"),
        ("fit_nu_svc", {"y": np.sign(TARGET - 1.5)}, "nu must be at most twice"),
        ("fit_svr", {"y": TARGET * np.inf}, "y must hold no NaN"),
        ("fit_svr", {"epsilon": -1}, "epsilon must be"),
        ("fit_nu_svr", {"C": np.inf}, "C must be finite"),
    ],
)
def test_bad_concrete_input_names_the_argument(function, changes, blamed):
    with pytest.raises(ValueError, match=blamed):
        getattr(jaxsmo, function)(**{"X": X, "y": SIGNS} | changes)


def test_traced_labels_need_a_class_count():
    with pytest.raises(ValueError, match="n_classes must be given"):
        jax.jit(jaxsmo.fit_ovr)(X, CLASSES)


@pytest.mark.parametrize("rows", [NEW[0], NEW[:, :2], NEW * np.nan, np.stack([NEW, NEW])])
def test_bad_rows_to_score_are_refused(rows):
    with pytest.raises(ValueError, match="X must"):
        jaxsmo.fit_svc(X, SIGNS, kernel=Linear()).decision_function(rows)
