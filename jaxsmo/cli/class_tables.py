"""Each class's precision and recall, and the confusion matrix, as tables for the screen."""

import heapq
from collections.abc import Iterator
from typing import Any

from jaxsmo.files import words

# The facts that these tables show, in place of a line each.
NAMES = ("per_class", "confusion_matrix", "confusion_entries")
# A terminal has room for about so many rows, or columns of the matrix. JSON has all of them.
_MOST_ROWS, _MOST_COLUMNS = 20, 12
_LONGEST_LABEL = 24


def _aligned(rows: list[list[str]], labels: int = 1) -> Iterator[str]:
    """Yield a blank line and a table whose first `labels` columns are texts."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield ""
    for row in rows:
        cells = enumerate(zip(row, widths, strict=True))
        yield "  ".join(c.ljust(w) if place < labels else c.rjust(w) for place, (c, w) in cells)


def _short(label: Any) -> str:
    text = words.plain(label)
    text = text if text.isprintable() else repr(text)  # It must not steer the terminal.
    half = _LONGEST_LABEL // 2
    return text if len(text) <= _LONGEST_LABEL + 3 else f"{text[:half]}...{text[-half:]}"


def _share(value: float | None) -> str:
    return "-" if value is None else f"{100 * value:.1f} %"


def _per_class(entries: list[dict[str, Any]]) -> Iterator[str]:
    shown = entries
    if len(entries) > _MOST_ROWS:
        present = (entry for entry in entries if entry["rows"])
        shown = heapq.nsmallest(_MOST_ROWS, present, key=lambda entry: entry["recall"])
    rows = [
        [_short(e["label"]), str(e["rows"]), _share(e["precision"]), _share(e["recall"])]
        for e in shown
    ]
    yield from _aligned([["class", "rows", "precision", "recall"], *rows])
    if shown is not entries:
        yield f"These have the lowest recall of {len(entries):,} classes; --json gives all."


def lines(facts: dict[str, Any]) -> Iterator[str]:
    """Yield the tables of those `NAMES` that are among the facts."""
    if "per_class" not in facts:
        return
    yield from _per_class(facts["per_class"])
    labels = [_short(entry["label"]) for entry in facts["per_class"]]
    matrix = facts.get("confusion_matrix", ())
    if len(labels) <= _MOST_COLUMNS:
        rows = [[label, *map(str, row)] for label, row in zip(labels, matrix, strict=True)]
        yield from _aligned([["true \\ predicted", *labels], *rows])
        return
    cells = ((i, j, n) for i, row in enumerate(matrix) for j, n in enumerate(row))
    errors = (cell for cell in facts.get("confusion_entries", cells) if cell[0] != cell[1])
    commonest = heapq.nlargest(_MOST_COLUMNS, errors, key=lambda cell: cell[2])
    if rows := [[labels[i], labels[j], str(n)] for i, j, n in commonest if n]:
        yield from _aligned([["true", "predicted", "rows"], *rows], labels=2)
        yield "These are the commonest errors; --json gives the whole confusion matrix."
