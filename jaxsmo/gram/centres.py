"""The point that is subtracted from all rows, so that an offset costs no digits."""

import numpy as np

from jaxsmo._util.arrays import Floats, Matrix, is_sparse

# Rows that estimate the centre, which need only be roughly central.
_CENTRE_ROWS = 100
# Wide dense rows are fewer, down to so many, so that the sample has about this many values.
_FEWEST_ROWS, _CENTRE_VALUES = 5, 1 << 22
# A sparse column is centred if it is full and its median is this many deviations from zero.
_OFF_CENTRE = 4


def _median(rows: Floats) -> Floats:
    # A mean would follow one outlier, and subtracting it would then wipe out every other row.
    return np.array(np.sort(rows, axis=0)[len(rows) // 2])


def find_centre(X: Matrix) -> Floats | None:
    """Return a point amid the rows, or `None` for the origin. Sparse rows stay sparse."""
    wanted = _CENTRE_ROWS
    if not is_sparse(X):
        wanted = min(wanted, max(_CENTRE_VALUES // X.shape[1], _FEWEST_ROWS))
    rows = X[:: max(X.shape[0] // wanted, 1)]
    if not is_sparse(X):
        centre = _median(rows)
        return centre if centre.any() else None
    used, counts = np.unique(rows.indices, return_counts=True)
    full = used[counts == rows.shape[0]]
    values = rows[:, full].toarray()
    middle = _median(values)
    is_far = np.abs(middle) > _OFF_CENTRE * _median(np.abs(values - middle))
    if not is_far.any():
        return None
    centre = np.zeros(X.shape[1])
    centre[full[is_far]] = middle[is_far]
    return centre


def centred(X: Matrix, centre: Floats | None) -> Matrix:
    """Subtract a centre, which for sparse rows is zero in all but a few columns."""
    if centre is None:
        return X
    if not is_sparse(X):
        return X - centre
    columns, count = np.flatnonzero(centre), X.shape[0]
    pointers = np.arange(count + 1) * len(columns)
    entries = (np.tile(centre[columns], count), np.tile(columns, count), pointers)
    return X - type(X)(entries, shape=X.shape)
