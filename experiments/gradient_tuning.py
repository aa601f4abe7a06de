"""Gradient tuning against grid search, on data with added columns of noise.

One gamma cannot tell the useful columns from the noise. `jaxsmo.tune` learns one for each column,
which no grid could search. Every score is on rows that no method has seen.
"""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.datasets import make_friedman1, make_moons
from sklearn.model_selection import GridSearchCV

import jaxsmo
from experiments import report

NAME = "gradient_tuning"
NOISE_COLUMNS, FOLDS, TEST_ROWS = 10, 5, 2000


def _sphere(rows: int, random_state: int) -> tuple[Any, Any]:
    """Three classes in nested shells, in three columns."""
    generator = np.random.default_rng(random_state)
    X = generator.normal(size=(rows, 3))
    radius = np.linalg.norm(X, axis=1) + 0.1 * generator.normal(size=rows)
    return X, np.digitize(radius, [1.25, 1.85])


def problems(rows: int, seed: int) -> dict[str, tuple[Any, Any, Any]]:
    """Return each problem's estimator, its useful columns, and y."""
    return {
        "moons": (jaxsmo.SVC(), *make_moons(rows, noise=0.15, random_state=seed)),
        "shells": (jaxsmo.SVC(), *_sphere(rows, seed)),
        "friedman": (jaxsmo.SVR(), *make_friedman1(rows, 5, noise=1.0, random_state=seed)),
    }


def compare(
    estimator: Any, X: Any, y: Any, train: int, steps: int, grid_points: int
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Run the three methods on the first `train` rows; return their results and histories."""
    grid = {"C": np.logspace(-1, 4, grid_points), "gamma": np.logspace(-4, 0, grid_points)}
    rows, histories = [], {}
    for method in ("grid, one gamma", "tune, one gamma", "tune, per column"):
        start = time.perf_counter()
        if method.startswith("grid"):
            search = GridSearchCV(estimator, grid, cv=FOLDS).fit(X[:train], y[:train])
            model, settings = search.best_estimator_, grid_points**2
        else:
            per_column = method.endswith("column")
            model, histories[method] = jaxsmo.tune(
                estimator, X[:train], y[:train], cv=FOLDS, steps=steps, per_column=per_column
            )
            settings = len(histories[method]["loss"])
        rows.append(
            {
                "method": method,
                "settings tried": settings,
                "seconds": time.perf_counter() - start,
                "C": float(model.C),
                "measure": "accuracy" if is_classifier(estimator) else "R²",
                "test score": float(model.score(X[train:], y[train:])),
            }
        )
    return rows, histories


def draw(axes: Any, name: str, useful: int, rows: list[dict[str, Any]], history: Any) -> None:
    """Show each column's gamma over the steps, with the test scores in the title."""
    lines = axes.semilogy(history["kernel__gamma"], color="0.65", linewidth=1)
    for line in lines[:useful]:
        line.set(color="C0", linewidth=2, zorder=3)
    axes.legend([lines[0], lines[-1]], ["useful columns", "noise columns"], loc="lower left")
    grid, _, tuned = (row["test score"] for row in rows)
    title = f"{name}: {rows[0]['measure']} {tuned:.3f} (best grid {grid:.3f})"
    axes.set(xlabel="step", ylabel="gamma of each column", title=title)


def main(arguments: Sequence[str] | None = None) -> None:
    options = report.parser(__doc__).parse_args(arguments)
    train, steps, grid_points = (100, 10, 3) if options.quick else (600, 40, 9)
    chosen = list(problems(train + TEST_ROWS, options.seed).items())[: 1 if options.quick else None]
    generator, table = np.random.default_rng(options.seed + 1), []
    picture, panels = report.figure(len(chosen))
    for axes, (name, (estimator, useful, y)) in zip(panels, chosen, strict=True):
        X = np.hstack([useful, generator.normal(size=(len(y), NOISE_COLUMNS))])
        X = (X - X[:train].mean(0)) / X[:train].std(0)
        rows, histories = compare(estimator, X, y, train, steps, grid_points)
        draw(axes, name, useful.shape[1], rows, histories["tune, per column"])
        table += [{"data": name} | row for row in rows]
    report.write_table(table, options.out, NAME)
    report.write_figure(picture, options.out, NAME)


if __name__ == "__main__":
    main()
