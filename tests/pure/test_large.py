"""Fits that need several working sets, shrinking or a stored matrix, and float32's pitfalls."""

import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn import svm

import jaxsmo
from jaxsmo import Status
from jaxsmo.engines.device.cache import ColumnCache
from jaxsmo.engines.device.target import Target
from jaxsmo.engines.tuning import CPU
from jaxsmo.kernels import RBF
from tests import random_gradients
from tests.quick_jit import quick_jit
from tests.spies import spy
from tests.truth import box_gap


def noisy(rows, columns):
    r = np.random.default_rng(0)
    X = r.normal(size=(rows, columns))
    return X, np.sign(X[:, 0] * X[:, 1] + r.normal(size=rows))


def true_gap(fit, X, y, C, gamma, lane=()):
    beta, X = np.asarray(fit.coefficients, float)[lane], np.asarray(X, float)
    errors = y - np.exp(-gamma * cdist(X, X[beta != 0], "sqeuclidean")) @ beta[beta != 0]
    return box_gap(errors, beta, np.minimum(C * y, 0), np.maximum(C * y, 0))


def test_working_sets_reach_libsvms_optimum_near_and_far_from_the_origin():
    X, y = noisy(2500, 10)
    order, program = np.argsort(y), quick_jit(jaxsmo.fit_svc)
    # Dot products serve the first set of rows, and only differences can serve the second.
    for rows in (X[order], X[order] + 300 * (np.arange(len(X)) % 2)[:, None]):
        rows = rows.astype(np.float32)
        fit, peer = (
            program(rows, y[order], 4.0, RBF(0.1)),
            svm.SVC(C=4, gamma=0.1).fit(rows, y[order]),
        )
        assert fit.converged and true_gap(fit, rows, y[order], 4, 0.1) <= 1e-3
        np.testing.assert_allclose(
            fit.decision_function(rows[:500]), peer.decision_function(rows[:500]), atol=5e-3
        )


def test_lanes_over_wide_rows_share_one_stored_matrix():
    (X, y), Cs = noisy(1600, 300), np.arange(1, 13, dtype=np.float32)
    fits = quick_jit(jax.vmap(lambda X, C: jaxsmo.fit_svc(X, y, C, RBF(0.004)), (None, 0)))
    program = fits.lower(X.astype(np.float32), Cs).compile()
    assert 1 < program.memory_analysis().temp_size_in_bytes / (4 * len(X) ** 2) < 3
    found = program(X.astype(np.float32), Cs)
    assert found.converged.all()
    assert max(true_gap(found, X, y, Cs[lane], 0.004, lane) for lane in (0, 11)) <= 1e-3


@pytest.mark.parametrize("room", [1100, 1700])
def test_lanes_of_a_regression_share_a_cache_that_may_overflow(monkeypatch, room):
    X = noisy(1700, 130)[0].astype(np.float32)
    y, Cs = np.sin(X[:, :5].sum(1)), np.float32([0.5, 2])
    tuning = CPU._replace(stored_rows=0, cache_bytes=4 * room * len(X))
    monkeypatch.setattr("jaxsmo.pure.program.traced_target", lambda _: Target(tuning, "tested"))
    made = spy(monkeypatch, ColumnCache, "holding")
    fits = quick_jit(jax.vmap(lambda C: jaxsmo.fit_svr(X, y, C, kernel=RBF(0.01))))(Cs)
    assert made and fits.converged.all()
    for lane, C in enumerate(Cs):
        peer = svm.SVR(C=C, gamma=0.01, tol=1e-5).fit(X, y)
        found = np.zeros(len(X))
        found[peer.support_] = peer.dual_coef_[0]
        np.testing.assert_allclose(fits.coefficients[lane], found, atol=5e-3)


def test_the_number_of_rows_has_no_limit_of_its_own():
    x = np.linspace(-1, 1, 300_000, dtype=np.float32)
    rows, y = (x + 0.2 * np.sign(x))[:, None], np.sign(x)
    fit = quick_jit(jaxsmo.fit_svc)(rows, y, 100.0, jaxsmo.kernels.Linear())
    assert fit.converged and fit.coef[0] == pytest.approx(5, rel=2e-3)


@pytest.mark.parametrize("offset", [0, 100, 1e4, 1e6])
def test_the_verdict_holds_on_the_callers_rows_and_not_only_on_their_cast(offset):
    X, y = noisy(200, 3)
    X[::2] += offset
    fit = jaxsmo.fit_svc(X, y, 30.0, RBF(0.3))
    assert fit.status == (Status.CONVERGED if offset == 0 else Status.ROUNDING) or offset == 100
    assert true_gap(fit, X, y, 30, 0.3) <= 1e-3 if fit.converged else fit.gap > 1e-3


def test_rows_too_large_to_square_are_not_scored():
    X, y = noisy(200, 3)
    with pytest.raises(ValueError, match="too large to square"):
        jaxsmo.fit_svc(X, y, 30.0, RBF(0.3)).decision_function(X * 1e25)


def test_gradients_at_default_settings_are_within_a_hundredth_of_differences():
    """At `tol` itself a few variables are misplaced, which has given the wrong sign."""
    draws = ((seed, random_gradients.draw(seed)) for seed in range(1, 100, 5))
    seeds = [seed for seed, (_, _, X, *_) in draws if len(X) == 300]
    assert len(seeds) > 5 and max(map(random_gradients.relative_error, seeds)) < 0.01
