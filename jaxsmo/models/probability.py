"""Probabilities from scores: Platt's sigmoid, and the coupling of one-vs-one estimates."""

import numpy as np
from scipy.special import expit, logit

from jaxsmo._util.arrays import Floats, Indices, Mask
from jaxsmo.models.multiclass import class_pairs

FOLDS = 5
# Pairwise estimates stay this far from 0 and 1, which keeps the coupling's system regular.
_SMALLEST = 1e-7
# The flattest sigmoid is as good as constant, yet still ranks rows as their scores do.
_FLATTEST = -1e-6


def deal_folds(is_positive: Mask, generator: np.random.RandomState) -> Indices:
    """Give each row a random fold, with both classes spread evenly."""
    shuffled = generator.permutation(len(is_positive))
    folds = np.empty(len(shuffled), np.intp)
    folds[shuffled[np.argsort(is_positive[shuffled], kind="stable")]] = (
        np.arange(len(folds)) % FOLDS
    )
    return folds


def fit_sigmoid(scores: Floats, is_positive: Mask, weight: Floats) -> tuple[float, float]:
    """Return A and B of P(positive) = 1 / (1 + exp(A · score + B)), by damped Newton steps.

    As Platt proposed, the targets are drawn in from 0 and 1 by one imagined row of each class.
    A is negative, so that the probability rises with the score.
    """
    positives, negatives = weight[is_positive].sum(), weight[~is_positive].sum()
    target = np.where(is_positive, (positives + 1) / (positives + 2), 1 / (negatives + 2))
    unit = float(np.abs(scores).max()) or 1.0
    features = np.stack([scores / unit, np.ones_like(scores)])
    share = weight / weight.sum()

    def loss(point: Floats) -> float:
        exponent = point @ features
        return float(share @ (np.logaddexp(0, exponent) - (1 - target) * exponent))

    point = np.array([0.0, np.log((negatives + 1) / (positives + 1))])
    for _ in range(100):
        probability = expit(-(point @ features))
        gradient = features @ (share * (target - probability))
        hessian = (features * (share * probability * (1 - probability))) @ features.T
        step = np.linalg.solve(hessian + 1e-12 * np.eye(2), gradient)
        if gradient @ step < 1e-14:
            break
        current = loss(point)
        while loss(point - step) > current:
            step /= 2
        point = point - step
    if point[0] / unit < _FLATTEST:
        return float(point[0]) / unit, float(point[1])
    # Held-out scores can oppose the labels by chance. The loss is convex, so the best sigmoid that
    # does not fall is then the flat one.
    return _FLATTEST, float(-logit(share @ target))


def couple(first_wins: Floats, classes: int) -> Floats:
    """Turn (n, p) pairwise probabilities into (n, k), by Wu, Lin and Weng's second method.

    It minimises Σ (rⱼᵢ pᵢ − rᵢⱼ pⱼ)² with Σ p = 1, which is one linear system for each row.
    """
    first, second = class_pairs(classes)
    wins = np.clip(first_wins, _SMALLEST, 1 - _SMALLEST)
    beats = np.zeros((len(wins), classes, classes))
    beats[:, first, second], beats[:, second, first] = wins, 1 - wins
    system = np.ones((len(wins), classes + 1, classes + 1))
    system[:, :-1, :-1] = -beats * beats.transpose(0, 2, 1)
    system[:, np.arange(classes), np.arange(classes)] = (beats**2).sum(1)
    system[:, -1, -1] = 0
    shares = np.maximum(np.linalg.solve(system, np.eye(classes + 1)[-1])[:, :-1], 0)
    return np.asarray(shares / shares.sum(1, keepdims=True))
