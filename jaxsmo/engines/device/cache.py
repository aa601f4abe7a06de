"""A cache of whole kernel columns inside a program, for wide rows whose matrix is not stored.

A free variable moves in many rounds, and needs the same column each time. The problems of a batch
share the cache, and each of them lists all the rows in order.
"""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from jaxsmo.core.loops import at, write
from jaxsmo.engines.device.products import in_tiles, picked

# Columns that are computed together. Most rounds lack only a few, and would pay for more.
_FETCHED = 32
# One pass over the running sum adds this many columns.
_STRIDE = 8


class ColumnCache(NamedTuple):
    """It has room for all the columns of a round, and is emptied when the new ones do not fit."""

    columns: Array  # (room + _FETCHED, n)
    slots: Array  # (n,) the row of `columns` that holds each column, or −1
    used: Array  # ()

    @classmethod
    def empty(cls, room: int, count: int, dtype: Any) -> Self:
        columns = jnp.zeros((room + _FETCHED, count), dtype)
        return cls(columns, jnp.full(count, -1, jnp.int32), jnp.int32(0))

    def holding(self, values: Any, index: Array, weights: Array) -> ColumnCache:
        """Add those of the `values.columns` at (q,) `index` whose weights are not zero."""
        count = len(self.slots)
        is_wanted = jnp.zeros(count, bool).at[index].max(weights != 0)
        fits = self.used + (is_wanted & (self.slots < 0)).sum() <= len(self.columns) - _FETCHED
        slots, used = jnp.where(fits, self.slots, -1), self.used * fits
        is_new = is_wanted & (slots < 0)
        (tiles,), (filled,) = in_tiles(is_new[None], _FETCHED)

        def fetch(number: Array, columns: Array) -> Array:
            new = values.columns(jnp.minimum(tiles[number], count - 1)).T
            return write(columns, new, used + number * _FETCHED, jnp.int32(0))

        columns = lax.fori_loop(jnp.int32(0), filled, fetch, self.columns)
        ends = used + jnp.cumsum(is_new, dtype=jnp.int32)
        return ColumnCache(columns, jnp.where(is_new, ends - 1, slots), ends[-1])

    def times(self, index: Array, weights: Array) -> Array:
        """Return the (n,) product with (q,) weights, whose columns it is `holding`."""
        (places,), (turns,) = in_tiles((weights != 0)[None], _STRIDE)
        slots, weights = picked(self.slots[index], places), picked(weights, places)

        def add(turn: Array, total: Array) -> Array:
            terms = zip(at(weights, turn), at(slots, turn), strict=True)
            return total + sum(weight * at(self.columns, slot) for weight, slot in terms)

        total: Array = lax.fori_loop(jnp.int32(0), turns, add, jnp.zeros_like(self.columns[0]))
        return total
