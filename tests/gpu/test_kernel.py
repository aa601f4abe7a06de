"""The inner loop's kernel: interpreted against the plain loop, and compiled in all its forms."""

from functools import partial

import jax
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from experiments.gpu_model.cards import A100, H100, mesh_of, placed
from jaxsmo.core.inner import RUN, Goal
from jaxsmo.engines.device.blocks import Blocks, solve_blocks
from jaxsmo.engines.device.launch import launch
from jaxsmo.qp import formulations
from jaxsmo.qp.problem import stack
from tests.gpu.compiling import holds_kernel

forms = pytest.mark.parametrize(
    ("groups", "has_tol", "dtype"),
    [(1, False, "float32"), (1, True, "float64"), (2, False, "float64"), (2, True, "float32")],
)


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def working_sets(groups, has_tol, dtype, size=128):
    """Return two padded working sets. The second meets its limit on steps."""
    r = np.random.default_rng(0)
    X = r.normal(size=(size, 3))
    K = np.exp(-((X[:, None] - X) ** 2).sum(2)).astype(dtype)
    labels, ones = np.sign(r.normal(size=(2, size - 8))), np.ones(size - 8)
    pose = formulations.c_svc if groups == 1 else partial(formulations.nu_svc, nu=0.7)
    problem = stack([pose(y, ones) for y in labels], 2, size, np.float64)
    errors = (problem.target - problem.start @ K).astype(dtype)
    aim, limits = np.full(2, 1e-3, dtype), np.int32([10_000, 10])
    goal = Goal(aim, 0 * aim, limits) if has_tol else Goal(None, aim, limits)
    return Blocks(np.stack([K, K]), problem, errors, goal)


def lowered(blocks, card):
    return jax.jit(partial(solve_blocks, inner="launched")).lower(placed(blocks, mesh_of(card)))


@forms
def test_the_interpreted_kernel_takes_the_plain_loops_steps(groups, has_tol, dtype):
    blocks = working_sets(groups, has_tol, dtype)
    beta, steps = jax.jit(partial(launch, interpret=plgpu.InterpretGPUParams()))(*blocks)
    expected, expected_steps = jax.jit(partial(solve_blocks, inner="counted"))(blocks)
    # The first goes past an extrapolation, and ends by itself.
    assert RUN < steps[0] < 10_000 and steps[1] == 10
    np.testing.assert_array_equal(steps, expected_steps)
    np.testing.assert_allclose(beta, expected, atol=1e-6)


@forms
def test_the_kernel_compiles_for_an_h100(groups, has_tol, dtype):
    assert holds_kernel(lowered(working_sets(groups, has_tol, dtype), H100))


def test_the_kernel_compiles_for_an_attached_a100(monkeypatch):
    # Mosaic reads the capability from an attached card, and otherwise assumes Hopper's.
    monkeypatch.setattr("jax.experimental.mosaic.gpu.utils._infer_arch", lambda: A100.capability)
    assert holds_kernel(lowered(working_sets(2, True, "float32", 256), A100))
