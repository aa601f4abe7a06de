"""Solves many small problems over narrow, dense rows, each with its own kernel parameters.

One device call builds each problem's matrix, solves it, judges it and scores its held-out rows, so
the host spends next to nothing on it.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsmo.arrays import AnyArray, Floats, Indices, aligned, bucket, is_sparse
from jaxsmo.gram.dense import standard_width
from jaxsmo.gram.sources import Source
from jaxsmo.gram.stored import in_place_of
from jaxsmo.kernels import Kernel
from jaxsmo.pairs.update import at
from jaxsmo.qp.problem import DualProblem, stack
from jaxsmo.qp.solution import Solution, Status, conclude
from jaxsmo.solvers import rounding
from jaxsmo.solvers.crawl import BLOCK_STEPS
from jaxsmo.solvers.device import Goal, descend, step
from jaxsmo.solvers.momentum import Position
from jaxsmo.solvers.settings import Settings
from jaxsmo.solvers.track import AIM
from jaxsmo.solvers.whole import by_size

# Problems in one call: of a crowd, which repays compiling a program for its own size, and others.
_CROWD, FEW = 128, 16
# Past this size a crowd's matrices leave the processor's cache, and warm starts gain more.
LARGEST = 384
# A crowd's size is rounded up to this, a whole number of vector registers.
_GRAIN = 16
# Past this many columns, gathering shared kernel values beats computing each problem's own.
_WIDEST = 200

_DISPATCH: defaultdict[int, threading.Lock] = defaultdict(threading.Lock)


class Lane(NamedTuple):
    """A problem, its kernel and the (h,) rows at which Kβ is wanted; or a batch of those."""

    kernel: Any  # `None` for the source's own
    problem: DualProblem
    scored: AnyArray


def can_serve(source: Source) -> bool:
    """Whether a `Swarm` works on these rows."""
    return (
        source.is_tiled
        and not is_sparse(source.X)
        and source.X.shape[1] <= _WIDEST
        and source.formula is source.kernel
        and source.backend.has_float64
        and not source.backend.is_split
    )


def is_crowd(problems: list[DualProblem], scored: list[Indices]) -> bool:
    """Whether the problems are so many and so small that `solve_crowd` is the fastest way."""
    return (
        len(problems) >= _CROWD
        and max(len(problem.sample) for problem in problems) <= LARGEST
        and max(map(len, scored)) <= 2 * LARGEST
    )


class _Shared(NamedTuple):
    kernel: Kernel  # the source's
    rows: AnyArray  # (n, d)
    scale: AnyArray  # (n,) of their rounding
    tol: AnyArray
    limit: AnyArray  # of the steps


def _solve_one(shared: _Shared, lane: Lane, *, may_leap: bool) -> tuple[Solution, Array]:
    (outer, rows, scale, tol, limit), (kernel, problem, scored) = shared, lane
    kernel = outer if kernel is None else in_place_of(outer, kernel)
    own = rows[problem.sample]
    K = kernel(own, own)
    advance = partial(step, partial(at, K), K.diagonal(), problem, Goal(AIM * tol, 0.0))
    errors = problem.target - (K * problem.start).sum(1)
    beta, _, steps = descend(
        advance, problem, Position(problem.start, errors), limit, may_leap=may_leap
    )
    floor = rounding.gap_rounding(problem, scale[problem.sample], beta)
    errors = problem.target - (K * beta).sum(1)
    solution = conclude(problem, beta, errors, tol=tol, rounding=floor, steps=steps)
    return solution, (kernel(rows[scored], own) * beta).sum(1)


def _solve_all(shared: _Shared, lanes: Lane, count: Array, *, in_turn: bool) -> Any:
    """Return `_solve_one` of at least the first `count` lanes."""
    # A crowd's problems take too few steps to gain from leaps.
    one = partial(_solve_one, shared, may_leap=len(lanes.scored) < _CROWD)
    if not in_turn:
        return jax.vmap(one)(lanes)

    # In turn, no problem waits for a slower one and its matrix stays in the cache.
    def put(number: Array, results: Any) -> Any:
        result = one(jax.tree.map(lambda field: at(field, number), lanes))
        return jax.tree.map(lambda whole, part: whole.at[number].set(part), results, result)

    shapes = jax.eval_shape(partial(lax.map, one), lanes)
    return lax.fori_loop(0, count, put, jax.tree.map(jnp.zeros_like, shapes))


class Swarm:
    """The rows of a `source` that `can_serve` accepts, in the form that the programs take."""

    def __init__(self, source: Source) -> None:
        self._source, length = source, bucket(source.count, 256, 4)
        width = source.X.shape[1]
        rows = aligned(
            (length, standard_width(width) if source.may_pad else width), np.float64, zero=True
        )
        scale = aligned((length,), np.float64, zero=True)
        rows[: source.count, :width] = source.shifted_rows()
        scale[: source.count] = source.rounding_scale
        assert isinstance(source.kernel, Kernel)
        self._kernel = source.kernel.astype(np.float64)
        self._rows = (rows, scale) if source.backend.is_cpu else source.backend.put((rows, scale))

    def _run(
        self, lanes: list[Lane], shape: tuple[int, int, int], settings: Settings
    ) -> Iterator[tuple[Solution, Floats]]:
        """Solve in calls of (lanes, variables, scored rows)."""
        backend, (count, size, held) = self._source.backend, shape
        limits = np.float64(settings.tol), np.int32(min(BLOCK_STEPS * size, settings.steps_allowed))
        for first in range(0, len(lanes), count):
            part = lanes[first : first + count]
            kernels, problems, _ = zip(*part, strict=True)
            kernels += kernels[:1] * (count - len(part))
            batch = Lane(
                jax.tree.map(lambda *leaves: np.array(leaves, float), *kernels),
                stack(list(problems), count, size, np.float64),
                np.zeros((count, held), np.int32),
            )
            for scored, lane in zip(batch.scored, part, strict=False):
                scored[: len(lane.scored)] = lane.scored
            arguments = _Shared(self._kernel, *self._rows, *limits), batch, np.int32(len(part))
            # Threads that need the same program would each compile it. The call does not wait for
            # its result, so they still solve side by side.
            with _DISPATCH[size]:
                results = backend.run(_solve_all, *arguments, in_turn=backend.is_cpu)
            ends, values = jax.tree.map(np.asarray, results)
            settings.report(len(part), float(ends.gap.max()))
            for lane, found, beta, *rest in zip(part, values, *ends, strict=False):
                yield Solution(beta[: len(lane.problem.sample)], *rest), found[: len(lane.scored)]

    def solve_crowd(self, lanes: list[Lane], settings: Settings) -> list[tuple[Solution, Floats]]:
        """Return each lane's solution, `RUNNING` if it crawls, and its Kβ at the scored rows.

        The kernels differ from the source's in their numbers only, and round no worse than it.
        """
        size = -(-max(len(lane.problem.sample) for lane in lanes) // _GRAIN) * _GRAIN
        held = bucket(max(len(lane.scored) for lane in lanes), 48)
        return list(self._run(lanes, (_CROWD, size, held), settings))

    def solve_sized(
        self, size: int, problems: list[DualProblem], settings: Settings
    ) -> list[Solution]:
        """Solve problems of at most `size` variables. One that is not done has status `RUNNING`."""
        lanes = [Lane(None, problem, np.zeros(0, np.intp)) for problem in problems]
        return [end for end, _ in self._run(lanes, (FEW, size, 0), settings)]

    def solve(
        self,
        problems: list[DualProblem],
        settings: Settings,
        otherwise: Callable[[list[DualProblem], Settings], list[Solution]],
    ) -> list[Solution]:
        """Solve the small problems here. Hand the others, and any that crawl, to `otherwise`."""
        ends: dict[int, Solution] = {}
        rest = dict(enumerate(problems))
        for size, numbers in by_size(rest).items():
            results = self.solve_sized(size, [problems[number] for number in numbers], settings)
            for number, end in zip(numbers, results, strict=True):
                ends[number] = end
                if end.status == Status.RUNNING:
                    rest[number] = problems[number]._replace(start=end.beta.copy())
                else:
                    del rest[number]
        for number, end in zip(rest, otherwise(list(rest.values()), settings), strict=True):
            before = ends[number].steps if number in ends else 0
            ends[number] = end._replace(steps=before + end.steps)
        return [ends[number] for number in range(len(problems))]
