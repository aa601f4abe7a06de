"""A probability never falls as its score rises, even if the labels are noise."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression

from jaxsmo import SVC, NuSVC
from jaxsmo.models.probability import fit_sigmoids


@pytest.mark.parametrize("Model", [SVC, NuSVC])
@pytest.mark.parametrize("seed", range(6))
def test_two_classes_and_labels_are_ranked_as_by_their_scores(Model, seed):
    X, y = np.random.default_rng(seed).normal(size=(20, 3)), np.arange(20) % 2
    model = Model(probability=True).fit(X, y)
    order = model.decision_function(X).argsort()
    rising = model.predict_proba(X)[order, 1]
    assert (np.diff(rising) >= 0).all() and rising[-1] > rising[0]
    model.fit(X, np.c_[y, np.arange(20) // 10])
    order = model.decision_function(X).argsort(0)
    assert (np.diff(np.take_along_axis(model.predict_proba(X), order, 0), axis=0) >= 0).all()


@pytest.mark.parametrize("multi_class", ["ovo", "ovr"])
def test_every_sigmoid_of_many_classes_rises(multi_class):
    X, y = np.random.default_rng(0).normal(size=(60, 3)), np.arange(60) % 6
    assert (SVC(probability=True, multi_class=multi_class).fit(X, y).probA_ < 0).all()


def test_scores_that_oppose_the_labels_give_the_share_of_the_class():
    is_positive = np.arange(1000) < 250
    _, bias = fit_sigmoids(1.0 - 2 * is_positive, is_positive, np.ones(1000), np.array([0, 1000]))
    assert_allclose(1 / (1 + np.exp(bias)), 0.25, atol=1e-3)


@pytest.mark.parametrize("seed", range(8))
def test_sigmoids_of_any_lengths_and_scales_are_each_a_logistic_regression(seed):
    r = np.random.default_rng(seed)
    lengths = r.integers(30, 300, 6)
    edges, count = np.r_[0, lengths.cumsum()], lengths.sum()
    is_positive, weight = r.random(count) < 0.4, r.uniform(0.5, 2, count)
    signal = is_positive * r.choice([2, 30], 6).repeat(lengths) + r.normal(size=count)
    scales = 10.0 ** r.integers(-4, 4, 6)
    found = fit_sigmoids(signal * scales.repeat(lengths), is_positive, weight, edges)
    for first, stop, scale, slope, bias in zip(edges, edges[1:], scales, *found, strict=False):
        x, has, own = (array[first:stop] for array in (signal, is_positive, weight))
        target = np.where(has, 1 - 1 / (own[has].sum() + 2), 1 / (own[~has].sum() + 2))
        peer = LogisticRegression(alpha=0, solver="newton-cholesky", tol=1e-12).fit(
            np.r_[x, x][:, None], np.repeat([0, 1], len(x)), np.r_[own * target, own * (1 - target)]
        )
        assert_allclose([slope * scale, bias], [peer.coef_[0, 0], peer.intercept_[0]], atol=1e-4)
