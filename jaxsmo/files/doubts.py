"""Points out what is readable in a table, but probably not what was meant."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import pandas as pd

from jaxsmo.files import identifiers, words
from jaxsmo.files.reading import Piece, Rows
from jaxsmo.files.table import TableRows

# A text column with more distinct values than this, and than half its rows, names the rows.
_MANY_CATEGORIES = 20
# The numbers by which a spreadsheet counts the days of the years 2000 to 2039.
_FIRST_DAY, _LAST_DAY = 36526, 51135
_TOTALS = ("total", "totals", "sum", "grandtotal")


def _of_serial_dates(table: pd.DataFrame) -> Iterator[str]:
    numbers = table.select_dtypes("number")
    are_days = (numbers.min() >= _FIRST_DAY) & (numbers.max() <= _LAST_DAY)
    for name in numbers.columns[are_days]:
        days = numbers[name].dropna()
        if isinstance(name, str) and len(days) >= identifiers.FEWEST_ROWS and not (days % 1).any():
            yield (
                f"column {name!r} is read as numbers, but {words.plain(days.iloc[0])} and the "
                "others could be a spreadsheet's dates. If so, later files need them in this form"
            )


def of_training_table(whole: Piece) -> Iterator[str]:
    """Yield the doubts of a training table's columns."""
    columns = {}
    if isinstance(whole.X, pd.DataFrame):
        yield from _of_serial_dates(whole.X)
        texts = whole.X.select_dtypes(exclude="number")
        columns = {f"column {n!r}" if isinstance(n, str) else "a column": texts[n] for n in texts}
    if whole.y is not None and whole.y.dtype == object:
        columns["the label"] = pd.Series(whole.y)
    for title, column in columns.items():
        distinct = column.dropna().unique()
        if title != "the label" and len(distinct) > max(_MANY_CATEGORIES, len(column) / 2):
            yield (
                f"{title} has {len(distinct):,} different texts in {len(column):,} rows, such as "
                f"{words.listed(distinct[:1])}. If it names the rows, leave it out with --ignore"
            )
        spellings = Counter(map(words.loosely, distinct))
        if alike := sorted(value for value in distinct if spellings[words.loosely(value)] > 1):
            yield f"{title} has {words.listed(alike)}, which count as different values"


def of_last_row(block: TableRows) -> Iterator[str]:
    """Yield a doubt if the last of a table's blocks ends in a row of totals."""
    for place, cell in enumerate(block.cells[-1]):
        if words.loosely(cell) in _TOTALS and cell not in block.cells[:-1, place].tolist():
            yield f"the last row has {cell!r} in {block.title(place)}, and counts as a row of data"


def of_empty_rows(block: TableRows, rows: Rows) -> Iterator[str]:
    """Yield a doubt if a row to predict has only gaps, as a divider or a row of units has."""
    if len(empty := np.flatnonzero(pd.isna(rows.X).all(axis=1))):
        more = f", and so have {len(empty) - 1:,} more" * (len(empty) > 1)
        yield (
            f"{block.dialect.unit} {block.lines[empty[0]]} has no values{more}. Such a row is "
            "predicted from the stored medians alone; if it is no row of data, delete it"
        )
