import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import jaxsmo
from jaxsmo import SVC, NuSVR

X = np.random.default_rng(0).normal(size=(2200, 3))
signal = X[:, 0] * X[:, 1]
STRICT = {
    "jax_numpy_rank_promotion": "raise",
    "jax_numpy_dtype_promotion": "strict",
    "jax_transfer_guard_host_to_device": "disallow_explicit",
    "jax_transfer_guard_device_to_device": "disallow_explicit",
    "jax_transfer_guard_device_to_host": "disallow_explicit",
    "jax_debug_nans": True,
    "jax_debug_infs": True,
    "jax_disable_jit": True,
}


def results():
    rows, labels = X[:60], signal[:60] > 0
    return [
        SVC().fit(X, np.digitize(signal, [-0.3, 0.3])).decision_function(X),
        SVC().fit(X, signal > 0).predict(np.tile(X, (20, 1))),
        NuSVR().fit(sparse.csr_array(rows), signal[:60]).predict(X),
        SVC(solver="pairwise").fit(rows, labels).decision_function(X),
        jaxsmo.cross_val_score(SVC(), rows, labels),
        jaxsmo.smo(rows, np.sign(rows[:, 0]))[0],
    ]


@pytest.mark.usefixtures("kept_sparse")
def test_strict_settings_change_no_result_in_any_thread_and_stay_set():
    expected, before = results(), {name: getattr(jax.config, name) for name in STRICT}
    try:
        for name, value in STRICT.items():
            jax.config.update(name, value)
        found = results()
        assert {name: getattr(jax.config, name) for name in STRICT} == STRICT
    finally:
        for name, value in before.items():
            jax.config.update(name, value)
    for ours, theirs in zip(found, expected, strict=True):
        assert_allclose(ours, theirs, atol=1e-12)


def test_a_callers_mesh_changes_no_result():
    rows, labels = X[:200], signal[:200] > 0
    expected = SVC().fit(rows, labels).decision_function(X)
    with jax.set_mesh(jax.make_mesh((1,), ("rows",))):
        found = SVC().fit(rows, labels).decision_function(X)
        assert jax.sharding.get_abstract_mesh().axis_names == ("rows",)
    assert_allclose(found, expected, atol=1e-12)
