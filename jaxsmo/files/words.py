"""How names, categories and labels in files are compared and written."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxsmo.arrays import Indices

_INCIDENTAL = re.compile(r"[\s_]|(?<=[^\W\d])(-(?=[^\W\d])|\.$)")


def plain(value: Any) -> str:
    """Write a value with no loss, and a whole number without a point."""
    value = value.item() if isinstance(value, np.generic) else value
    return str(value + 0.0).removesuffix(".0") if isinstance(value, float) else str(value)


def tidy(value: Any) -> str:
    """Return the text with single, plain spaces inside it only, and accents in one form."""
    return unicodedata.normalize("NFC", " ".join(plain(value).split()))


def loosely(text: str) -> str:
    """Return a name without its case, the joints between its words, or a full stop after it."""
    return _INCIDENTAL.sub("", unicodedata.normalize("NFKC", text).lower())


def find(wanted: Iterable[Any], among: Sequence[Any]) -> Indices:
    """Return each wanted name's place in `among`, or −1. A loose match must be the only one."""
    exact = {tidy(name): place for place, name in enumerate(among)}
    spellings = Counter(map(loosely, exact))
    loose = {loosely(name): place for name, place in exact.items() if spellings[loosely(name)] == 1}
    names = map(tidy, wanted)
    return np.array([exact.get(name, loose.get(loosely(name), -1)) for name in names], np.intp)


def listed(names: Iterable[Any], most: int = 8) -> str:
    """Quote the first few names for a message."""
    quoted = [repr(plain(name)[:40]) for name in names]
    return ", ".join(quoted[:most]) + (f" and {len(quoted) - most:,} more" if quoted[most:] else "")
