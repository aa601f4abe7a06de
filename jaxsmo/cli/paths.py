"""Checks that a command's output destroys nothing that the user would miss."""

import os

from jaxsmo._util.writing import check_writable, is_stream
from jaxsmo.files.model import SIGNATURE_BYTES, format_of


def check_output(path: str, *others: str | None) -> None:
    """Refuse a path that cannot be written, or that is one of the command's `others`."""
    check_writable(path)
    if os.path.exists(path) and not os.path.isfile(path):
        return
    for other in filter(None, others):
        are_present = os.path.exists(path) and os.path.exists(other)
        if (
            os.path.samefile(path, other)
            if are_present
            else os.path.realpath(path) == os.path.realpath(other)
        ):
            raise ValueError(f"{path} is given twice, and would be overwritten. Name another file.")


def holds(path: str) -> str | None:
    """Return "model" or "other" for a file with something in it."""
    if is_stream(path) or not os.path.exists(path) or not os.path.getsize(path):
        return None
    with open(path, "rb") as stream:
        return "model" if format_of(stream.read(SIGNATURE_BYTES)) else "other"


def check_model_output(path: str, source: str, *, force: bool) -> None:
    """Let a new model replace an old one, but not a data file that was named by mistake."""
    check_output(path, source)
    if holds(path) == "other" and not force:
        raise ValueError(f"{path} exists and is not a model. To replace it, give --force.")
