"""What a user may say about a data file, and what a reader hands back."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np


@dataclass(frozen=True)
class Reading:
    """The options of docs/files.md. `None` leaves the matter to the file or to the model."""

    label: str | None = None  # a column's name or number, or an array's name
    no_label: bool = False
    ignore: list[str] | None = None
    categorical: list[str] | None = None
    header: bool | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    index_base: int | None = None
    array: str | None = None
    labels_are: Literal["numbers", "text"] | None = None
    is_kernel_matrix: bool = False


class Piece(NamedTuple):
    """Some rows: an array, a CSR matrix, or a DataFrame if columns have names or hold text."""

    X: Any
    y: np.ndarray | None


class Lines(NamedTuple):
    first: int  # the number of the first, from 1
    lines: list[str]


# What a model keeps of its training file, to read later files alike: `index_base` for LIBSVM text;
# for a table the count of `columns`, the places of the `features` and `label`, and `label_name`.
Layout: TypeAlias = dict[str, Any]
