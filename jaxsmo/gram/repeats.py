"""Finds dense rows that repeat another, whose kernel values need be computed only once."""

import numpy as np

from jaxsmo._util.arrays import Floats, Indices, Matrix
from jaxsmo.gram.tiled import tiles

# The share of rows that must repeat another before that is worth using.
_WORTH_MERGING = 0.1
# Values compared at a time, so that they stay in the processor's cache.
_CHUNK_VALUES = 1 << 18


def originals_of(X: Matrix, squares: Floats) -> Indices | None:
    """For each row, return the number of one that equals it, or `None` if too few repeat."""
    # Equal rows have equal norms, so sorting by those brings most of them together.
    count, order = len(squares), np.argsort(squares, kind="stable")
    repeats = 1 + np.flatnonzero(squares[order[1:]] == squares[order[:-1]])
    if len(repeats) < _WORTH_MERGING * count:
        return None
    is_first = np.ones(count, bool)
    for part, _ in tiles(len(repeats), (max(_CHUNK_VALUES // X.shape[1], 1),)):
        places = repeats[part]
        is_first[places] = (X[order[places]] != X[order[places - 1]]).any(1)
    originals = np.empty(count, np.intp)
    originals[order] = order[is_first][is_first.cumsum() - 1]
    return originals if is_first.mean() < 1 - _WORTH_MERGING else None
