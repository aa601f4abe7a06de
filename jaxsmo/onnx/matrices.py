"""Sums over the columns between a tile's rows and those of a stored matrix, dense or sparse."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from jaxsmo._util.arrays import Floats, Matrix, as_dense, is_sparse
from jaxsmo.onnx.graph import Tensor, joined

Term = Callable[[Tensor, Tensor], Tensor]

# A matrix product with a stored zero costs about this share of a gathered entry's time.
_DENSE_SHARE = 1 / 32
# The same for a term that is not a product.
_DENSE_SHARE_OF_TERMS = 1 / 4
# Past this many values, the size of the file counts for more than the speed.
_LARGE = 1 << 25


def as_array(rows: Tensor, matrix: Matrix) -> Floats:
    """Make a matrix dense, unless it would not fit in the graph of `rows`."""
    rows.graph.check_room(8 * matrix.shape[0] * matrix.shape[1])
    return as_dense(matrix)


def _without_unused_columns(rows: Tensor, matrix: Matrix) -> tuple[Tensor, Matrix]:
    used, places = np.unique(matrix.indices, return_inverse=True)
    if not len(used):  # ONNX Runtime cannot multiply matrices without columns.
        return rows.take([0]), sparse.csr_array((matrix.shape[0], 1))
    if len(used) == matrix.shape[1]:
        return rows, matrix
    shape = matrix.shape[0], len(used)
    return rows.take(used), sparse.csr_array((matrix.data, places, matrix.indptr), shape)


def _weighed(weights: Floats, terms: Tensor) -> Tensor:
    """Add (b, d, n) terms along their middle axis, with (d,) or (b, d) weights."""
    return (terms.graph.constant(weights[..., None, :]) @ terms).indexed("Squeeze", [1])


def _is_full(matrix: Matrix, share: float) -> bool:
    size = matrix.shape[0] * matrix.shape[1]
    return not matrix.nnz or matrix.nnz >= (share if size <= _LARGE else 1 / 2) * size


def _over_entries(
    rows: Tensor, matrix: Matrix, summed: Callable[[Tensor, Floats, np.ndarray], Tensor]
) -> Tensor:
    """Return (n, m) sums over the stored entries of a sparse matrix's rows.

    ONNX has no sparse product, so rows of about one length are padded with zeros to form blocks.
    `summed` gets a block's (b, length, n) values of the tile, and its (b, length) entries and
    their columns. It returns (b, n) sums.
    """
    lengths, by_column = np.diff(matrix.indptr), rows.op("Transpose")
    groups, blocks = np.ceil(2 * np.log2(np.maximum(lengths, 1))), []
    for group in np.unique(groups):
        members = np.flatnonzero(groups == group)[:, None]
        steps = np.arange(max(lengths[members].max(), 1))
        places = np.minimum(matrix.indptr[members] + steps, matrix.nnz - 1)
        entries = np.where(steps < lengths[members], matrix.data[places], 0)
        columns = matrix.indices[places]
        rows.graph.holds(places.size, is_product=True)
        gathered = by_column.take(rows.graph.constant(columns, np.int32), axis=0)
        blocks.append(summed(gathered, entries, columns))
    order = np.argsort(groups, kind="stable").argsort()
    return joined(blocks, axis=0).take(order, axis=0).op("Transpose")


def products(rows: Tensor, matrix: Matrix) -> Tensor:
    """Return the (n, m) dot products with the rows of an (m, d) matrix."""
    rows.graph.holds(max(matrix.shape), is_product=True)
    if is_sparse(matrix):
        rows, matrix = _without_unused_columns(rows, sparse.csr_array(matrix))
        if not _is_full(matrix, _DENSE_SHARE):
            return _over_entries(rows, matrix, lambda x, entries, _: _weighed(entries, x))
    return rows @ as_array(rows, matrix).T


def summed(term: Term, weights: Floats, rows: Tensor, matrix: Matrix) -> Tensor:
    """Return the (n, m) sums Σₖ weightsₖ term(rowₖ, matrixₖ), for one weight or (d,) of them."""
    graph, weights = rows.graph, np.broadcast_to(weights, matrix.shape[1])
    if not is_sparse(matrix) or _is_full(matrix, _DENSE_SHARE_OF_TERMS):
        columns = graph.constant(as_array(rows, matrix).T)
        graph.holds(matrix.shape[0] * matrix.shape[1])
        terms = term(rows.indexed("Unsqueeze", [2]), columns)
        return _weighed(weights, terms)
    zero = graph.constant(0)

    def changes(values: Tensor, entries: Floats, columns: np.ndarray) -> Tensor:
        stored = graph.constant(entries[..., None])
        return _weighed(weights[columns], term(values, stored) - term(values, zero))

    graph.holds(matrix.shape[1])
    return term(rows, zero) @ weights[:, None] + _over_entries(rows, matrix, changes)
