"""Fits the linear candidates of a search on one fold, each from the next smaller C."""

import copy
import time
from collections.abc import Iterator
from typing import Any

from jaxsmo.estimators.linear_fit import LinearRows, fit_rows
from jaxsmo.search.candidates import Candidate, grouped
from jaxsmo.search.folds import Fold, take
from jaxsmo.search.tables import Table


def fit_paths(
    table: Table, candidates: list[Candidate], fold: Fold
) -> Iterator[tuple[Candidate, Any, float]]:
    """Yield each candidate with its fitted estimator and the seconds that the fit took.

    The estimator is `None` if the fit was refused or did not converge. No start comes from another
    fold, which has seen this one's held-out rows.
    """
    places, _ = table.locate(fold, scores_train=False)
    y, weight, rows = take(fold.y, fold.train), table.weight[places], None
    for path in grouped(candidates, lambda candidate: candidate.path_key):
        last = None
        for candidate in sorted(path, key=lambda candidate: candidate.position):
            began, model = time.perf_counter(), copy.copy(candidate.model)
            X = table.describe(model, places if rows is None else places[:0])
            rows = rows or LinearRows(X)
            try:
                is_solved = weight.any() and not fit_rows(model, rows, y, weight, last)
            except ValueError:
                is_solved = False
            last = model if is_solved else last
            fitted = table.complete(model) if is_solved else None
            yield candidate, fitted, time.perf_counter() - began
