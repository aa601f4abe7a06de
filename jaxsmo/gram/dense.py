"""Dense rows, cut into fixed-size operands for the tile programs."""

from collections.abc import Iterator

import numpy as np

from jaxsmo._util.arrays import (
    AnyArray,
    Floats,
    Indices,
    Matrix,
    aligned,
    bucket,
    is_sparse,
    rounded_up,
    row_squares,
)
from jaxsmo.gram import bfloat16
from jaxsmo.gram.base import COLUMN_COST, VALUE_COST
from jaxsmo.gram.remote import RemoteMatrix
from jaxsmo.runtime.backend import Backend

# Values converted at a time, so that the float64 intermediate stays in the processor's cache.
_CHUNK_VALUES = 1 << 16
# From this width, coded rows gain more than they cost to make; so many rows suggest their step.
_WORTH_CODING, _STEP_ROWS = 64, 16
# Above this width a tile is dear enough for finer sizes to pay for their extra calls.
_WIDE = 512
# A tile's operand holds at most this many values, however wide the data.
_OPERAND_VALUES = 1 << 23
# Past this width, that leaves a tile too few rows for an efficient matrix product.
_VERY_WIDE = _OPERAND_VALUES // 256


def standard_width(width: int) -> int:
    """Round a number of columns up a little, so that tables of similar width share programs."""
    grain = 8 if width <= 64 else max(16, bucket(width, 1) // 64)
    return int(rounded_up(width, grain))


class DenseRows:
    """Rows less a centre, in a working dtype. The subtraction comes first, in float64.

    Columns of zeros bring them to `width`.
    """

    def __init__(
        self,
        X: Matrix,
        centre: Floats | None,
        dtype: type[np.floating],
        backend: Backend,
        width: int,
    ) -> None:
        self.X, self.centre, self.dtype, self.backend = X, centre, dtype, backend
        self.count, self.width = X.shape[0], width
        self._table: AnyArray = None
        self._step: np.float32 | None = None  # if the table holds codes
        largest = 2048 if self.width > _WIDE else 4096
        while largest > 256 and largest * self.width > _OPERAND_VALUES:
            largest //= 2
        self.row_tiles: tuple[int, ...] = (largest // 4, largest)
        self.column_tiles: tuple[int, ...] = (largest // 32, largest // 8)
        # Column tiles prepared together and summed on the device. It bounds memory and rounding.
        self.panel = 8
        self.is_very_wide = (
            backend.is_cpu and width > _VERY_WIDE and not isinstance(X, RemoteMatrix)
        )
        if self.is_very_wide:
            height = bucket(_OPERAND_VALUES // (2 * width), 1)
            self.row_tiles, self.column_tiles = (height,), (max(height // 4, 1),)
            self.panel = 4

    @property
    def cost(self) -> float:
        """Nanoseconds to produce one value."""
        columns = self.width * (1 if self._step is None else bfloat16.SPEED_UP)
        return (VALUE_COST + COLUMN_COST * columns) * np.dtype(self.dtype).itemsize / 4

    def _chunks(self, index: Indices | None) -> Iterator[tuple[slice, Floats]]:
        """Yield the float64 rows `index`, or all, less the centre and a few at a time."""
        count = self.count if index is None else len(index)
        step = max(_CHUNK_VALUES // self.width, 1)
        for start in range(0, count, step):
            part = slice(start, min(start + step, count))
            rows = self.X[part if index is None else index[part]]
            rows = rows.toarray() if is_sparse(rows) else rows
            yield part, rows if self.centre is None else rows - self.centre

    def _convert(self, index: Indices | None, out: Floats) -> None:
        for part, rows in self._chunks(index):
            out[part, : rows.shape[1]] = rows
            out[part, rows.shape[1] :] = 0

    def keep(self) -> Floats:
        """Convert all the rows once, for repeated use; return their squared norms."""
        if (coded_squares := self._keep_codes()) is not None:
            return coded_squares
        self._table = table = aligned((self.count, self.width), self.dtype)
        self._convert(None, table)
        return np.asarray(row_squares(table), float)

    def _keep_codes(self) -> Floats | None:
        is_plain = self.backend.is_cpu and self.dtype is np.float32
        if not (is_plain and self.width >= _WORTH_CODING and self.count):
            return None
        _, sample = next(self._chunks(np.arange(0, self.count, -(-self.count // _STEP_ROWS))))
        if (step := bfloat16.guess_step(sample)) is None:
            return None
        table, squares = aligned((self.count, self.width), bfloat16.CODE, zero=True), []
        for part, rows in self._chunks(None):
            if (found := bfloat16.encode(rows, step, table[part, : rows.shape[1]])) is None:
                return None
            squares.append(found)
        self._table, self._step = table, np.float32(step)
        return np.concatenate(squares)

    def take(self, index: Indices, size: int, used: int | None = None) -> AnyArray:
        """Return the rows `index` as a (size, d) operand. Padding is finite, up to row `used`."""
        count = len(index)
        is_run = count == size and index[-1] - index[0] == size - 1 and (np.diff(index) == 1).all()
        if self._table is None:
            out = aligned((size, self.width), self.dtype)
            self._convert(index, out)
        elif is_run:
            out = self._table[index[0] : index[0] + size]
        else:
            out = aligned((size, self.width), self._table.dtype)
            np.take(self._table, index, axis=0, out=out[:count], mode="clip")
        out[count:used] = out[0]
        return out if self._step is None else bfloat16.Coded(out, self._step)

    def strip(self, index: Indices, columns: slice) -> Floats:
        """Return some columns of the rows `index`, on a CPU, without padding."""
        columns = slice(*columns.indices(self.X.shape[1]))
        is_run = (np.diff(index) == 1).all()  # a view then needs no copy
        rows = slice(index[0], index[-1] + 1) if is_run else index
        if self._table is not None:
            part = self._table[rows, columns]
            return np.asarray(
                part if self._step is None else bfloat16.decoded(bfloat16.Coded(part, self._step))
            )
        part = self.X[rows, columns]
        part = part.toarray() if is_sparse(part) else part
        part = part if self.centre is None else part - self.centre[columns]
        return np.asarray(part, self.dtype)

    # Either side of a dense tile has the same form.
    take_columns = take

    def combine(self, index: Indices, weights: Floats, size: int) -> AnyArray:
        """Return the p weighted sums of some rows, for (c, p) weights, as a column operand."""
        sums = np.zeros((size, self.width))
        step = self.row_tiles[-1]
        for start in range(0, len(index), step):
            part = index[start : start + step]
            rows = np.asarray(bfloat16.decoded(self.take(part, bucket(len(part), 64))))[: len(part)]
            # For one vector `einsum` spares waking BLAS's threads, which would compete with XLA's.
            sums[: weights.shape[1]] += np.einsum(
                "cp,cd->pd", weights[start : start + step], rows, optimize=weights.shape[1] > 1
            )
        return sums.astype(self.dtype)
