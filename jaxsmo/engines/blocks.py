"""Runs the inner loop for the host's drivers, on many blocks in one call.

A block is a working set with its square of kernel values. An accelerator solves the blocks of a
call side by side. A CPU is several times as fast on one at a time, and takes them in turn.
"""

from collections import defaultdict
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmo._util.arrays import AnyArray, Floats, bucket, fitting, rounded_up
from jaxsmo.core.extrapolation import Position
from jaxsmo.core.inner import Goal, Iterate, Matrix, descend
from jaxsmo.core.loops import WINDOW, at, each
from jaxsmo.engines.cpu import workspace
from jaxsmo.engines.cpu.store import SIDE, square_of
from jaxsmo.engines.device.blocks import Blocks, Inner, solve_blocks
from jaxsmo.engines.device.target import target_for
from jaxsmo.engines.tuning import HOST_DRIVERS
from jaxsmo.gram.base import Gram
from jaxsmo.qp.problem import DualProblem, stack
from jaxsmo.runtime.backend import Backend


class Block(NamedTuple):
    """A request to run the inner loop on a problem, whose `start` is the current point."""

    problem: DualProblem
    errors: Floats | None  # at the start, or `None` if the block is a whole problem
    tol: float  # see `Goal` for this and the next two
    floor: float
    max_steps: int
    wants_matrix: bool = False


class Call(NamedTuple):
    """The blocks of one call, which are padded to `length` blocks of `size` variables."""

    numbers: list[int]
    length: int
    size: int


def largest_whole_problem(gram: Gram) -> int:
    """Return the most variables that are best solved as one block. More need fewer values."""
    return SIDE if gram.is_narrow else HOST_DRIVERS.whole_sizes[-1]


def into_calls(backend: Backend, lengths: dict[int, int], *, are_whole: bool) -> list[Call]:
    """Group numbered blocks of so many variables into calls, with the largest first."""
    by_size, longest = defaultdict(list), max(lengths.values())
    for number, length in lengths.items():
        if backend.is_cpu:
            size = rounded_up(length, WINDOW)
        elif are_whole:
            size = fitting(length, HOST_DRIVERS.whole_sizes)
        else:  # In every round of a decomposition, one more call would cost more than padding.
            size = fitting(longest, HOST_DRIVERS.block_sizes)
        by_size[size].append(number)
    calls = []
    for size, numbers in sorted(by_size.items(), reverse=True):
        most = SIDE // size
        if not backend.is_cpu:  # There each count is a program of its own, so few are used.
            fits = max(HOST_DRIVERS.call_values // size**2, 1)
            most = min(bucket(len(numbers), 1, 4), fits, HOST_DRIVERS.call_blocks)
        for first in range(0, len(numbers), most):
            some = numbers[first : first + most]
            calls.append(Call(some, len(some) if backend.is_cpu else most, size))
    return calls


def _without_extrapolation(
    K: Array, problem: DualProblem, errors: Array, goal: Goal
) -> tuple[Array, Array]:
    matrix, start = Matrix(partial(at, K), K.diagonal()), Position(problem.start, errors)
    end = descend(matrix, problem, goal, start, extrapolates=False)
    return end.beta, end.steps


def solve_side_by_side(
    K: Array,
    batch: DualProblem,
    errors: Array | None,
    goals: Array,
    limit: Array,
    *,
    inner: Inner | None,
) -> Iterate:
    """Run the inner loop inside a program, on (b, q, q) blocks with (b, 2) tolerances and floors.

    In place of the errors it returns their change, computed afresh: from the given `errors`, or
    from the targets if there are none. An `inner` of `None` is the plain loop with no
    extrapolation, which compiles in half the time.
    """

    def effect(change: Array) -> Array:
        return -(K * change.astype(K.dtype)[:, None, :]).sum(2)

    start = batch.target + effect(batch.start) if errors is None else errors
    goal = Goal(goals[:, 0], goals[:, 1], jnp.broadcast_to(limit, len(goals)))
    posed = Blocks(K, batch, start, goal)
    beta, steps = solve_blocks(posed, inner) if inner else each(_without_extrapolation)(*posed)
    return Iterate(beta, effect(beta if errors is None else beta - batch.start), steps)


def solve(
    gram: Gram, blocks: list[Block], call: Call
) -> tuple[DualProblem, Iterate, list[Floats | None]]:
    """Return the blocks as a padded batch, where each ended, and the matrices that were wanted."""
    backend, (_, count, size) = gram.backend, call
    dtype = np.float64 if backend.has_float64 else np.float32
    batch = stack([block.problem for block in blocks], count, size, dtype)
    lengths, is_whole = [len(block.problem.sample) for block in blocks], blocks[0].errors is None
    errors = batch.target if is_whole else np.zeros((count, size))
    goals, rows = np.zeros((count, 2), dtype), np.full((count, size), blocks[0].problem.sample[0])
    for place, (block, length) in enumerate(zip(blocks, lengths, strict=True)):
        goals[place], rows[place, :length] = (block.tol, block.floor), block.problem.sample
        if block.errors is not None:
            errors[place, :length] = block.errors
    limit = np.int32(min(block.max_steps for block in blocks))
    work = batch, None if is_whole else errors.astype(gram.dtype), goals, limit
    if backend.is_cpu:
        square = square_of(gram, rows, any(block.wants_matrix for block in blocks))
        values, end = workspace.solve(backend, square, *work, lengths=lengths)
    else:
        inner = target_for(backend.platform, backend.device.device_kind).inner
        values = gram.blocks(rows)
        end = backend.run(solve_side_by_side, values, *work, inner=inner)

    def matrix(place: int) -> Floats:
        own, whole = slice(place * size, (place + 1) * size), np.asarray(values)
        found: AnyArray = whole[own, own] if backend.is_cpu else whole[place]
        return gram.agreed(found[: lengths[place], : lengths[place]].copy())

    beta, change, steps = (gram.agreed(np.asarray(field)) for field in end[:3])
    matrices = [matrix(place) if b.wants_matrix else None for place, b in enumerate(blocks)]
    if backend.is_cpu:
        backend.recycle(values)
    return batch, Iterate(beta, errors + change, steps), matrices
