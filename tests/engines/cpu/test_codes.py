import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.metrics.pairwise import rbf_kernel

from jaxsmo import SVC
from jaxsmo.engines.cpu.codes import Coded
from jaxsmo.engines.source import Source
from jaxsmo.engines.tuning import CPU_COSTS
from jaxsmo.kernels import RBF
from jaxsmo.runtime.backend import Backend
from tests.truth import true_gap

_r = np.random.default_rng(0)
PIXELS = _r.integers(256, size=(2000, 70)) / 255
ONE_HOT = (_r.random((2000, 70)) < 0.1).astype(float)
y = PIXELS[:, :3].sum(1) + ONE_HOT[:, :9].sum(1) > 2.3


@pytest.fixture(autouse=True, params=[np.int8, jnp.bfloat16])
def code(request, monkeypatch):
    monkeypatch.setattr("jaxsmo.engines.cpu.codes.DTYPE", request.param)


def spoilt(rows, value):
    rows = rows.copy()
    rows[-3, -1] = value
    return rows


@pytest.mark.parametrize(
    ("rows", "is_coded"),
    [
        (PIXELS, True),
        (ONE_HOT, True),
        (PIXELS * 255 + 1e8, True),
        ((PIXELS - 0.13) / 0.31, True),
        (spoilt(PIXELS, 0.501), False),
        (spoilt(ONE_HOT, -301), False),
        (spoilt(ONE_HOT, 1e30), False),
        (spoilt(ONE_HOT, 257), False),
        (spoilt(ONE_HOT, 1 + 1e-6), False),
    ],
)
def test_only_exact_rows_are_coded_and_values_keep_float32_accuracy(rows, is_coded):
    gamma, some = 0.01 / rows.var(0).mean(), np.arange(1900, 2000)
    gram = Source(RBF(gamma), rows, Backend.named()).fast
    assert isinstance(gram.left.take(some, 128), Coded) == is_coded
    expected = rbf_kernel(rows[some] - rows[0], gamma=gamma)
    assert_allclose(gram.columns(some, some), expected, atol=3e-6)


@pytest.mark.parametrize("kernel", ["rbf", "poly", "linear"])
def test_a_fit_on_coded_rows_is_optimal_and_predicts_any_rows(kernel, monkeypatch):
    monkeypatch.setattr("jaxsmo.models.expansion.CPU_COSTS", CPU_COSTS._replace(worth_float32=0))
    params = {"kernel": kernel, "gamma": 0.05, "tol": 1e-6}
    model, reference = SVC(**params).fit(PIXELS, y), svm.SVC(**params).fit(PIXELS, y)
    assert model.converged_ and true_gap(model, PIXELS, y) <= 1e-6
    for rows in (
        PIXELS[::-1],
        ONE_HOT,
        PIXELS - 2 / 255,
        PIXELS / 2,
        PIXELS + 0.01 * np.sin(PIXELS * 1e3),
    ):
        scores = model.decision_function(rows)
        assert_allclose(scores, reference.decision_function(rows), atol=1e-3)
        assert_array_equal(model.predict(rows), scores >= 0)
