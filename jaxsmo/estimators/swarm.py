"""Solves crowds of small problems over the same rows, each with its own kernel parameters.

One device call builds each problem's matrix, solves it, judges it and scores its held-out rows, so
the host spends next to nothing on it.
"""

from functools import partial

import jax
import numpy as np
from jax import Array, lax

from jaxsmo.arrays import bucket, is_sparse, padded
from jaxsmo.estimators.ladders import Rung
from jaxsmo.gram.sources import AnyKernel, Source
from jaxsmo.kernels import Kernel
from jaxsmo.pairs.update import at
from jaxsmo.qp.problem import DualProblem, stack
from jaxsmo.qp.solution import Solution, conclude
from jaxsmo.solvers import rounding
from jaxsmo.solvers.device import Goal, descend, step
from jaxsmo.solvers.settings import Settings
from jaxsmo.solvers.track import AIM

# Problems in one call. Fewer would not repay compiling a program for their size.
CROWD = 128
# Past this a matrix leaves the processor's cache, and the host's share of the work is small.
LARGEST = 384
# Sizes are rounded up to this, a whole number of vector registers.
_GRAIN = 16
# Past this many columns, gathering shared kernel values beats computing each problem's own.
_WIDEST = 128
# Steps for each variable after which a problem is crawling, and is left to the engine.
_STEPS = 100


def suits(source: Source, rungs: list[Rung]) -> bool:
    """Whether `solve` takes these problems, and is the faster way."""
    problems = [problem for rung in rungs for problem in rung.problems]
    return (
        len(problems) >= CROWD
        and max(len(problem.sample) for problem in problems) <= LARGEST
        and max(len(rung.scored) for rung in rungs) <= 2 * LARGEST
        and source.is_tiled
        and not is_sparse(source.X)
        and source.X.shape[1] <= _WIDEST
        and source.formula is source.kernel
        and source.backend.has_float64
    )


def _solve_one(
    rows: Array, scale: Array, tol: Array, limit: Array, lane: tuple[Kernel, DualProblem, Array]
) -> tuple[Solution, Array]:
    kernel, problem, scored = lane
    own = rows[problem.sample]
    K = kernel(own, own)
    advance = partial(step, partial(at, K), K.diagonal(), problem, Goal(AIM * tol, 0.0))
    errors = problem.target - (K * problem.start).sum(1)
    beta, _, steps = descend(advance, problem.start, errors, limit)
    floor = rounding.gap_rounding(problem, scale[problem.sample], beta)
    errors = problem.target - (K * beta).sum(1)
    solution = conclude(problem, beta, errors, tol=tol, rounding=floor, steps=steps)
    return solution, (kernel(rows[scored], own) * beta).sum(1)


def _solve_all(
    shared: tuple[Array, ...], lanes: tuple[Kernel, DualProblem, Array], *, in_turn: bool
) -> tuple[Solution, Array]:
    one = partial(_solve_one, *shared)
    # In turn, no problem waits for a slower one and its matrix stays in the cache.
    results: tuple[Solution, Array] = lax.map(one, lanes) if in_turn else jax.vmap(one)(lanes)
    return results


def solve(source: Source, rungs: list[Rung], kernels: list[AnyKernel], settings: Settings) -> None:
    """Fill in the rungs, each under its own kernel. A problem that crawls is left `RUNNING`.

    The kernels differ from that of `source` in their numbers only, and round no worse than it.
    """
    work = [
        (kernel, problem, rung)
        for kernel, rung in zip(kernels, rungs, strict=True)
        for problem in rung.problems
    ]
    size = -(-max(len(problem.sample) for _, problem, _ in work) // _GRAIN) * _GRAIN
    held = bucket(max(len(rung.scored) for rung in rungs), 48)
    length = bucket(source.count, 256)
    shared = (
        padded(source.shifted_rows(), length),
        padded(source.rounding_scale, length),
        np.float64(settings.tol),
        np.int32(min(_STEPS * size, settings.max_steps)),
    )
    backend = source.backend
    for first in range(0, len(work), CROWD):
        part = work[first : first + CROWD]
        spare = [part[0][0]] * (CROWD - len(part))
        kernel = jax.tree.map(
            lambda *leaves: np.array(leaves, float), *[w[0] for w in part], *spare
        )
        scored = np.zeros((CROWD, held), np.int32)
        for lane, (_, _, rung) in enumerate(part):
            scored[lane, : len(rung.scored)] = rung.scored
        lanes = kernel, stack([w[1] for w in part], CROWD, size, np.float64), scored
        ends, values = jax.tree.map(
            np.asarray, backend.run(_solve_all, shared, lanes, in_turn=backend.is_cpu)
        )
        for lane, (_, problem, rung) in enumerate(part):
            rest = [field[lane] for field in ends[1:]]
            rung.solutions.append(Solution(ends.beta[lane, : len(problem.sample)], *rest))
            rung.values.append(values[lane, : len(rung.scored)])
        settings.report(len(part), 0.0)
