"""A margin that collapses is refused after bounded work, and a thin one that ends is solved."""

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning

from jaxsmo import SVC, SVR, NuSVC
from jaxsmo.solvers.ill_conditioned import margin
from jaxsmo.solvers.ill_conditioned.progress import Progress
from tests.random_problems import draw
from tests.truth import true_gap


def noisy(n, d, noise):
    r = np.random.default_rng(0)
    X = r.normal(size=(n, d))
    return X, X[:, 0] + noise * r.normal(size=n) > 0


@pytest.fixture
def most_steps(monkeypatch):
    """Fail a fit as soon as its blocks have taken more than the given number of steps."""

    def limit(allowed):
        record, taken = Progress.record, []

        def counting(self, size, steps, **progress):
            taken.append(steps)
            assert sum(taken) <= allowed
            record(self, size, steps, **progress)

        monkeypatch.setattr(Progress, "record", counting)

    return limit


def test_a_margin_that_collapses_slowly_is_refused(most_steps):
    most_steps(800_000)
    with pytest.raises(ValueError, match="nu is too small"):
        NuSVC(nu=0.1).fit(*noisy(6000, 4, 1))


def test_the_first_margin_that_collapses_ends_a_fit_of_many_problems(monkeypatch):
    verdicts, has_collapsed = [], margin.MarginWatch.has_collapsed

    def recording(*arguments):
        verdicts.append(has_collapsed(*arguments))
        return verdicts[-1]

    monkeypatch.setattr(margin.MarginWatch, "has_collapsed", recording)
    monkeypatch.setattr("jaxsmo.engines.source.Source.workers", 1)
    with pytest.raises(ValueError, match="nu is too small"):
        NuSVC(nu=0.1).fit(noisy(1500, 1, 1)[0], np.arange(1500) % 5)
    assert sum(verdicts) == 1


def test_a_margin_lost_in_rounding_is_refused_at_once(most_steps):
    model, X, y, weight = draw(1201)
    most_steps(200_000)
    with pytest.raises(ValueError, match="nu is too small"):
        model.fit(X, y, sample_weight=weight)


@pytest.mark.parametrize("Model", [SVC, SVR])
def test_a_hard_margin_on_noise_is_refused(monkeypatch, most_steps, Model):
    monkeypatch.setattr(margin, "_HARD_WORK", 2e8)  # the same work, only less of it
    most_steps(800_000)
    with pytest.raises(ValueError, match="hard margin"):
        Model(C=np.inf).fit(*noisy(3000, 4, 1))


def test_a_thin_margin_that_takes_a_while_is_solved():
    X, y = noisy(1500, 5, 2)
    model = NuSVC(nu=0.2, gamma=0.2).fit(X, y)
    assert model.converged_ and true_gap(model, X, y) <= 1e-3
    assert np.abs(model.dual_coef_).max() > 1e4


def test_a_thin_hard_margin_between_separable_classes_is_solved():
    X = np.random.default_rng(0).normal(size=(5000, 2))
    y = np.sin(3 * X).prod(1) > 0
    model = SVC(C=np.inf, gamma=0.5).fit(X, y)
    assert model.converged_ and model.score(X, y) == 1
    assert np.abs(model.dual_coef_).max() > 1e6


@pytest.mark.parametrize("seed", range(8))
def test_a_margin_just_clear_of_rounding_gives_a_model_in_any_order_of_the_rows(seed):
    r = np.random.RandomState(0)
    X, y = r.uniform(size=(40, 3)), r.randint(0, 3, size=40)
    X[X < 0.6] = 0
    order = np.random.default_rng(seed).permutation(40)
    with pytest.warns(ConvergenceWarning, match="rounding"):
        model = NuSVC(nu=0.3).fit(X[order], y[order])
    assert model.score(X, y) > 0.7
