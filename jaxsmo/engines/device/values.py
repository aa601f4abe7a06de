"""Where the device engine's kernel values come from: computed from rows, or stored.

Each source is a pytree with the methods of `Values`. Rows and columns are named by number.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsmo._util.arrays import AnyArray
from jaxsmo.kernels import Kernel, Linear, dots

Times = Callable[[Array, Array], Array]


def rows_of(array: Array, index: Array) -> Array:
    """Return `array[index]` for numbers known to be in range."""
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def weighted(left: Array, right: Array) -> Array:
    """Return `left @ right` at full precision, for a matrix and a vector in either order."""
    return jnp.matmul(left, right, precision="highest")


class Values(Protocol):
    @property
    def dtype(self) -> Any: ...

    @property
    def column_size(self) -> int:
        """The values that each column of a product takes, or 0 if only the wanted rows count."""

    def block_size(self, size: int) -> int:
        """Return the values that the square of a working set of this `size` takes."""

    def between(self, rows: Array, columns: Array) -> Array:
        """Return the (a, b) values K[rows, columns]."""

    def strip(self, rows: Array) -> Times:
        """Return a function from (w,) columns and weights to K[rows, columns] @ weights."""


class Dense(NamedTuple):
    """Rows and their squared norms, which a tile then need not add up again."""

    rows: Array  # (n, d)
    squares: Array  # (n,)

    @classmethod
    def of(cls, rows: Array) -> Dense:
        return cls(rows, (rows * rows).sum(1))

    @property
    def dtype(self) -> Any:
        return self.rows.dtype

    def take(self, index: Array) -> Dense:
        return Dense(rows_of(self.rows, index), rows_of(self.squares, index))


class Uncentred(NamedTuple):
    """Rows as they were uploaded, which are centred and cast as they are read."""

    rows: Array  # (n, d)
    centre: AnyArray  # (d,) in the dtype that is wanted

    @property
    def dtype(self) -> Any:
        return self.centre.dtype

    def take(self, index: Array) -> Dense:
        return Dense.of(rows_of(self.rows, index).astype(self.dtype) - self.centre)


def evaluate(kernel: Kernel, left: Dense, right: Dense) -> Array:
    """Return the (a, b) kernel values as constants, whatever the kernel closes over."""
    with jax.default_matmul_precision("highest"):
        if kernel.uses_dots():
            squares = left.squares[:, None], right.squares[None]
            values = kernel.from_dots(dots(left.rows, right.rows), *squares)
        else:
            values = kernel(left.rows, right.rows)
    return lax.stop_gradient(jnp.asarray(values, left.dtype))


def times(kernel: Kernel, left: Dense, right: Dense, weights: Array) -> Array:
    """Return k(left, right) @ weights. The linear kernel needs no values for that."""
    if type(kernel) is Linear:
        return weighted(left.rows, weighted(weights, right.rows))
    return weighted(evaluate(kernel, left, right), weights)


class Computed(NamedTuple):
    """Values that are computed from dense rows whenever they are needed."""

    kernel: Kernel
    table: Dense | Uncentred

    @property
    def dtype(self) -> Any:
        return self.table.dtype

    @property
    def column_size(self) -> int:
        return 0

    def block_size(self, size: int) -> int:
        return size * max(size, self.table.rows.shape[1])

    def between(self, rows: Array, columns: Array) -> Array:
        return evaluate(self.kernel, self.table.take(rows), self.table.take(columns))

    def columns(self, index: Array) -> Array:
        """Return the (n, c) values of all the rows, which are read where they are."""
        assert isinstance(self.table, Dense)
        return evaluate(self.kernel, self.table, self.table.take(index))

    def strip(self, rows: Array) -> Times:
        left = self.table.take(rows)
        return lambda columns, weights: times(self.kernel, left, self.table.take(columns), weights)


class Stored(NamedTuple):
    """The whole matrix, by columns: row j of `matrix` is K[:, j]."""

    matrix: Array  # (n, n)

    @property
    def dtype(self) -> Any:
        return self.matrix.dtype

    @property
    def column_size(self) -> int:
        return len(self.matrix)

    def block_size(self, size: int) -> int:
        return size**2

    def between(self, rows: Array, columns: Array) -> Array:
        # A working set's square serves either way round, and reading along rows is far faster.
        places = (rows[:, None], rows[None]) if rows is columns else (columns[None], rows[:, None])
        index = self.matrix.at[places]
        return index.get(mode="promise_in_bounds", wrap_negative_indices=False)

    def strip(self, rows: Array) -> Times:
        return lambda columns, weights: rows_of(
            weighted(weights, rows_of(self.matrix, columns)), rows
        )


def _firsts(count: int, width: int) -> AnyArray:
    """Return where tiles begin. The last overlaps the one before, so that all have one shape."""
    return np.minimum(np.arange(0, count, width), count - width).astype(np.int32)


def stored_by_columns(
    columns: Callable[[Array], Array], count: int, width: int, dtype: Any
) -> Stored:
    """Compute the whole matrix, from a function that gives (count, width) whole `columns`."""
    tile = jnp.arange(min(width, count), dtype=jnp.int32)

    def write(matrix: Array, first: Array) -> tuple[Array, None]:
        return lax.dynamic_update_slice_in_dim(matrix, columns(first + tile).T, first, 0), None

    return Stored(lax.scan(write, jnp.empty((count, count), dtype), _firsts(count, len(tile)))[0])


def stored_by_squares(values: Values, count: int, side: int) -> Stored:
    """Compute the whole (count, count) matrix from one triangle of squares, up to this `side`."""
    squares = -(-count // side)
    tile = jnp.arange(-(-count // squares), dtype=jnp.int32)  # so that they hardly overlap

    def write(matrix: Array, corner: Array) -> tuple[Array, None]:
        top, left = corner
        square = values.between(top + tile, left + tile)
        matrix = lax.dynamic_update_slice(matrix, square, (top, left))
        return lax.dynamic_update_slice(matrix, square.T, (left, top)), None

    firsts = _firsts(count, len(tile))
    corners = firsts[np.transpose(np.triu_indices(len(firsts)))]
    return Stored(lax.scan(write, jnp.empty((count, count), values.dtype), corners)[0])
