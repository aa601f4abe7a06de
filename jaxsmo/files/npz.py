"""Rows and labels from the arrays of an `.npz` file."""

import zipfile

import numpy as np

from jaxsmo._util import archive
from jaxsmo._util.arrays import Mask
from jaxsmo.files import words
from jaxsmo.files.gaps import Gaps
from jaxsmo.files.reading import Reading, Rows


def _describe_first(are_found: Mask, name: str, array: np.ndarray) -> str:
    place = np.unravel_index(are_found.argmax(), array.shape)
    return f"{name}{[int(i) for i in place]} is {array[place]}"


def read(bundle: zipfile.ZipFile, reading: Reading, *, is_training: bool) -> tuple[Rows, Gaps]:
    """Return the rows and their labels, with the gaps that stand in the way."""
    names = [name.removesuffix(".npy") for name in bundle.namelist() if name.endswith(".npy")]
    rows = reading.array or ("x" if "x" in names and "X" not in names else "X")
    label = reading.label or "y" + rows[1:]
    if not names:
        raise ValueError(
            "it is a ZIP archive, but neither .npz nor .xlsx. Unpack it, or save it as CSV"
        )
    for name in (rows, reading.label or rows):
        if name not in names:
            raise ValueError(
                f"it has no array {name!r}, only {words.listed(names)}. Name the rows with --array "
                "and the labels with --label"
            )
    X = archive.read_array(bundle, f"{rows}.npy")
    if X.ndim != 2 or X.dtype.kind not in "biuf" or not X.size:
        raise ValueError(
            f"{rows} must be a 2-D array of numbers; it is {X.dtype}, of shape {X.shape}"
        )
    y = None
    if label in names and label != rows and not reading.no_label:
        y = archive.read_array(bundle, f"{label}.npy")
        if y.ndim not in (1, 2) or len(y) != len(X) or y.dtype.kind not in "biufSU":
            raise ValueError(
                f"{label} must have {len(X):,} labels; it is {y.dtype}, of shape {y.shape}"
            )
        y = y.astype(str) if y.dtype.kind == "S" else y
        y = y[:, 0] if y.shape[1:] == (1,) else y
    for name, array in ((rows, X), (label, y)):
        if array is not None and array.dtype.kind == "f" and np.isinf(array).any():
            raise ValueError(_describe_first(np.isinf(array), name, array))
    gaps, has_label = Gaps(), None
    if X.dtype.kind == "f" and (are_gaps := np.isnan(X)).any():
        gaps.first, counts = _describe_first(are_gaps, rows, X), are_gaps.sum(axis=0).tolist()
        gaps.counts.update({(p, f"column {p + 1}"): n for p, n in enumerate(counts) if n})
    if y is not None and y.dtype.kind == "f" and (are_gaps := np.isnan(y)).any():
        has_label = ~are_gaps.reshape(len(y), -1).any(axis=1)
        if is_training and reading.labels_are == "unused":
            return Rows(X, None), gaps
        if is_training:
            gaps.first = gaps.first or _describe_first(are_gaps, label, y)
            gaps.counts[X.shape[1], label] = int(are_gaps.sum())
    return Rows(X, y, has_label), gaps
