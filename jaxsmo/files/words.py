"""How names, categories and labels in files are compared and written."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxsmo._util.arrays import Indices

_INCIDENTAL = re.compile(r"[\s_]|(?<=[^\W\d])(-(?=[^\W\d])|\.$)")


def plain(value: Any) -> str:
    """Write a value with no loss, and a whole number without a point."""
    value = value.item() if isinstance(value, np.generic) else value
    return str(value + 0.0).removesuffix(".0") if isinstance(value, float) else str(value)


def as_texts(values: Iterable[Any]) -> np.ndarray:
    """Return `plain` of each value, as an (n,) array of strings."""
    return np.array([plain(value) for value in values], object)


def tidy(value: Any) -> str:
    """Return the text with single, plain spaces inside it only, and accents in one form."""
    return unicodedata.normalize("NFC", " ".join(plain(value).split()))


def loosely(text: str) -> str:
    """Return a name without its case, single quotes, joints between words, or last full stop."""
    text = text[1:-1] if len(text) > 2 and text[0] == text[-1] == "'" else text
    return _INCIDENTAL.sub("", unicodedata.normalize("NFKC", text).lower())


def find(wanted: Iterable[Any], among: Sequence[Any]) -> Indices:
    """Return each wanted name's place in `among`, or −1. A loose match must be the only one."""
    exact = {tidy(name): place for place, name in enumerate(among)}
    spellings = Counter(map(loosely, exact))
    loose = {loosely(name): place for name, place in exact.items() if spellings[loosely(name)] == 1}
    names = map(tidy, wanted)
    return np.array([exact.get(name, loose.get(loosely(name), -1)) for name in names], np.intp)


def find_or_count(wanted: str, names: Sequence[Any], count: int) -> int | None:
    """Return the place that a name stands for, or else a number from 1; −1 is the last."""
    if (place := int(find([wanted], names)[0])) >= 0:
        return place
    if wanted.removeprefix("-").isdecimal() and 0 < abs(int(wanted)) <= count:
        return int(wanted) - 1 if int(wanted) > 0 else count + int(wanted)
    return None


def find_columns(
    wanted: Sequence[Any], among: Sequence[Any], rivals: Sequence[Any] = ()
) -> Indices:
    """Like `find`, but a loose match must be the only one on both sides.

    `rivals` are names that are not wanted, but that a column of `among` may stand for instead.
    """
    spellings = Counter(map(loosely, set(map(tidy, [*wanted, *rivals]))))
    places = find(wanted, among)
    for number, name in enumerate(map(tidy, wanted)):
        if (
            places[number] >= 0
            and spellings[loosely(name)] > 1
            and tidy(among[places[number]]) != name
        ):
            places[number] = -1
    return places


def refuse_twins(names: Iterable[Any], used: Iterable[Any]) -> None:
    """Raise if a column that is `used` shares its name with another."""
    counts = Counter(map(tidy, names))
    if twins := [name for name in dict.fromkeys(map(tidy, used)) if counts[name] > 1]:
        raise ValueError(f"more than one column is named {listed(twins)}")


def listed(names: Iterable[Any], most: int = 8) -> str:
    """Quote the first few names for a message."""
    quoted = [repr(plain(name)[:40]) for name in names]
    return ", ".join(quoted[:most]) + (f" and {len(quoted) - most:,} more" if quoted[most:] else "")
