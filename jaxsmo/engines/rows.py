"""Dense rows, cut into fixed-size operands for the tile programs."""

from collections.abc import Iterator

import numpy as np

from jaxsmo._util.arrays import (
    AnyArray,
    Floats,
    Indices,
    Matrix,
    aligned,
    as_dense,
    bucket,
    rounded_up,
    row_squares,
    slices,
)
from jaxsmo.engines.cpu import codes
from jaxsmo.engines.tuning import CPU_COSTS, CPU_TILES
from jaxsmo.gram.external import weighed
from jaxsmo.gram.remote import RemoteMatrix
from jaxsmo.runtime.backend import Backend

# So many values are converted at a time, so that their float64 form stays in the cache.
_CHUNK_VALUES = 1 << 16
# The step of coded rows is guessed from so many of them.
_STEP_ROWS = 16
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

    Columns of zeros bring them to `width`. An *operand* is some of the rows, padded to one of the
    sizes in `row_tiles` or `column_tiles` so that few programs are compiled.
    """

    # The rows that these will be multiplied with, if others. Their code is the only one of use.
    partner: DenseRows | None = None
    _code: codes.Code | None = None  # if the table holds codes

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
        largest = 4096
        while largest > 256 and largest * self.width > _OPERAND_VALUES:
            largest //= 2
        self.row_tiles: tuple[int, ...] = (largest // 4, largest)
        self.column_tiles: tuple[int, ...] = (largest // 128, largest // 32, largest // 8)
        # So many column tiles are summed on the device at a time, to bound memory and rounding.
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
        column = CPU_COSTS.coded_column if self._code else CPU_COSTS.column
        return (CPU_COSTS.value + column * self.width) * np.dtype(self.dtype).itemsize / 4

    def _chunks(self, index: Indices | None) -> Iterator[tuple[slice, Floats]]:
        """Yield the float64 rows `index`, or all, less the centre and a few at a time."""
        count = self.count if index is None else len(index)
        for part in slices(count, max(_CHUNK_VALUES // self.width, 1)):
            rows = self.X[part if index is None else index[part]]
            rows = as_dense(rows)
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

    def _guess_code(self) -> codes.Code | None:
        is_plain = self.backend.is_cpu and self.dtype is np.float32
        if not (is_plain and self.width >= CPU_TILES.coded_from and self.count):
            return None
        _, sample = next(self._chunks(np.arange(0, self.count, -(-self.count // _STEP_ROWS))))
        return codes.guess(sample, self.centre, self.width)

    def _keep_codes(self) -> Floats | None:
        if (code := self.partner._code if self.partner else self._guess_code()) is None:
            return None
        table = aligned((self.count, self.width), codes.DTYPE, zero=True)
        sums = np.zeros((self.count, 2), code.offsets.dtype)
        for part, rows in self._chunks(None):
            if not codes.encode(rows, code, table[part, : rows.shape[1]], sums[part]):
                return None
        self._table, self._sums, self._code = table, sums, code
        return np.asarray(sums[:, 0] * np.float64(code.step**2))

    def take(self, index: Indices, size: int, used: int | None = None) -> AnyArray:
        """Return the rows `index` as a (size, d) operand. Padding is finite, up to row `used`."""
        count = len(index)
        if self._table is None:
            out = aligned((size, self.width), self.dtype)
            self._convert(index, out)
        elif count == size and (np.diff(index) == 1).all():  # a view then needs no copy
            out = self._table[index[0] : index[0] + size]
        else:
            out = aligned((size, self.width), self._table.dtype)
            np.take(self._table, index, axis=0, out=out[:count], mode="clip")
        out[count:used] = out[0]
        if not self._code:
            return out
        sums = np.empty((size, 2), self._sums.dtype)
        sums[:count], sums[count:] = self._sums[index], self._sums[index[0]]
        return codes.Coded(out, sums, self._code.for_programs())

    def strip(self, index: Indices, columns: slice) -> Floats:
        """Return some columns of the rows `index`, on a CPU, without padding."""
        columns = slice(*columns.indices(self.X.shape[1]))
        is_run = (np.diff(index) == 1).all()  # a view then needs no copy
        rows = slice(index[0], index[-1] + 1) if is_run else index
        if self._table is not None:
            part = self._table[rows, columns]
            if not self._code:
                return np.asarray(part)
            step, offsets = self._code.for_programs()
            return np.asarray(
                codes.decoded(codes.Coded(part, None, codes.Code(step, offsets[columns])))
            )
        part = self.X[rows, columns]
        part = as_dense(part)
        part = part if self.centre is None else part - self.centre[columns]
        return np.asarray(part, self.dtype)

    # Either side of a dense tile has the same form.
    take_columns = take

    def combine(self, index: Indices, weights: Floats, size: int) -> AnyArray:
        """Return the p weighted sums of some rows, for (c, p) weights, as a column operand."""
        sums = np.zeros((size, self.width))
        for part in slices(len(index), self.row_tiles[-1]):
            count = part.stop - part.start
            rows = np.asarray(codes.decoded(self.take(index[part], bucket(count, 64))))
            sums[: weights.shape[1]] += weighed(rows[:count].T, weights[part]).T
        return sums.astype(self.dtype)
