"""Model files: a ZIP archive of `model.json` and plain arrays. docs/files.md has the format."""

import functools
import itertools
import json
import os
import warnings
import zipfile
from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np
from sklearn.pipeline import Pipeline

from jaxsmo import __version__
from jaxsmo._util import archive
from jaxsmo._util.writing import FilePath, atomic
from jaxsmo.files import libsvm_model, state, step_state, values
from jaxsmo.files.attributes import Record

FORMAT, VERSION = "jaxsmo model", 4
# Parsed JSON takes many times its size in memory.
LARGEST_INDEX = 1 << 26
# A file's kind shows within this many bytes.
SIGNATURE_BYTES = 4096
_INDEX = "model.json"
# Where a ZIP archive has the name of its first member.
_FIRST_NAME = 30
_NOT_A_MODEL = "it is not a model file of jaxsmo or of svm-train"


def _encode(record: Record, keep: Callable[[np.ndarray], str]) -> dict[str, Any]:
    entry: dict[str, Any] = {"class": record.kind, "parameters": {}, "fitted": {}}
    for group, items in (("parameters", record.parameters), ("fitted", record.fitted)):
        for name, value in items.items():
            try:
                entry[group][name] = values.encode(value, keep)
            except TypeError as error:
                reason = f"The {name!r} of {record.kind} cannot be saved: {error}."
                if name != "selection":
                    raise ValueError(reason) from None
                warnings.warn(f"{reason} Predictions do not depend on it.", stacklevel=3)
    return entry


def save(model: Any, path: FilePath) -> None:
    """Write a fitted estimator, or a `Pipeline` of scalers that ends in one, to exactly `path`.

    The write is atomic. What is code and not data, such as a callable kernel, is refused.
    """
    arrays: dict[str, np.ndarray] = {}

    def keep(array: np.ndarray) -> str:
        arrays[name := f"{len(arrays)}.npy"] = array
        return name

    is_pipeline = isinstance(model, Pipeline)
    *front, (last, svm) = model.steps if is_pipeline else [("svm", model)]
    steps = [
        {"name": name, **_encode(step_state.step_record(name, step), keep)}
        for name, step in front
        if step not in (None, "passthrough")
    ]
    steps.append({"name": last, **_encode(state.svm_record(svm), keep)})
    head = {"format": FORMAT, "version": VERSION, "written_by": __version__}
    index = json.dumps({**head, "is_pipeline": is_pipeline, "steps": steps}, allow_nan=False)
    if len(index) > LARGEST_INDEX:
        raise ValueError(f"model has more than {LARGEST_INDEX >> 20} MiB of names and categories.")
    with atomic(path) as stream, zipfile.ZipFile(stream, "w") as bundle:
        # ZipInfo's fixed date makes equal models equal files.
        bundle.writestr(zipfile.ZipInfo(_INDEX), index)
        for name, array in arrays.items():
            with bundle.open(zipfile.ZipInfo(name), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def format_of(start: bytes) -> str | None:
    """Tell from a file's first bytes whether it is a "jaxsmo" or a "libsvm" model."""
    if start.startswith(archive.ZIP_START) and start.startswith(_INDEX.encode(), _FIRST_NAME):
        return "jaxsmo"
    return "libsvm" if libsvm_model.SIGNATURE.search(start) else None


def _read_index(bundle: zipfile.ZipFile, size: int) -> dict[str, Any]:
    # Members are stored as they are, so that a small file cannot unpack into a vast one.
    if sum(member.file_size for member in bundle.infolist()) > size:
        raise ValueError("it is oversized: its members claim more bytes than the file has")
    if bundle.getinfo(_INDEX).file_size > LARGEST_INDEX:
        raise ValueError(f"it is oversized: {_INDEX} may take {LARGEST_INDEX >> 20} MiB")
    index = json.loads(bundle.read(_INDEX))
    if not isinstance(index, dict) or index.get("format") != FORMAT:
        raise ValueError(_NOT_A_MODEL)
    if index["version"] > VERSION:
        raise ValueError(
            f"it has the newer format version {index['version']}, and this jaxsmo reads up to "
            f"version {VERSION}. Upgrade jaxsmo"
        )
    return index


def _from_version_1(front: list[Record], svm: Record) -> None:
    """Of the training table's other columns, version 1 knew only the label's name."""
    label = svm.fitted.get("file_layout_", {}).get("label_name")
    for record in front:
        if record.kind == "Columns" and label:
            record.parameters["other_names"] = [label]


def _read_own(stream: BinaryIO, size: int) -> Any:
    with zipfile.ZipFile(stream) as bundle:
        index = _read_index(bundle, size)
        fetch = functools.cache(functools.partial(archive.read_array, bundle))

        def decoded(items: dict[str, Any]) -> dict[str, Any]:
            return {name: values.decode(node, fetch) for name, node in items.items()}

        *front, last = (
            Record(entry["class"], decoded(entry["parameters"]), decoded(entry["fitted"]))
            for entry in index["steps"]
        )
    if index["version"] == 1:
        _from_version_1(front, last)
    steps = [*map(step_state.build_step, front), state.build_svm(last)]
    for step, following in itertools.pairwise(steps):
        if hasattr(following, "feature_names_in_"):
            step.set_output(transform="pandas")
    if not index["is_pipeline"] and not front:
        return steps[0]
    return Pipeline([(entry["name"], s) for entry, s in zip(index["steps"], steps, strict=True)])


def load(path: FilePath) -> Any:
    """Read a model that `save`, the command line or LIBSVM's `svm-train` wrote. No code is run.

    A model with scaling or named columns comes back as a `Pipeline` that takes raw rows.
    """
    with open(path, "rb") as stream:
        try:
            kind, size = format_of(stream.peek(SIGNATURE_BYTES)), os.fstat(stream.fileno()).st_size
            if kind is None:
                raise ValueError(_NOT_A_MODEL)
            archive.refuse_if_oversized(size)
            return _read_own(stream, size) if kind == "jaxsmo" else libsvm_model.read(stream)
        except ValueError as error:
            reason = str(error).rstrip(".")
        except archive.DAMAGE as error:
            reason = f"it is truncated or damaged ({error})"
        except (TypeError, LookupError, AttributeError, OverflowError) as error:
            reason = f"it is damaged, or from a newer jaxsmo ({type(error).__name__}: {error})"
    raise ValueError(f"Cannot load {os.fspath(path)}: {reason}.")
