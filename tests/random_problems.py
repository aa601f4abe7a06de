"""Seeded hard problems for all five models. `python -m tests.random_problems 2000` runs many.

It fails if a verdict is false, or if a problem takes more than 20 s of processor time.
"""

import argparse
import collections
import functools
import sys
import time
import warnings
from types import SimpleNamespace

import jax
import numpy as np
from scipy import sparse
from sklearn.base import clone, is_classifier

import jaxsmo
from jaxsmo import kernels
from tests.truth import dense, true_gap

MOST_SECONDS = 20
# Each pure fit has its own shapes, and all their programs would exhaust the memory maps.
_KEPT_PROGRAMS = 25
PURE = {
    "SVC": "fit_svc",
    "NuSVC": "fit_nu_svc",
    "SVR": "fit_svr",
    "NuSVR": "fit_nu_svr",
    "OneClassSVM": "fit_one_class",
}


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


def fit_pure(model, X, y, weight):
    """Fit by the pure function that poses an estimator's problem. Two classes are labelled ±1."""
    params = model.get_params()
    kernel = {
        "rbf": kernels.RBF(model.gamma),
        "linear": kernels.Linear(),
        "poly": kernels.Polynomial(gamma=model.gamma, coef0=model.coef0, degree=model.degree),
        "sigmoid": kernels.Sigmoid(gamma=model.gamma, coef0=model.coef0),
    }[model.kernel]
    name = "fit_ovr" if params.get("multi_class") == "ovr" else PURE[type(model).__name__]
    given = {key: params[key] for key in ("C", "nu", "epsilon", "tol") if key in params}
    data = (X,) if name == "fit_one_class" else (X, y)
    return getattr(jaxsmo, name)(*data, kernel=kernel, sample_weight=weight, **given)


def pure_outcome(model, X, y, weight, dtype):
    """Like `outcome`, for a pure function that computes in `dtype` on the same float64 rows."""
    X, fitted = dense(X), {"offset_": None} if y is None else {}
    if is_classifier(model):
        classes, y = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            return "refused: number of classes"
        model = clone(model).set_params(multi_class="ovo" if len(classes) == 2 else "ovr")
        y = 2 * y - 1 if len(classes) == 2 else y
        fitted = {"classes_": np.unique(y), "class_weight_": np.ones(len(classes))}
    with jax.enable_x64(dtype == "float64"):
        fit = fit_pure(model, X, y, weight)
        if not fit.converged:
            return f"stopped: {jaxsmo.Status(int(fit.status)).name}"
        assert np.isfinite(fit.decision_function(X)).all()
    coefficients = np.asarray(fit.coefficients, float).reshape(len(X), -1).T
    fitted |= {"dual_coef_": coefficients, "support_": np.arange(len(X))}
    epsilon = float(np.finfo(dtype).eps) if dtype == "float32" else 0.0
    gap = true_gap(SimpleNamespace(**model.get_params(), **fitted), X, y, weight, epsilon)
    assert gap <= model.tol, f"claimed {fit.gap}, true {gap}"
    return "converged"


def routes(seed, solver, pure_every):
    """Yield the name of each way in which a seed's problem is fitted, and what does that."""
    if solver != "none":
        yield solver, lambda model, *data: outcome(model.set_params(solver=solver), *data)
    if pure_every and seed % pure_every == 0:
        dtype = ("float32", "float64")[seed // pure_every % 2]
        yield f"pure {dtype}", functools.partial(pure_outcome, dtype=dtype)
        if seed // pure_every % _KEPT_PROGRAMS == _KEPT_PROGRAMS - 1:
            jax.clear_caches()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", type=int, nargs="+", help="as for range: stop, or start and stop")
    parser.add_argument("--solver", default="auto", help="of the estimators; none leaves them out")
    parser.add_argument(
        "--pure-every",
        type=int,
        default=3,
        metavar="N",
        help="fit every Nth by a pure function too, in float32 and float64 by turns; 0: none",
    )
    options = parser.parse_args()
    counts, slowest, failures = collections.Counter(), collections.defaultdict(float), 0
    for seed in range(*options.seeds):
        for route, run in routes(seed, options.solver, options.pure_every):
            model, X, y, weight = draw(seed)
            start = time.process_time()
            try:
                result = run(model, X, y, weight)
            except (AssertionError, ValueError) as error:
                result = f"WRONG {error!r}"
            seconds = time.process_time() - start
            counts[route, result] += 1
            slowest[route] = max(slowest[route], seconds)
            failures += result.startswith("WRONG") or seconds > MOST_SECONDS
            if result != "converged" or seconds > MOST_SECONDS / 4:
                described = " ".join(repr(model).split())
                print(seed, route, X.shape, described, f"{seconds:.1f} s:", result, flush=True)
    for (route, result), count in sorted(counts.items()):
        print(f"{count:5} {route}: {result}")
    print("slowest:", ", ".join(f"{route} {seconds:.1f} s" for route, seconds in slowest.items()))
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
