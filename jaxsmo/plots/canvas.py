"""The axes, and the marks that every picture draws in the same way."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxsmo._util.arrays import Floats

if TYPE_CHECKING:
    from matplotlib.axes import Axes

INK = "0.15"
BOUNDARY: dict[str, Any] = {"color": INK, "linewidth": 1.3, "linestyle": "-"}
MARGIN: dict[str, Any] = {"color": INK, "linewidth": 0.8, "linestyle": "--"}


def axes(ax: Axes | None) -> Axes:
    """Return `ax`, or else the axes of a new pyplot figure."""
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need matplotlib: pip install matplotlib") from error
    return pyplot.subplots(layout="constrained")[1]


def palette(count: int) -> Floats:
    """Return (count, 4) distinct colours."""
    from matplotlib import colormaps

    if count <= 10:
        return np.asarray(colormaps["tab10"](np.arange(count)))
    return np.asarray(colormaps["turbo"](np.linspace(0.05, 0.95, count)))


def dot_area(count: int) -> float:
    """Return a marker size, in square points, at which `count` rows do not hide the model."""
    return float(np.clip(4000 / count, 4, 22))


def dots(ax: Axes, points: Floats, area: float, label: str | None, **style: Any) -> None:
    """Draw (k, 2) points with markers of this `area`."""
    style = {"linewidths": 0, "zorder": 2} | style
    ax.scatter(points[:, 0], points[:, 1], area, label=label, **style)


def ring(ax: Axes, points: Floats, area: float) -> None:
    """Ring (k, 2) support vectors, round dots of this `area`."""
    if len(points):
        style: dict[str, Any] = {"facecolors": "none", "edgecolors": INK, "zorder": 3}
        dots(ax, points, 3.2 * area, "support vector", linewidths=area**0.5 / 6, **style)


def finish(ax: Axes, notes: list[str]) -> Axes:
    """Put the legend beside the axes, and what the reader must know above them."""
    ax.legend(loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, fontsize="small")
    annotate(ax, notes)
    return ax


def annotate(ax: Axes, notes: list[str]) -> None:
    """Write one note a line above the axes."""
    ax.set_title("\n".join(notes), loc="left", fontsize="small")


def literal(value: Any) -> str:
    """Return a user's label or column name as text that matplotlib will not read as a formula."""
    return (f"{value:g}" if isinstance(value, float) else str(value)).replace("$", r"\$")
