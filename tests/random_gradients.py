"""Gradients at default settings against float64 differences: `python -m tests.random_gradients`."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxsmo
from jaxsmo.kernels import RBF

MODELS = ("fit_svc", "fit_svr", "fit_nu_svc", "fit_nu_svr", "fit_one_class")
SHAPES = ((100, 3), (300, 6), (1200, 12))
STEP = 1e-5


def draw(seed):
    """Return a model's name, the logarithms of C or nu and of gamma, and float32 data."""
    r = np.random.default_rng(seed)
    name, (rows, columns) = MODELS[seed % len(MODELS)], SHAPES[r.choice(3, p=[0.4, 0.45, 0.15])]
    X, new = (r.normal(size=(count, columns)) for count in (rows, 100))
    y = (
        X[:, 0] * X[:, 1]
        + r.choice([0, 1]) * X[:, 2]
        + r.choice([0.1, 0.3, 1]) * r.normal(size=rows)
    )
    y = np.where(y > np.median(y), 1.0, -1.0) if name.endswith("svc") else y
    has_C = name not in ("fit_nu_svc", "fit_one_class")
    first = 10 ** r.uniform(-1, 2) if has_C else r.uniform(0.5 if "svc" in name else 0.1, 0.8)
    point = np.log([first, 10 ** r.uniform(-1.3, 0.5) / columns])
    return name, *(array.astype(np.float32) for array in (point, X, y, new))


def loss(name, point, X, y, new, tol=1e-3):
    data = (X,) if name == "fit_one_class" else (X, y)
    fit = getattr(jaxsmo, name)(*data, jnp.exp(point[0]), RBF(jnp.exp(point[1])), tol=tol)
    return jnp.mean((fit.decision_function(new) - 1) ** 2)


@functools.cache
def programs(name):
    return jax.jit(jax.grad(functools.partial(loss, name))), jax.jit(functools.partial(loss, name))


def relative_error(seed, dtype=np.float32):
    """Compare the gradient in `dtype` with central differences of a tight float64 fit."""
    name, *arrays = draw(seed)
    gradient, value = programs(name)
    with jax.enable_x64(dtype is np.float64):
        found = np.asarray(gradient(*(array.astype(dtype) for array in arrays)))
    point, *data = (array.astype(float) for array in arrays)
    with jax.enable_x64():
        ends = [[value(point + h * e, *data, 1e-11) for h in (STEP, -STEP)] for e in np.eye(2)]
    expected = -np.diff(ends)[:, 0] / (2 * STEP)
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


if __name__ == "__main__":
    seeds = range(*map(int, sys.argv[1:] or [100]))
    errors = np.array([relative_error(seed) for seed in seeds])
    for seed, error in zip(seeds, errors, strict=True):
        if not error <= 0.01:
            name, point, X, *_ = draw(seed)
            print(seed, name, X.shape, np.exp(point), f"off by {error:.3g}")
    print(f"{np.sum(errors <= 0.01)} of {len(errors)} within 1 %; median {np.median(errors):.1e}")
    sys.exit(int(np.mean(errors <= 0.01) < 0.97))
