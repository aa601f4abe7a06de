"""How a solver converged, and what a search found."""

from collections.abc import Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxsmo.plots import canvas

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Past this many cells along a side, their numbers no longer fit.
_MOST_NUMBERED = 10
# Stands for a parameter that one grid of a list does not set.
_UNSET = "(unset)"


def convergence(traces: Any, *, ax: Axes | None = None) -> Axes:
    """Draw the KKT gap after each step of runs of `PairwiseSMO(record=True)`.

    `traces` is one run's state or its `trace`, or a dict of them by name.
    """
    named = traces if isinstance(traces, Mapping) else {None: traces}
    runs = {name: getattr(run, "trace", run) for name, run in named.items()}
    if not runs or not all(len(run) for run in runs.values()):
        raise ValueError("traces holds a run with no steps. Use PairwiseSMO(record=True).")
    ax = canvas.axes(ax)
    for name, run in runs.items():
        gaps = [record.gap for record in run]
        ax.plot(np.arange(1, len(gaps) + 1), gaps, linewidth=1, label=canvas.literal(name))
    # An exact optimum has a gap of zero, which runs off the bottom of the axis.
    if any(record.gap > 0 for run in runs.values() for record in run):
        ax.set_yscale("log")
    ax.set(xscale="log", xlabel="step", ylabel="KKT gap")
    ax.grid(alpha=0.3)
    if isinstance(traces, Mapping):
        ax.legend(loc="lower left", fontsize="small")
    return ax


def _short(name: str) -> str:
    return name.rpartition("__")[2]


def _levels(candidates: list[dict[str, Any]], name: str | None) -> tuple[list[str], list[int]]:
    """Return a parameter's values as tick labels, numbers in order, and each candidate's place."""
    values = [candidate.get(name or "", _UNSET if name else "") for candidate in candidates]
    keys = [(0, float(v), "") if isinstance(v, Real) else (1, 0.0, str(v)) for v in values]
    places = {key: place for place, key in enumerate(sorted(set(keys)))}
    ticks = [
        canvas.literal(text) if is_text else f"{number:.4g}" for is_text, number, text in places
    ]
    return ticks, [places[key] for key in keys]


def _metric(search: Any, results: Mapping[str, Any]) -> str:
    """Name the score to draw: of several, the one that the search refits by."""
    names = [key.removeprefix("mean_test_") for key in results if key.startswith("mean_test_")]
    refit = getattr(search, "refit", None)
    return str(refit if refit in names else names[0])


def search_heatmap(search: Any, *, ax: Axes | None = None) -> Axes:
    """Draw the mean test scores of a fitted search, or of its `cv_results_`, and box the best.

    The axes are two parameters that vary, C and gamma before any other. If more vary, a cell
    shows the best score over the rest. A fit that failed leaves its cell blank.
    """
    results = getattr(search, "cv_results_", search)
    if not isinstance(results, Mapping) or "params" not in results:
        raise ValueError("search must be a fitted search, or its cv_results_.")
    candidates, metric = list(results["params"]), _metric(search, results)
    names = sorted({name for candidate in candidates for name in candidate})
    varied = [name for name in names if len(_levels(candidates, name)[0]) > 1] or names[:1]
    varied.sort(key=lambda name: {"gamma": 0, "C": 1, "nu": 1}.get(_short(name), 2))
    across, up = [*varied, None, None][:2]
    (columns, column), (rows, row) = _levels(candidates, across), _levels(candidates, up)
    scores = np.full((len(rows), len(columns)), np.nan)
    means = np.asarray(results[f"mean_test_{metric}"], float)
    np.fmax.at(scores, (row, column), means)
    if not np.isfinite(scores).any():
        raise ValueError("search has no finite score to draw.")
    ax = canvas.axes(ax)
    # The few hopeless corners of a grid would otherwise leave the good cells all one colour.
    low = float(np.quantile(scores[np.isfinite(scores)], 0.25, method="lower"))
    low = low if low < np.nanmax(scores) else float(np.nanmin(scores))
    image = ax.imshow(scores, origin="lower", aspect="auto", cmap="viridis", vmin=low)
    ax.figure.colorbar(image, ax=ax, label=f"mean test {metric}", extend="min")
    if max(scores.shape) <= _MOST_NUMBERED:
        for (i, j), score in np.ndenumerate(scores):
            if np.isfinite(score):
                colour = "black" if score > low + 0.6 * (np.nanmax(scores) - low) else "white"
                ax.text(j, i, f"{score:#.3g}", ha="center", va="center", color=colour, size=8)
    best = int(getattr(search, "best_index_", np.nanargmax(means)))
    corners = np.array([[-1, 1, 1, -1, -1], [-1, -1, 1, 1, -1]]) / 2 + [[column[best]], [row[best]]]
    ax.plot(*corners, color="red", linewidth=2, clip_on=False, scalex=False, scaley=False, zorder=3)
    ax.set_xticks(range(len(columns)), columns, rotation=45, ha="right", rotation_mode="anchor")
    ax.set_yticks(range(len(rows)), rows)
    is_ambiguous = len({_short(name) for name in varied}) < len(varied)
    labels = [name if is_ambiguous else _short(name) for name in varied]
    ax.set(**dict(zip(("xlabel", "ylabel"), labels, strict=False)))
    canvas.annotate(ax, [f"Each cell is the best over {', '.join(labels[2:])}"] * (len(labels) > 2))
    return ax
