"""Products K[rows, columns] @ weights whose cost follows the rows and columns that are in use.

Shapes are fixed inside a program, so the wanted rows and the non-zero weights are listed first,
and a loop visits only as many tiles as they fill. A problem that wants nothing has no tiles.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsmo._util.arrays import add_exactly, rounded_up
from jaxsmo.core.loops import each

# Takes (h,) rows, and returns a function from (w,) columns and weights to (h, ...) sums.
Strip = Callable[[Array], Callable[[Array, Array], Array]]


class Tile(NamedTuple):
    """The shape of the work in one turn of a product's loop."""

    height: int
    width: int
    strips: int  # sets of `height` rows side by side, which may belong to different problems


def listed(mask: Array, length: int) -> Array:
    """Return the places that an (m,) mask marks, padded to `length` with m."""
    places = jnp.where(mask, jnp.cumsum(mask, dtype=jnp.int32) - 1, length)
    index = jnp.arange(mask.size, dtype=jnp.int32)
    return jnp.full(length, mask.size, jnp.int32).at[places].set(index, mode="drop")


def picked(array: Array, places: Array) -> Array:
    """Return `array[places]` along the last axis, with zero for a place past the end."""
    return array.at[..., places].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def in_tiles(mask: Array, size: int) -> tuple[Array, Array]:
    """Return the marked places as (B, tiles, size), and the (B,) tiles that they fill."""
    count, length = mask.shape
    if size >= length:
        places = jnp.broadcast_to(jnp.arange(length, dtype=jnp.int32), (count, 1, length))
        return places, mask.any(1).astype(jnp.int32)
    places = jax.vmap(lambda own: listed(own, rounded_up(length, size)))(mask)
    return places.reshape(count, -1, size), (mask.sum(1, dtype=jnp.int32) + size - 1) // size


def product(
    strip: Strip, tile: Tile, rows: Array, is_wanted: Array, columns: Array, weights: Array
) -> Array:
    """Return the (B, r, ...) sums for a batch of B problems. Only the wanted ones are meaningful.

    `rows` (B, r) and `columns` (B, c) are numbers of data rows.
    """
    row_places, strips = in_tiles(is_wanted, tile.height)
    column_places, column_tiles = in_tiles(weights != 0, tile.width)
    columns, weights = (jax.vmap(picked)(side, column_places) for side in (columns, weights))
    strips *= column_tiles > 0
    ends = jnp.cumsum(strips)
    side_by_side = min(tile.strips, row_places.shape[0] * row_places.shape[1])
    like = jax.eval_shape(
        lambda: strip(picked(rows[0], row_places[0, 0]))(columns[0, 0], weights[0, 0])
    )

    def sum_strip(tiles: Array, owner: Array, places: Array) -> Array:
        times = strip(picked(rows[owner], places))
        if columns.shape[1] == 1:
            return times(columns[owner, 0], weights[owner, 0])

        def add(number: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            return add_exactly(*sums, times(columns[owner, number], weights[owner, number]))

        zeros = jnp.zeros(like.shape, like.dtype)
        total: Array = lax.fori_loop(jnp.int32(0), tiles, add, (zeros, zeros))[0]
        return total

    if row_places.shape[:2] == (1, 1):  # a loop over one strip would cost a GPU two waits
        return sum_strip(strips[0] * column_tiles[0], jnp.int32(0), row_places[0, 0])[None]

    def take_turn(turn: Array, out: Array) -> Array:
        # Spare places in the last turn repeat its last strip, which writes the same sums again.
        items = turn * side_by_side + jnp.arange(side_by_side, dtype=jnp.int32)
        items = jnp.minimum(items, ends[-1] - 1)
        owners = (items[:, None] >= ends).sum(1, dtype=jnp.int32)
        places = row_places[owners, items - (ends - strips)[owners]]
        sums = each(partial(sum_strip, column_tiles[owners].max()))(owners, places)
        return out.at[owners[:, None], places].set(sums, mode="drop")

    turns = (ends[-1] + side_by_side - 1) // side_by_side
    zeros = jnp.zeros((*rows.shape, *like.shape[1:]), like.dtype)
    out: Array = lax.fori_loop(jnp.int32(0), turns, take_turn, zeros)
    return out
