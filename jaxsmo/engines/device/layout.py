"""The shapes of the engine's programs, and whether storing the kernel matrix pays."""

from typing import Any, NamedTuple

import numpy as np

from jaxsmo._util.arrays import bucket, rounded_up
from jaxsmo.engines.device.products import Tile
from jaxsmo.engines.device.target import Target
from jaxsmo.engines.device.values import Values
from jaxsmo.engines.tuning import Pace, Tuning
from jaxsmo.kernels import Kernel, is_built_in, parts

# About how many columns a problem computes in all, for each of its rows and at most. A variable
# counts each time that it moves.
_COLUMNS_PER_ROW, _USUAL_COLUMNS = 4, 10_000
# In multiply-adds: one column of a termwise kernel, and a user's formula.
_TERM_WORK, _UNKNOWN_WORK = 3, 200
# Past this many problems, reading their squares for a Newton step costs more than it saves.
_FEW_PROBLEMS = 4
# A cache is of use only if it holds the columns of so many rounds.
_CACHED_ROUNDS = 2
# A tile has at least this many rows and columns, however much memory each of them takes.
_NARROWEST = 8


class Layout(NamedTuple):
    """What is fixed when a program is compiled."""

    target: Target
    size: int  # of a working set
    side_by_side: int  # working sets in a round
    pace: Pace
    tile: Tile
    shrinks: bool
    cached: int  # columns in a `ColumnCache`, or 0 for none


def tile_for(tuning: Tuning, length: int, dtype: Any, column_size: int = 0) -> Tile:
    """Return the tile for products over a problem's `length` rows. See `Values.column_size`."""
    budget = tuning.tile_values * 4 // np.dtype(dtype).itemsize
    height = length if column_size else min(tuning.tile_height, length)
    taken = column_size or height
    width = min(tuning.tile_width, max(bucket(budget // taken + 1, 1) // 2, _NARROWEST))
    return Tile(height, width, min(max(budget // (taken * width), 1), tuning.side_by_side))


def lay_out(
    target: Target,
    values: Values,
    shape: tuple[int, int],
    length: int,
    *,
    may_shrink: bool = True,
    may_cache: bool = False,
) -> Layout:
    """Return the layout for a (problems, variables) batch, each over `length` rows."""
    tuning, (count, variables) = target.tuning, shape
    pace = (tuning.pace_of_few if count <= _FEW_PROBLEMS else None) or tuning.pace
    if variables <= tuning.whole:
        size = rounded_up(variables, tuning.grain)
    else:
        size = max(size for fewest, size in tuning.working_sets if variables >= fewest)
    tile = tile_for(tuning, length, values.dtype, values.column_size)
    side_by_side = min(max(tuning.tile_values // values.block_size(size), 1), tuning.side_by_side)
    room = min(tuning.cache_bytes // (length * np.dtype(values.dtype).itemsize), length)
    cached = room if may_cache and room >= _CACHED_ROUNDS * side_by_side * size else 0
    # A cached column is whole, so shrinking would save nothing.
    shrinks = may_shrink and length > tile.height and not cached
    return Layout(target, size, side_by_side, pace, tile, shrinks, cached)


def work_per_value(kernel: Kernel, width: int) -> float:
    """Return about how many multiply-adds of a matrix product one value costs."""
    if not is_built_in(kernel):
        return width + _UNKNOWN_WORK
    return width * (1 + _TERM_WORK * sum(part.is_termwise for part in parts(kernel)))


def is_worth_storing(tuning: Tuning, rows: int, work: float, lengths: list[int]) -> bool:
    """Whether to compute all values of so many `rows` once, for problems over `lengths` of them."""
    cost = tuning.value_cost + tuning.column_cost * work
    # A stored column is read whole, however few of its rows a problem has.
    saving = sum(
        min(_COLUMNS_PER_ROW * length, _USUAL_COLUMNS) * (length * cost - rows * tuning.read_cost)
        for length in lengths
    )
    return saving > rows**2 * (cost / 2 + tuning.store_cost)
