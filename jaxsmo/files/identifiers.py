"""Recognises a column that names or numbers the rows, and so says nothing about them."""

import re

import numpy as np

from jaxsmo.files import cells

# With fewer rows than this, any column may count upwards or never repeat by chance.
FEWEST_ROWS = 10
# Real ID columns repeat a few values, as when a patient is measured twice.
_DISTINCT_SHARE = 0.9
# Row numbers in order still count as such after up to half of the rows were filtered out.
_WIDEST_SPAN = 2
_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|uuid|guid)|id[\W_].*|identifier|idx|index|no\.?|nr\.?|#|unnamed: \d+"
    r"|(row|record|case|serial)[\W_]?(id|no\.?|num|number|names?)?)|.*[a-z]I[dD]"
)


def is_id_name(name: str) -> bool:
    """Tell whether a column is called `id`, `PassengerId`, `row_number` or the like."""
    return bool(_NAME.fullmatch(name))


def hardly_repeats(column: np.ndarray) -> bool:
    """Tell whether nearly each of (n,) values is a different one."""
    return len(set(column.tolist())) >= _DISTINCT_SHARE * len(column)


def could_be_ids(column: np.ndarray) -> bool:
    """Tell whether (n,) cells are texts or whole numbers that hardly repeat."""
    if not len(column) or not hardly_repeats(column):
        return False
    return not cells.holds_numbers(column) or _whole_numbers(column) is not None


def _whole_numbers(column: np.ndarray) -> np.ndarray | None:
    values = cells.numbers(column, cells.decimal_mark(column) or ".")
    return values if np.isfinite(values).all() and not (values % 1).any() else None


def holds_ids(column: np.ndarray, name: str, *, is_first: bool) -> bool:
    """Tell whether a column is named as an ID and could be one, or is first and lists the rows."""
    if is_id_name(name):
        return len(column) > 1 and could_be_ids(column)
    if not is_first or len(column) < FEWEST_ROWS or len(set(column.tolist())) < len(column):
        return False
    if (values := _whole_numbers(column)) is None:
        return not cells.holds_numbers(column)
    widest = _WIDEST_SPAN if (np.diff(values) > 0).all() else 1
    return bool(np.ptp(values) < widest * len(column))
