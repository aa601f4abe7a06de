"""The folds of a cross-validation, and the parts of the data that belong to them."""

from collections.abc import Callable, Iterator
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.model_selection import StratifiedKFold

# Despite the underscore, this is in scikit-learn's API reference.
from sklearn.utils import _safe_indexing, check_random_state, get_tags

from jaxsmo._util.arrays import Indices, row_count

# At most so many patterns of stratified folds are kept. A few classes give no more than this.
_PATTERNS = 128

Split = tuple[Indices, Indices]


class Fold(NamedTuple):
    y: Any  # of all the rows; a permutation test gives each fold its own
    train: Indices
    test: Indices
    is_permuted: bool = False


def take(values: Any, rows: Indices) -> Any:
    """Return some rows of any container that scikit-learn accepts, or `None` of `None`."""
    return None if values is None else _safe_indexing(values, rows)


def take_rows(estimator: Any, X: Any, rows: Indices, train: Indices) -> Any:
    """Return `rows` of X. A precomputed matrix also keeps only the `train` columns."""
    if not get_tags(estimator).input_tags.pairwise:
        return take(X, rows)
    if getattr(X, "shape", None) != (row_count(X),) * 2:
        raise ValueError("A precomputed kernel X must be a square array.")
    return X[np.ix_(rows, train)] if sparse.issparse(X) else np.asarray(X)[np.ix_(rows, train)]


def take_params(params: dict[str, Any], rows: Indices, count: int) -> dict[str, Any]:
    """Cut those parameters that have a value for each of `count` rows."""

    def is_per_row(value: Any) -> bool:
        is_array = isinstance(value, list | tuple) or bool(getattr(value, "shape", ()))
        return is_array and row_count(value) == count

    return {name: take(v, rows) if is_per_row(v) else v for name, v in params.items()}


def make_folds(cv: Any, X: Any, y: Any, params: dict[str, Any]) -> list[Fold]:
    """Run a splitter. Masks, lists and negative indices all come back as row numbers."""
    rows = np.arange(row_count(X))

    def numbers(part: Any) -> Indices:
        return np.asarray(rows[np.asarray(part)] if len(part) else rows[:0])

    folds = [Fold(y, numbers(train), numbers(test)) for train, test in cv.split(X, y, **params)]
    if not folds:
        raise ValueError("cv gave no splits, so nothing was fitted.")
    return folds


def _stratifier(cv: Any, X: Any, y: Any) -> Callable[[Indices], list[Split]]:
    """Return the splits of a `StratifiedKFold` as a function of the order of y.

    It sees of a row only its class, its rank in that class, and the order in which the classes
    first appear. So one call serves every permutation in which they appear in the same order.
    """
    _, labels, sizes = np.unique(np.asarray(y).ravel(), return_inverse=True, return_counts=True)
    firsts = sizes.cumsum() - sizes
    patterns: dict[bytes, list[np.ndarray]] = {}

    def split(order: Indices) -> list[Split]:
        by_class = labels[order].argsort(kind="stable")
        key = by_class[firsts].argsort().tobytes()
        if key not in patterns:
            if len(patterns) == _PATTERNS:
                patterns.clear()
            patterns[key] = [np.isin(by_class, test) for _, test in cv.split(X, take(y, order))]
        masks = np.empty((len(patterns[key]), len(order)), bool)
        masks[:, by_class] = patterns[key]
        return [(a.nonzero()[0], b.nonzero()[0]) for a, b in zip(~masks, masks, strict=True)]

    return split


def permuted_folds(
    cv: Any, X: Any, y: Any, params: dict[str, Any], groups: Any, count: int, random_state: Any
) -> Iterator[list[Fold]]:
    """Yield the folds of `count` permutations of y, drawn as scikit-learn draws them."""
    generator = check_random_state(random_state)
    groups = np.zeros(row_count(y)) if groups is None else np.asarray(groups)
    members = [np.flatnonzero(groups == group) for group in np.unique(groups)]
    is_repeatable = type(cv) is StratifiedKFold and (
        not cv.shuffle or isinstance(cv.random_state, Integral)
    )
    stratifier = _stratifier(cv, X, y) if is_repeatable else None
    for _ in range(count):
        order = np.arange(len(groups))
        for rows in members:
            order[rows] = generator.permutation(rows)
        labels = y[order] if isinstance(y, np.ndarray) else take(y, order)
        if stratifier:
            splits = stratifier(order)
        else:
            splits = [(fold.train, fold.test) for fold in make_folds(cv, X, labels, params)]
        yield [Fold(labels, *split, is_permuted=True) for split in splits]
