"""A float64 KKT check that shares no code with the library and reads only public attributes."""

import itertools

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist

# A multiplier this close to its bound, relatively, is at it: nu-SVC's are stored rescaled.
AT_BOUND = 1e-11
# A float32 bound is off by a few epsilons, and a sum that many steps have kept by many more.
BOUND_ULPS, SUM_ULPS = 8, 1000


def dense(X):
    return X.toarray() if sparse.issparse(X) else np.asarray(X, float)


def kernel_matrix(model, A, B):
    """The kernel of a model whose `gamma` is a number."""
    A, B = dense(A), dense(B)
    if callable(model.kernel):
        return np.asarray(model.kernel(A, B))
    if model.kernel == "rbf":
        return np.exp(-model.gamma * cdist(A, B, "sqeuclidean"))
    if model.kernel == "linear":
        return A @ B.T
    inner = model.gamma * (A @ B.T) + model.coef0
    return np.tanh(inner) if model.kernel == "sigmoid" else inner**model.degree


def box_gap(errors, beta, lower, upper, epsilon=0.0):
    """The largest violation of any pair in one group. `epsilon` is that of a coarser β."""
    width = np.where(np.isfinite(upper - lower), upper - lower, 0)
    below, above = (
        width * (AT_BOUND + BOUND_ULPS * epsilon * (end != 0)) for end in (lower, upper)
    )
    assert (beta >= lower - below).all() and (beta <= upper + above).all()
    high = errors[beta < upper - above].max(initial=-np.inf)
    return high - errors[beta > lower + below].min(initial=np.inf)


def binary_gap(K, signs, alpha, C):
    beta = signs * alpha
    assert abs(beta.sum()) <= 1e-9 * max(alpha.sum(), 1e-300)
    return box_gap(signs - K @ beta, beta, np.minimum(signs * C, 0), np.maximum(signs * C, 0))


def _outputs(model, y, count):
    """Yield each binary problem's rows, signs and coefficients."""
    coef = np.zeros((model.dual_coef_.shape[0], count))
    coef[:, model.support_] = dense(model.dual_coef_)
    classes, rows = model.classes_, np.arange(count)
    if len(classes) == 2 or model.multi_class == "ovr":
        for label, beta in zip(classes[-len(coef) :], coef, strict=True):
            yield rows, np.where(y == label, 1.0, -1.0), beta
        return
    for i, j in itertools.combinations(range(len(classes)), 2):
        pair = np.flatnonzero((y == classes[i]) | (y == classes[j]))
        is_first = y[pair] == classes[i]
        yield (
            pair,
            np.where(is_first, 1.0, -1.0),
            np.where(is_first, coef[j - 1, pair], coef[i, pair]),
        )


def _scores(model, X, rows, beta):
    used = np.flatnonzero(beta)
    if model.kernel == "precomputed":
        return X[np.ix_(rows, rows[used])] @ beta[used]
    A = dense(X[rows])
    if model.kernel == "linear" and not hasattr(model, "offset_"):
        A = A - np.median(A, axis=0)  # the sum of beta is zero, so this only moves the intercept
    pieces = np.array_split(A, len(A) // 2000 + 1)
    return np.concatenate([kernel_matrix(model, piece, A[used]) @ beta[used] for piece in pieces])


def _classifier_gap(model, X, y, weight, epsilon):
    weight = weight * model.class_weight_[np.searchsorted(model.classes_, y)]
    gaps = []
    for rows, signs, beta in _outputs(model, y, len(weight)):
        kept = weight[rows] > 0
        assert not beta[~kept].any()
        rows, signs, beta = rows[kept], signs[kept], beta[kept]
        assert abs(beta.sum()) <= (1e-9 + SUM_ULPS * epsilon) * np.abs(beta).sum()
        errors, groups = signs - _scores(model, X, rows, beta), [np.ones(len(rows), bool)]
        if hasattr(model, "nu"):
            C = np.abs(beta).sum() / (model.nu * weight[rows].sum())
            # The sum gives C only as well as it was kept, and a multiplier at its bound exactly.
            largest = np.abs(beta / weight[rows]).max()
            bound = (
                signs * weight[rows] * (largest if abs(largest / C - 1) < SUM_ULPS * epsilon else C)
            )
            groups = [signs > 0, signs < 0]
        else:
            bound = signs * weight[rows] * model.C
        box = np.minimum(bound, 0), np.maximum(bound, 0)
        gaps += [box_gap(errors[g], beta[g], box[0][g], box[1][g], epsilon) for g in groups]
    return max(gaps)


def true_gap(model, X, y=None, weight=None, epsilon=0.0):
    """The KKT gap of a fitted estimator, in the units of its decision function.

    `epsilon` is that of float32, for multipliers that were held in it.
    """
    drift = 1e-9 + SUM_ULPS * epsilon
    weight = np.ones(X.shape[0]) if weight is None else np.maximum(weight, 0)
    if hasattr(model, "classes_"):
        return _classifier_gap(model, X, np.asarray(y), weight, epsilon)
    beta = np.zeros(len(weight))
    beta[model.support_] = dense(model.dual_coef_)[0]
    rows = np.flatnonzero(weight)
    assert not np.delete(beta, rows).any()
    beta, weight = beta[rows], weight[rows]
    scores = _scores(model, X, rows, beta)
    if hasattr(model, "offset_"):
        total = model.nu * weight.sum()
        assert np.isclose(beta.sum(), total, rtol=drift, atol=0)
        return box_gap(-scores, beta, 0 * weight, weight, epsilon) / min(1, total)
    assert abs(beta.sum()) <= drift * max(np.abs(beta).sum(), model.C * weight.min())
    errors, C, zero = y[rows] - scores, model.C * weight, 0 * weight
    above, below = np.maximum(beta, 0), np.minimum(beta, 0)
    if hasattr(model, "nu"):
        return max(
            box_gap(errors, above, zero, C, epsilon), box_gap(errors, below, -C, zero, epsilon)
        )
    both = np.r_[errors - model.epsilon, errors + model.epsilon]
    return box_gap(both, np.r_[above, below], np.r_[zero, -C], np.r_[C, zero], epsilon)
