"""`jaxsmo search`: a grid over C and gamma that grows while its best point is on an edge."""

import itertools
import time
import warnings
from argparse import Namespace
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.exceptions import FitFailedWarning
from sklearn.pipeline import Pipeline

import jaxsmo
from jaxsmo.cli import class_tables, fitting, folds, info, paths, pictures, report, scoring
from jaxsmo.estimators.inputs import make_kernel
from jaxsmo.estimators.svm import SVC

Axes = dict[str, list[float]]

# Neighbours on an axis differ by this factor, as in the grid that LIBSVM's authors recommend.
_STEP = 4.0
# Times that the grid may grow. Each step towards a large C costs more than the one before.
_MOST_GROWTHS = 2
_NUS = [0.05, 0.1, 0.2, 0.35, 0.5]
# A regression's default tube, as a share of the targets' standard deviation.
_TUBE = 0.1


def _powers(unit: float, lowest: int, highest: int) -> list[float]:
    """Return the power of two nearest to `unit`, times a range of powers of `_STEP`."""
    centre = 2.0 ** round(np.log2(unit))
    return [centre * _STEP**power for power in range(lowest, highest + 1)]


def _default_axes(svm: Any, X: Any, target_unit: float) -> Axes:
    """Centre the axes on the sizes of the data, so that its units do not matter."""
    axes, is_linear = {}, svm.kernel == "linear"
    if hasattr(svm, "C"):
        # Linear fits and regressions gain little from a large C, and are slow with one.
        powers = (-3, 2) if is_linear else (0, 4) if is_classifier(svm) else (-1, 3)
        axes["C"] = _powers(target_unit / 2, *powers)
    else:
        axes["nu"] = _NUS
    if svm.kernel in ("rbf", "laplacian", "chi2", "poly", "sigmoid"):
        unit = float(vars(make_kernel(SVC(), X, np.ones(X.shape[0])))["gamma"])
        # The values of a polynomial kernel grow without bound with gamma.
        axes["gamma"] = _powers(unit, -3, 0 if svm.kernel in ("poly", "sigmoid") else 1)
    return axes


def _explore(
    job: fitting.Job,
    axes: Axes,
    growing: list[str],
    splits: folds.Folds,
    metric: scoring.Metric,
    options: Namespace,
) -> tuple[list[dict[str, float]], dict[str, np.ndarray]]:
    """Return the points of the final grid, smallest first, and their mean scores by name.

    Those are the `metric` that chooses, and then the accuracy or R² if that is another.
    """
    model = folds.model(job, with_probabilities=metric.needs_probabilities)
    prefix = "svm__" if isinstance(model, Pipeline) else ""
    scorers = {metric.name: metric.scoring}
    scorers.setdefault(usual := scoring.usual_name(job.svm), usual)
    scores: dict[tuple[float, ...], np.ndarray] = {}
    for _ in range(_MOST_GROWTHS + 1):
        points = list(itertools.product(*axes.values()))
        if not (new := [point for point in points if point not in scores]):
            break
        grid = [{prefix + name: [v] for name, v in zip(axes, p, strict=True)} for p in new]
        verbose = int(report.shows_progress(options))
        search = jaxsmo.GridSearchCV(
            model, grid, scoring=scorers, cv=splits, refit=False, verbose=verbose
        )
        with folds.quiet_scorers():  # Points that fail are counted in the report.
            warnings.simplefilter("ignore", FitFailedWarning)
            warnings.filterwarnings("ignore", "Some of the test scores|Scoring failed")
            results = search.fit(job.X, job.y).cv_results_
        found = np.transpose([results[f"mean_test_{name}"] for name in scorers])
        scores |= zip(new, found, strict=True)
        tried, table = points, np.transpose([scores[point] for point in points])
        means = table[0]
        if np.isnan(means).all():
            raise ValueError(
                f"No point of the grid could be scored by {metric.name}. Are there too few rows a "
                "fold, or of some class?"
            )
        best = np.array(points)[means == np.nanmax(means)]
        for name, column in zip(list(axes), best.T, strict=True):
            if name in growing and (column == axes[name][0]).all():
                axes[name] = [axes[name][0] / _STEP, *axes[name]]
            elif name in growing and (column == axes[name][-1]).all():
                axes[name] = [*axes[name], axes[name][-1] * _STEP]
    settings = [dict(zip(axes, point, strict=True)) for point in tried]
    return settings, dict(zip(scorers, table, strict=True))


def _by_class(job: fitting.Job, splits: folds.Folds, options: Namespace) -> dict[str, Any]:
    """Fit the best point's folds once more, since the grid keeps no predictions."""
    if not is_classifier(job.svm) or job.y.ndim > 1 or (options.quiet and not options.json):
        return {}
    facts = folds.held_out(job, splits, options)
    return {name: facts[name] for name in facts if name.removeprefix("cv_") in class_tables.NAMES}


def run(options: Namespace) -> None:
    if options.type == "one-class":
        raise ValueError("A search needs labels to score by, and one-class training has none.")
    if options.plot is not None:
        pictures.picture_format(options.plot)
        paths.check_output(options.plot, options.data, options.model)
    scoring.check_name(options)
    options.scale &= options.kernel not in ("precomputed", "chi2")
    job = fitting.prepare(options, fitting.estimator(options, but=("C", "gamma", "nu")))
    metric, splits = scoring.metric(options, job.svm, job.y), job.folds(options)
    start, X, svm = time.perf_counter(), job.transformed(), job.svm
    target_unit = 1.0 if is_classifier(svm) else float(np.std(job.y)) or 1.0
    if hasattr(svm, "epsilon") and options.epsilon is None:
        svm.epsilon = _TUBE * target_unit
    axes = _default_axes(svm, X, target_unit)
    given = {n: v for n in ("C", "nu", "gamma") if (v := getattr(options, n)) and hasattr(svm, n)}
    growing = [name for name in axes if name not in given and name != "nu"]
    points, scores = _explore(job, axes | given, growing, splits, metric, options)
    means = scores[metric.name]
    svm.set_params(**points[best := int(np.nanargmax(means))])
    job.fit_and_save(X, options)
    facts = {
        "device": report.device_name(options.device),
        **info.describe(job.model()),
        **job.gap_facts,
        "folds": options.folds,
        "grid_points": len(points),
        "failed_points": int(np.isnan(means).sum()) or None,
        **metric.facts(),
        **{f"cv_{name}": values[best] for name, values in scores.items()},
        **_by_class(job, splits, options),
        "seconds": time.perf_counter() - start,
    }
    if options.json:
        facts["grid"] = [
            point | {name: values[number] for name, values in scores.items()}
            for number, point in enumerate(points)
        ]
    if options.plot is not None:
        with pictures.picture(options.plot) as ax:
            jaxsmo.plots.search_heatmap(
                {"params": points, f"mean_test_{metric.name}": means}, ax=ax
            )
    report.show(facts, options)
