"""`to_onnx`. docs/serving.md describes the graph's inputs and outputs."""

import json
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from sklearn.base import is_classifier
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from jaxsmo import __version__
from jaxsmo._util.imports import imported
from jaxsmo.estimators import pipelines
from jaxsmo.estimators.catalogue import STORED
from jaxsmo.estimators.predictor import Predictor
from jaxsmo.files import steps, words

if TYPE_CHECKING:
    from onnx import ModelProto

PRODUCER = "jaxsmo"


def _flattened(model: Any) -> Iterator[Any]:
    """Yield the fitted steps that a prediction goes through."""
    if isinstance(model, Pipeline):
        front, last = pipelines.split(model)
        for step in [*front, last]:
            yield from _flattened(step)
    elif hasattr(model, "best_estimator_"):
        yield from _flattened(model.best_estimator_)
    else:
        check_is_fitted(model)
        yield model


def _float_dtype(dtype: Any) -> Any:
    return np.float32 if dtype == np.float32 else np.float64


def _inputs(first: Any, X: Any) -> dict[str, tuple[Any, int]]:
    """Return the dtype and the width of each input, for a model that starts with this step."""
    names = getattr(first, "feature_names_in_", None)
    if isinstance(first, steps.Columns) and (first.categories_ or isinstance(X, pd.DataFrame)):
        names = [f"x{place}" for place in range(first.n_features_in_)] if names is None else names
        dtypes = [np.float64] * len(names) if X is None else first._in_order(X).dtypes
        return {
            name: (object if place in first.categories_ else _float_dtype(dtype), 1)
            for place, (name, dtype) in enumerate(zip(names, dtypes, strict=True))
        }
    if isinstance(X, pd.DataFrame):
        if names is not None and (lacking := [name for name in names if name not in X]):
            raise ValueError(f"X lacks the columns {words.listed(lacking)}.")
        return {
            str(name): (_float_dtype(dtype) if pd.api.types.is_numeric_dtype(dtype) else object, 1)
            for name, dtype in (X if names is None else X[names]).dtypes.items()
        }
    if X is None:
        picks_by_name = isinstance(first, ColumnTransformer) and names is not None
        if picks_by_name or not hasattr(first, "n_features_in_"):
            raise ValueError(
                f"A model that starts with {type(first).__name__} needs sample rows X."
            )
        return {"X": (np.float64, first.n_features_in_)}
    X = X if hasattr(X, "shape") else np.asarray(X)
    is_text = X.dtype.kind in "OU"
    if is_text and X.ndim == 1:
        return {"X": (object, 1)}
    if X.ndim != 2:
        raise ValueError(f"X must hold rows, in 2 dimensions; it has {X.ndim}.")
    width = X.shape[1]
    if type(first) not in STORED.values() and width != getattr(first, "n_features_in_", width):
        raise ValueError(f"X has {width} columns, and the model takes {first.n_features_in_}.")
    return {"X": (object if is_text else _float_dtype(X.dtype), width)}


def to_onnx(model: Any, X: Any = None, *, target_opset: int = 18) -> ModelProto:
    """Convert a fitted estimator, `Pipeline` or search. The first output is the prediction.

    The input is one float64 matrix, or for a model with text columns an (n, 1) input for each
    column. Sample rows `X` set other types: a `DataFrame` gives an input for each column, and
    float32 stays float32.
    """
    try:
        # skl2onnx warns about one of its own imports, which a user can do nothing about.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            converters = imported("onnx.converters")
    except ImportError as error:
        raise ImportError(
            'Exporting to ONNX needs skl2onnx and onnx. Run pip install ".[onnx]" in the jaxsmo '
            f"source folder. ({error})"
        ) from error
    chain = list(_flattened(model))
    first, last = chain[0], chain[-1]
    if isinstance(last, Predictor):  # With a kernel that is code, the rows may be any objects.
        imported("onnx.kernels").check_exportable(last.kernel_)
    inputs = _inputs(first, X)
    exported: ModelProto = converters.convert(
        Pipeline([(str(number), step) for number, step in enumerate(chain)]),
        {name: converters.tensor_type(*kind) for name, kind in inputs.items()},
        {id(last): {"zipmap": False}} if is_classifier(last) else None,
        target_opset,
    )
    exported.producer_name, exported.producer_version = PRODUCER, __version__
    for key, step, name in (("columns", first, "feature_names_in_"), ("classes", last, "classes_")):
        if (values := getattr(step, name, None)) is not None:
            text = json.dumps(np.asarray(values).tolist(), ensure_ascii=False)
            exported.metadata_props.add(key=key, value=text)
    return exported
