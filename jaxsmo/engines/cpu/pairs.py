"""Solves the tiny problems of one fit, such as its pairs of classes, from a stored kernel matrix.

They come end to end, and one routine cuts out, solves and judges each in turn. So the host does no
work for any single one, and one program serves every kernel.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsmo._util.arrays import AnyArray, Floats, Indices, aligned, padded
from jaxsmo.core.loops import Window, at, write
from jaxsmo.engines.tiny import solve_and_judge
from jaxsmo.qp.joined import Problems
from jaxsmo.qp.problem import DualProblem
from jaxsmo.qp.solution import Solution
from jaxsmo.runtime.backend import Backend
from jaxsmo.runtime.xla import as_one_routine

# The most problems in one call, and the most variables.
_MOST_PROBLEMS, _MOST_VARIABLES = 512, 1 << 14


class _Work(NamedTuple):
    """One call's problems, in few arrays: each argument adds to the cost of a call."""

    vectors: AnyArray  # (5, room) target, lower, upper, start and the scale of the rounding
    integers: AnyArray  # (2, room) each variable's row and its group
    scalars: AnyArray  # (_MOST_PROBLEMS, 4 + g) first variable, length, tol, unit and margin
    counts: AnyArray  # (3,) the number of problems, their limit of steps, and the matrix's rows


def _solve_one(matrix: Array, work: _Work, number: Array, size: int) -> Solution:
    (_, limit, stride), scalars = work.counts, at(work.scalars, number)
    first, length = scalars[:2].astype(jnp.int32)
    is_used = jnp.arange(size, dtype=jnp.int32) < length
    vectors, integers = Window(first, size)((work.vectors, work.integers))
    *box, scale = jnp.where(is_used, vectors, 0)
    sample, group = integers
    groups = is_used & (group == np.arange(len(scalars) - 4, dtype=np.int32)[:, None])
    problem = DualProblem._make([*box, groups, sample, scalars[3], scalars[4:]])

    def read_row(i: Array, K: Array) -> Array:
        places = matrix.at[at(sample, i) * stride + sample]
        row = places.get(mode="promise_in_bounds", wrap_negative_indices=False)
        return write(K, row, i, np.int32(0))

    K = lax.fori_loop(np.int32(0), length, read_row, jnp.zeros((size, size)))
    batch = jax.tree.map(lambda field: field[None], problem)
    return solve_and_judge(None, K[None], batch, scale[None], scalars[2], limit)


def _solve_in_turn(matrix: Array, work: _Work, *, size: int) -> tuple[Array, Array]:
    """Return β end to end, and a row for each problem with the rest of its solution."""

    @as_one_routine
    def routine(matrix: Array, work: _Work) -> tuple[Array, Array]:
        def solve_next(number: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            beta, *rest = _solve_one(matrix, work, number, size)
            row = jnp.concatenate([field.ravel().astype(float) for field in rest])
            # The next problem overwrites this one's padding.
            first = at(work.scalars, number)[0].astype(jnp.int32)
            return write(ends[0], beta[0], first), write(ends[1], row, number, np.int32(0))

        empty = (
            jnp.zeros(work.vectors.shape[1]),
            jnp.zeros((_MOST_PROBLEMS, work.scalars.shape[1] + 1)),
        )
        ends: tuple[Array, Array] = lax.fori_loop(np.int32(0), work.counts[0], solve_next, empty)
        return ends

    return routine(matrix, work)


def into_calls(edges: Indices, most: int) -> list[slice]:
    """Cut problems with these edges into runs of at `most` so many, which each fit a call."""
    calls, first = [], 0
    while first < len(edges) - 1:
        fitting = int(edges.searchsorted(edges[first] + _MOST_VARIABLES, "right")) - 1
        calls.append(slice(first, first := min(first + min(most, _MOST_PROBLEMS), fitting)))
    return calls


def solve(
    backend: Backend,
    matrix: Floats,
    scale: Floats,
    problems: Problems,
    call: slice,
    *,
    size: int,
    tol: float,
    limit: int,
) -> Solution:
    """Solve one call's problems, of up to `size` variables. Return their solutions end to end.

    `matrix` holds the flat kernel values of the n rows, and `scale` (n,) is that of their rounding.
    """
    whole, edges = problems.whole, problems.edges[call.start : call.stop + 1]
    own, count, room = slice(edges[0], edges[-1]), len(edges) - 1, _MOST_VARIABLES + size
    used, sample = own.stop - own.start, whole.sample[own]
    vectors, integers = aligned((5, room), np.float64), aligned((2, room), np.int32)
    vectors[:, :used] = *(field[own] for field in whole[:4]), scale[sample]
    integers[:, :used], integers[:, used : used + size] = (sample, ~whole.groups[0, own]), 0
    scalars = edges[:-1] - own.start, np.diff(edges), np.full(count, tol), whole.unit[call]
    table = padded(np.column_stack([*scalars, whole.margin_weights[call]]), _MOST_PROBLEMS, float)
    work = _Work(vectors, integers, table, np.array([count, limit, len(scale)], np.int32))
    beta, rest = map(np.asarray, backend.run(_solve_in_turn, matrix, work, size=size))
    offsets, (unit, gap, objective, *counts) = rest[:count, :-5], rest[:count, -5:].T
    return Solution(beta[:used], offsets, unit, gap, objective, *np.array(counts, int))
