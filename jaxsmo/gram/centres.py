"""The point that is subtracted from all rows, so that an offset costs no digits."""

import numpy as np

from jaxsmo._util.arrays import AnyArray, Floats, Matrix, is_sparse, namespace
from jaxsmo.gram.sparse import renumbered
from jaxsmo.kernels import Kernel, Linear

# The centre need only be roughly central, so it is estimated from about this many rows.
_CENTRE_ROWS = 100
# The sample of very wide dense rows is cut to about so many values, but keeps so many rows.
_CENTRE_VALUES, _FEWEST_ROWS = 1 << 22, 5
# A sparse column is centred if it is full and its median is this many deviations from zero.
_OFF_CENTRE = 4


def allows_centring(kernel: object, *, is_balanced: bool) -> bool:
    """Whether moving all rows by one vector leaves a problem's solution as it is.

    With the linear kernel it does if the variables sum to zero: only the intercept changes.
    """
    if isinstance(kernel, Linear):
        return is_balanced
    return isinstance(kernel, Kernel) and kernel.shift_invariant()


def evenly_spaced(X: AnyArray, count: int) -> AnyArray:
    """Return all the rows, or at least `count` and fewer than twice as many."""
    return X[:: max(X.shape[0] // count, 1)]


def median(rows: AnyArray) -> AnyArray:
    """Return the middle value of each column of a NumPy or JAX array."""
    # A mean would follow one outlier, and subtracting it would then wipe out every other row.
    return namespace(rows).sort(rows, axis=0)[len(rows) // 2].copy()


def find_centre(X: Matrix) -> Floats | None:
    """Return a point amid the rows, or `None` for the origin. Sparse rows stay sparse."""
    wanted = _CENTRE_ROWS
    if not is_sparse(X):
        wanted = min(wanted, max(_CENTRE_VALUES // X.shape[1], _FEWEST_ROWS))
    rows = evenly_spaced(X, wanted)
    if not is_sparse(X):
        middle = median(rows)
        return middle if middle.any() else None
    used, counts = np.unique(rows.indices, return_counts=True)
    full = used[counts == rows.shape[0]]
    # Indexing the columns would take memory for each of them, used or not.
    values = renumbered(rows, full)[:, :-1].toarray()
    middle = median(values)
    is_far = np.abs(middle) > _OFF_CENTRE * median(np.abs(values - middle))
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
