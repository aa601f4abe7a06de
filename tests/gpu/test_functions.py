"""The pure functions compile for each card inside a caller's transformations."""

from functools import partial

import jax
import numpy as np
import pytest

from experiments.gpu_model.cards import A100, H100, T4, mesh_of, placed
from jaxsmo import fit_ovr, fit_svc
from jaxsmo.engines.device.target import PLAIN_LOOP
from tests.gpu.compiling import holds_kernel


def swept(X, y):
    return jax.vmap(lambda C: fit_svc(X, y, C).objective)(np.float32([1, 2, 4]))


def differentiated(X, y):
    return jax.grad(lambda C: fit_svc(X, y, C).decision_function(X[:8]).sum())(1.0)


def lowered(function, rows, card):
    # Only the arguments say which card it is.
    data = np.zeros((rows, 8), np.float32), np.zeros(rows, np.int32)
    return jax.jit(function).lower(*placed(data, mesh_of(card)))


@pytest.mark.parametrize(
    ("function", "rows", "others"),
    [
        (fit_svc, 70_000, [A100, T4]),
        (partial(fit_ovr, n_classes=3), 200, [T4]),
        (swept, 200, [A100]),
        (differentiated, 200, [T4]),
    ],
    ids=["fit_svc", "fit_ovr", "vmap", "grad"],
)
def test_only_the_h100_gets_the_kernel(function, rows, others):
    for card in (H100, *others):
        assert holds_kernel(lowered(function, rows, card)) == (card == H100), card


def test_the_environment_can_ask_for_the_plain_loop(monkeypatch):
    monkeypatch.setenv(PLAIN_LOOP, "1")
    assert not holds_kernel(lowered(lambda X, y: fit_svc(X, y), 200, H100))
