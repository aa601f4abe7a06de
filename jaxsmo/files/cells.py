"""What the text of a table's cell stands for."""

import math
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from decimal import Decimal

import numpy as np
import pandas as pd

from jaxsmo._util.arrays import Floats

_MISSING = frozenset(("", "?", "na", "n/a", "#n/a", "nan", "null"))
# Among texts these may be categories, but among numbers they can only mark a gap.
_NO_NUMBER = _MISSING | {
    *("none", "nil", "missing", "<na>", "#na", "n.a.", "-nan", "\\n"),
    *("#div/0!", "#value!", "#num!", "#ref!", "#name?", "#null!"),
    *(".", "..", "-", "--", "–", "—"),
}
# What someone meant as a number, readable or not: 1e-3, (2.5), $1,200, 40 %, 3.5kg, 12 cm.
_NUMBER_LIKE = re.compile(
    r"[-+(]?[$€£¥]?\s?-?(?=[.,]?\d)[\d.,'\s]+(e[-+]?\d+)?"
    r"([-)%$€£]|(?<=\s)[^\d\s]{1,5}|(?<=[.,]\d)\D{1,5}|(?<=[.,]\d\d)\D{1,5})?|[-+]?inf(inity)?",
    re.IGNORECASE,
)
# For each decimal mark, a number with its thousands set apart.
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}([{other}'\s]\d{{3}})+(\{mark}\d*)?")
    for mark, other in (".,", ",.")
}
# 1,234 and 1.234 are a little over one in some countries, and over a thousand in others.
_TWO_READINGS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
# A label that its value does not spell: 007, or 12E3.
_CODE = re.compile(r"[-+]?0\d+|\d+[eE]\d+")
# Marks round a number that no reader takes off. They must not make a category of it.
_STRAY_QUOTES = "'\"‘’“”„`"
_SIGNS = str.maketrans("−－＋．，", "--+.,")
# The time that some programs write after a date, and others do not.
MIDNIGHT = " 00:00:00"
# Stands for a list or a record in a cell. No text file can have it, since those refuse a NUL.
NESTED = "\0nested"


class Number(str):
    """The text of a value that its file holds as a number, so that its point is a decimal one."""

    __slots__ = ()


def _plainly(cell: str) -> str:
    return cell.strip().translate(_SIGNS)


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in _MISSING


def is_missing_number(cell: str) -> bool:
    return cell.strip().lower() in _NO_NUMBER


def is_number_like(cell: str) -> bool:
    return bool(_NUMBER_LIKE.fullmatch(_plainly(cell).strip(_STRAY_QUOTES)))


def holds_numbers(column: Iterable[str]) -> bool:
    """Tell whether most of the values that are present are meant as numbers."""
    counts = pd.Series(column, dtype=object).value_counts(sort=False)
    votes = (
        n if is_number_like(cell) else -n for cell, n in counts.items() if not is_missing(cell)
    )
    return bool(sum(votes) > 0)


def _as_python(cell: str, decimal: str) -> str:
    """Respell a number as Python writes it. A cell with a mark out of place gives no number."""
    if isinstance(cell, Number):
        return cell
    text, other = _plainly(cell), "," if decimal == "." else "."
    if _GROUPED[decimal].fullmatch(text):
        text = re.sub(rf"[{other}'\s]", "", text)
    # Python would skip an underscore, and read the code 1_2 as twelve.
    return "" if other in text or "_" in text else text.replace(decimal, ".")


def number(cell: str, decimal: str) -> float:
    """Return the cell's value, or NaN."""
    try:
        return float(_as_python(cell, decimal))
    except ValueError:
        return math.nan


def plain_numbers(column: np.ndarray) -> Floats | None:
    """Return the values of (n,) cells quickly, if all of them are plain numbers."""
    with suppress(ValueError):
        return None if "_" in "".join(column) else column.astype(np.float64)
    return None


def numbers(column: np.ndarray, decimal: str) -> Floats:
    """Return `number` of each of (n,) cells."""
    if decimal == "." and (values := plain_numbers(column)) is not None:
        return values
    if decimal != "." and Number in set(map(type, column)):
        # The text 1.234 and the number 1.234 are equal strings, with different values.
        return np.array([number(cell, decimal) for cell in column])
    codes, distinct = pd.factorize(column)
    return np.asarray(np.take([number(cell, decimal) for cell in distinct], codes))


def class_label(cell: str, decimal: str = ".") -> int | float | str:
    """Return the class that a cell names: its value, or its text if that says more.

    So 1, +1 and 1.0 are one class, and 007 and 7 are two.
    """
    if not math.isfinite(value := number(cell, decimal)) or _CODE.fullmatch(_plainly(cell)):
        return cell
    if value % 1:
        return value
    whole = int(Decimal(_as_python(cell, decimal)).to_integral_value())
    return whole if abs(whole) < 2**63 else cell


def category(cell: str) -> int | float | str:
    """Return what is the same in each format's spelling of a category, such as 3 and 3.0."""
    return class_label(cell.removesuffix(MIDNIGHT))


def respelled(texts: list[str], known: Collection[str]) -> list[str]:
    """Replace each other spelling of a `known` number or date by that one."""
    if not known or all(text in known for text in texts):
        return texts
    by_value = {category(text): text for text in sorted(known)}
    return [text if text in known else by_value.get(category(text), text) for text in texts]


def has_two_readings(cell: str) -> bool:
    return bool(_TWO_READINGS.fullmatch(_plainly(cell)))


def decimal_mark(sample: Iterable[str]) -> str | None:
    """Return the mark that most of the telling cells use, if any cell is telling."""
    lead, is_told = 0, False
    for cell in sample:
        if "." in cell or "," in cell:
            point, comma = (not math.isnan(number(cell, mark)) for mark in ".,")
            lead, is_told = lead + point - comma, is_told or point != comma
    return None if not is_told else "." if lead >= 0 else ","
