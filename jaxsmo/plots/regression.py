"""The tube of a support vector regression."""

from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.base import is_regressor

from jaxsmo._util.arrays import Floats
from jaxsmo.estimators.compressed import Compressed
from jaxsmo.plots import canvas
from jaxsmo.plots.scene import Scene, spanning

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Points along the curve: about one for each pixel.
_RESOLUTION = 500


def _half_width(scene: Scene, y: Floats) -> float | None:
    """Return the tube's half-width, or `None` if neither the model nor these rows tell it."""
    if isinstance(scene.svm, Compressed):
        return getattr(scene.svm, "epsilon_", None)
    if not hasattr(scene.svm, "nu"):
        return float(scene.svm.epsilon)
    if not len(scene.support):
        return None
    # No support vector is inside the tube, and the free ones lie on its edge.
    return float(np.abs(y - scene.predict_all())[scene.support].min())


def regression_tube(model: Any, X: Any, y: Any, *, ax: Axes | None = None) -> Axes:
    """Draw a regressor's curve, its tube and its support vectors.

    Unless X is one numeric column, each target is drawn against its prediction, where the curve
    is the diagonal. `NuSVR` chooses its own tube, which can be read only from the training rows.
    """
    scene = Scene(model, X)
    if not is_regressor(scene.svm):
        raise ValueError(f"model must be a regressor; got {type(scene.svm).__name__}.")
    targets = scene.targets(y).astype(float)
    ax = canvas.axes(ax)
    if line := scene.columns(1):
        places, (name,) = line[0][scene.shown, 0], line[1]
        across = spanning(places, _RESOLUTION)
        curve = scene.svm.predict(scene.at(across[:, None]))
    else:
        places, name = scene.predicted, "prediction"
        across = curve = spanning(places, 2)
        scene.notes.append(f"{scene.width}: each target is drawn against its prediction")
    ax.plot(across, curve, label="model", zorder=4, **canvas.BOUNDARY)
    width = _half_width(scene, targets)
    if width is None and isinstance(scene.svm, Compressed):
        scene.notes.append("No tube: this compressed model does not know its width")
    elif width is None:
        scene.notes.append("No tube: its width can be read only from the training rows")
    else:
        style: dict[str, Any] = {"color": "tab:orange", "alpha": 0.3, "linewidth": 0}
        ax.fill_between(across, curve - width, curve + width, label=f"tube ±{width:.3g}", **style)
    points, area = np.stack([places, targets[scene.shown]], 1), canvas.dot_area(len(places))
    canvas.dots(ax, points, area, "row", color="tab:blue")
    canvas.ring(ax, scene.support_points(points), area)
    target = canvas.literal(getattr(y, "name", None) or "target")
    ax.set(xlabel=name, ylabel=target, xlim=(across[0], across[-1]))
    return canvas.finish(ax, scene.notes)
