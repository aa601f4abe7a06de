"""Cross-validates one setting, for `train -v` and for the best point of a search."""

import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.metrics import get_scorer
from sklearn.pipeline import Pipeline

import jaxsmo
from jaxsmo.cli import fitting, report
from jaxsmo.cli.quality import Tally
from jaxsmo.cli.scoring import Metric

Folds = list[tuple[np.ndarray, np.ndarray]]


def model(job: fitting.Job, *, with_probabilities: bool = False) -> Any:
    """Return an unfitted model for the folds. Probabilities cost five more fits each."""
    fresh = clone(job.model_for_folds())
    if hasattr(svm := fresh[-1] if isinstance(fresh, Pipeline) else fresh, "probability"):
        svm.probability = with_probabilities
    return fresh


@contextmanager
def quiet_scorers() -> Iterator[None]:
    """Hide what scorers say of a fold that lacks a class. The summary shows each class."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"sklearn\.metrics")
        yield


def held_out(
    job: fitting.Job, folds: Folds, options: Namespace, metric: Metric | None = None
) -> dict[str, Any]:
    """Score each row by the fit that held it out. A `metric` adds its mean over the folds."""
    tally, scores = Tally(job.svm, np.unique(job.y) if is_classifier(job.svm) else None), {}
    common: dict[str, Any] = {"cv": folds, "verbose": int(report.shows_progress(options))}
    if metric is None:
        tally.add(jaxsmo.cross_val_predict(model(job), job.X, job.y, **common), job.y)
    else:

        def score(fitted: Any, X: Any, y: np.ndarray) -> Any:
            tally.add(fitted.predict(X), y)
            return get_scorer(metric.scoring)(fitted, X, y)

        unfitted = model(job, with_probabilities=metric.needs_probabilities)
        with quiet_scorers():
            found = jaxsmo.cross_val_score(
                unfitted, job.X, job.y, scoring=score, error_score="raise", **common
            )
        if np.isnan(found).any():
            message = f"{metric.name} is undefined in a fold, as when it lacks a class"
            warnings.warn(f"{message}. Try fewer folds", stacklevel=1)
        scores = {metric.name: found.mean()}
    return {f"cv_{name}": value for name, value in (tally.facts() | scores).items()}
