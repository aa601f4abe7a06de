"""The constants that depend on the hardware, in tables for each platform."""

import math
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
    side_by_side: int  # working sets that are solved side by side
    pace: Pace
    pace_of_few: Pace | None  # for a batch of so few problems that steps and launches set its time
    tile_height: int  # rows
    tile_width: int  # columns
    tile_values: int  # in all the strips of one turn of a product's loop
    stored_rows: int  # the most whose matrix a pure function stores, which knows no budget
    stored_tile: int  # the side of the squares in which it is filled
    cache_bytes: int  # of a pure function's cache of columns, if it stores no matrix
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
    side_by_side=1,
    pace=Pace(0.15, 20_000, 0),
    pace_of_few=None,
    tile_height=1024,
    tile_width=128,
    tile_values=1 << 18,
    stored_rows=8192,
    stored_tile=384,
    cache_bytes=1 << 29,
    value_cost=0.3,
    column_cost=0.005,
    read_cost=0.3,
    store_cost=1.5,
)

# Set by the estimates of `experiments.gpu_model` for an H100, and never yet timed on a card. The
# chain of steps and launches sets the time there, so tiles are large and rounds are few.
ACCELERATOR = Tuning(
    whole=1024,
    grain=128,
    working_sets=((0, 1024),),
    side_by_side=128,
    pace=Pace(0.15, 512, 0),
    pace_of_few=Pace(0.25, 352, 32),
    tile_height=65536,
    tile_width=512,
    tile_values=1 << 27,
    stored_rows=32768,
    stored_tile=4096,
    cache_bytes=0,
    value_cost=0.0032,
    column_cost=0.00005,
    read_cost=0.0016,
    store_cost=0.0032,
)


class Costs(NamedTuple):
    """Nanoseconds on a CPU, by which the host chooses between ways to get the same values."""

    value: float  # one float32 kernel formula, and its share of a sum
    column: float  # one multiply-add inside a float32 matrix product
    coded_column: float  # the same on coded rows
    term: float  # one column of a kernel that `is_termwise`
    sparse_value: float  # one value of two sparse rows
    nonzero: float  # and each non-zero of the first of them
    narrow_nonzero: float  # one non-zero of narrow rows, whose values cost `value` besides
    call: float  # the round trips to the device, and the padding, of one small product
    outputs: float  # weighing one value for several outputs in place of one
    output: float  # and each of those outputs
    gather: float  # one stored value, read from a scattered place
    lookup: float  # one float64 value, from a search's stored dot products
    worth_caching: float  # a value that costs more repays storing it in memory that is new
    worth_float32: float  # a prediction that costs more repays float32's compilation and recheck
    numpy_value: float  # one float64 kernel formula in NumPy, and for each entry of a vector:
    numpy_column: float  # in a matrix product
    numpy_term: float  # in a sum of terms
    numpy_nonzero: float  # in a sparse product
    numpy_densified: float  # if sparse rows must be made dense


class Tiles(NamedTuple):
    """How a CPU computes the values that the host asks for. Shapes are (rows, columns)."""

    narrow: int  # data columns up to which the inner loop computes the kernel rows that it needs
    coded_from: int  # data columns from which coded rows repay their conversion
    threaded: int  # data columns up to which each core does best on rows of its own
    threaded_shape: tuple[int, int]  # of such a core's tile, which stays in its second-level cache
    spread_shape: tuple[int, int]  # of the smallest tile that XLA spreads over the cores
    low_rows: int  # rows up to which a tile of 128, on one core, loses less than that one pads
    block: int  # the side of the smallest square on which a matrix product nears its full rate
    sparse: int  # sparse rows that are made dense at a time, and stay in the second-level cache
    sparse_narrow: int  # data columns up to which twice as many stay, and sparse rows are narrow
    strip: tuple[int, int]  # the shape of the pieces in which a stored matrix is mirrored


# For two AMD EPYC cores with AVX-512. To retune them, time the benchmark's groups `binary` and
# `one-vs-one` for dense rows, `sparse` for sparse ones, `batched` for calls, and `prediction`.
CPU_COSTS = Costs(
    value=0.2,
    column=0.0043,
    coded_column=0.002365,
    term=0.012,
    sparse_value=1.4,
    nonzero=0.05,
    narrow_nonzero=0.025,
    call=300e3,
    outputs=0.06,  # satimage-grid takes 1.09 times as long if values are only counted
    output=0.008,
    gather=1.3,
    lookup=2.1,
    worth_caching=1.9,
    worth_float32=5e6,
    numpy_value=3.0,
    numpy_column=0.04,
    numpy_term=1.5,
    numpy_nonzero=0.4,
    numpy_densified=30.0,
)
CPU_TILES = Tiles(
    narrow=48,  # letter, satimage
    coded_from=64,  # dna, mnist
    threaded=256,  # a9a, w8a
    threaded_shape=(256, 128),  # ijcnn1, cod-rna
    spread_shape=(1024, 128),  # w8a, fashion
    low_rows=640,  # mnist, which takes 1.29 times as long without
    block=256,  # a9a
    sparse=128,  # reuters
    sparse_narrow=384,  # a9a, w8a
    strip=(512, 128),  # mnist
)


class HostDrivers(NamedTuple):
    """The sizes that the small-problem solver and the block driver work in."""

    whole_sizes: tuple[int, ...]  # variables of a problem that is one block; the last is the limit
    block_sizes: tuple[int, ...]  # variables of a working set, whose steps cost in proportion
    threaded_values: int  # kernel values of small problems, below which threads do not pay
    store_cost: float  # nanoseconds to put a float64 value into memory that is new to the process
    tiny_batch: int  # tiny problems in a call, and the fewest that repay a program of their own
    tiny_variables: int  # past this, a problem's matrix leaves the processor's cache
    tiny_columns: int  # past this, sharing kernel values beats computing each problem's own
    tiny_grain: int  # variables to a multiple of which they are padded on a CPU
    pair_sizes: tuple[int, ...]  # variables of one fit's tiny problems; the last is the limit
    threaded_pairs: int  # kernel values that they read, below which threads do not pay
    fewest_pairs: int  # the fewest that repay a call
    seeded_variables: int  # the most of a fold that joins such a call with only its likely vectors
    call_values: int  # the most kernel values in one call on an accelerator
    call_blocks: int  # and the most blocks


# Timed on two cores: the `tiny` entries on the benchmark's `permutation`, `threaded_values` on
# `letter-500`, and the other sizes on the `main` group. The last two bound an accelerator's memory.
HOST_DRIVERS = HostDrivers(
    whole_sizes=(128, 256, 384, 512, 768, 1024, 1280, 1536),
    block_sizes=(256, 512, 1024, 2048),
    threaded_values=1 << 21,
    store_cost=1.0,
    tiny_batch=128,
    tiny_variables=384,
    tiny_columns=200,
    tiny_grain=16,
    pair_sizes=(16, 32, 48, 64, 96, 128, 192),
    threaded_pairs=1 << 15,
    fewest_pairs=3,
    seeded_variables=2048,
    call_values=1 << 26,
    call_blocks=64,
)


class LinearTuning(NamedTuple):
    """The linear solver's constants. Costs are in nanoseconds."""

    dense_cost: tuple[float, float]  # of one stored value in a step: in all, and for each problem
    sparse_cost: tuple[float, float]  # the same for one non-zero
    vector_cost: float  # of one variable or weight of one problem in a step
    step_cost: float  # of a step, however small
    batch_values: int  # variables and weights of all the problems in a batch
    worth_shrinking: float  # stored values from which rows far from the margin are left out


# Timed on the benchmark's `liblinear` group, on two cores.
CPU_LINEAR = LinearTuning((0.1, 0.02), (1.0, 0.2), 1.5, 6e4, 1 << 21, 1 << 15)
# Reckoned from an H100's memory bandwidth and the cost of its launches, and not timed on a card.
ACCELERATOR_LINEAR = LinearTuning((0.004, 0.0001), (0.01, 0.004), 0.03, 2e5, 1 << 25, math.inf)
