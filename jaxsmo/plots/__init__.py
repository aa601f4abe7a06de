"""Pictures of models and of their training. Each takes `ax=` and returns the axes.

They need matplotlib, which is imported only when one is drawn.
"""

from jaxsmo.plots.classes import decision_boundary, one_class_contour
from jaxsmo.plots.regression import regression_tube
from jaxsmo.plots.training import convergence, search_heatmap

__all__ = [
    "convergence",
    "decision_boundary",
    "one_class_contour",
    "regression_tube",
    "search_heatmap",
]
