"""One-vs-rest as one batch against a loop over the classes, as the number of classes grows.

The batch is `SVC(multi_class="ovr")`: its classes share kernel values and are stepped together.
The loop fits the same binary problems with `SVC`, one after another.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

import jaxsmo
from experiments import report
from experiments.benchmark.data import Clusters


def batched(X: Any, y: Any, gamma: float) -> list[jaxsmo.SVC]:
    return [jaxsmo.SVC(gamma=gamma, multi_class="ovr").fit(X, y)]


def looped(X: Any, y: Any, gamma: float) -> list[jaxsmo.SVC]:
    return [jaxsmo.SVC(gamma=gamma).fit(X, y == label) for label in np.unique(y)]


def compare(data: Clusters, seed: int) -> dict[str, Any]:
    """Time both ways, and show that they reach the same model."""
    X, y, X_test, y_test = data.load(seed=seed)
    seconds, scores = [], []
    for way in (batched, looped):
        taken, models = report.timed(functools.partial(way, X, y, 1 / data.columns))
        seconds.append(taken)
        scores.append(np.column_stack([model.decision_function(X_test) for model in models]))
    return {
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
    count, widths = (100, (5,)) if options.quick else (5000, (16, 400))
    counts = (3, 4) if options.quick else (3, 6, 12, 25, 50)
    picture, panels = report.figure(len(widths))
    rows = []
    for ax, columns in zip(panels, widths, strict=True):
        sets = (Clusters(count, columns, classes, distance=6, test_rows=1000) for classes in counts)
        found = [compare(data, options.seed) for data in sets]
        for way in ("looped", "batched"):
            ax.loglog(counts, [row[f"{way} (s)"] for row in found], "o-", label=way)
        ax.set(xlabel="classes", ylabel="seconds", title=f"{count:,} rows of {columns} columns")
        report.label_ticks(ax, counts)
        ax.legend()
        rows += found
    report.write_table(rows, options.out, "one_vs_rest")
    report.write_figure(picture, options.out, "one_vs_rest")


if __name__ == "__main__":
    main()
