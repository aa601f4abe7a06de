"""Splits lines of delimited text into fields, and keeps the number of each record's first line."""

import csv
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jaxsmo.files.reading import LONGEST_LINE, Lines


class Record(NamedTuple):
    line: int
    fields: list[str]


def _double_quoted(match: re.Match[str]) -> str:
    if match[1] is None:
        return match[0]
    text = re.sub(r"\\(['\"\\%])|'(')", lambda escape: escape[1] or escape[2], match[1])
    return '"' + text.replace('"', '""') + '"'


def _quoted_fields(delimiter: str) -> re.Pattern[str]:
    """Match a field in double quotes, or a whole field in single ones with its text as group 1."""
    mark = re.escape(delimiter)
    double, single = r'"(?:[^"]|"")*+"?', rf"'((?:[^'\\]|\\.|'')*+)' *(?={mark}|$)"
    return re.compile(rf"(?<![^{mark}]) *(?:{double}|{single})")


def split(
    parts: Iterable[Lines], delimiter: str, first_line: int = 0, *, keeps_empty: bool = False
) -> Iterator[Record]:
    """Yield the records from `first_line` on that are not blank.

    A space as the delimiter stands for any run of white space. A field may be in double quotes, or
    on one line in single quotes, as Weka writes it. With `keeps_empty`, a line of empty fields is
    not blank.
    """
    blank = re.compile(rf'(?:[\s{re.escape(delimiter)}]|"")*+')
    if keeps_empty and delimiter != " ":
        blank = re.compile(rf"[^\S{re.escape(delimiter)}]*+")
    quoted = _quoted_fields(delimiter)
    start = 0  # The line on which the record in hand began, or 0 between records.

    def lines() -> Iterator[str]:
        nonlocal start
        for part in parts:
            for number, line in enumerate(part.lines, part.first):
                if number < first_line or (not start and blank.fullmatch(line)):
                    continue
                line = " ".join(line.split()) + "\n" if delimiter == " " else line
                if not start and "'" in line:
                    line = quoted.sub(_double_quoted, line)
                start = start or number
                yield line
        if start:
            raise ValueError(f"line {start}: a quote is never closed")

    csv.field_size_limit(LONGEST_LINE)
    try:
        for fields in csv.reader(lines(), delimiter=delimiter, skipinitialspace=True):
            yield Record(start, fields)
            start = 0
    except csv.Error:
        reason = f"a quote is not closed within {LONGEST_LINE:,} characters"
        raise ValueError(f"line {start}: {reason}") from None
