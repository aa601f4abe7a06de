"""Implicit gradients against float64 central differences."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxsmo
from jaxsmo import kernels
from jaxsmo.pure import derivatives, products
from tests.quick_jit import quick_jit

ROWS, TOL, STEP = 30, 1e-13, 1e-6


@pytest.fixture(autouse=True, scope="module")
def float64():
    with jax.enable_x64():
        yield


def inputs(seed):
    generator = np.random.default_rng(seed)
    X = generator.normal(size=(ROWS, 3))
    return {
        "X": X,
        "y": X[:, 0] + 0.5 * generator.normal(size=ROWS),
        "weight": generator.uniform(0.5, 2, ROWS),
        "gamma": generator.uniform(0.2, 0.6, 3),
        "C": np.float64(2),
        "nu": np.float64(0.3),
        "epsilon": np.float64(0.1),
        "new": generator.normal(size=(7, 3)),
    }


def shared(p):
    return {"kernel": kernels.RBF(p["gamma"]), "sample_weight": p["weight"], "tol": TOL}


def signs(p):
    return jnp.where(p["y"] > jnp.median(p["y"]), 1, -1)


def classes(p):
    return jnp.digitize(p["y"], jnp.array([-0.5, 0.5]))


MODELS = {
    "svc": (lambda p: jaxsmo.fit_svc(p["X"], signs(p), p["C"], **shared(p)), ["C"]),
    "ovr": (
        lambda p: jaxsmo.fit_ovr(p["X"], classes(p), p["C"], n_classes=3, **shared(p)),
        ["C"],
    ),
    "nu_svc": (lambda p: jaxsmo.fit_nu_svc(p["X"], signs(p), p["nu"], **shared(p)), ["nu"]),
    "svr": (
        lambda p: jaxsmo.fit_svr(p["X"], p["y"], p["C"], epsilon=p["epsilon"], **shared(p)),
        ["C", "y", "epsilon"],
    ),
    "nu_svr": (
        lambda p: jaxsmo.fit_nu_svr(p["X"], p["y"], p["C"], nu=p["nu"], **shared(p)),
        ["C", "y", "nu"],
    ),
    "one_class": (lambda p: jaxsmo.fit_one_class(p["X"], p["nu"], **shared(p)), ["nu"]),
}


def summary(fit, p):
    """One number that depends on every differentiable part of a fit."""
    scores = jnp.sin(fit.decision_function(p["new"])).sum()
    return scores + 0.1 * (fit.objective.sum() + fit.intercept.sum())


@functools.cache
def differentiated(model):
    def total(p):
        fit = MODELS[model][0](p)
        return summary(fit, p) + p.get("split", 1) * jnp.cos(fit.coefficients).sum(), fit

    return quick_jit(jax.value_and_grad(total, has_aux=True))


def relative_error(value, gradient, p, name, direction=None):
    """Compare along the gradient plus a random vector, where the slope cannot vanish by chance."""
    if direction is None:
        noise = np.random.default_rng(0).normal(size=np.shape(p[name]))
        direction = gradient[name] / np.linalg.norm(gradient[name])
        direction = np.asarray(direction + 0.7 * noise / np.linalg.norm(noise))
    above, below = (value(p | {name: p[name] + h * direction}) for h in (STEP, -STEP))
    return abs(np.sum(gradient[name] * direction) / ((above - below) / (2 * STEP)) - 1)


def errors(model, p, names, direction=None):
    program = differentiated(model)
    (_, fit), gradient = program(p)
    assert fit.gap < 1e-11
    return {
        name: relative_error(lambda q: float(program(q)[0][0]), gradient, p, name, direction)
        for name in names
    }


def with_split(p, split):
    """`split` weighs how duplicates share their coefficient, which no problem determines."""
    return p | {"split": np.float64(split)}


@pytest.mark.parametrize("model", MODELS)
@settings(max_examples=8)
@given(seed=st.integers(0, 1000))
def test_gradients_match_central_differences(model, seed):
    names = ["X", "weight", "gamma", "new", *MODELS[model][1]]
    found = errors(model, with_split(inputs(seed), 1), names)
    assert max(found.values()) < 1e-4, found


@pytest.mark.parametrize("model", MODELS)
def test_duplicate_rows_have_the_gradient_of_moving_together(model):
    p = with_split(inputs(1), 0)
    for name in ("X", "y"):
        p[name][ROWS // 2 :] = p[name][: ROWS // 2]
    gradient = differentiated(model)(p)[1]
    assert all(np.abs(part).max() < 1e3 for part in gradient.values())
    together = np.tile(np.random.default_rng(0).normal(size=(ROWS // 2, 3)), (2, 1))
    found = errors(model, p, ["gamma", "weight"]) | errors(model, p, ["X"], together)
    assert max(found.values()) < 1e-4, found


def test_with_no_free_variable_the_intercept_follows_the_midpoint():
    p = with_split(inputs(2), 1) | {"C": np.float64(0.01), "weight": np.ones(ROWS)}
    (_, fit), gradient = differentiated("svc")(p)
    assert (np.abs(fit.coefficients) == 0.01).all()
    assert np.isfinite(gradient["weight"]).all()
    assert max(errors("svc", p, ["C", "gamma", "X"]).values()) < 1e-4


def test_a_sum_that_just_fills_its_last_variable_still_moves_with_nu():
    p = with_split(inputs(3), 1) | {"nu": np.float64(0.4), "weight": np.ones(ROWS)}
    for model in ("nu_svc", "nu_svr", "one_class"):
        assert max(errors(model, p, ["nu", "weight"]).values()) < 1e-4


@pytest.mark.parametrize("C", [2.0, np.inf])
def test_rows_of_weight_zero_have_no_gradient(C):
    p = with_split(inputs(4), 1) | {"C": np.float64(C)}
    p["weight"][:5] = 0
    gradient = differentiated("svc")(p)[1]
    assert all(np.isfinite(part).all() for part in gradient.values())
    assert not gradient["weight"][:5].any() and not gradient["X"][:5].any()
    assert max(errors("svc", p, ["gamma", "X"]).values()) < 1e-4


def check_forward_mode(total, p, names):
    program = quick_jit(lambda p, tangent: jax.jvp(total, (p,), (tangent,)))
    zeros = jax.tree.map(np.zeros_like, p)
    for name in names:
        direction = np.random.default_rng(1).uniform(0.5, 1, np.shape(p[name]))
        above, below = (
            program(p | {name: p[name] + h * direction}, zeros)[0] for h in (STEP, -STEP)
        )
        slope = program(p, zeros | {name: direction})[1]
        assert abs(slope / ((above - below) / (2 * STEP)) - 1) < 1e-4, name


def test_jvp_through_a_centred_linear_fit():
    def total(p):
        fit = jaxsmo.fit_svr(p["X"], p["y"], p["C"], kernels.Linear(), p["weight"], TOL)
        return summary(fit, p)

    p = inputs(5)
    check_forward_mode(total, p | {"X": p["X"] + 3}, ["X", "y", "C", "weight"])


def test_second_derivatives_and_a_kernel_that_closes_over_its_parameters():
    def total(p):
        warped = kernels.Function(
            lambda A, B: jnp.tanh(A * p["gamma"]) @ jnp.tanh(B * p["gamma"]).T
        )
        kernel = warped + p["nu"] * kernels.Laplacian(p["epsilon"])
        return summary(jaxsmo.fit_svc(p["X"], signs(p), p["C"], kernel, tol=TOL), p)

    def slope(p):
        return jax.grad(lambda C: total(p | {"C": C}))(p["C"]) + total(p)

    check_forward_mode(slope, inputs(6), ["gamma", "C", "nu", "epsilon"])


def test_the_paths_for_large_problems_give_the_same_gradient(monkeypatch):
    """Rows on demand, products in tiles, and conjugate gradients."""
    p = with_split(inputs(7), 1)
    expected = differentiated("svr")(p)[1]
    monkeypatch.setattr(products, "_TILE_VALUES", 5 * ROWS)
    monkeypatch.setattr(derivatives, "DIRECT_SIZES", (4,))
    # One more row, of no weight, makes a shape that is traced afresh and by no other test.
    longer = {name: np.concatenate([p[name], 0 * p[name][:1]]) for name in ("X", "y", "weight")}
    (_, fit), gradient = differentiated("svr")(p | longer)
    bounds = p["C"] * longer["weight"]
    assert np.count_nonzero((fit.coefficients != 0) & (abs(fit.coefficients) < bounds)) > 4
    for name in ("X", "y", "weight"):
        np.testing.assert_allclose(gradient[name][:-1], expected[name], atol=1e-6)
    for name in ("C", "gamma", "epsilon", "new"):
        np.testing.assert_allclose(gradient[name], expected[name], atol=1e-6)


def test_float32_gradients_under_vmap_are_near_the_float64_ones():
    def total(p, tol):
        return summary(jaxsmo.fit_svc(p["X"], signs(p), p["C"], **shared(p) | {"tol": tol}), p)

    cases = [with_split(inputs(seed), 0) for seed in (8, 9)]
    batch = jax.tree.map(lambda *parts: np.stack(parts).astype(np.float32), *cases)
    found = quick_jit(jax.vmap(jax.grad(lambda p: total(p, 1e-5))))(batch)
    for lane, p in enumerate(cases):
        for name, expected in differentiated("svc")(p)[1].items():
            if name != "split":
                assert found[name].dtype == np.float32
                np.testing.assert_allclose(found[name][lane], expected, atol=2e-3)


def test_vmap_hands_lapack_no_batch():
    """Batched calls from several threads, as under `chunked`, can deadlock XLA's pool."""
    slopes = jax.grad(lambda p: summary(MODELS["ovr"][0](p), p))
    program = jax.jit(slopes).trace(inputs(0)).lower(lowering_platforms=("cpu",)).as_text()
    calls = [line for line in program.splitlines() if "@lapack_" in line]
    assert calls and not any(f"x{ROWS}x{ROWS}x" in line for line in calls)
