"""Gives a table's columns their roles, for training or for a model, and reads them in pieces."""

import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from jaxsmo._util.arrays import Mask
from jaxsmo.estimators import pipelines
from jaxsmo.files import identifiers, steps, words
from jaxsmo.files.gaps import Gaps
from jaxsmo.files.reading import Expected, Layout, Piece, Reading, Rows
from jaxsmo.files.table import TableRows


@dataclass
class Roles:
    """Places count the file's fields from 0."""

    features: list[int]
    label: int | None
    names: list[str] | None  # of the features
    # Each text column's place, and which marks of a missing value are categories; `None` is all.
    text: dict[int, Collection[str] | None] = field(default_factory=dict)
    unused: list[int] = field(default_factory=list)  # nameless, and so bound to stay empty
    layout: Layout | None = None  # set for training
    trained: Mapping[str, Any] = field(default_factory=dict)  # set for a model: its own layout
    copied: list[int] = field(default_factory=list)  # to go beside the predictions
    gaps: Gaps = field(default_factory=Gaps)  # in the rows so far

    def _remedy(self, place: int) -> str:
        if self.layout is None:
            return ""
        return f". If the column holds categories, give --categorical {place + 1}"

    def _count_gaps(self, block: TableRows, place: int, are_gaps: Mask) -> None:
        if not are_gaps.any():
            return
        self.gaps.counts[place, block.title(place)] += int(are_gaps.sum())
        self.gaps.first = self.gaps.first or block.describe_gap(are_gaps.argmax(), place)
        if place in self.text and not self.gaps.hint:
            self.gaps.hint = f". To read such marks as categories, give --categorical {place + 1}"

    def _feature(self, block: TableRows, place: int) -> np.ndarray:
        if place in self.text:
            column = block.text(place, self.text[place])
        else:
            column = block.numbers(place, self._remedy(place))
        self._count_gaps(block, place, pd.isna(column))
        return column

    def _labels(self, block: TableRows, reading: Reading) -> tuple[np.ndarray | None, Mask | None]:
        """Return the labels, and which rows have one."""
        place, is_training = self.label, self.layout is not None
        if place is None or (not is_training and block.is_missing(place)):
            return None, None
        other = ". If another column holds the label, name it with --label"
        if place in self.text:
            are_gaps = pd.isna(y := block.text(place, self.text[place]))
        elif reading.labels_are == "numbers":
            are_gaps = np.isnan(y := block.numbers(place, other))
        else:
            y, are_gaps = block.class_labels(place, self._remedy(place) or other)
        if is_training and reading.labels_are == "unused" and are_gaps.any():
            return None, None
        if is_training:
            self._count_gaps(block, place, are_gaps)
        return y, ~are_gaps

    def read(self, block: TableRows, reading: Reading) -> Rows:
        for place in self.unused:
            block.require_empty(place)
        used = self.features if self.label is None else [*self.features, self.label]
        block.settle_decimal([place for place in used if place not in self.text], self.trained)
        if self.layout is not None:
            self.layout["decimal"] = block.decimal
        columns = [self._feature(block, place) for place in self.features]
        if self.text.keys() & self.features:
            X = pd.DataFrame(dict(zip(self.names or range(len(columns)), columns, strict=True)))
        else:
            X = np.stack(columns, axis=1)
            X = pd.DataFrame(X, columns=self.names) if self.names else X
        copied = block.as_typed(self.copied) if self.copied else None
        return Rows(X, *self._labels(block, reading), copied)

    def without_empty_columns(self, whole: Piece) -> Piece:
        """Take the features that have no value at all out of a training table and its layout."""
        assert self.layout is not None
        X, are_empty = whole.X, np.asarray(pd.isna(whole.X)).all(axis=0)
        if are_empty.all() or not are_empty.any():
            return whole
        titles = dict(self.gaps.counts.keys())
        for number in np.flatnonzero(are_empty)[::-1]:
            title = titles[self.features[number]]
            warnings.warn(f"{title} has no values, so it is left out", stacklevel=2)
            del self.layout["features"][number]
            if self.names:
                self.layout["other_names"].append(self.names[number])
        X = X.loc[:, ~are_empty] if isinstance(X, pd.DataFrame) else X[:, ~are_empty]
        return Piece(X, whole.y)


def columns_of(block: TableRows) -> tuple[list[int], list[int]]:
    """Return the places of the table's columns, and of the nameless, empty ones between them."""
    names, columns, unused = block.dialect.names, [], []
    for place in range(block.dialect.width):
        if names is None or names[place]:
            columns.append(place)
        elif not any(cell.strip() for cell in block.cells[:, place]):
            unused.append(place)
        elif place:
            raise ValueError(f"column {place + 1} has values, but no name in the header")
        else:
            warnings.warn("column 1 has no name, so it is taken for row numbers", stacklevel=2)
    return columns, unused


def place_of(block: TableRows, option: str, wanted: str) -> int:
    """Find the column that an option names: by the header, or else by number."""
    names, width = block.dialect.names, block.dialect.width
    if (place := words.find_or_count(wanted, names or (), width)) is not None:
        return place
    known = f"The columns are {words.listed(names)}" if names else "There is no header"
    raise ValueError(f"{option} {wanted}: no such column. {known}; numbers run from 1 to {width}")


def _holds_ids(block: TableRows, place: int, *, is_first: bool) -> bool:
    name = block.dialect.names[place] if block.dialect.names else ""
    may_be = is_first or identifiers.is_id_name(name)  # The others are spared a pass.
    return may_be and identifiers.holds_ids(block.present(place), name, is_first=is_first)


def _choose_label(block: TableRows, reading: Reading, columns: list[int]) -> int | None:
    if reading.label is not None:
        label = place_of(block, "--label", reading.label)
        if label not in columns:
            raise ValueError(f"--label {reading.label}: this column is left out")
        return label
    if reading.no_label or not columns:
        return None
    if reading.labels_are == "unused":
        raise ValueError(
            "one-class training needs no labels, so the last column could be a feature. Give "
            "--no-label if every column is one, or else name the label with --label"
        )
    if _holds_ids(block, columns[-1], is_first=False):
        raise ValueError(
            f"the last column would be the label, but {block.title(columns[-1])} holds IDs. Name "
            "the label with --label"
        )
    return columns[-1]


def _id_columns(
    block: TableRows, reading: Reading, columns: list[int], features: list[int]
) -> list[int]:
    """Return the features that only name or number the rows, unless there are no others."""
    kept = {place_of(block, "--keep", name) for name in reading.keep or ()}
    if absent := kept - set(features):
        raise ValueError(f"--keep: column {min(absent) + 1} is the label, ignored or has no name")
    kept |= {place_of(block, "--categorical", name) for name in reading.categorical or ()}
    ids = [p for p in features if p not in kept and _holds_ids(block, p, is_first=p == columns[0])]
    if ids == features or reading.is_kernel_matrix:
        return []
    for place in ids:
        warnings.warn(
            f"{block.title(place)} names or numbers the rows, so it is left out. If it is a "
            f"feature, give --keep {place + 1}",
            stacklevel=2,
        )
    return ids


def for_training(block: TableRows, reading: Reading) -> Roles:
    """Choose the label and the kind of each column from the first rows and the options."""
    (columns, unused), names = columns_of(block), block.dialect.names
    ignored = {place_of(block, "--ignore", name) for name in reading.ignore or ()}
    features = [place for place in columns if place not in ignored]
    label = _choose_label(block, reading, features)
    ids = _id_columns(block, reading, columns, [place for place in features if place != label])
    features = [place for place in features if place not in ids]
    if names:
        words.refuse_twins(names, [names[place] for place in features])
    text: dict[int, Collection[str] | None] = {
        place: ()
        for place in features
        if not block.holds_numbers(place, may_have_gaps=bool(reading.missing) and place != label)
        # Should a column that starts empty go on with texts, those are refused and not misread.
        and not block.is_missing(place)
    }
    text |= {place_of(block, "--categorical", name): None for name in reading.categorical or ()}
    if label is not None:
        features.remove(label)
        if reading.labels_are == "numbers":
            text.pop(label, None)
    if not features:
        raise ValueError(
            "it has no columns but the label. If the fields were not told apart, give --delimiter"
        )
    order = {place: number for number, place in enumerate(columns)}
    layout = {
        "columns": len(columns),
        "features": [order[place] for place in features],
        "label": None if label is None else order[label],
        "label_name": names[label] if names and label is not None else None,
        "ids": [order[place] for place in ids],
    }
    if block.dialect.delimiter:
        layout["delimiter"] = block.dialect.delimiter
    if names:
        layout["other_names"] = [names[place] for place in sorted({*columns} - {*features})]
    return Roles(features, label, names and [names[p] for p in features], text, unused, layout)


def expectations(model: Any) -> Expected:
    """Return what a fitted model knows of its rows."""
    front, svm = pipelines.split(model)
    first = [*front, svm][0]
    layout = getattr(svm, "file_layout_", {})
    return Expected(
        names=list(getattr(first, "feature_names_in_", ())),
        other_names=getattr(first, "other_names", ()),
        categories=getattr(first, "categories_", {}),
        width=first.n_features_in_,
        classes=[words.tidy(label) for label in getattr(svm, "classes_", ())],
        layout=layout,
        fills_gaps=any(pd.isna(step.missing_values) for step in steps.imputers(model)),
    )
