"""Gives a table's columns their roles, for training or for a model, and reads them in pieces."""

import warnings
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from jaxsmo.files import steps, words
from jaxsmo.files.reading import Layout, Piece, Reading
from jaxsmo.files.table import Block

# A text column with more distinct values than this, and than half its rows, names the rows.
_MANY_CATEGORIES = 20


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

    def _remedy(self, place: int) -> str:
        if self.layout is None:
            return ""
        return f". If the column holds categories, give --categorical {place + 1}"

    def _labels(self, block: Block, are_numbers: bool) -> np.ndarray | None:
        if self.label is None or (self.layout is None and block.is_missing(self.label)):
            return None
        if self.label in self.text:
            return block.text(self.label, self.text[self.label], self._remedy(self.label))
        other = ". If another column holds the label, name it with --label"
        return block.numeric_labels(self.label, other if are_numbers else self._remedy(self.label))

    def read(self, block: Block, reading: Reading) -> Piece:
        for place in self.unused:
            block.require_empty(place)
        used = self.features if self.label is None else [*self.features, self.label]
        block.settle_decimal([place for place in used if place not in self.text])
        columns = [
            block.text(place, self.text[place], self._remedy(place))
            if place in self.text
            else block.numbers(place, self._remedy(place))
            for place in self.features
        ]
        y = self._labels(block, reading.labels_are == "numbers")
        if self.text.keys() & self.features:
            return Piece(
                pd.DataFrame(dict(zip(self.names or range(len(columns)), columns, strict=True))), y
            )
        X = np.stack(columns, axis=1)
        return Piece(pd.DataFrame(X, columns=self.names) if self.names else X, y)


def _columns(block: Block) -> tuple[list[int], list[int]]:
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


def _place(block: Block, option: str, wanted: str) -> int:
    """Find the column that an option names: by the header, or else by number."""
    names, width = block.dialect.names, block.dialect.width
    if names and (place := int(words.find([wanted], names)[0])) >= 0:
        return place
    if wanted.removeprefix("-").isdecimal() and 0 < abs(int(wanted)) <= width:
        return int(wanted) - 1 if int(wanted) > 0 else width + int(wanted)
    known = f"The columns are {words.listed(names)}" if names else "There is no header"
    raise ValueError(f"{option} {wanted}: no such column. {known}; numbers run from 1 to {width}")


def _refuse_twins(names: list[str], among: Collection[str]) -> None:
    if twins := [name for name, count in Counter(names).items() if count > 1 and name in among]:
        raise ValueError(f"more than one column is named {words.listed(twins)}")


def for_training(block: Block, reading: Reading) -> Roles:
    """Choose the label and the kind of each column from the first rows and the options."""
    (columns, unused), names = _columns(block), block.dialect.names
    ignored = {_place(block, "--ignore", name) for name in reading.ignore or ()}
    features = [place for place in columns if place not in ignored]
    label = None
    if reading.label is not None:
        label = _place(block, "--label", reading.label)
        if label not in features:
            raise ValueError(f"--label {reading.label}: this column is left out")
    elif features and not reading.no_label:
        label = features[-1]
    if names:
        _refuse_twins(names, {names[place] for place in features})
    text: dict[int, Collection[str] | None] = {
        place: () for place in features if not block.holds_numbers(place)
    }
    text |= {_place(block, "--categorical", name): None for name in reading.categorical or ()}
    for place in features:
        if text.get(place, ()) is not None and block.is_missing(place):
            block.fail(
                0, place, f"the column has no values. Leave it out with --ignore {place + 1}"
            )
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
    }
    return Roles(features, label, names and [names[p] for p in features], text, unused, layout)


def expectations(model: Any) -> tuple[list[str], dict[int, list[str]], int]:
    """Return the names of a model's input columns, if any, its categories, and their count."""
    front, svm = steps.split(model)
    first = [*front, svm][0]
    names = list(getattr(first, "feature_names_in_", ()))
    return names, getattr(first, "categories_", {}), first.n_features_in_


def _by_position(columns: list[int], count: int, layout: Layout) -> tuple[list[int], int | None]:
    total, label = layout.get("columns", count + 1), layout.get("label", count)
    features = layout.get("features", range(count))
    if len(columns) == total:
        return [columns[place] for place in features], None if label is None else columns[label]
    if label is not None and len(columns) == total - 1:
        return [columns[place - (place > label)] for place in features], None
    if label is None and len(columns) == total + 1:
        return [columns[place] for place in features], columns[-1]
    wanted = f"{total}, or {total - 1} without the label" if label is not None else total
    raise ValueError(f"it has {len(columns)} columns, and the model takes {wanted}")


def for_model(block: Block, reading: Reading, model: Any) -> Roles:
    """Find a model's columns: by name if both sides have names, and otherwise by position."""
    (columns, unused), header = _columns(block), block.dialect.names
    (names, categories, count), svm = expectations(model), steps.split(model)[1]
    layout = getattr(svm, "file_layout_", {})
    chosen = None if reading.label is None else _place(block, "--label", reading.label)
    if names and header:
        places = words.find(names, header)
        if lacking := [name for name, place in zip(names, places, strict=True) if place < 0]:
            raise ValueError(
                f"it lacks the model's columns {words.listed(lacking)}; its own are "
                f"{words.listed(header)}"
            )
        features, label = places.tolist(), None
        _refuse_twins(header, {header[place] for place in features})
        if (
            layout.get("label_name")
            and (place := words.find([layout["label_name"]], header)[0]) >= 0
        ):
            label = int(place)
        elif not layout and len(others := set(columns) - set(features)) == 1:
            label = columns[-1] if columns[-1] in others else None
    elif chosen in columns and len(columns) == count + 1:
        features = [place for place in columns if place != chosen]
    else:
        features, label = _by_position(columns, count, layout)
        if (reading.no_label or chosen is not None) and chosen != label:
            found = "no label" if label is None else f"the label in column {label + 1}"
            raise ValueError(f"with {len(columns)} columns, the model expects {found}")
    label = None if reading.no_label else label if chosen is None else chosen
    text: dict[int, Collection[str] | None] = {features[p]: set(c) for p, c in categories.items()}
    if label is not None:
        is_text = reading.labels_are == "text"
        if is_text or (reading.labels_are is None and not block.holds_numbers(label)):
            text[label] = set(getattr(svm, "classes_", ()))
    return Roles(features, label, names or None, text, unused)


def doubts(whole: Piece) -> Iterator[str]:
    """Point out what is readable in a training table, but probably not what was meant."""
    columns = {}
    if isinstance(whole.X, pd.DataFrame):
        texts = whole.X.select_dtypes(exclude="number")
        columns = {f"column {n!r}" if isinstance(n, str) else "a column": texts[n] for n in texts}
    if whole.y is not None and whole.y.dtype == object:
        columns["the label"] = pd.Series(whole.y)
    for title, column in columns.items():
        distinct = column.unique()
        if title != "the label" and len(distinct) > max(_MANY_CATEGORIES, len(column) / 2):
            yield (
                f"{title} has {len(distinct):,} different texts in {len(column):,} rows, such as "
                f"{words.listed(distinct[:1])}. If it names the rows, leave it out with --ignore"
            )
        spellings = Counter(map(words.loosely, distinct))
        if alike := sorted(value for value in distinct if spellings[words.loosely(value)] > 1):
            yield f"{title} has {words.listed(alike)}, which count as different values"
        if words.loosely(column.iloc[-1]) in ("total", "totals", "sum", "grandtotal"):
            yield f"the last row has {column.iloc[-1]!r} in {title}, and counts as a row of data"
