"""One-vs-rest as one batch against a loop over the classes, as the number of classes grows.

The batch is `fit_ovr`, which is one vmapped loop, or `SVC(multi_class="ovr")`, whose classes share
kernel values. The loop fits the same binary problems with `fit_svc` or `SVC`, one after another.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

import jaxsmo
from experiments import report
from experiments.benchmark.data import Clusters
from jaxsmo.kernels import RBF


def _finished(fit: Any) -> Any:
    fit.gap.block_until_ready()
    return fit


def batched(interface: str, X: Any, y: Any, gamma: float) -> list[Any]:
    if interface == "vmap":
        return [_finished(jaxsmo.fit_ovr(X, y, kernel=RBF(gamma)))]
    return [jaxsmo.SVC(gamma=gamma, multi_class="ovr").fit(X, y)]


def looped(interface: str, X: Any, y: Any, gamma: float) -> list[Any]:
    labels = [np.where(y == label, 1.0, -1.0) for label in np.unique(y)]
    if interface == "vmap":
        return [_finished(jaxsmo.fit_svc(X, s, kernel=RBF(gamma))) for s in labels]
    return [jaxsmo.SVC(gamma=gamma).fit(X, signs) for signs in labels]


def compare(interface: str, data: Clusters, seed: int) -> dict[str, Any]:
    """Time both ways, and show that they reach the same model."""
    X, y, X_test, y_test = data.load(seed=seed)
    seconds, scores = [], []
    for way in (batched, looped):
        taken, models = report.timed(functools.partial(way, interface, X, y, 1 / data.columns))
        seconds.append(taken)
        scores.append(np.column_stack([model.decision_function(X_test) for model in models]))
    return {
        "interface": interface,
        "columns": data.columns,
        "classes": data.classes,
        "batched (s)": seconds[0],
        "looped (s)": seconds[1],
        "speed-up": seconds[1] / seconds[0],
        "accuracy": float(np.mean(scores[0].argmax(1) == y_test)),
        "largest score difference": float(np.abs(scores[0] - scores[1]).max()),
    }


def main(arguments: Sequence[str] | None = None) -> None:
    options = report.parser(__doc__).parse_args(arguments)
    # With few columns a kernel value is cheap, so there is little to gain by sharing it.
    shapes = [("vmap", 1000, 16), ("estimator", 5000, 16), ("estimator", 5000, 400)]
    shapes = [("vmap", 100, 5), ("estimator", 100, 5)] if options.quick else shapes
    counts = (3, 4) if options.quick else (3, 6, 12, 25, 50)
    picture, panels = report.figure(len(shapes))
    rows = []
    for ax, (interface, count, columns) in zip(panels, shapes, strict=True):
        sets = (Clusters(count, columns, classes, distance=6, test_rows=1000) for classes in counts)
        found = [compare(interface, data, options.seed) for data in sets]
        for way in ("looped", "batched"):
            ax.loglog(counts, [row[f"{way} (s)"] for row in found], "o-", label=way)
        ax.set(xlabel="classes", ylabel="seconds", title=f"{interface}, {count:,} x {columns}")
        report.label_ticks(ax, counts)
        ax.legend()
        rows += found
    report.write_table(rows, options.out, "one_vs_rest")
    report.write_figure(picture, options.out, "one_vs_rest")


if __name__ == "__main__":
    main()
