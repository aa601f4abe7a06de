"""Other views of a CSR matrix: as dense rows, and with its columns renumbered."""

import numpy as np
from scipy import sparse

from jaxsmo._util.arrays import Floats, Indices, Matrix, is_sparse, slices

# Past this share of columns in use, dropping the others saves less than it costs.
_MOSTLY_USED = 0.75
# The same holds for up to so many columns, however few are in use.
_FEW_COLUMNS = 128
# So many dense values are compressed at a time, so that they stay in the processor's cache.
_CHUNK_VALUES = 1 << 18


class Densified:
    """A CSR matrix that is read as dense rows, a few at a time."""

    def __init__(self, X: Matrix) -> None:
        self.matrix, self.shape = X, X.shape

    def __getitem__(self, index: Indices | slice | tuple[Indices | slice, slice]) -> Floats:
        return np.asarray(self.matrix[index].toarray())


def renumbered(X: Matrix, vocabulary: Indices | None) -> Matrix:
    """Number the columns by a sorted `vocabulary`, with one last number for all the others.

    The spread side of a product must then use no others.
    """
    if vocabulary is None:
        return X
    place = np.searchsorted(vocabulary, X.indices[: X.nnz])
    is_known = np.append(vocabulary, vocabulary.dtype.type(-1))[place] == X.indices[: X.nnz]
    entries = X.data[: X.nnz], np.where(is_known, place, len(vocabulary)), X.indptr
    return type(X)(entries, shape=(X.shape[0], len(vocabulary) + 1))


def without_empty_columns(X: Matrix) -> tuple[Matrix, Indices | slice]:
    """Return X with only the columns that it uses, if that drops many, and which those are."""
    if not is_sparse(X) or X.shape[1] <= _FEW_COLUMNS:
        return X, slice(None)
    if X.shape[1] <= X.nnz:
        is_used = np.zeros(X.shape[1], bool)
        is_used[X.indices] = True
        if is_used.mean() > _MOSTLY_USED:
            return X, slice(None)
        used, places = np.flatnonzero(is_used), (np.cumsum(is_used) - 1)[X.indices]
    else:  # a pass over the columns would then cost more than sorting
        used, places = np.unique(np.append(X.indices, np.int32(0)), return_inverse=True)
    entries = X.data, places[: len(X.data)].astype(X.indptr.dtype), X.indptr
    return type(X)(entries, (X.shape[0], len(used))), used


def entries_of(starts: Indices, lengths: Indices) -> tuple[Indices, Indices]:
    """Return the row of each non-zero in some CSR rows, counted among those, and its place."""
    owner = np.repeat(np.arange(len(starts)), lengths)
    return owner, np.arange(len(owner)) + (starts - (lengths.cumsum() - lengths))[owner]


def compressed(X: Floats, centre: Floats | None = None) -> Matrix:
    """Return dense rows less a centre as CSR, several times as fast as SciPy's constructor."""
    width, parts = X.shape[1], []
    for rows in slices(len(X), max(_CHUNK_VALUES // width, 1)):
        places = np.flatnonzero(X[rows] != (0 if centre is None else centre))
        owners = places // width
        lengths = np.bincount(owners, minlength=rows.stop - rows.start)
        parts.append((X[rows].take(places), (places - owners * width).astype(np.int32), lengths))
    data, columns, lengths = map(np.concatenate, zip(*parts, strict=True))
    if centre is not None:
        data -= centre[columns]
    pointers = np.cumulative_sum(lengths, include_initial=True)
    index = sparse.get_index_dtype(maxval=len(data))
    return sparse.csr_array((data, columns, pointers.astype(index)), X.shape)
