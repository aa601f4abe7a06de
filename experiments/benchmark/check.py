"""The true KKT gap of a fitted model, from its public attributes, in float64 NumPy.

Nothing here comes from jaxsmo, so it judges jaxsmo and its peers alike.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

Array = NDArray[Any]

# Kernel values held at a time: 32 MB.
_TILE_VALUES = 1 << 22
# Kernel values that one check computes at most: about a minute's work with many columns.
_MOST_VALUES = 2_000_000_000
# A multiplier this close to its bound, relatively, is at it: rescaling a nu model rounds.
_AT_BOUND = 1e-10
# A larger relative breach of a constraint is not rounding.
_INFEASIBLE = 1e-6


def _dense(matrix: Any) -> Array:
    return np.asarray(matrix.toarray() if sparse.issparse(matrix) else matrix, float)


def _expand(params: dict[str, Any], rows: Any, vectors: Any, weights: Array) -> Array:
    """Return K(rows, vectors) @ weights, for the linear or the RBF kernel."""
    if params["kernel"] == "linear":
        return np.asarray(rows @ (vectors.T @ weights))
    if params["kernel"] != "rbf":
        raise ValueError(f"The check has no {params['kernel']!r} kernel.")
    left, right = (np.asarray((part * part).sum(1)).ravel() for part in (rows, vectors))
    transposed = vectors.T.tocsr() if sparse.issparse(vectors) else vectors.T
    out, step = np.empty((len(left), weights.shape[1])), _TILE_VALUES // (len(right) + 1) + 1
    for start in range(0, len(left), step):
        span = slice(start, start + step)
        tile = _dense(2 * rows[span] @ transposed)
        tile -= left[span, None]
        tile -= right
        tile *= params["gamma"]
        out[span] = np.exp(tile, out=tile) @ weights
    return out


def _group_gap(errors: Array, beta: Array, lower: Any, upper: Any, total: float) -> float:
    """Return the gap among variables that must sum to `total`. A NaN error was not computed."""
    width = upper - lower
    is_outside = np.maximum(lower - beta, beta - upper) > _INFEASIBLE * width
    is_unbalanced = abs(beta.sum() - total) > _INFEASIBLE * np.abs(beta).sum()
    if is_outside.any() or is_unbalanced or not np.isfinite(beta).all():
        return np.inf
    can_rise = beta < upper - _AT_BOUND * np.abs(upper)
    can_fall = beta > lower + _AT_BOUND * np.abs(lower)
    high = np.nanmax(errors[can_rise], initial=-np.inf)
    return max(float(high - np.nanmin(errors[can_fall], initial=np.inf)), 0.0)


def _binary_gap(params: dict[str, Any], is_positive: Array, beta: Array, scores: Array) -> float:
    signs = np.where(is_positive, 1.0, -1.0)
    if "nu" not in params:
        bound = signs * params["C"]
        return _group_gap(signs - scores, beta, np.minimum(bound, 0), np.maximum(bound, 0), 0)
    total = float(np.abs(beta).sum())
    bound = total / (params["nu"] * len(beta))
    sides = ((is_positive, 0, bound, total / 2), (~is_positive, -bound, 0, -total / 2))
    return max(_group_gap(-scores[side], beta[side], *limits) for side, *limits in sides)


def _regression_gap(params: dict[str, Any], y: Array, beta: Array, scores: Array) -> float:
    C, errors = params["C"], y - scores
    above, below = np.maximum(beta, 0), np.minimum(beta, 0)
    if "nu" in params:
        total = params["nu"] * C * len(y) / 2
        return max(_group_gap(errors, above, 0, C, total), _group_gap(errors, below, -C, 0, -total))
    errors = np.concatenate([errors - params["epsilon"], errors + params["epsilon"]])
    upper = np.repeat([C, 0], len(y))
    return _group_gap(errors, np.concatenate([above, below]), upper - C, upper, 0)


def _pair_weights(dual_coef: Array, owners: Array, label: int) -> Array:
    """Return the (support vectors, k) weights of the pairs of `label` with each class."""
    weights = np.zeros((len(owners), len(dual_coef) + 1))
    own, other = np.flatnonzero(owners == label), np.flatnonzero(owners != label)
    weights[own] = np.insert(dual_coef[:, own].T, label, 0, axis=1)
    weights[other, owners[other]] = dual_coef[label - (label > owners[other]), other]
    return weights


def _gaps(model: Any, X: Any, y: Array, checked: Array) -> Iterator[float]:
    params, support, dual_coef = model.get_params(), model.support_, _dense(model.dual_coef_)
    if params.get("gamma") == "scale":
        variance = (X * X).mean() - X.mean() ** 2
        params = params | {"gamma": 1 / (X.shape[1] * variance)}
    is_classifier = hasattr(model, "classes_")
    labels = np.searchsorted(model.classes_, y) if is_classifier else np.zeros(len(y), int)
    count = labels.max() + 1
    is_ovo = count > 2 and params.get("multi_class", "ovo") == "ovo"
    # Column j holds a row's place in problem j; for one-vs-one, in its class's pair with class j.
    beta = np.zeros((len(y), len(dual_coef) + is_ovo))
    scores, vectors = np.full_like(beta, np.nan), X[support]
    for members in [labels == label for label in range(count)] if is_ovo else [labels >= 0]:
        label = labels[members][0]
        weights = _pair_weights(dual_coef, labels[support], label) if is_ovo else dual_coef.T
        beta[support[members[support]]] = weights[members[support]]
        rows = np.flatnonzero(members & checked)
        scores[rows] = _expand(params, X[rows], vectors, weights)
    if is_ovo:
        for first, second in zip(*np.triu_indices(count, 1), strict=True):
            rows = np.flatnonzero((labels == first) | (labels == second))
            place = rows, first + second - labels[rows]
            yield _binary_gap(params, labels[rows] == first, beta[place], scores[place])
    elif is_classifier:
        for column, label in enumerate(range(count) if count > 2 else [1]):
            yield _binary_gap(params, labels == label, beta[:, column], scores[:, column])
    elif hasattr(model, "offset_"):
        total = params["nu"] * len(y)
        yield _group_gap(-scores[:, 0], beta[:, 0], 0, 1, total) / min(1, total)
    else:
        yield _regression_gap(params, y, beta[:, 0], scores[:, 0])


def true_gap(model: Any, X: Any, y: Array, most_values: int = _MOST_VALUES) -> tuple[float, bool]:
    """Return the worst gap of a model fitted to (X, y) without weights, and whether it is exact.

    An infeasible model's gap is infinite. Where every row would take more than `most_values`
    kernel values, a seeded sample of them is checked, and the gap is a lower bound.
    """
    X = sparse.csr_array(X, dtype=float) if sparse.issparse(X) else np.asarray(X, float)
    share = most_values / (len(y) * max(len(model.support_), 1))
    checked = np.random.default_rng(0).random(len(y)) < share
    return max(_gaps(model, X, y, checked)), bool(checked.all())


def primal_objective(model: Any, X: Any, y: Array) -> float:
    """Return the objective of a `LinearSVC` or `LinearSVR` without weights, for all outputs."""
    weights = np.atleast_2d(model.coef_)
    scores = X @ weights.T + model.intercept_
    if hasattr(model, "classes_"):
        signs = np.where(y[:, None] == model.classes_[-len(weights) :], 1, -1)
        losses = np.maximum(1 - signs * scores, 0)
    else:
        losses = np.maximum(np.abs(y.reshape(scores.shape) - scores) - model.epsilon, 0)
    squares = np.sum(weights**2) + np.sum((model.intercept_ / model.intercept_scaling) ** 2)
    return float(squares / 2 + model.C * np.sum(losses ** (1 + model.loss.startswith("squared"))))
