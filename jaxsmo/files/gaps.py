"""Missing values: where a file has them, and which rows `--missing` leaves out for them."""

import warnings
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from jaxsmo._util.arrays import Mask
from jaxsmo.files import words
from jaxsmo.files.reading import Piece, Reading, Rows


@dataclass
class Gaps:
    """A count of the missing values in each column."""

    first: str = ""  # what a message says of the first
    counts: Counter[tuple[int, str]] = field(default_factory=Counter)  # by place and title
    hint: str = ""

    def _refuse(self, remedy: str) -> None:
        if self.counts:
            columns = (f"{n:,} in {title}" for (_, title), n in sorted(self.counts.items()))
            raise ValueError(f"{self.first}. Gaps: {', '.join(columns)}. {remedy}")

    def check_for_training(self, reading: Reading) -> None:
        """Raise, and name every column with gaps, unless the user has said what to do."""
        if reading.missing is None:
            self._refuse(
                "Give --missing median to fill them, or --missing drop to leave their rows out"
                + self.hint
            )

    def check_for_model(self, fills_gaps: bool) -> None:
        if not fills_gaps:
            self._refuse("The model has nothing to fill them with. Train it with --missing median")


def rows_with_gaps(X: np.ndarray | pd.DataFrame) -> Mask:
    return np.asarray(pd.isna(X).any(axis=1))


def _only(piece: Piece, wanted: Mask) -> Piece:
    X, y = piece
    return piece if wanted.all() else Piece(X[wanted], None if y is None else y[wanted])


def labelled(rows: Rows) -> Piece:
    """Return the rows that have a label, or all of them if the file has no labels."""
    piece = Piece(rows.X, rows.y)
    return piece if rows.has_label is None else _only(piece, rows.has_label)


def usable(whole: Piece, count: int, reading: Reading) -> Piece:
    """Return the rows to train on. `whole` has those of a file's `count` that have a label."""
    unlabelled = count - len(whole.X)
    if unlabelled == count:
        raise ValueError("no row has a label. If another column holds it, name it with --label")
    labels = whole.y
    if reading.missing == "drop":
        whole = _only(whole, ~rows_with_gaps(whole.X))
    if not len(whole.X):
        raise ValueError(
            "every row has a gap, so --missing drop leaves none. Give --missing median"
        )
    if omitted := count - len(whole.X):
        cause = "no label" if omitted == unlabelled else "gaps"
        message = f"left out {omitted:,} of {count:,} rows, which have {cause}"
        if reading.labels_are == "classes" and labels is not None and whole.y is not None:
            lost = sorted(set(labels.flat) - set(whole.y.flat))
            message += f", and with them every row of {words.listed(lost)}" * bool(lost)
        warnings.warn(message, stacklevel=2)
    return whole
