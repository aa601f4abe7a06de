"""Kernel values of binary features on a CPU, where a dot product is a count of shared bits.

The estimators read such rows as sparse ones. A traced program has fixed shapes and cannot see its
data, so it holds both formulas and chooses as it runs. Both give exactly the same dot products.
"""

from functools import partial
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from jaxsmo._util.arrays import rounded_up
from jaxsmo.engines.device.values import Computed, Dense, Times, weighted
from jaxsmo.kernels import Kernel

# The features in one integer.
_WORD = 32
# The widths of rows that gain. XLA would split a sum over more words, and store all of its terms.
WIDTHS = range(_WORD + 1, 32 * _WORD + 1)


def _is_binary(X: Array) -> Array:
    """Whether each column holds only 0 and 1, or only 0 and −1, as centring may leave it."""
    return (jnp.sign(X) == X).all() & (jnp.ptp(X, 0) <= 1).all()


def _packed(X: Array) -> Array:
    """Return the (n, words) bits that mark the non-zeros."""
    bits = jnp.pad(X != 0, [(0, 0), (0, rounded_up(X.shape[1], _WORD) - X.shape[1])])
    powers = jnp.uint32(1) << jnp.arange(_WORD, dtype=jnp.uint32)
    return (bits.reshape(len(X), -1, _WORD) * powers).sum(2, dtype=jnp.uint32)


class BitsOrRows(NamedTuple):
    """`Values` from the `words` if the rows are binary, and else those of `dense`."""

    dense: Computed
    words: Dense  # the rows as bits
    is_binary: Array  # ()

    @classmethod
    def of(cls, kernel: Kernel, table: Dense) -> Self:
        words = table._replace(rows=_packed(table.rows))
        return cls(Computed(kernel, table), words, _is_binary(table.rows))

    @property
    def dtype(self) -> Any:
        return self.dense.dtype

    @property
    def column_size(self) -> int:
        return 0

    def block_size(self, size: int) -> int:
        return self.dense.block_size(size)

    def _counted(self, rows: Array, columns: Array) -> Array:
        left, right = (self.words.take(index) for index in (rows, columns))
        # Fused with the gathers and the transpose, the count would not use vector instructions.
        operands = left, right.rows.T, right.squares
        left, words, squares = lax.optimization_barrier(operands)  # type: ignore[no-untyped-call]
        dots = lax.population_count(left.rows[:, :, None] & words).sum(1, dtype=jnp.int32)
        values = self.dense.kernel.from_dots(
            dots.astype(self.dtype), left.squares[:, None], squares[None]
        )
        return lax.stop_gradient(jnp.asarray(values, self.dtype))

    def between(self, rows: Array, columns: Array) -> Array:
        values: Array = lax.cond(self.is_binary, self._counted, self.dense.between, rows, columns)
        return values

    def columns(self, index: Array) -> Array:
        by_bits = partial(self._counted, jnp.arange(len(self.words.rows)))
        values: Array = lax.cond(self.is_binary, by_bits, self.dense.columns, index)
        return values

    def strip(self, rows: Array) -> Times:
        def by_bits(columns: Array, weights: Array) -> Array:
            return weighted(self._counted(rows, columns), weights)

        by_rows = self.dense.strip(rows)
        return lambda *tile: lax.cond(self.is_binary, by_bits, by_rows, *tile)
