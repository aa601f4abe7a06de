"""Every choice of how to solve: on which device, by which path, and how a search shares work.

Each choice is a table whose rows are read from the top. A row says when it applies and why, and
`verbose=True` prints those reasons. Nothing here solves anything.
"""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxsmo._util.arrays import Floats, Indices, Mask, is_sparse
from jaxsmo._util.forks import is_xla_lost
from jaxsmo.engines import blocks, tiny
from jaxsmo.engines.cpu.sparse import sparse_cost
from jaxsmo.engines.cpu.store import SIDE
from jaxsmo.engines.device.linear import DeviceLinearEngine
from jaxsmo.engines.device.supply import can_supply
from jaxsmo.engines.linear import LinearEngine
from jaxsmo.engines.several_hosts import HostsMatrix
from jaxsmo.engines.source import Source
from jaxsmo.engines.tuning import CPU, HOST_DRIVERS
from jaxsmo.gram.design import Design
from jaxsmo.gram.remote import DeviceMatrix
from jaxsmo.gram.sparse import Densified
from jaxsmo.qp.joined import sizes_of
from jaxsmo.qp.problem import DualProblem
from jaxsmo.runtime.backend import Backend, is_device_set
from jaxsmo.solvers.settings import Settings

# Nanoseconds of kernel values on a CPU, below which a fit is over before an accelerator's launches
# and its slower steps are. A problem is taken to have at most so many support vectors.
_WORTH_ACCELERATOR, _USUAL_VECTORS = 2e7, 1500
# If larger problems need the block driver anyway, it also takes fewer small ones than this. Their
# own program would take longer to compile than it saves.
_FEWEST_SMALL = 12
# Up to this size, float32 saves a problem too little to repay compiling a second program.
_FLOAT64_VARIABLES = 4096
# Dense rows need so many variables for each column, and twice as many past so many columns, for
# the linear solver to beat pair steps.
_VARIABLES_PER_COLUMN, _NARROW_COLUMNS = 16, 256
# Stored values times outputs, below which a linear model is fitted on the host within a second.
# A non-zero of a sparse row counts as so many.
_LINEAR_WORTH_ACCELERATOR, _VALUES_PER_NONZERO = 3e8, 10
# Non-zeros times outputs, below which a linear fit is over sooner than a program could be loaded.
_WORTH_SWEEPS = 1 << 17
# C times a usual row's square, from which conjugate gradients need less time than the sweeps.
_HARDEST_FOR_SWEEPS = 100
# With fewer folds, a scaler's own cost per call is a small share of a search.
_FEWEST_SCALED_FOLDS = 16


# Where to solve.


def repays_accelerator(X: Any, sizes: list[int]) -> bool:
    """Whether problems of so many variables over these host rows are too much work for a CPU."""
    shape = getattr(X, "shape", (0, 0))
    cost = sparse_cost(X) if is_sparse(X) else CPU.value_cost + CPU.column_cost * np.prod(shape[1:])
    return bool(cost * sum(size * min(size, _USUAL_VECTORS) for size in sizes) > _WORTH_ACCELERATOR)


def plan_backend(X: Any, sizes: list[int], device: str | None, count: int) -> tuple[Backend, str]:
    """Return where to solve problems of so many variables over the rows of X, and the reason.

    `device` and `count` are the platform and the number of devices that the user asked for.
    """
    if isinstance(X, DeviceMatrix):
        return X.backend, "the rows are there already"
    backend = Backend.named(device, count)
    if device or count != 1 or is_device_set():
        return backend, "it was asked for"
    if backend.is_cpu or isinstance(X, HostsMatrix) or repays_accelerator(X, sizes):
        return backend, "it is JAX's default"
    return Backend.named("cpu"), "the fit is too small to gain from an accelerator"


def plan_linear_engine(X: Any, groups: Floats, outputs: int, device: str | None) -> LinearEngine:
    """Return where to fit a `LinearSVC` or `LinearSVR`. A device needs float64 to verify it."""
    if isinstance(X, DeviceMatrix):
        return DeviceLinearEngine(X, groups, X.backend)
    work = X.size * (_VALUES_PER_NONZERO if is_sparse(X) else 1) * outputs
    is_wanted = work > _LINEAR_WORTH_ACCELERATOR or is_device_set()
    # A fit on the host need not start JAX at all.
    if device != "cpu" and (device or (is_wanted and not is_xla_lost())):
        backend = Backend.named(device)
        if not backend.is_cpu and backend.has_float64:
            return DeviceLinearEngine(X, groups, backend)
    return LinearEngine(Design.of(X, groups))


def repays_sweeps(engine: LinearEngine, outputs: int, loss: str, C: float) -> bool:
    """Whether a linear model should try coordinate descent, which gains nothing on other losses."""
    if not (loss == "squared_hinge" and engine.is_host and engine.is_sparse) or is_xla_lost():
        return False
    # The sweeps have 32-bit indices and values.
    fits = engine.values < 2**31 - 8 and engine.dtype is np.float32
    is_easy = C * engine.squares.mean() < _HARDEST_FOR_SWEEPS
    return bool(fits and is_easy and outputs * engine.values > _WORTH_SWEEPS)


# By which path to solve.


class Path(enum.Enum):
    """The six ways to solve a problem, each with the name that `verbose` gives it."""

    PAIRWISE = "the pairwise driver"  # solvers/pairwise.py
    TINY = "the tiny-problem solver"  # solvers/small.py
    SMALL = "the small-problem solver"  # solvers/small.py
    LINEAR = "the linear solver"  # solvers/linear/
    DEVICE = "the device engine"  # solvers/on_device.py
    BLOCK = "the block driver"  # solvers/block.py


class Stage(NamedTuple):
    """One path of a plan, with the numbers of the problems that it may be given."""

    path: Path
    problems: list[int]
    reason: str

    def __str__(self) -> str:
        count = len(self.problems)
        return f"{count:,} problem{'s' * (count != 1)} by {self.path.value}: {self.reason}"


class _Facts(NamedTuple):
    """What the table of paths needs to know about a fit."""

    solver: str
    uses_device: bool
    are_tiny: bool  # whether the problems are several and tiny, and share most of the kernel matrix
    largest_small: int  # the most variables of a problem that is solved as one block
    repays_small: bool  # whether the small problems repay compiling a program for them
    fewest_linear: float  # the variables from which the linear solver beats pair steps
    sizes: Indices  # (p,) the variables of each problem
    is_bounded: Callable[[int], bool]  # whether the problem of this number has a finite box

    @property
    def are_small(self) -> Mask:
        return self.sizes <= self.largest_small

    @property
    def suit_linear_solver(self) -> Mask:
        suit = (self.sizes >= self.fewest_linear) & ~self.are_small
        suit[suit] = [*map(self.is_bounded, np.flatnonzero(suit).tolist())]
        return suit


# A problem goes to the first path that applies to it. If that path does not finish the problem,
# the next one that applies takes it over. The block driver finishes any problem.
_PATHS: tuple[tuple[Path, Callable[[_Facts], bool | Mask], str], ...] = (
    (
        Path.PAIRWISE,
        lambda fit: fit.solver == "pairwise",
        "`solver` or `selection` asks for one pair at a time",
    ),
    (
        Path.TINY,
        lambda fit: fit.are_tiny and not fit.uses_device,
        "each would leave most of a working set empty",
    ),
    (
        Path.SMALL,
        lambda fit: fit.are_small & (fit.repays_small and not fit.uses_device),
        "all the variables fit in one working set",
    ),
    (
        Path.LINEAR,
        lambda fit: fit.solver == "auto" and fit.suit_linear_solver,
        "the kernel is linear, and the rows are sparse or far outnumber the columns",
    ),
    (
        Path.DEVICE,
        lambda fit: fit.uses_device,
        "it was asked for, or is the default on a GPU and on several CPU devices",
    ),
    (
        Path.BLOCK,
        lambda fit: True,
        "it takes what is too large for the other paths, or what they left unfinished",
    ),
)


def stays_in_float64(source: Source, sizes: list[int], *, has_solved_others: bool) -> bool:
    """Whether the block driver should reuse the float64 program of a fit's small problems."""
    return has_solved_others and source.exact.is_narrow and max(sizes) <= _FLOAT64_VARIABLES


def solver_name(solver: str, selection: Any) -> str:
    """Return `Settings.solver` for an estimator. Only the pairwise driver takes other rules."""
    return solver if selection == "second_order" else "pairwise"


def uses_device_engine(source: Source, settings: Settings) -> bool:
    """Whether the engine is asked for, or is the default here, and can get the kernel's values."""
    backend = source.backend
    is_default = backend.platform == "gpu" or (backend.is_cpu and backend.is_split)
    is_wanted = settings.solver == "device" or (settings.solver == "auto" and is_default)
    return is_wanted and can_supply(source, settings.cache_bytes)


def _fewest_linear(source: Source, uses_device: bool) -> float:
    """Return the variables from which a problem goes to the linear solver, which is on the host."""
    X = source.X
    if not (source.is_linear and (is_sparse(X) or isinstance(X, np.ndarray | Densified))):
        return np.inf
    if not is_sparse(X) and X.shape[1] <= _NARROW_COLUMNS:
        return float(_VARIABLES_PER_COLUMN * X.shape[1])
    if uses_device:
        return np.inf
    return 0.0 if is_sparse(X) else float(2 * _VARIABLES_PER_COLUMN * X.shape[1])


def _are_tiny(source: Source, sizes: list[int], budget: int) -> bool:
    """Whether to store the whole kernel matrix, and solve the problems from it many to a call."""
    if len(sizes) < HOST_DRIVERS.fewest_pairs or max(sizes) > HOST_DRIVERS.pair_sizes[-1]:
        return False
    # Lookups use 32-bit indices.
    most = min(sum(size**2 for size in sizes), budget // 8, 2**31 - 1)
    return source.can_cache and source.exact.is_symmetric and source.count**2 <= most


def plan_fit(source: Source, problems: Sequence[DualProblem], settings: Settings) -> list[Stage]:
    """Return the stages that may be needed to solve the problems, in the order of trying them."""
    sizes = sizes_of(problems)
    # Asking for the matrix converts the rows, which the linear solver would not need.
    largest = blocks.largest_whole_problem(source.exact) if min(sizes, default=0) <= SIDE else 0
    small = int(np.count_nonzero((lengths := np.array(sizes)) <= largest))
    uses_device = uses_device_engine(source, settings)
    fit = _Facts(
        solver=settings.solver,
        uses_device=uses_device,
        are_tiny=_are_tiny(source, sizes, settings.cache_bytes),
        largest_small=largest,
        repays_small=small >= min(_FEWEST_SMALL, len(problems)) or source.is_linear,
        fewest_linear=_fewest_linear(source, uses_device),
        sizes=lengths,
        is_bounded=lambda n: bool(np.isfinite(problems[n].upper - problems[n].lower).all()),
    )
    stages = (
        Stage(path, np.flatnonzero(np.full(len(sizes), applies(fit))).tolist(), reason)
        for path, applies, reason in _PATHS
    )
    return [stage for stage in stages if stage.problems]


# How the fits of a search share their work.


class Sharing(enum.Enum):
    """The ways to solve a batch of a search's fits, each with its reason."""

    TINY = "many to a call, because they are tiny and there are hundreds of them"
    SEEDED = "many to a call, each on the support vectors of a fold that has nearly the same rows"
    TOGETHER = "all at once, because they share a cache or a device, or must start from zero"
    WARM = "along paths of rising C, each point starting from the solution before it"


def repays_scaler_formula(X: Any, kernel: Any, folds: int) -> bool:
    """Whether a pipeline's folds should share the unscaled rows, and so the calls that solve them.

    Such a call estimates its own rounding, which it can for these kernels. Wide rows gain more
    from a table for each fold, whose dot products serve every gamma.
    """
    shape: tuple[int, ...] = getattr(X, "shape", ())
    is_narrow = len(shape) == 2 and shape[1] <= HOST_DRIVERS.tiny_columns and not is_sparse(X)
    return is_narrow and folds >= _FEWEST_SCALED_FOLDS and kernel in ("rbf", "linear", "poly")


def plan_search(
    source: Source,
    problems: list[DualProblem],
    scored: list[Indices],
    settings: Settings,
    *,
    may_warm_start: bool,
    are_neighbours: bool = False,
) -> Sharing:
    """Return how to solve a search's problems, whose decision values at `scored` rows are wanted.

    They `are_neighbours` if their folds have the same labels and leave out few rows. Unless many
    share a call, each call that solves some of them gets its own `plan_fit`.
    """
    if tiny.accepts(source, problems, scored, HOST_DRIVERS.tiny_variables):
        return Sharing.TINY
    if not may_warm_start or uses_device_engine(source, settings):
        return Sharing.TOGETHER
    may_follow = are_neighbours and source.backend.is_cpu
    if may_follow and tiny.accepts(source, problems, scored, HOST_DRIVERS.seeded_variables):
        return Sharing.SEEDED
    if source.is_expensive:
        return Sharing.TOGETHER
    return Sharing.WARM
