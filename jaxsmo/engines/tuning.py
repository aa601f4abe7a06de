"""The device engine's constants that depend on the hardware, in one table for each platform."""

from typing import NamedTuple


class Pace(NamedTuple):
    """How much a round does for a working set that is only a part of its problem."""

    progress: float  # it is solved to this share of the gap
    steps: int  # or for this many steps
    newton_iterations: int  # of conjugate gradients on its free variables first; none if zero


class Tuning(NamedTuple):
    """Counts are of variables or kernel values. Costs are in nanoseconds, for float32."""

    whole: int  # the largest problem that is one working set
    grain: int  # a working set is a multiple of this
    working_sets: tuple[tuple[int, int], ...]  # from so many variables on, this size
    lanes: int  # working sets that are solved side by side
    pace: Pace
    pace_of_few: Pace | None  # for a batch of so few problems that steps and launches set its time
    tile_height: int  # rows
    tile_width: int  # columns
    tile_values: int  # in all the strips of one turn of a product's loop
    stored_rows: int  # the most whose matrix a pure function stores, which knows no budget
    stored_tile: int  # the side of the squares in which it is filled
    value_cost: float  # one kernel formula, and its share of a product
    column_cost: float  # one multiply-add inside a matrix product
    read_cost: float  # one stored value
    store_cost: float  # writing one value to memory that is new


# Timed on the benchmark's `functions` group, on two cores. A step costs in proportion to the
# working set, and tiles must stay in the second-level cache.
CPU = Tuning(
    whole=1536,
    grain=32,
    working_sets=((0, 512), (20_000, 1024), (40_000, 2048)),
    lanes=1,
    pace=Pace(0.15, 20_000, 0),
    pace_of_few=None,
    tile_height=1024,
    tile_width=128,
    tile_values=1 << 18,
    stored_rows=8192,
    stored_tile=512,
    value_cost=0.3,
    column_cost=0.005,
    read_cost=0.3,
    store_cost=2.5,
)

# Set by the estimates of `experiments.gpu_model` for an H100, and never yet timed on a card. The
# chain of steps and launches sets the time there, so tiles are large and rounds are few.
ACCELERATOR = Tuning(
    whole=1024,
    grain=128,
    working_sets=((0, 1024),),
    lanes=128,
    pace=Pace(0.15, 512, 0),
    pace_of_few=Pace(0.25, 352, 32),
    tile_height=65536,
    tile_width=512,
    tile_values=1 << 27,
    stored_rows=32768,
    stored_tile=4096,
    value_cost=0.0032,
    column_cost=0.00005,
    read_cost=0.0016,
    store_cost=0.0032,
)
