"""The steps in front of an SVM, as functions of tensors.

skl2onnx converts scikit-learn's scalers and imputer too, but partly with constants in float32,
whose rounding a large C magnifies. These round as the steps themselves do.
"""

import itertools
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn import impute, preprocessing

from jaxsmo.files import cells, words
from jaxsmo.files.steps import Columns, Scaler
from jaxsmo.onnx.graph import Tensor, joined


def _in_place(rows: Tensor, kind: str, values: np.ndarray) -> Tensor:
    """Round as NumPy's `rows -= values` and its like do."""
    return rows.cast(np.result_type(rows.dtype, values)).op(kind, values).cast(rows.dtype)


def _standard(step: Any, rows: Tensor) -> Tensor:
    rows = rows - step.mean_ if step.with_mean else rows
    return rows / step.scale_ if step.with_std else rows


def _min_max(step: Any, rows: Tensor) -> Tensor:
    rows = _in_place(_in_place(rows, "Mul", step.scale_), "Add", step.min_)
    return rows.op("Clip", *step.feature_range) if step.clip else rows


def _max_abs(step: Any, rows: Tensor) -> Tensor:
    rows = _in_place(rows, "Div", step.scale_)
    return rows.op("Clip", -1, 1) if step.clip else rows


def _robust(step: Any, rows: Tensor) -> Tensor:
    rows = _in_place(rows, "Sub", step.center_) if step.with_centering else rows
    return _in_place(rows, "Div", step.scale_) if step.with_scaling else rows


def _normalizer(step: Any, rows: Tensor) -> Tensor:
    if step.norm == "l2":
        norms = (rows * rows).sum().op("Sqrt")
    elif step.norm == "l1":
        norms = abs(rows).sum()
    else:
        sizes = abs(rows)
        norms = sizes.indexed("GatherElements", sizes.argmax(), axis=1)
    return rows / norms.replaced(norms.test("Less", 10 * np.finfo(rows.dtype).eps), 1)


def _imputer(step: Any, rows: Tensor) -> Tensor:
    mark, fills = step.missing_values, np.asarray(step.statistics_, np.float64)
    is_missing = rows.test("IsNaN") if pd.isna(mark) else rows.test("Equal", mark)
    rows = rows.replaced(is_missing, np.nan_to_num(fills).astype(step._fill_dtype))
    if not step.keep_empty_features and np.isnan(fills).any():
        rows = rows.take(np.flatnonzero(~np.isnan(fills)))
    if not step.add_indicator:
        return rows
    return joined([rows, is_missing.take(step.indicator_.features_).cast(rows.dtype)])


def _scaler(step: Scaler, rows: Tensor) -> Tensor:
    return (rows.cast(np.float64) - step.offset_) / step.scale_


# Each takes a fitted step, and (n, d) rows in float32 or float64.
TRANSFORMS: dict[type, Callable[[Any, Tensor], Tensor]] = {
    preprocessing.StandardScaler: _standard,
    preprocessing.MinMaxScaler: _min_max,
    preprocessing.MaxAbsScaler: _max_abs,
    preprocessing.RobustScaler: _robust,
    preprocessing.Normalizer: _normalizer,
    impute.SimpleImputer: _imputer,
    Scaler: _scaler,
}


def width_after(step: Any) -> int:
    """Return the number of columns that a step makes."""
    if isinstance(step, Columns):
        return int(step.n_features_in_) + sum(len(each) - 1 for each in step.categories_.values())
    if isinstance(step, impute.SimpleImputer):
        return len(step.get_feature_names_out())
    return int(step.n_features_in_)


def _variants(category: str) -> Iterator[str]:
    """Yield the usual ways to write a category: its case, its joints, and 3.0 for 3."""
    value = cells.category(category)
    if isinstance(value, int):
        yield from (str(value), f"{value}.0")
    parts = re.split("[ _-]", category)
    for text in (category, *(joint.join(parts) for joint in (" ", "_", "-", ""))):
        for cased in (text, text.lower(), text.upper(), text.title(), text.capitalize()):
            yield from (unicodedata.normalize(form, cased) for form in ("NFC", "NFD"))


def _spellings(categories: Sequence[str]) -> dict[str, int]:
    """Return texts, each with the place of the category that `jaxsmo predict` reads it as.

    ONNX compares texts exactly, so the spellings that count as the same have to be listed.
    """
    texts = list(dict.fromkeys(text for name in categories for text in _variants(name)))
    places = words.find(cells.respelled(texts, {*categories}), categories)
    return {
        f"{before}{text}{after}": int(place)
        for text, place in zip(texts, places, strict=True)
        for before, after in itertools.product(("", " "), repeat=2)
    }


def _one_hot(column: Tensor, categories: Sequence[str]) -> Tensor:
    places = _spellings(categories)
    codes = column.graph.node(
        "LabelEncoder",
        [column.cast(object)],
        np.int64,
        domain="ai.onnx.ml",
        keys_strings=list(places),
        values_int64s=list(places.values()),
        default_int64=-1,
    )
    return codes.test("Equal", np.arange(len(categories))).cast(np.float64)


def coded(step: Columns, columns: Sequence[Tensor]) -> Tensor:
    """Return the float64 rows for a table, given as an (n, 1) tensor for each of its columns."""
    numbers = [c.cast(np.float64) for p, c in enumerate(columns) if p not in step.categories_]
    return joined(numbers + [_one_hot(columns[p], names) for p, names in step.categories_.items()])
