"""ONNX Runtime gives each model's own answers."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn import svm
from sklearn.exceptions import NotFittedError

import jaxsmo
from jaxsmo import SVC, SVR, LinearSVC, LinearSVR, NuSVC, NuSVR, OneClassSVM, to_onnx
from jaxsmo import kernels as k
from jaxsmo.estimators.predictor import Predictor
from tests.files.test_libsvm_model import libsvm_predict, libsvm_train, rows_of
from tests.onnx.serving import assert_agrees, blobs, served, session_of

X, y, T = blobs(4)
TARGET = X[:, 0] - X[:, 1] ** 2
LABELS = np.column_stack([y == 0, y > 1, X[:, 0] > 1]).astype(int)
GAMMAS = np.array([0.3, 0.1, 0.7, 0.2])
KERNELS = [
    *(k.Linear(), k.Polynomial(0.3, 0.7, 4), k.Sigmoid(0.1, -0.3), k.Cosine(), k.Tanimoto()),
    *(k.RBF(0.3), k.Laplacian(0.3), k.ChiSquared(0.3), k.RBF(GAMMAS), k.Laplacian(GAMMAS)),
    *(0.7 * k.RBF(0.3), 0.3 * k.Linear() + 0.1, k.RBF(0.2) * k.Cosine() + k.Laplacian(0.1)),
]


def with_kernel(kernel, vectors, seed=0):
    """Return a regression with random weights, which needs no fit and so no compilation."""
    model = SVR(kernel=kernel)
    weights = np.random.default_rng(seed).normal(size=(1, vectors.shape[0]))
    Predictor._assemble(model, kernel, vectors, weights - weights.mean(), np.array([0.5]))
    model.n_features_in_ = vectors.shape[1]
    return model


@pytest.mark.parametrize(
    ("model", "target"),
    [
        (SVC(probability=True), y),
        (SVC(probability=True), y > 1),
        (SVC(probability=True, multi_class="ovr"), y),
        (SVC(probability=True), LABELS),
        (SVC(decision_function_shape="ovo"), y),
        (SVC(kernel="linear"), y),
        (SVC(class_weight={0: 0.0}, probability=True), y),
        (SVC(class_weight={0: 0.0}, probability=True, multi_class="ovr"), y),
        (NuSVC(nu=0.3, probability=True), y),
        (NuSVC(nu=0.3), y > 1),
        (SVR(), TARGET),
        (SVR(), X[:, :2]),
        (SVR(epsilon=100), TARGET),
        (NuSVR(), TARGET),
        (OneClassSVM(nu=0.2), None),
        (OneClassSVM(kernel="linear"), None),
        (LinearSVC(), y),
        (LinearSVC(fit_intercept=False), y),
        (LinearSVC(), y > 1),
        (LinearSVC(), LABELS.astype(bool)),
        (LinearSVR(), TARGET),
        (LinearSVR(), X[:, :2]),
    ],
    ids=lambda value: str(value) if hasattr(value, "fit") else "",
)
def test_every_model(model, target):
    assert_agrees(model.fit(X, target), T)


@pytest.mark.parametrize(
    ("model", "target"),
    [(SVC(probability=True), y), (SVC(multi_class="ovr"), y), (SVR(), y), (OneClassSVM(), None)],
    ids=["ovo", "ovr", "regression", "one-class"],
)
def test_a_compressed_model(model, target):
    assert_agrees(jaxsmo.compress(model.fit(X, target), X, n_vectors=8), T)


def test_it_agrees_with_scikit_learn_too():
    theirs = svm.SVC(C=10, tol=1e-8).fit(X, y)
    assert_agrees(theirs, T, to_onnx(SVC(C=10, tol=1e-8).fit(X, y)), tolerance=1e-4)


@pytest.mark.parametrize("kernel", KERNELS, ids=repr)
def test_every_kernel(kernel):
    rows = np.vstack([T, np.zeros(4), X[:3]])
    assert_agrees(with_kernel(kernel, np.vstack([X, np.zeros(4)])), rows, tolerance=1e-10)


@pytest.mark.parametrize("kernel", [kernel for kernel in KERNELS if "array" not in repr(kernel)])
@pytest.mark.parametrize("density", [0.004, 0.3])
def test_every_kernel_on_sparse_vectors(kernel, density):
    rows = sparse.random_array((170, 400), density=density, format="csr", rng=0) / 5
    assert_agrees(with_kernel(kernel, rows[:150]), rows[140:], tolerance=1e-10)


@settings(max_examples=15)
@given(
    st.recursive(
        st.sampled_from(KERNELS),
        lambda part: st.builds(k.Sum, part, part) | st.builds(k.Product, part, part),
        max_leaves=3,
    ),
    st.integers(1, 40),
    st.integers(1, 9),
)
def test_any_composition_of_any_size(kernel, vectors, rows):
    model = with_kernel(kernel, X[:vectors] / 2)
    weights, values = model.dual_coef_[0], kernel(T[:rows], X[:vectors] / 2)
    found = served(to_onnx(model), T[:rows])["prediction"]
    np.testing.assert_allclose(found, values @ weights + 0.5, rtol=1e-9, atol=1e-9)


def test_a_gamma_for_each_column_of_sparse_vectors():
    rows = sparse.random_array((170, 400), density=0.01, format="csr", rng=0)
    gammas = np.linspace(0, 1, 400)
    assert_agrees(with_kernel(k.RBF(gammas) + k.Laplacian(gammas), rows[:150]), rows[140:])


def test_a_precomputed_kernel_takes_rows_of_the_kernel_matrix():
    assert_agrees(SVC(kernel="precomputed").fit(X @ X.T, y), T @ X.T)


@pytest.mark.parametrize(
    ("names", "dtype"),
    [
        (np.array(["só", "b", "007", "=d"]), object),
        (np.array(["a", "b", "c", "d"], object), object),
        (np.array([2.0, -1.0, 7.0, 4.0]), np.float64),
        (np.array([2**40 + 1, -1, 7, 4]), np.int64),
        (np.array([3, 1, 7, 200], np.uint8), np.int64),
        (np.array([True, False, True, False]), bool),
    ],
)
def test_labels_keep_their_kind(names, dtype):
    model = SVC().fit(X, names[y])
    exported = to_onnx(model)
    assert assert_agrees(model, T, exported)["label"].dtype == dtype
    facts = session_of(exported).get_modelmeta().custom_metadata_map
    assert json.loads(facts["classes"]) == model.classes_.tolist()


def test_ties_of_votes_are_broken_as_the_model_breaks_them():
    rows, labels, tests = blobs(12, rows=150)
    model = SVC(C=100, probability=True).fit(rows, labels)
    first = assert_agrees(model, tests)["label"]
    assert (assert_agrees(model.set_params(break_ties=True), tests)["label"] != first).any()
    with pytest.raises(ValueError, match="break_ties"):
        to_onnx(model.set_params(decision_function_shape="ovo"))


def test_many_classes():
    rows, labels, tests = blobs(70, rows=210)
    assert_agrees(SVC().fit(rows, labels), tests)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kernel", ["rbf", "laplacian"])
def test_large_C_far_from_the_origin(kernel, dtype):
    rows, tests = (X[:, :2] + 1e5).astype(dtype), (T[:, :2] + 1e5).astype(dtype)
    model = SVC(C=1e6, kernel=kernel, gamma=0.5).fit(rows, y > 1)
    assert kernel != "rbf" or abs(model.dual_coef_).max() > 1e5
    assert_agrees(model, tests, to_onnx(model, rows), tolerance=1e-6)


def test_large_C_on_real_data(data_folder):
    data = np.load(data_folder / "satimage.npz")
    model = SVC(C=1e4).fit(data["X"].astype(float), data["y"])
    assert_agrees(model.set_params(decision_function_shape="ovo"), data["X_test"].astype(float))


def test_clusters_far_from_each_other():
    shift = 1e7 * (np.arange(len(X)) % 2)[:, None]
    assert_agrees(with_kernel(k.RBF(0.5), X + shift), T + shift)


@pytest.mark.parametrize("count", [1, 7, 8, 23, 90])
def test_any_number_of_rows_fills_the_tiles(count, monkeypatch):
    monkeypatch.setattr("jaxsmo.onnx.graph._TILE_VALUES", 7 * X.size)
    assert_agrees(with_kernel(k.Laplacian(0.3), X), T[:count])


def test_no_rows_give_no_predictions():
    results = served(to_onnx(SVC(probability=True).fit(X, y)), T[:0])
    assert [values.shape for values in results.values()] == [(0,), (0, 4), (0, 4)]


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's count of peak memory")
def test_memory_does_not_grow_with_rows_times_vectors(tmp_path):
    vectors = np.random.default_rng(0).normal(size=(4000, 4))
    exported = to_onnx(with_kernel(k.RBF(0.3) + k.Laplacian(0.3), vectors))
    (tmp_path / "m.onnx").write_bytes(exported.SerializeToString())
    script = (
        "import numpy, onnxruntime\n"
        "onnxruntime.InferenceSession('m.onnx').run(None, {'X': numpy.ones((12000, 4))})\n"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    peak = int(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)) * 1024
    assert peak < 12000 * 4000 * 8 / 2


def test_a_wide_sparse_model_stays_small():
    rows = sparse.random_array((300, 1_000_000), density=2e-5, format="csr", rng=0)
    model = with_kernel(k.RBF(0.1), rows)
    exported = to_onnx(model)
    assert exported.ByteSize() < 40 * rows.nnz
    assert_agrees(model, rows[:3], exported)


def test_sparse_weights_of_a_linear_model():
    rows = sparse.random_array((90, 5000), density=0.002, format="csr", rng=0)
    assert_agrees(LinearSVC().fit(rows, y).sparsify(), rows)


def test_a_model_past_the_limit_of_a_file_is_refused(monkeypatch):
    with pytest.raises(ValueError, match=r"2\.2 GiB .* limit for a file is 2 GiB"):
        to_onnx(with_kernel(k.RBF(), np.broadcast_to(1.0, (3000, 100_000))))
    monkeypatch.setattr("jaxsmo.onnx.graph.LARGEST_BYTES", 2 * X.nbytes)
    to_onnx(with_kernel(k.Laplacian(), X))
    with pytest.raises(ValueError, match="limit for a file"):
        to_onnx(with_kernel(k.Laplacian() + k.Cosine(), X))


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("kernel", [k.RBF(), k.Laplacian(), k.Linear()], ids=repr)
def test_a_row_that_is_not_finite_fails_and_gets_no_label(kernel, value):
    with pytest.raises(Exception, match="X holds NaN, infinity"):
        served(to_onnx(with_kernel(kernel, X)), np.vstack([T, [1, value, 1, 1]]))


def test_the_chi_squared_kernel_fails_on_negative_values():
    with pytest.raises(Exception, match="no negative values"):
        served(to_onnx(with_kernel(k.ChiSquared(), X)), T - 0.1)


def spectrum(A, B):
    return A @ B.T


@k.kernel_class
class Shifted(k.RBF):
    pass


@pytest.mark.parametrize(
    ("kernel", "name"),
    [(spectrum, "spectrum"), (k.RBF() + k.Function(spectrum), "spectrum"), (Shifted(), "Shifted")],
)
def test_a_kernel_that_is_code_is_refused_by_name(kernel, name):
    with pytest.raises(ValueError, match=f"kernel '{name}' cannot be exported"):
        to_onnx(with_kernel(kernel, X))


def test_mistakes_are_explained():
    model = with_kernel(k.RBF(), X)
    with pytest.raises(NotFittedError):
        to_onnx(SVC())
    with pytest.raises(ValueError, match="X has 3 columns, and the model takes 4"):
        to_onnx(model, X[:, :3])
    with pytest.raises(ValueError, match="2 dimensions"):
        to_onnx(model, X[0])
    with pytest.raises(ValueError, match="at least 13"):
        to_onnx(model, target_opset=12)


@pytest.mark.parametrize("opset", [13, 21])
def test_other_opsets(opset):
    model = SVC(probability=True).fit(X, y)
    assert_agrees(model, T, to_onnx(model, target_opset=opset))


@pytest.mark.parametrize("options", ["-b 1", "-t 1", "-s 2", "-s 3 -t 0", "-s 4 -t 3"])
def test_a_model_of_libsvm_predicts_as_libsvm_does(options, tmp_path):
    path = libsvm_train(3 - y, rows_of(X), options, tmp_path / "model")
    model = jaxsmo.load(path)
    assert_agrees(model, T)
    # Its file does not record a width, so the sample rows set one.
    for rows in (T, T[:, :3], np.hstack([T, T[:, :2]])):
        expected = libsvm_predict(path, rows_of(rows))[0]
        first, *_ = served(to_onnx(model, rows), rows).values()
        np.testing.assert_allclose(first, expected, atol=1e-9)


@pytest.mark.parametrize(
    "path", sorted((Path(__file__).parents[1] / "files").glob("version*/*.model")), ids=str
)
def test_the_files_of_earlier_versions_export(path):
    outputs = session_of(to_onnx(jaxsmo.load(path))).get_outputs()
    assert outputs[0].name in ("label", "prediction")
