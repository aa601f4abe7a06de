"""What a user may say about a data file, and what a reader hands back."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import numpy as np

# A longer line is no row, and would be held whole in memory several times over.
LONGEST_LINE = 1 << 26


@dataclass(frozen=True)
class Reading:
    """The options of docs/files.md. `None` leaves the matter to the file or to the model."""

    label: str | None = None  # a column's name or number, or an array's name
    no_label: bool = False
    ignore: list[str] | None = None
    keep: list[str] | None = None
    categorical: list[str] | None = None
    header: bool | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    index_base: int | None = None
    array: str | None = None
    sheet: str | None = None
    copied: list[str] | None = None  # the columns of `predict --keep`
    missing: Literal["median", "drop"] | None = None
    # "classes" are yet to be learnt, and one-class training leaves its labels "unused".
    labels_are: Literal["numbers", "text", "classes", "unused"] = "classes"
    is_kernel_matrix: bool = False


class Piece(NamedTuple):
    """Some rows: an array, a CSR matrix, or a DataFrame if columns have names or hold text."""

    X: Any
    y: np.ndarray | None


class Rows(NamedTuple):
    """A `Piece` as a reader finds it. Gaps in `X` are NaN."""

    X: Any
    y: np.ndarray | None
    has_label: np.ndarray | None = None  # (n,) booleans; `y` means nothing where they are false
    copied: Any = None  # a DataFrame of the cells that `Reading.copied` asks for

    def in_steps(self, step: int) -> Iterator[Rows]:
        for start in range(0, self.X.shape[0], step):
            X, *others = (None if part is None else part[start : start + step] for part in self)
            yield Rows(X, *others)


class Lines(NamedTuple):
    first: int  # the number of the first, from 1
    lines: list[str]


# What a model keeps of its training file, to read later files alike: `index_base` for LIBSVM text;
# for a table the count of `columns`, the places of the `features`, the `label` and the `ids`, and
# the `label_name`, `delimiter` and `decimal` mark. A reader adds entries that the fit takes
# out: a table's `other_names`, the count of `dropped_rows`, and a precomputed kernel's
# `kernel_columns`.
type Layout = dict[str, Any]


class Expected(NamedTuple):
    """What a model knows of the table that it is to read. In training it is empty."""

    names: Sequence[str] = ()  # of its input columns, if they have any
    other_names: Sequence[str] = ()  # of the training table's other columns
    categories: Mapping[int, list[str]] = MappingProxyType({})  # for each text column's place
    width: int = 0
    classes: Sequence[str] = ()
    layout: Mapping[str, Any] = MappingProxyType({})
    fills_gaps: bool = False

    def texts(self) -> set[str]:
        """Return every text that a row of data is known to hold."""
        return set(self.classes).union(*self.categories.values())
