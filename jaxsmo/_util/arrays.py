"""Array types and host allocation shared by every layer."""

import functools
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

type Floats = NDArray[Any]  # float64, or float32 for kernel values
type Indices = NDArray[Any]
type Mask = NDArray[np.bool_]
# A NumPy or JAX array. Code that takes one serves the host and the device alike.
type AnyArray = Any
# A 2-D NumPy array, or a SciPy CSR matrix without duplicate entries.
type Matrix = Any

# XLA reads a host array in place only when it starts on such a boundary.
_ALIGNMENT = 64


def namespace(array: AnyArray) -> Any:
    """Return `numpy` or `jax.numpy`, whichever `array` belongs to."""
    return array.__array_namespace__()


def is_sparse(X: Matrix) -> bool:
    """Tell a CSR matrix from a dense one without importing SciPy."""
    return hasattr(X, "indptr")


def as_dense(X: Matrix) -> NDArray[Any]:
    return np.asarray(X.toarray() if is_sparse(X) else X)


def row_count(X: Any) -> int:
    """Count the rows of an array, a sparse matrix or a list of objects."""
    return int(X.shape[0]) if hasattr(X, "shape") else len(X)


def select(X: Any, index: Indices) -> Any:
    """Return some rows of an array, a sparse matrix, a data frame or a list of objects."""
    if isinstance(X, list):
        return [X[i] for i in index]
    return X.iloc[index] if hasattr(X, "iloc") else X[index]


def row_squares(X: Matrix) -> Floats:
    """Return the (n,) squared norms of the rows, without a dense copy."""
    if not is_sparse(X):
        return np.asarray(np.einsum("nd,nd->n", X, X))
    data, squares = X.data[: X.nnz], np.zeros(X.shape[0])
    is_used = X.indptr[1:] > X.indptr[:-1]
    squares[is_used] = np.add.reduceat(data * data, X.indptr[:-1][is_used])
    return squares


def aligned(shape: tuple[int, ...], dtype: DTypeLike, *, zero: bool = False) -> NDArray[Any]:
    """Allocate an array that a CPU program reads without a copy.

    Pages that are never written cost no memory.
    """
    size = np.dtype(dtype).itemsize
    for length in shape:
        size *= int(length)
    raw = (np.zeros if zero else np.empty)(size + _ALIGNMENT, np.uint8)
    start = -raw.__array_interface__["data"][0] % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


@functools.cache
def retain_freed_memory() -> None:
    """Spare a fit some ten thousand page faults on its operands.

    glibc returns freed memory to the system unless it has seen a larger array freed, of up to
    32 MB. So this frees one, untouched.
    """
    np.empty(30 << 20, np.uint8)


def padded(array: NDArray[Any], length: int, dtype: DTypeLike | None = None) -> NDArray[Any]:
    """Extend the first axis to `length` with zeros."""
    out = np.zeros((length, *array.shape[1:]), dtype or array.dtype)
    out[: len(array)] = array
    return out


def add_exactly(total: AnyArray, excess: AnyArray, term: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Add a term to Kahan's sum, whose `total` is too large by its `excess`."""
    following = total + (term - excess)
    return following, following - total - (term - excess)


def rounded_up(count: AnyArray, grain: int) -> AnyArray:
    """Return the least multiple of `grain` that holds `count`."""
    return -(-count // grain) * grain


def slices(count: int, size: int) -> list[slice]:
    """Cut `count` items into consecutive runs of `size`, of which the last may be shorter."""
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def bucket(count: int, smallest: int, factor: int = 2) -> int:
    """Round `count` up to `smallest` times a power of `factor`, so that programs are reused."""
    while smallest < count:
        smallest *= factor
    return smallest


def capacity(count: int) -> int:
    """Round a length on a device up to 128 times a power of two, or to midway between two such."""
    size = bucket(count, 128)
    return 3 * size // 4 if size > 256 and 4 * count <= 3 * size else size


def fitting(count: int, sizes: tuple[int, ...]) -> int:
    """Return the first of the ascending `sizes` that holds `count`, or else the last."""
    return next((size for size in sizes if size >= count), sizes[-1])
