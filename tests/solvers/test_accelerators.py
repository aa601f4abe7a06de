"""The accelerator code paths, and their programs lowered for CUDA and TPU.

They run on a GPU if there is one, and otherwise on the CPU in its name.
"""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.linear_model import RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxsmo
from jaxsmo import SVC, NuSVR
from jaxsmo.engines import placement
from jaxsmo.engines.device.stretches import Run
from jaxsmo.engines.tuning import CPU_COSTS
from jaxsmo.gram.remote import DeviceMatrix
from jaxsmo.gram.segments import Segments
from jaxsmo.runtime.backend import HOST, Backend
from jaxsmo.search.batches import Batch
from jaxsmo.solvers import batch, plan
from tests.pretence import Tensor, pretend, pretend_tensors
from tests.spies import spy
from tests.truth import true_gap

_r = np.random.default_rng(0)
X = _r.normal(size=(1700, 3)).astype(np.float32).astype(float)
signal = X[:, 0] * X[:, 1] + 0.3 * _r.normal(size=len(X))
y = signal > 0
# Too many rows to be solved whole, which a TPU leaves to the host.
TALL = _r.normal(size=(2100, 3))
SPARSE = sparse.random_array((200, 400), density=0.02, format="csr", rng=0)
SPARSE_Y = SPARSE @ np.cos(np.arange(400)) > 0


@pytest.fixture
def gpu(monkeypatch):
    """A GPU that is JAX's default. Returns the runs of the device engine."""
    pretend(monkeypatch, "gpu")
    return spy(monkeypatch, Run, "__init__")


@pytest.fixture
def nothing_set():
    """JAX has not been told which platform to use."""
    platforms = jax.config.jax_platforms
    jax.devices()
    jax.config.update("jax_platforms", None)
    yield
    jax.config.update("jax_platforms", platforms)


def assert_optimal(model, X, y):
    assert model.fit(X, y).converged_ and true_gap(model, X, y) <= model.tol
    return model


def lowered(monkeypatch):
    """Return what gains the text of each program that an accelerator runs, by name and shape."""
    run, programs = Backend.run, {}

    def recording(self, function, *arguments, one_core=False, **static):
        leaves = tuple((np.shape(x), str(x.dtype)) for x in jax.tree.leaves(arguments))
        key = (function.__name__, leaves, str(static))
        if not self.is_cpu and key not in programs:
            platform = {"gpu": "cuda", "tpu": "tpu"}[self.platform]
            with self.scope():
                traced = jax.jit(partial(function, **static)).trace(*arguments)
                programs[key] = traced.lower(lowering_platforms=(platform,)).as_text()
        return run(self, function, *arguments, one_core=one_core, **static)

    monkeypatch.setattr(Backend, "run", recording)
    return programs


@pytest.mark.parametrize("device", ["gpu", "tpu"])
def test_programs_are_sound_for_the_platform(monkeypatch, device):
    pretend(monkeypatch, device)
    programs = lowered(monkeypatch)
    cases = [
        (SVC(gamma=0.5, solver="device"), X, y),
        (SVC(gamma=0.5, solver="device"), SPARSE, SPARSE_Y),
        (SVC(gamma=0.5, multi_class="ovr", solver="block"), TALL, np.digitize(TALL[:, 0], [-1, 1])),
        (NuSVR(kernel="linear", C=0.3, solver="block"), X[:800], signal[:800]),
        (SVC(gamma=0.5, solver="pairwise"), X[:100], y[:100]),
        (SVC(kernel="linear", solver="block"), SPARSE, SPARSE_Y),
    ]
    for model, rows, labels in cases:
        assert_optimal(model.set_params(device=device), rows, labels)
    assert {"_stretch", "solve_side_by_side", "add_tile"} <= {name for name, *_ in programs}
    lines = [line for text in programs.values() for line in text.splitlines()]
    products = [line for line in lines if "dot_general " in line]
    assert products and all("precision = [HIGHEST, HIGHEST]" in line for line in products)
    # On a real card, the inner loop is a call of our own kernel. XLA itself allocates buffers.
    allowed = re.compile("mosaic_gpu|@AllocateBuffer")
    calls = [line for line in lines if "custom_call" in line and not allowed.search(line)]
    assert not calls and not any("callback" in line for line in lines)
    for (name, *_), text in programs.items():
        assert device == "gpu" or not re.search(r"[x<]f64", text), name


@pytest.mark.parametrize(("device", "count"), [("gpu", 1), ("tpu", 0), ("cpu", 0)])
def test_the_engine_is_the_default_only_on_a_gpu(monkeypatch, device, count):
    pretend(monkeypatch, device)
    runs = spy(monkeypatch, Run, "__init__")
    assert_optimal(SVC(gamma=0.5, device=device), X, y)
    assert len(runs) == count


@pytest.mark.parametrize(
    ("device", "solver"), [("gpu", "auto"), ("gpu", "block"), ("tpu", "auto"), ("tpu", "device")]
)
def test_dense_rows_go_up_once(monkeypatch, device, solver):
    pretend(monkeypatch, device)
    uploads = spy(monkeypatch, placement, "upload")
    SVC(gamma=0.5, device=device, solver=solver).fit(X, y)
    assert [call.arguments[0].shape for call in uploads] == [X.shape]


def test_dense_rows_go_up_once_for_prediction(gpu, monkeypatch):
    model = SVC(gamma=0.5, decision_function_shape="ovo", device="cpu")
    expected = model.fit(X, np.digitize(signal, [-0.5, 0.5])).decision_function(X)
    uploads = spy(monkeypatch, placement, "upload")
    for _ in range(2):
        assert_allclose(model.set_params(device="gpu").decision_function(X), expected, atol=1e-10)
    assert [len(call.arguments[0]) for call in uploads] == [len(model.support_), len(X), len(X)]


def test_sparse_rows_go_up_once(gpu, monkeypatch):
    cuts = spy(monkeypatch, Segments, "of")
    model = assert_optimal(SVC(gamma=0.5, device="gpu"), SPARSE, SPARSE_Y)
    assert len(gpu) == len(cuts) == 1
    more = sparse.vstack([SPARSE] * 10)
    scores = [model.decision_function(more) for _ in range(2)]
    assert [call.arguments[0].shape[0] for call in cuts[1:]] == [len(model.support_), 2000, 2000]
    assert_allclose(scores[1], model.set_params(device="cpu").decision_function(more), atol=1e-10)


def test_the_rows_of_a_search_go_up_once(gpu, monkeypatch):
    uploads, rows = spy(monkeypatch, placement, "upload"), np.arange(len(X))
    options = {"cv": [(rows[:1600], rows[1600:])], "refit": False}
    search = partial(jaxsmo.GridSearchCV, SVC(), {"gamma": [0.2, 0.5]}, **options)
    found, expected = (search(device=d).fit(X, y).cv_results_ for d in ("gpu", "cpu"))
    assert_array_equal(found["mean_test_score"], expected["mean_test_score"])
    assert len(gpu) == 2 and len(uploads) == 1


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_prediction_in_pieces_on_the_accelerator(gpu, monkeypatch, kernel):
    monkeypatch.setattr("jaxsmo.models.expansion._CHUNK_VALUES", 3000)
    monkeypatch.setattr("jaxsmo.models.expansion.CPU_COSTS", CPU_COSTS._replace(worth_float32=0))
    model = SVC(kernel=kernel, device="cpu").fit(X[:200], np.digitize(X[:200, 0], [-0.5, 0.5]))
    expected, rows = model.predict(X), jnp.asarray(X, jnp.float32)
    assert_array_equal(model.set_params(device="gpu").predict(rows), expected)


@pytest.mark.parametrize("put", [jnp.asarray, Tensor])
def test_an_array_on_the_accelerator_is_used_in_place(gpu, monkeypatch, nothing_set, put):
    pretend_tensors(monkeypatch)
    y, weight = X[:, 0] > 0, np.arange(len(X)) % 50
    expected = SVC(tol=1e-4, device="cpu").fit(X, y, sample_weight=weight).decision_function(X)
    fetches, uploads = (
        spy(monkeypatch, DeviceMatrix, "fetch"),
        spy(monkeypatch, placement, "upload"),
    )
    model = SVC(tol=1e-4).fit(put(X), put(y), sample_weight=put(weight))
    assert len(gpu) == 1 and [type(call.arguments[0]) for call in uploads] == [DeviceMatrix]
    assert sum(len(call.result) for call in fetches) < len(X) / 4
    assert_allclose(model.decision_function(X), expected, atol=5e-3)
    fetches.clear()
    assert_allclose(model.decision_function(put(X)), model.decision_function(X), atol=1e-12)
    assert not fetches
    with pytest.raises(ValueError, match="X has 2 features"):
        model.predict(put(X[:, :2]))
    with pytest.raises(ValueError, match="X contains NaN"):
        SVC().fit(put(np.where(X[0, 0] == X, np.nan, X)), y)


@pytest.mark.parametrize("put", [jnp.asarray, Tensor])
def test_a_search_uses_an_array_on_the_accelerator_in_place(gpu, monkeypatch, put):
    pretend_tensors(monkeypatch)
    uploads, rows = spy(monkeypatch, placement, "upload"), np.arange(len(X))
    data, cv = (X, y, 1.0 + rows % 3), [(rows[:1600], rows[1600:])]

    def score(device, X, y, weight):
        search = jaxsmo.GridSearchCV(SVC(), {"C": [1]}, cv=cv, refit=False, device=device)
        return search.fit(X, y, sample_weight=weight).best_score_

    assert score(None, *map(put, data)) == pytest.approx(score("cpu", *data))
    assert len(gpu) == 1 and [type(call.arguments[0]) for call in uploads] == [DeviceMatrix]


def test_a_callable_kernel_gets_a_tensor_as_it_was_given(gpu, monkeypatch):
    pretend_tensors(monkeypatch)
    model = SVC(kernel=lambda A, B: np.asarray(A.values) @ np.asarray(B.values).T, device="cpu")
    assert model.fit(Tensor(X[:50]), X[:50, 0] > 0).score(Tensor(X[:50]), X[:50, 0] > 0) > 0.9


def test_a_small_fit_runs_on_the_cpu_unless_a_device_is_chosen(gpu, nothing_set, monkeypatch):
    solves = spy(monkeypatch, batch, "solve")
    SVC().fit(X, y)
    SVC(device="gpu").fit(X, y)
    with jax.default_device(jax.devices()[0]):
        SVC().fit(X, y)
    monkeypatch.setattr(plan, "_WORTH_ACCELERATOR", 1e5)
    SVC().fit(X, y)
    assert [call.arguments[0].backend.platform for call in solves] == ["cpu", "gpu", "gpu", "gpu"]


def test_only_much_work_repays_an_accelerator():
    wide, narrow = np.empty((0, 784)), np.empty((0, 10))
    assert plan.repays_accelerator(wide, [10_000])
    assert plan.repays_accelerator(narrow, [10_000] * 25)
    assert not plan.repays_accelerator(narrow, [10_000])
    assert not plan.repays_accelerator(wide, [100] * 100)


def test_a_searchs_threads_and_cache_follow_its_device(gpu, nothing_set, monkeypatch):
    memory, rows = Backend.memory, np.arange(len(X))
    monkeypatch.setattr(Backend, "memory", lambda self: memory(self) if self.is_cpu else 1 << 30)
    batches, solves = spy(monkeypatch, Batch, "solve"), spy(monkeypatch, batch, "solve")
    for device, threads, budget in (
        (None, HOST.search_threads, HOST.cache_bytes() // HOST.search_threads),
        ("gpu", 1, (1 << 30) // 3),
    ):
        jaxsmo.cross_val_score(SVC(), X, y, cv=[(rows[:1600], rows[1600:])], device=device)
        source, _, settings = solves[-1].arguments
        assert source.backend.platform == (device or "cpu")
        assert (batches[-1].arguments[1], settings.cache_bytes) == (threads, budget)


def test_many_tiny_folds_share_one_call(gpu):
    options = {"cv": 2, "n_permutations": 63, "scoring": "roc_auc"}
    test = partial(jaxsmo.permutation_test_score, SVC(tol=1e-6), X[:40], y[:40], **options)
    assert_allclose(test(device="gpu")[1], test(device="cpu")[1], atol=1e-9)
    assert not gpu


def test_the_cache_takes_at_most_half_of_an_accelerator(gpu):
    backend = Backend.named("gpu")
    assert backend.cache_bytes(1e9) == backend.memory() // 2 and backend.cache_bytes(1) == 1 << 20


def test_a_missing_cpu_back_end_is_explained(monkeypatch):
    def without_cpu(backend):
        raise RuntimeError(f"Unknown backend {backend}")

    tpu = Backend(tuple(jax.devices()), "tpu")
    monkeypatch.setattr(jax, "local_devices", without_cpu)
    with pytest.raises(ValueError, match="JAX_PLATFORMS=tpu,cpu"):
        _ = tpu.precise


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a machine with no accelerator")
def test_a_missing_device_says_how_to_install_it_but_old_models_predict():
    with pytest.raises(ValueError, match=r"device='gpu'.*pip install.*cuda"):
        SVC(device="gpu").fit(X[:50], signal[:50] > 0)
    with pytest.raises(ValueError, match="n_devices=64"):
        SVC(n_devices=64).fit(X[:50], signal[:50] > 0)
    model = SVC().fit(X[:50], signal[:50] > 0)
    expected = model.decision_function(X)
    assert_array_equal(model.set_params(device="gpu").decision_function(X), expected)


SEARCHES = {
    "grid": lambda m, *data, **on: jaxsmo.GridSearchCV(m, {"svc__C": [1]}, **on).fit(*data),
    "score": jaxsmo.cross_val_score,
    "predict": jaxsmo.cross_val_predict,
    "permutation": partial(jaxsmo.permutation_test_score, n_permutations=1),
    "path": partial(jaxsmo.regularization_path, Cs=[1]),
    "tune": lambda m, *data, **on: jaxsmo.tune(m[-1], *data, steps=0, **on),
}


@pytest.mark.parametrize("name", SEARCHES)
def test_a_search_runs_on_its_device_and_leaves_the_estimator_alone(monkeypatch, name):
    asked, named, model = set(), Backend.named, make_pipeline(StandardScaler(), SVC(device="tpu"))
    with pytest.raises(ValueError, match="n_devices=64"):
        SEARCHES[name](model, X[:40], X[:40, 0] > 0, device="cpu", n_devices=64)
    monkeypatch.setattr(Backend, "named", lambda *args: asked.add(args[:2]) or named(*args))
    SEARCHES[name](model, X[:40], X[:40, 0] > 0, device="cpu", n_devices=-1)
    assert ("cpu", -1) in asked and not any("tpu" in args for args in asked)
    assert (model[-1].device, model[-1].n_devices) == ("tpu", 1)


def test_devices_are_refused_for_other_estimators():
    with pytest.raises(ValueError, match="for jaxsmo's models"):
        jaxsmo.cross_val_score(RidgeClassifier(), X, signal > 0, device="cpu")
