"""Solves hundreds of tiny problems over narrow, dense rows, each with its own kernel parameters.

One device call builds each problem's matrix, solves it, judges it and scores its held-out rows, so
the host spends next to nothing on it.
"""

import threading
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jaxsmo._util.arrays import AnyArray, Floats, Indices, aligned, bucket, is_sparse, rounded_up
from jaxsmo.core.extrapolation import Position
from jaxsmo.core.inner import Goal, Matrix, descend
from jaxsmo.core.loops import at
from jaxsmo.engines.device.blocks import Blocks, Inner, solve_blocks
from jaxsmo.engines.device.target import target_for
from jaxsmo.engines.source import Source
from jaxsmo.engines.stored_dots import in_place_of
from jaxsmo.kernels import Kernel
from jaxsmo.qp.problem import DualProblem, stack
from jaxsmo.qp.rounding import gap_rounding
from jaxsmo.qp.solution import AIM, Solution, conclude, unstacked
from jaxsmo.runtime.xla import as_one_kernel
from jaxsmo.solvers.ill_conditioned.progress import BLOCK_STEPS
from jaxsmo.solvers.settings import Settings

# Problems in one call, and the fewest that repay compiling a program for their own size.
_CROWD = 128
# Past this size the matrices leave the processor's cache, and warm starts gain more.
LARGEST = 384
# Sizes are rounded up to this, a whole number of vector registers.
_GRAIN = 16
# Past this many columns, gathering shared kernel values beats computing each problem's own.
_WIDEST = 200

_DISPATCH = threading.Lock()


class Element(NamedTuple):
    """A problem, its kernel and the (h,) rows at which Kβ is wanted; or a batch of those."""

    kernel: Any  # `None` for the source's own
    problem: DualProblem
    scored: AnyArray


def suits(source: Source, problems: list[DualProblem], scored: list[Indices]) -> bool:
    """Whether `solve` works on these rows, and the problems are so many and small that it pays."""
    return (
        source.is_tiled
        and not is_sparse(source.X)
        and source.X.shape[1] <= _WIDEST
        and source.formula is source.kernel
        and source.backend.has_float64
        and not source.backend.is_split
        and len(problems) >= _CROWD
        and max(len(problem.sample) for problem in problems) <= LARGEST
        and max(map(len, scored)) <= 2 * LARGEST
    )


class _Shared(NamedTuple):
    kernel: Kernel  # the source's
    rows: AnyArray  # (n, d)
    scale: AnyArray  # (n,) of their rounding
    tol: AnyArray
    limit: AnyArray  # of the steps


def _posed(K: Array, problem: DualProblem, tol: Array, limit: Array) -> Blocks:
    errors = problem.target - (K * problem.start).sum(1)
    return Blocks(K, problem, errors, Goal(AIM * tol, 0 * tol, limit))


def _judged(
    K: Array, problem: DualProblem, scale: Array, tol: Array, end: tuple[Array, Array]
) -> Solution:
    (beta, steps), errors = end, problem.target - (K * end[0]).sum(1)
    floor = gap_rounding(problem, scale, beta)
    return conclude(problem, beta, errors, tol=tol, rounding=floor, steps=steps)


@as_one_kernel
def _solve_one(K: Array, problem: DualProblem, scale: Array, tol: Array, limit: Array) -> Solution:
    *_, errors, goal = _posed(K, problem, tol, limit)
    matrix, start = Matrix(partial(at, K), K.diagonal()), Position(problem.start, errors)
    # These problems take too few steps to gain from extrapolation.
    beta, _, steps, *_ = descend(matrix, problem, goal, start, extrapolates=False)
    return _judged(K, problem, scale, tol, (beta, steps))


def _solve_all(shared: _Shared, elements: Element, *, inner: Inner) -> tuple[Solution, Array]:
    outer, rows, scale, tol, limit = shared

    def values(element: Element, others: Array) -> AnyArray:
        kernel = outer if element.kernel is None else in_place_of(outer, element.kernel)
        return kernel(rows[others], rows[element.problem.sample])

    def scores(element: Element, end: Solution) -> tuple[Solution, Array]:
        return end, (values(element, element.scored) * end.beta).sum(1)

    def one(element: Element) -> tuple[Solution, Array]:
        sample = element.problem.sample
        return scores(
            element, _solve_one(values(element, sample), element.problem, scale[sample], tol, limit)
        )

    if inner == "tested":
        # In turn, no problem waits for a slower one and its matrix stays in the cache.
        in_turn: tuple[Solution, Array] = lax.map(one, elements)
        return in_turn
    problems = elements.problem
    K = jax.vmap(values)(elements, problems.sample)
    ends = solve_blocks(jax.vmap(_posed, (0, 0, None, None))(K, problems, tol, limit), inner)
    solutions = jax.vmap(_judged, (0, 0, 0, None, 0))(
        K, problems, scale[problems.sample], tol, ends
    )
    return jax.vmap(scores)(elements, solutions)


def _shared(source: Source, size: int, settings: Settings) -> _Shared:
    length = bucket(source.count, 256, 4)
    rows = aligned((length, source.padded_width), np.float64, zero=True)
    scale = aligned((length,), np.float64, zero=True)
    rows[: source.count, : source.X.shape[1]] = source.shifted_rows()
    scale[: source.count] = source.rounding_scale
    if not source.backend.is_cpu:
        rows, scale = source.backend.put((rows, scale))
    assert isinstance(source.kernel, Kernel)
    limit = np.int32(min(BLOCK_STEPS * size, settings.steps_allowed))
    return _Shared(source.kernel.astype(np.float64), rows, scale, np.float64(settings.tol), limit)


def solve(
    source: Source, elements: list[Element], settings: Settings
) -> list[tuple[Solution, Floats]]:
    """Return each element's solution, `RUNNING` if it crawls, and its Kβ at the scored rows.

    The kernels differ from the source's in their numbers only, and round no worse than it.
    """
    target = target_for(source.backend.platform, source.backend.device.device_kind)
    grain = _GRAIN if source.backend.is_cpu else target.tuning.grain
    size = rounded_up(max(len(element.problem.sample) for element in elements), grain)
    held = bucket(max(len(element.scored) for element in elements), 48)
    backend, shared, solved = source.backend, _shared(source, size, settings), []
    for first in range(0, len(elements), _CROWD):
        part = elements[first : first + _CROWD]
        kernels, problems, _ = zip(*part, strict=True)
        kernels += kernels[:1] * (_CROWD - len(part))
        batch = Element(
            jax.tree.map(lambda *leaves: np.array(leaves, float), *kernels),
            stack(list(problems), _CROWD, size, np.float64),
            np.zeros((_CROWD, held), np.int32),
        )
        for scored, element in zip(batch.scored, part, strict=False):
            scored[: len(element.scored)] = element.scored
        # Threads that need the same program would each compile it. The call does not wait for
        # its result, so they still solve side by side.
        with _DISPATCH:
            results = backend.run(_solve_all, shared, batch, inner=target.inner)
        ends, values = jax.tree.map(np.asarray, results)
        settings.report(len(part), float(ends.gap.max()))
        for element, end, found in zip(part, unstacked(ends, problems), values, strict=False):
            solved.append((end, found[: len(element.scored)]))
    return solved
