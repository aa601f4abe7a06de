"""Other views of a CSR matrix: as dense rows, and with its columns renumbered."""

import numpy as np

from jaxsmo._util.arrays import Floats, Indices, Matrix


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
    is_known = np.append(vocabulary, -1)[place] == X.indices[: X.nnz]
    entries = X.data[: X.nnz], np.where(is_known, place, len(vocabulary)), X.indptr
    return type(X)(entries, shape=(X.shape[0], len(vocabulary) + 1))
