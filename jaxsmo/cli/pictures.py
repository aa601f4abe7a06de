"""Figures that go to a file and need no display."""

import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from jaxsmo._util.writing import atomic, check_writable

_FORMATS = ("png", "svg", "pdf", "jpg", "jpeg")


def has_matplotlib() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


def picture_format(path: str) -> str:
    """Return the format that the name asks for, or say why no picture can be written there."""
    if not has_matplotlib():
        raise ValueError("Pictures need matplotlib. Install it with: pip install matplotlib")
    extension = os.path.splitext(path)[1][1:].lower() or "png"
    if extension not in _FORMATS:
        raise ValueError(f"{path}: a picture's name ends in one of {', '.join(_FORMATS)}.")
    check_writable(path)
    return extension


@contextmanager
def picture(path: str, **metadata: str) -> Iterator[Any]:
    """Yield the axes of a new figure, and then save it."""
    extension = picture_format(path)
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 5.25), layout="constrained")
    yield figure.add_subplot()
    with atomic(path) as stream:
        figure.savefig(stream, format=extension, dpi=150, metadata=metadata or None)
