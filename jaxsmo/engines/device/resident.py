"""Dense rows that go to the devices once, and are centred and cast there as they are read."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsmo._util.arrays import AnyArray, Floats, Indices, Matrix, as_dense, padded
from jaxsmo.engines.rows import DenseRows
from jaxsmo.gram.remote import DeviceMatrix
from jaxsmo.runtime.backend import Backend

# A table goes up in pieces of one shape, so that a new size compiles nothing: at most so many, of
# at least so many values, which repay a call.
_PIECES, _PIECE_VALUES = 16, 1 << 18
# An operand holds at most this many values, however wide the data.
_OPERAND_VALUES = 1 << 26


def _write_rows(spare: Array, values: Array, first: Array, width: Array) -> Array:
    """Write rows of `width` columns, which come one after another at the start of `values`."""
    rows, columns = jnp.ogrid[: len(values) // spare.shape[1], : spare.shape[1]]
    piece = jnp.where(columns < width, values[rows * width + columns], 0)
    return lax.dynamic_update_slice(spare, piece, (first, jnp.int32(0)))


def _zeros(*, shape: tuple[int, int]) -> Array:
    return jnp.zeros(shape, float)


def _padded_to(array: Array, *, shape: tuple[int, int]) -> Array:
    return jnp.pad(array, [(0, want - have) for want, have in zip(shape, array.shape, strict=True)])


def _values_from(X: Matrix, first: int, height: int, size: int) -> Floats:
    """Return `size` values that begin with so many rows, and are zero past the end of X."""
    if isinstance(X, np.ndarray) and X.flags.c_contiguous:
        values = X[first:].ravel()[:size]  # a view, which spares the host a copy
    else:
        rows = X[first : first + height]
        values = as_dense(rows).ravel()
    return values if len(values) == size else padded(values, size)


def _upload_part(X: Matrix, first: int, shape: tuple[int, int], backend: Backend) -> Array:
    """Return as many rows from the `first` on as `shape` has room for, on one device."""
    room, width = shape
    height = -(-room // min(max(room * width // _PIECE_VALUES, 1), _PIECES))
    table = backend.run(_zeros, shape=shape)
    for start in range(0, min(X.shape[0] - first, room), height):
        start = min(start, room - height)  # the last piece may overlap the one before
        values = _values_from(X, first + start, height, height * width)
        table = backend.run(_write_rows, table, values, np.int32(start), np.int32(X.shape[1]))
    return table


def upload(X: Matrix, shape: tuple[int, int], backend: Backend, *, by_rows: bool = False) -> Array:
    """Return X padded with zeros to `shape`: on every device, or split over them `by_rows`."""
    sharding = backend.sharding(is_split=by_rows)
    if isinstance(X, DeviceMatrix):
        table = X.backend.run(_padded_to, X.array, shape=shape)
        with backend.scope():
            moved: Array = jax.device_put(table, sharding)
        return moved
    height = sharding.shard_shape(shape)[0]
    parts = [
        _upload_part(X, by_rows * number * height, (height, shape[1]), backend.only(device))
        for number, device in enumerate(backend.devices)
    ]
    return jax.make_array_from_single_device_arrays(shape, sharding, parts)


def centred_rows(rows: Array, centre: Array, dtype: Any) -> Array:
    """Subtract the centre at its own precision, and only then cast."""
    return (rows.astype(centre.dtype) - centre).astype(dtype)


def _take(table: Array, centre: Array, index: Array, *, dtype: Any) -> Array:
    return centred_rows(table[index], centre, dtype)


def _squares(table: Array, centre: Array, *, dtype: Any) -> Array:
    return jnp.square(centred_rows(table, centre, dtype)).sum(1)


class ResidentRows(DenseRows):
    """The rows of X on an accelerator, in a `table` from `upload`."""

    def __init__(
        self,
        X: Matrix,
        table: Array,
        centre: Floats | None,
        dtype: type[np.floating],
        backend: Backend,
    ) -> None:
        super().__init__(X, centre, dtype, backend, width := table.shape[1])
        self._centre = padded(np.zeros(0) if centre is None else centre, width)
        self._table, largest = table, 32768
        while largest > 256 and largest * width > _OPERAND_VALUES:
            largest //= 2
        self.row_tiles, self.column_tiles = (largest // 4, largest), (largest // 32, largest // 8)

    def keep(self) -> Floats:
        squares = self.backend.run(_squares, self._table, self._centre, dtype=self.dtype)
        return np.asarray(squares, float)[: self.count]

    def take(self, index: Indices, size: int, used: int | None = None) -> AnyArray:
        index = padded(index, size, np.int32)
        return self.backend.run(_take, self._table, self._centre, index, dtype=self.dtype)

    take_columns = take
