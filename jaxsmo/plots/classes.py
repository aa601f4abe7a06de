"""Where a classifier or a one-class model draws its boundary."""

import copy
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy.spatial import KDTree
from sklearn.base import is_classifier, is_outlier_detector

from jaxsmo._util.arrays import Floats, Indices
from jaxsmo.models import multiclass
from jaxsmo.plots import canvas
from jaxsmo.plots.scene import Scene, spanning

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Grid points along each axis: about one for every two pixels.
_RESOLUTION = 250
# Past this many classes, margins are a tangle and a legend is longer than the picture.
_MOST_NAMED = 12


class _Grid(NamedTuple):
    across: Floats
    up: Floats

    @classmethod
    def round(cls, points: Floats) -> _Grid:
        return cls(*(spanning(column, _RESOLUTION) for column in points.T))

    @property
    def points(self) -> Floats:
        return np.stack(np.meshgrid(*self), -1).reshape(-1, 2)

    def shade(self, ax: Axes, colours: Floats) -> None:
        """Tint the plane with one RGBA colour for each point."""
        extent = (self.across[0], self.across[-1], self.up[0], self.up[-1])
        image = colours.reshape(_RESOLUTION, _RESOLUTION, 4)
        ax.imshow(image, extent=extent, origin="lower", aspect="auto", alpha=0.18)

    def trace(self, ax: Axes, values: Floats, level: float, style: dict[str, Any]) -> None:
        """Draw the line where the points' `values` cross `level`, if they do."""
        if values.min() < level < values.max():
            plural: dict[str, Any] = {f"{name}s": [value] for name, value in style.items()}
            ax.contour(*self, values.reshape(_RESOLUTION, _RESOLUTION), [level], **plural)


def _codes(svm: Any, labels: np.ndarray) -> Indices:
    """Number labels by their place in `classes_`."""
    places = {label: place for place, label in enumerate(svm.classes_.tolist())}
    try:
        return np.array([places[label] for label in labels.tolist()])
    except KeyError as error:
        raise ValueError(f"y holds {error}, which is not one of the model's classes.") from None


def _leads(svm: Any, features: Any) -> Floats:
    """Return (n, k) scores that reach 1 where a row clears the margin of that class."""
    raw = copy.copy(svm)
    raw.decision_function_shape = "ovo"
    scores, count = raw.decision_function(features), len(svm.classes_)
    if getattr(svm, "multi_class", "ovo") == "ovr":
        return np.asarray(scores)
    first, second = multiclass.class_pairs(count)
    sides = (np.hstack([scores[:, first == k], -scores[:, second == k]]) for k in range(count))
    return np.stack([side.min(1) for side in sides], 1)


def _draw_regions(ax: Axes, scene: Scene, grid: _Grid, colours: Floats) -> None:
    svm, features = scene.svm, scene.at(grid.points)
    winners = _codes(svm, svm.predict(features))
    grid.shade(ax, colours[winners])
    ax.plot([], [], label="boundary", **canvas.BOUNDARY)
    if len(colours) == 2:
        scores = svm.decision_function(features)
        grid.trace(ax, scores, 0, canvas.BOUNDARY)
        leads = np.stack([-scores, scores], 1)
    else:
        for code in np.unique(winners):
            grid.trace(ax, (winners == code).astype(float), 0.5, canvas.BOUNDARY)
        if len(colours) > _MOST_NAMED:
            return
        leads = _leads(svm, features)
    for lead in leads.T:
        grid.trace(ax, lead, 1, canvas.MARGIN)
    ax.plot([], [], label="margin", **canvas.MARGIN)


def _by_score(ax: Axes, scene: Scene) -> Floats:
    """Set up axes whose height is the decision value, and return the shown rows' places."""
    ax.axhline(0, label="boundary", **canvas.BOUNDARY)
    ax.set(xlabel="first principal component", ylabel="decision value")
    scene.notes.append(f"{scene.width}: each row is drawn at its exact decision value")
    return np.stack([scene.components()[:, 0], scene.svm.decision_function(scene.features)], 1)


def _by_components(ax: Axes, scene: Scene, colours: Floats) -> Floats:
    """Set up axes of two principal components, and return the shown rows' places."""
    points = scene.components()
    grid = _Grid.round(points)
    _, nearest = KDTree(points).query(grid.points)
    grid.shade(ax, colours[_codes(scene.svm, scene.predicted)[nearest]])
    ax.set(xlabel="first principal component", ylabel="second principal component")
    scene.notes.append(f"{scene.width}, projected. The shade is the nearest row's predicted class")
    return points


def decision_boundary(model: Any, X: Any, y: Any, *, ax: Axes | None = None) -> Axes:
    """Draw a classifier's regions, margins and support vectors, with the rows of X by class.

    Only two numeric columns make a plane on which the model can be drawn. Otherwise two classes
    are drawn by their decision values, and more by two principal components.
    """
    scene = Scene(model, X)
    if not is_classifier(scene.svm):
        raise ValueError(f"model must be a classifier; got {type(scene.svm).__name__}.")
    classes, codes = scene.svm.classes_, _codes(scene.svm, scene.targets(y)[scene.shown])
    ax = canvas.axes(ax)
    colours, area = canvas.palette(len(classes)), canvas.dot_area(len(codes))
    if plane := scene.columns(2):
        points, (across, up) = plane[0][scene.shown], plane[1]
        _draw_regions(ax, scene, _Grid.round(points), colours)
        ax.set(xlabel=across, ylabel=up)
    elif len(classes) == 2:
        points = _by_score(ax, scene)
        ax.axhline(1, label="margin", **canvas.MARGIN)
        ax.axhline(-1, **canvas.MARGIN)
    else:
        points = _by_components(ax, scene, colours)
        wrong = points[_codes(scene.svm, scene.predicted) != codes]
        if len(wrong):
            canvas.dots(ax, wrong, 4 * area, "misclassified", color="k", marker="X", zorder=4)
    for code in np.unique(codes):
        name = f"class {canvas.literal(classes[code])}" if len(classes) <= _MOST_NAMED else None
        canvas.dots(ax, points[codes == code], area, name, color=colours[code])
    canvas.ring(ax, scene.support_points(points, is_plane=plane is not None), area)
    return canvas.finish(ax, scene.notes)


def one_class_contour(model: Any, X: Any, *, ax: Axes | None = None) -> Axes:
    """Draw a one-class model's region, with the rows of X as inliers and outliers.

    Unless X is two numeric columns, the rows are drawn by their decision values.
    """
    scene = Scene(model, X)
    if not is_outlier_detector(scene.svm):
        raise ValueError(f"model must be a one-class SVM; got {type(scene.svm).__name__}.")
    ax = canvas.axes(ax)
    if plane := scene.columns(2):
        points, (across, up) = plane[0][scene.shown], plane[1]
        grid = _Grid.round(points)
        scores = scene.svm.decision_function(scene.at(grid.points))
        if scores.min() < 0:  # the shade fades with the distance outside the region
            levels = [*np.linspace(scores.min(), 0, 7), max(scores.max(), 0) - scores.min() / 100]
            shades = canvas.palette(1).repeat(7, 0)
            shades[:, 3] = [*np.linspace(0, 0.2, 6), 0.35]
            ax.contourf(*grid, scores.reshape(_RESOLUTION, -1), levels, colors=shades)
        grid.trace(ax, scores, 0, canvas.BOUNDARY)
        ax.plot([], [], label="boundary", **canvas.BOUNDARY)
        ax.set(xlabel=across, ylabel=up)
    else:
        points = _by_score(ax, scene)
    area = canvas.dot_area(len(points))
    for sign, name, colour in ((1, "inlier", "tab:blue"), (-1, "outlier", "tab:red")):
        canvas.dots(ax, points[scene.predicted == sign], area, name, color=colour)
    canvas.ring(ax, scene.support_points(points, is_plane=plane is not None), area)
    return canvas.finish(ax, scene.notes)
