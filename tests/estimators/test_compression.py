import copy
import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.metrics import recall_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxsmo
from jaxsmo import SVC, SVR, NuSVC, NuSVR, OneClassSVM, kernels
from jaxsmo.estimators.agreement import Reference
from jaxsmo.models.compression import learning, programs
from jaxsmo.runtime.backend import Backend
from tests.pretence import pretend

generator = np.random.default_rng(0)
X, FRESH = generator.normal(size=(2, 800, 3))
TARGET = np.sin(2 * X[:, 0]) + X[:, 1] + 0.3 * generator.normal(size=800)
TWO, THREE = (TARGET > 0).astype(int), np.digitize(TARGET, [-0.5, 0.5])
CASES = {
    "binary": (SVC(probability=True), X, np.array(["no", "yes"])[TWO]),
    "ovo": (NuSVC(probability=True), X, THREE),
    "ovr": (SVC(multi_class="ovr", probability=True), X, THREE),
    "multilabel": (SVC(), X, np.c_[TWO, THREE == 2].astype(bool)),
    "regression": (SVR(), X, TARGET),
    "multi-output": (NuSVR(), X, np.c_[TARGET, 100 + X[:, 2] / 10]),
    "one-class": (OneClassSVM(nu=0.2), X, None),
    "sparse": (SVC(), sparse.csr_array(X), THREE),
}


@pytest.fixture(scope="module", params=CASES)
def pair(request):
    model, rows, y = CASES[request.param]
    before = pickle.dumps(model.fit(rows, y))
    small = jaxsmo.compress(model, rows, 24, n_steps=60)
    assert pickle.dumps(model) == before
    return model, small


def agreement(model, small, rows):
    expected, found = (m.predict(rows).reshape(rows.shape[0], -1) for m in (model, small))
    if expected.dtype.kind == "f":
        return 1 - np.mean((found - expected) ** 2 / expected.var(0))
    return np.mean((found == expected).all(1))


def test_few_vectors_predict_as_the_original_does(pair):
    model, small = pair
    assert small.support_vectors_.shape == (24, 3) and small.original_n_vectors_ > 150
    assert agreement(model, small, FRESH) > 0.96
    assert small.agreement_ > 0.9 and small.n_held_out_ == 100
    if hasattr(model, "predict_proba"):
        assert abs(small.predict_proba(FRESH) - model.predict_proba(FRESH)).mean() < 0.02


def test_it_claims_no_optimum(pair):
    small = pair[1]
    assert not small.converged_ and not small.as_fit().converged
    assert not any(hasattr(small, name) for name in ("kkt_gap_", "objective_", "support_"))
    with pytest.raises(ValueError, match="cannot be fitted"):
        small.fit(X, TWO)


def test_it_survives_a_file_and_a_pickle(pair, tmp_path):
    small = pair[1]
    jaxsmo.save(small, tmp_path / "model")
    for other in (jaxsmo.load(tmp_path / "model"), pickle.loads(pickle.dumps(small))):
        assert type(other) is type(small) and vars(other).keys() == vars(small).keys()
        assert other.agreement_ == small.agreement_
        for method in ("predict", "decision_function", "predict_proba"):
            if hasattr(small, method):
                np.testing.assert_equal(
                    getattr(other, method)(FRESH), getattr(small, method)(FRESH)
                )


def test_it_is_no_worse_than_its_start(pair):
    model, small = pair
    start = jaxsmo.compress(model, X, 24, n_steps=0)
    assert agreement(model, start, FRESH) <= agreement(model, small, FRESH)


@pytest.fixture(scope="module")
def binary():
    return SVC().fit(X, TWO)


@pytest.mark.parametrize("rate", [1e4, np.nan])
def test_steps_that_go_wrong_leave_the_start(binary, rate, monkeypatch):
    start = jaxsmo.compress(binary, X, 24, n_steps=0)
    monkeypatch.setattr(learning, "_RATE", rate)
    small = jaxsmo.compress(binary, X, 24, n_steps=4)
    np.testing.assert_equal(small.support_vectors_, start.support_vectors_)


def test_the_held_out_rows_give_the_agreement_and_nothing_else(binary):
    held_out, changed = np.random.default_rng(5).permutation(800)[:100], X.copy()
    changed[held_out] = FRESH[:100]
    small, other, reseeded = (
        jaxsmo.compress(binary, rows, 2, n_steps=8, random_state=seed)
        for rows, seed in ((X, 5), (changed, 5), (X, 6))
    )
    np.testing.assert_equal(small.decision_function(X), other.decision_function(X))
    assert not np.allclose(small.support_vectors_, reseeded.support_vectors_)
    assert small.agreement_ == pytest.approx(agreement(binary, small, X[held_out]))
    assert other.agreement_ == pytest.approx(agreement(binary, small, FRESH[:100]))
    expected, found = binary.predict(X[held_out]), small.predict(X[held_out])
    assert small.class_agreement_ == pytest.approx(recall_score(expected, found, average=None))


@pytest.mark.filterwarnings("ignore:.*on the 100 held-out rows")
def test_a_tolerance_finds_the_count():
    model = SVR().fit(X, TARGET)
    loose, tight = (jaxsmo.compress(model, X, tol=tol, n_steps=40) for tol in (0.2, 0.01))
    assert len(loose.support_vectors_) < len(tight.support_vectors_) < 64
    assert agreement(model, loose, FRESH) > 0.8 and agreement(model, tight, FRESH) > 0.98


def test_a_tolerance_that_cannot_be_met_keeps_every_vector():
    model = SVR().fit(X[:20], TARGET[:20])
    with pytest.warns(UserWarning, match=r"met tol=1e-12, so all \d+ are kept. The closest had"):
        small = jaxsmo.compress(model, X, tol=1e-12, n_steps=4)
    np.testing.assert_allclose(small.predict(FRESH), model.predict(FRESH), atol=1e-12)


def test_too_few_rows_to_show_the_tolerance_are_reported(recwarn):
    model = SVC().fit(X, X[:, 0] > 0)
    jaxsmo.compress(model, X[:80], tol=0.1, n_steps=0)
    assert not [each for each in recwarn if "too few" in str(each.message)]
    with pytest.warns(UserWarning, match="9 rows chose the count.* at least 80 rows"):
        jaxsmo.compress(model, X[:79], tol=0.1, n_steps=0)


def test_a_rare_class_counts_in_the_tolerance_and_its_loss_is_reported():
    rows = np.random.default_rng(1).normal(size=(8000, 1))
    model = SVC(gamma=20.0).fit(rows, abs(rows[:, 0]) > 2.4)
    nothing = copy.copy(model)
    nothing.predict = lambda rows: np.zeros(len(rows), bool)
    comparison = Reference(model, rows).compare(nothing)
    assert 0 < comparison.upper_bound < 0.03 and not comparison.is_within(0.03)
    with pytest.warns(UserWarning, match="of the classes, such as"):
        jaxsmo.compress(SVC(gamma=9.0).fit(X, THREE), X, 3, n_steps=0)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(("y", "count"), [(TWO, 1), (THREE, 3)])
def test_a_linear_kernel_needs_one_vector_for_each_score(y, count, form):
    model = SVC(kernel="linear", decision_function_shape="ovo").fit(form(X + 50), y)
    small = jaxsmo.compress(model, form(X + 50))
    assert small.support_vectors_.shape[0] == count and small.agreement_ == 1
    np.testing.assert_allclose(*(m.decision_function(FRESH + 50) for m in (small, model)), 0, 1e-9)


@pytest.mark.parametrize(
    "kernel",
    [
        *("poly", "laplacian", "chi2", "cosine"),
        2.0 * kernels.RBF(np.array([1.0, 0.5, 0.1])),
        kernels.Function(lambda A, B: (1 + A @ B.T / 9) ** 2),
    ],
    ids=lambda kernel: str(kernel)[:8],
)
def test_other_kernels(kernel):
    model = SVR(kernel=kernel).fit(abs(X), abs(X) @ [1, -1, 0.2])
    small = jaxsmo.compress(model, abs(X), 24, n_steps=20)
    assert agreement(model, small, abs(FRESH)) > 0.97
    assert kernel != "chi2" or small.support_vectors_.min() >= 0


@pytest.mark.filterwarnings("ignore:most held-out rows lose")
def test_wide_sparse_rows_give_sparse_vectors():
    draws = np.random.default_rng(2)
    y, words = draws.integers(3, size=1600), draws.zipf(1.3, (1600, 20)) % 3000
    words[:, :6] = 3000 + 10 * y[:, None] + draws.integers(14, size=(1600, 6))
    entries = np.full(words.size, 0.2), (np.arange(1600).repeat(20), words.ravel() * 2**10)
    rows = sparse.csr_array(entries, shape=(1600, 2**22))
    model = SVC(gamma=0.5).fit(rows[:800], y[:800])
    start, small = (jaxsmo.compress(model, rows[:800], 6, n_steps=steps) for steps in (0, 40))
    assert small.support_vectors_.nnz < model.support_vectors_.nnz / 5
    assert agreement(model, start, rows[800:]) < 0.9 < 0.98 < agreement(model, small, rows[800:])


@pytest.mark.filterwarnings("error")
def test_a_pipeline_keeps_its_steps_and_names():
    table = pd.DataFrame(X * 100 + 1e4, columns=["a", "b", "c"])
    inner = make_pipeline("passthrough", SVC())
    model = make_pipeline(StandardScaler().set_output(transform="pandas"), inner).fit(table, TWO)
    small = jaxsmo.compress(model, table, 24, n_steps=20)
    assert type(inner[-1]) is SVC and small[0] is not model[0]
    assert small[-1][-1].feature_names_in_.tolist() == ["a", "b", "c"]
    assert agreement(model, small, table) > 0.97


@settings(max_examples=12)
@given(seed=st.integers(0, 999), count=st.integers(200, 5000), offset=st.sampled_from([0, 1e6]))
def test_the_short_path_gives_the_expansion_by_its_definition(seed, count, offset):
    draws = np.random.default_rng(seed)
    labels = draws.integers(draws.integers(2, 5), size=200)
    model = SVC(C=1e3, gamma=0.5, decision_function_shape="ovo").fit(X[:200] + offset, labels)
    small = jaxsmo.compress(model, X + offset, 200)  # It keeps every vector.
    rows = draws.normal(size=(count, 3)) + offset
    values = np.exp(-0.5 * cdist(rows, small.support_vectors_, "sqeuclidean"))
    expected = values @ model._expansion.weights.T + model.intercept_
    np.testing.assert_allclose(small.decision_function(rows).reshape(count, -1), expected, 0, 1e-7)
    np.testing.assert_equal(small.predict(rows), model.predict(rows))


def test_rows_that_float32_would_misjudge_are_redone(binary):
    small = jaxsmo.compress(binary, X, 800)
    low, high = (FRESH[binary.predict(FRESH) == label][:300] for label in (0, 1))
    for _ in range(30):
        is_high = binary.decision_function(middle := (low + high) / 2)[:, None] > 0
        low, high = np.where(is_high, low, middle), np.where(is_high, middle, high)
    assert not small.predict(low).any() and small.predict(high).all()


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_it_runs_where_the_model_does(binary, platform, monkeypatch):
    pretend(monkeypatch, platform)
    run, platforms = Backend.run, set()

    def spy(backend, function, *arguments, **keywords):
        platforms.update([backend.platform] * (function is programs.gradients))
        return run(backend, function, *arguments, **keywords)

    monkeypatch.setattr(Backend, "run", spy)
    small = jaxsmo.compress(copy.deepcopy(binary).set_params(device=platform), X, 24, n_steps=8)
    assert platforms == {"cpu" if platform == "tpu" else platform}  # A TPU has no float64.
    assert small.device == platform and agreement(binary, small, FRESH) > 0.96


def test_the_callers_settings_change_nothing_and_stay(binary):
    expected = jaxsmo.compress(binary, X, 24, n_steps=8).decision_function(X)
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.transfer_guard("disallow_explicit"),
        jax.default_matmul_precision("bfloat16"),
        jax.debug_nans(True),
    ):
        found = jaxsmo.compress(binary, X, 24, n_steps=8).decision_function(X)
        assert jax.config.jax_default_matmul_precision == "bfloat16"
    np.testing.assert_equal(found, expected)
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize(
    ("keywords", "reason"),
    [
        ({"n_vectors": 0}, "n_vectors must be"),
        ({"n_vectors": 0.1}, "n_vectors must be"),
        ({"n_vectors": 5, "tol": 0.1}, "not both"),
        ({"tol": np.nan}, "tol must be"),
        ({"tol": 1}, "tol must be"),
        ({"random_state": -1}, "random_state must be"),
        ({"X": X[:7]}, "at least 8 rows"),
        ({"X": X[:, :2]}, "2 features"),
        ({"X": X * np.nan}, "NaN"),
        ({"model": SVC()}, "not fitted"),
        ({"model": StandardScaler()}, "kernel models"),
        ({"model": jaxsmo.LinearSVC()}, "no vectors"),
    ],
)
def test_bad_arguments_are_refused(binary, keywords, reason):
    with pytest.raises(ValueError, match=reason):
        jaxsmo.compress(**{"model": binary, "X": X} | keywords)


def test_what_cannot_be_done_is_refused(binary, monkeypatch):
    with pytest.raises(ValueError, match="each of its 3 classes"):
        jaxsmo.compress(SVC().fit(X, THREE), X, 2)
    with pytest.raises(ValueError, match="precomputed"):
        jaxsmo.compress(SVC(kernel="precomputed").fit(X[:50] @ X[:50].T, TWO[:50]), X, 5)
    monkeypatch.setattr(Backend, "memory", lambda _: 1 << 20)
    with pytest.raises(ValueError, match="Ask for fewer vectors"):
        jaxsmo.compress(binary, X, 100)
