"""Checks that a command's output destroys nothing that the user would miss."""

import os
import re

from jaxsmo._util.writing import check_writable, is_stream
from jaxsmo.files.model import SIGNATURE_BYTES, format_of
from jaxsmo.onnx.export import PRODUCER

# An ONNX file starts with its version and the name of the program that wrote it.
_OUR_ONNX = re.compile(rb"\x08.\x12.%b\x1a" % PRODUCER.encode(), re.DOTALL)


def has_suffix(path: str, *suffixes: str) -> bool:
    return path.lower().endswith(suffixes)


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
    """Return "model", "ranges" or "other" for a file with something in it."""
    if is_stream(path) or not os.path.exists(path) or not os.path.getsize(path):
        return None
    with open(path, "rb") as stream:
        start = stream.read(SIGNATURE_BYTES)
    if format_of(start) or _OUR_ONNX.match(start):
        return "model"
    return "ranges" if start.startswith(b"x\n") else "other"


def check_model_output(path: str, source: str, *, force: bool) -> None:
    """Let a new model replace an old one, but not a data file that was named by mistake."""
    check_output(path, source)
    if holds(path) not in (None, "model") and not force:
        raise ValueError(f"{path} exists and is not a model. To replace it, give --force.")


def check_own_model_output(path: str, source: str, *, force: bool) -> None:
    """Like `check_model_output`, for a model in the format of `save`."""
    if has_suffix(path, ".onnx"):
        raise ValueError(
            f"{path} would not be an ONNX file. Name the model otherwise, and then convert it "
            "with jaxsmo export."
        )
    check_model_output(path, source, force=force)
