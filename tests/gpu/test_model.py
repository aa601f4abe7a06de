"""The GPU model reads real H100 programs rightly, and prices a whole fit."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from experiments.gpu_model import storage
from experiments.gpu_model.__main__ import main
from experiments.gpu_model.program import Program
from jaxsmo.engines.device.values import Computed, Dense, stored_by_squares
from jaxsmo.kernels import RBF


def test_launches_and_waits_are_those_that_xla_lists():
    def function(x, trips):
        def body(_, x):
            return x.at[jnp.argsort(x)[:9]].add(x.sum())

        return lax.fori_loop(0, trips, body, x)

    arguments = np.ones(20_000, np.float32), np.int32(1)
    program = Program("f", jax.jit(function), arguments)

    def counted(trips, name):
        return sum(cost[name] for cost in program(arguments[0], np.int32(trips))[1].values())

    assert (counted(0, "waits"), counted(7, "waits")) == (1, 8)
    # With one trip everything runs once, and the one kernel of the loop's test twice.
    listed = re.findall(r"^\s*\d+: k(?!While)", program.structure.thunks, re.MULTILINE)
    assert counted(1, "launches") == len(listed) + 1 > 10


def test_a_matrix_that_is_too_large_is_priced_but_not_held(monkeypatch):
    rows = np.random.default_rng(0).normal(size=(256, 40)).astype(np.float32)
    values, index = Computed(RBF(0.02), Dense.of(rows)), np.arange(0, 256, 4, dtype=np.int32)
    store = Program("store", jax.jit(lambda own: stored_by_squares(own, 256, 128)), (values,))
    read, ends = jax.jit(lambda own, index: own.between(index, index)), []
    for largest in (storage.LARGEST, 0):
        monkeypatch.setattr(storage, "LARGEST", largest)
        matrix, _ = store(values)
        assert isinstance(matrix, storage.Recomputed) == (largest == 0)
        ends.append(Program("read", read, (matrix, index))(matrix, index))
    np.testing.assert_allclose(ends[0][0], ends[1][0], atol=1e-6)
    assert ends[0][1] == ends[1][1]


def test_a_fit_is_estimated(capsys):
    main(["quick-fit", "--json", "--verbose"])
    found = json.loads(capsys.readouterr().out)["quick-fit"]
    assert found["converged"] and found["true_gap"] <= 1e-3
    assert found["waits"] > found["programs"]["the link"]["waits"] > 0
    assert found["bytes_up"] > 300 * 5 * 8 and found["bytes_down"] > 300 * 8
    counted = 20e-6 * found["waits"] + 4e-6 * found["launches"] + 2.5e-6 * found["steps"]
    assert found["steps"] > 0 and found["estimate_s"] > counted + found["host_s"]
