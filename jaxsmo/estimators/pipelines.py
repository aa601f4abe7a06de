"""Takes apart a model that may be a `Pipeline`."""

from typing import Any

from sklearn.pipeline import Pipeline


def split(model: Any) -> tuple[list[Any], Any]:
    """Return the steps that transform a model's rows, and its last step."""
    if not isinstance(model, Pipeline):
        return [], model
    *front, last = (step for _, step in model.steps)
    return [step for step in front if step not in (None, "passthrough")], last
