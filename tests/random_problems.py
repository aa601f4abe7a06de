"""Seeded hard problems for all five models. `python -m tests.random_problems 2000` runs many."""

import collections
import sys
import time
import warnings

import numpy as np
from scipy import sparse

import jaxsmo
from tests.truth import true_gap


def draw(seed, sizes=(8, 20, 60, 150, 400, 900, 2200)):
    """Return an estimator, X, y and weights."""
    r = np.random.default_rng(seed)
    n, d = int(r.choice(sizes) * r.uniform(0.8, 1.0)), int(r.choice([1, 2, 5, 20]))
    latent = r.normal(size=(n, d))
    if r.random() < 0.3:
        latent = latent[r.integers(max(n // 3, 2), size=n)]
    signal = latent @ r.normal(size=d) / np.sqrt(d) + r.choice([0, 0.3, 2]) * r.normal(size=n)
    scales = 10 ** r.uniform(-3, 4, size=r.choice([1, d])) if r.random() < 0.6 else 1.0
    X = latent * scales + (10 ** r.uniform(0, 6, size=d) if r.random() < 0.3 else 0)
    weight = None
    if r.random() < 0.4:
        weight = r.uniform(0.1, 3, n) * (r.random(n) > 0.2)
        weight[[signal.argmin(), signal.argmax()]] = 1
    kernel = str(r.choice(["rbf", "rbf", "linear", "linear", "poly", "sigmoid"]))
    spread = X.var(0).sum() if kernel == "rbf" else (X**2).sum(1).mean()
    params = {
        "kernel": kernel,
        "gamma": 10 ** r.uniform(-2, 1) / (spread or 1),
        "coef0": r.uniform(0, 1),
    }
    C, nu, kind = 10 ** r.uniform(-4, 6), r.uniform(0.02, 1), seed % 5
    if r.random() < 0.15:
        X = sparse.csr_array(X * (r.random(X.shape) < r.choice([0.5, 1.1])))
        X.resize((n, d * (1 if seed % 2 else 40)))  # with empty columns it is held sparse
    if kind == 0:
        cuts = np.quantile(signal, np.sort(r.uniform(0.03, 0.97, r.choice([1, 1, 2]))))
        model = jaxsmo.SVC(C=C, multi_class=str(r.choice(["ovo", "ovr"])), **params)
        y = np.unique(np.searchsorted(cuts, signal), return_inverse=True)[1]
        if weight is not None:
            weight[np.unique(y, return_index=True)[1]] = 1
        return model, X, y, weight
    if kind == 1:
        y = signal > np.quantile(signal, r.uniform(0.05, 0.5))
        share = np.average(y, weights=weight)
        return jaxsmo.NuSVC(nu=max(nu * 2 * min(share, 1 - share), 1e-9), **params), X, y, weight
    y = signal * 10 ** r.uniform(-1, 2)
    if kind == 2:
        return jaxsmo.SVR(C=C, epsilon=r.choice([0, 0.1, 1]), **params), X, y, weight
    if kind == 3:
        return jaxsmo.NuSVR(C=C, nu=nu, **params), X, y, weight
    return jaxsmo.OneClassSVM(nu=nu, **params), X, None, weight


def outcome(model, X, y, weight):
    """Fit, and name what happened. A false claim of convergence raises."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            model.fit(X, y, sample_weight=weight)
        except ValueError as error:
            reasons = ("nu is too small", "too large", "number of classes")
            (reason,) = (reason for reason in reasons if reason in str(error))
            return f"refused: {reason}"
    scores = getattr(model, "decision_function", model.predict)(X)
    assert np.isfinite(scores).all()
    if model.converged_:
        assert not caught
        gap = true_gap(model, X, y, weight)
        assert gap <= model.tol, f"claimed {model.kkt_gap_}, true {gap}"
        return "converged"
    (warning,) = caught
    return "warned: " + str(warning.message).split("because ")[1].split(".")[0]


if __name__ == "__main__":
    counts, slowest = collections.Counter(), 0.0
    for seed in range(*map(int, sys.argv[1:])):
        model, X, y, weight = draw(seed)
        start = time.perf_counter()
        try:
            result = outcome(model, X, y, weight)
        except (AssertionError, ValueError) as error:
            result = f"WRONG {error!r}"
        seconds = time.perf_counter() - start
        counts[result] += 1
        slowest = max(slowest, seconds)
        if result != "converged" or seconds > 3:
            gap = getattr(model, "kkt_gap_", np.nan)
            print(
                seed,
                X.shape,
                " ".join(repr(model).split()),
                f"{seconds:.1f} s, gap {gap:.2g}:",
                result,
                flush=True,
            )
    print(dict(counts), f"slowest {slowest:.1f} s")
