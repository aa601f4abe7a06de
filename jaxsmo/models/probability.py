"""Probabilities from scores: Platt's sigmoid, and the coupling of one-vs-one estimates."""

from functools import partial

import numpy as np
from scipy.special import logit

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


def fit_sigmoids(
    scores: Floats, is_positive: Mask, weight: Floats, edges: Indices
) -> tuple[Floats, Floats]:
    """Return A and B of P(positive) = 1 / (1 + exp(A · score + B)), by damped Newton steps.

    Sigmoid i is fitted to the rows from `edges[i]` to `edges[i + 1]`. As Platt proposed, the
    targets are drawn in from 0 and 1 by one imagined row of each class. A is negative, so that the
    probability rises with the score.
    """
    sums = partial(np.add.reduceat, indices=edges[:-1])
    spread = partial(np.repeat, repeats=np.diff(edges))
    positives, negatives = sums(weight * is_positive), sums(weight * ~is_positive)
    target = np.where(is_positive, spread(1 - 1 / (positives + 2)), spread(1 / (negatives + 2)))
    unit = np.maximum.reduceat(np.abs(scores), edges[:-1])
    unit[unit == 0] = 1
    x, share = scores / spread(unit), weight / spread(positives + negatives)

    def evaluate(point: Floats) -> tuple[Floats, Floats]:
        """Return each sigmoid's loss and each row's probability, for (2, p) values of A and B."""
        exponent = spread(point[0]) * x + spread(point[1])
        softplus = np.maximum(exponent, 0) + np.log1p(np.exp(-np.abs(exponent)))
        return sums(share * (softplus - (1 - target) * exponent)), np.exp(-softplus)

    point = np.stack([np.zeros_like(unit), np.log((negatives + 1) / (positives + 1))])
    loss, probability = evaluate(point)
    for _ in range(100):
        residual, variance = share * (target - probability), share * probability * (1 - probability)
        gradient, mixed = np.stack([sums(residual * x), sums(residual)]), sums(variance * x)
        hessian = np.array([[sums(variance * x * x), mixed], [mixed, sums(variance)]]).T
        step = np.linalg.solve(hessian + 1e-12 * np.eye(2), gradient.T[..., None])[..., 0].T
        step *= (gradient * step).sum(0) >= 1e-14
        if not step.any():
            break
        while (is_worse := (trial := evaluate(point - step))[0] > loss).any():
            step[:, is_worse] /= 2
        point, (loss, probability) = point - step, trial
    # Held-out scores can oppose the labels by chance. The loss is convex, so the best sigmoid that
    # does not fall is then the flat one.
    rises = (slope := point[0] / unit) < _FLATTEST
    flat = -logit(sums(share * target))
    return np.where(rises, slope, _FLATTEST), np.where(rises, point[1], flat)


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
