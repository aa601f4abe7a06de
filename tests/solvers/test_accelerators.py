"""The accelerator code paths, run on the CPU, and their programs, lowered for CUDA and TPU."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxsmo.gram.paged import PagedGram
from scipy import sparse
from sklearn.linear_model import RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxsmo
from jaxsmo import SVC, NuSVR
from jaxsmo.backend import Backend
from jaxsmo.gram.remote import DeviceMatrix
from tests.truth import true_gap

_r = np.random.default_rng(0)
X = _r.normal(size=(1700, 3)).astype(np.float32).astype(float)
signal = X[:, 0] * X[:, 1] + 0.3 * _r.normal(size=len(X))


@pytest.fixture
def pretend(monkeypatch):
    """Make the CPU answer to "gpu" and "tpu". Returns the programs run there, by name and shape."""
    named, run, programs = Backend.named, Backend.run, {}

    def recording(self, function, *arguments, one_core=False, **static):
        leaves = tuple((np.shape(x), str(x.dtype)) for x in jax.tree.leaves(arguments))
        key = (function.__name__, leaves, str(static))
        if not self.is_cpu and key not in programs:
            platform = {"gpu": "cuda", "tpu": "tpu"}[self.platform]
            with self.scope():
                export = jax.export.export(
                    jax.jit(partial(function, **static)), platforms=[platform]
                )
                programs[key] = export(*arguments).mlir_module()
        return run(self, function, *arguments, one_core=one_core, **static)

    def pretending(platform=None, count=1):
        return Backend(named("cpu").devices, platform or "cpu")

    monkeypatch.setattr(Backend, "named", pretending)
    monkeypatch.setattr(Backend, "run", recording)
    return programs


@pytest.mark.parametrize("device", ["gpu", "tpu"])
def test_programs_are_sound_for_the_platform(pretend, kept_sparse, device):
    cases = [
        (SVC(C=30, gamma=0.5, multi_class="ovr"), X, np.digitize(signal, [-0.5, 0.5])),
        (NuSVR(kernel="linear", C=0.3, solver="block"), X, signal),
        (SVC(gamma=0.5), sparse.csr_array(X), signal > 0),
    ]
    for model, rows, y in cases:
        model.set_params(device=device).fit(rows, y)
        assert model.converged_ and true_gap(model, rows, y) <= 1e-3
    assert {"_solve_lanes", "_joined_blocks", "add_tile"} <= {name for name, *_ in pretend}
    products = [
        line for text in pretend.values() for line in text.splitlines() if "dot_general " in line
    ]
    assert products and all("precision = [HIGHEST, HIGHEST]" in line for line in products)
    for (name, *_), text in pretend.items():
        assert "custom_call" not in text and "callback" not in text.split("#loc")[0], name
        assert device == "gpu" or not re.search(r"[x<]f64", text), name


@pytest.mark.parametrize("megabytes", [0.001, 20, None])
def test_wide_rows_are_cached_on_the_accelerator_within_the_budget(pretend, monkeypatch, megabytes):
    caches, build = [], PagedGram.__init__
    monkeypatch.setattr(PagedGram, "__init__", lambda s, *args: caches.append(s) or build(s, *args))
    monkeypatch.setattr(Backend, "memory", lambda self: 1 << 30)
    rows = np.random.default_rng(1).normal(size=(2400, 450))
    y = np.digitize(rows[:, 0], [-0.5, 0.5])
    model = SVC(gamma=1e-3, multi_class="ovr", device="gpu", cache_size=megabytes).fit(rows, y)
    assert model.converged_ and true_gap(model, rows, y) <= 1e-3
    held = sum(values.nbytes for page in caches[0].pages for values in page) / 2**20
    assert held <= (megabytes or 256) and (held > 0) == (megabytes != 0.001)


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_prediction_in_pieces_on_the_accelerator(pretend, monkeypatch, kernel):
    monkeypatch.setattr("jaxsmo.models.expansion._CHUNK_VALUES", 3000)
    monkeypatch.setattr("jaxsmo.models.expansion._WORTH_FLOAT32", 0)
    model = SVC(kernel=kernel).fit(X[:200], np.digitize(X[:200, 0], [-0.5, 0.5]))
    expected, rows = model.predict(X), jnp.asarray(X, jnp.float32)
    np.testing.assert_array_equal(model.set_params(device="gpu").predict(rows), expected)


def test_an_array_on_the_accelerator_is_used_in_place(pretend, monkeypatch):
    fetched, fetch = [], DeviceMatrix.fetch
    monkeypatch.setattr(
        DeviceMatrix, "fetch", lambda s, rows: fetched.append(rows) or fetch(s, rows)
    )
    y, weight = X[:, 0] > 0, np.arange(len(X)) % 50
    model = SVC(device="gpu", tol=1e-4).fit(jnp.asarray(X, jnp.float32), y, sample_weight=weight)
    expected = SVC(tol=1e-4).fit(X, y, sample_weight=weight)
    assert fetched and max(map(len, fetched)) < len(X) / 2
    np.testing.assert_allclose(model.decision_function(X), expected.decision_function(X), atol=5e-3)
    fetched.clear()
    scores = model.decision_function(jnp.asarray(X, jnp.float32))
    np.testing.assert_allclose(scores, model.decision_function(X), atol=1e-12)
    assert not fetched
    with pytest.raises(ValueError, match="X has 2 features"):
        model.predict(jnp.asarray(X[:, :2], jnp.float32))
    with pytest.raises(ValueError, match="X contains NaN"):
        SVC(device="gpu").fit(jnp.asarray(X).at[0, 0].set(jnp.nan), y)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a machine with no accelerator")
def test_a_missing_device_says_how_to_install_it_but_old_models_predict():
    with pytest.raises(ValueError, match=r"device='gpu'.*pip install.*cuda"):
        SVC(device="gpu").fit(X[:50], signal[:50] > 0)
    with pytest.raises(ValueError, match="n_devices=64"):
        SVC(n_devices=64).fit(X[:50], signal[:50] > 0)
    model = SVC().fit(X[:50], signal[:50] > 0)
    expected = model.decision_function(X)
    np.testing.assert_array_equal(model.set_params(device="gpu").decision_function(X), expected)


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
    monkeypatch.setattr(Backend, "named", lambda *args: asked.add(args) or named(*args))
    SEARCHES[name](model, X[:40], X[:40, 0] > 0, device="cpu", n_devices=-1)
    assert ("cpu", -1) in asked and not any("tpu" in args for args in asked)
    assert (model[-1].device, model[-1].n_devices) == ("tpu", 1)


def test_devices_are_refused_for_other_estimators():
    with pytest.raises(ValueError, match="for jaxsmo's models"):
        jaxsmo.cross_val_score(RidgeClassifier(), X, signal > 0, device="cpu")
