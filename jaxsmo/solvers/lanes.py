"""Solves many small dense problems at once, one to each lane of a device call."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsmo.arrays import AnyArray, Floats, Indices, bucket
from jaxsmo.backend import Backend
from jaxsmo.gram.base import Gram
from jaxsmo.pairs.update import at
from jaxsmo.qp.problem import DualProblem, stack
from jaxsmo.solvers.device import Goal, Iterate, descend, step
from jaxsmo.solvers.momentum import Position

# Variables across the lanes of one call. A CPU takes enough
# to spread the cost of the call; an accelerator takes what its memory suits.
_CPU_VARIABLES, _ACCELERATOR_VALUES = 2048, 1 << 26
_MOST_LANES = 1024
# Full calls that repay compiling a program for them on a CPU.
_CPU_CALLS = 4


class Block(NamedTuple):
    """A request to solve a small problem, whose `start` is the current point."""

    problem: DualProblem
    errors: Floats | None  # at the start; `None` if the block is a whole problem
    tol: float
    floor: float
    max_steps: int
    wants_matrix: bool = False
    may_leap: bool = True


def lane_count(backend: Backend, size: int, waiting: int) -> int:
    """Return how many lanes to use: one of very few counts, since each is its own program."""
    if backend.is_split:
        devices, one = len(backend.devices), Backend(backend.devices[:1], backend.platform)
        share = -(-waiting // devices)
        return 1 if waiting == 1 else devices * min(lane_count(one, size, share), bucket(share, 1))
    if backend.is_cpu:
        lanes = max(_CPU_VARIABLES // size, 1) if size <= 512 else 1
        return lanes if waiting >= _CPU_CALLS * lanes else 1
    most = min(max(_ACCELERATOR_VALUES // size**2, 1), _MOST_LANES)
    return 1 if waiting == 1 else min(16, most) if waiting <= 32 else most


class _Lane(NamedTuple):
    first_row: Array  # of its matrix, among the rows of all
    diagonal: Array
    problem: DualProblem
    goal: Array
    start: Position


def _solve_lanes(
    K: Array,
    problem: DualProblem,
    errors: Array | None,
    goals: Array,
    max_steps: Array,
    *,
    in_turn: bool,
    may_leap: bool,
) -> Iterate:
    """Return where each lane ends; in place of its errors, their change computed afresh.

    K is (lanes, q, q), or (1, q, q) for lanes over the same rows.
    """
    count, size = problem.start.shape
    rows = K.reshape(-1, size)

    def effect(change: Array) -> Array:
        return -(K * change.astype(K.dtype)[:, None, :]).sum(2)

    def advance(lane: _Lane, state: Iterate) -> Iterate:
        def row(i: Array) -> Array:
            return at(rows, lane.first_row + i)

        return step(row, lane.diagonal, lane.problem, Goal(*lane.goal), state)

    def solve(lane: _Lane, advance: Callable[[_Lane, Iterate], Iterate] = advance) -> Iterate:
        moves = partial(advance, lane)
        return descend(moves, lane.problem, lane.start, max_steps, may_leap=may_leap)

    lanes = _Lane(
        jnp.arange(count, dtype=jnp.int32) % len(K) * size,
        jnp.broadcast_to(K[:, jnp.arange(size), jnp.arange(size)], (count, size)),
        problem,
        goals,
        Position(
            problem.start, problem.target + effect(problem.start) if errors is None else errors
        ),
    )
    if count == 1:  # a loop round it would only take longer to compile
        end = Iterate(*(field[None] for field in solve(jax.tree.map(lambda one: one[0], lanes))))
    else:
        end = lax.map(solve, lanes) if in_turn else solve(lanes, jax.vmap(advance))
    return end._replace(errors=effect(end.beta if errors is None else end.beta - problem.start))


def kernel_blocks(gram: Gram, samples: list[Indices], lanes: int, size: int) -> AnyArray:
    """Return the padded kernel matrices of some sets of rows: just one, if all are the same."""
    if all(np.array_equal(samples[0], other) for other in samples[1:]):
        samples, lanes = samples[:1], 1
    index = np.full((lanes, size), samples[0][0])
    for lane, sample in enumerate(samples):
        index[lane, : len(sample)] = sample
    return gram.blocks(index)


def solve_blocks(
    backend: Backend, K: AnyArray, blocks: list[Block], lanes: int
) -> tuple[DualProblem, Iterate]:
    """Run the device driver on padded blocks; return them as a batch with where each ended."""
    dtype, size = np.float64 if backend.has_float64 else np.float32, K.shape[-1]
    batch = stack([block.problem for block in blocks], lanes, size, dtype)
    is_whole = blocks[0].errors is None
    errors = batch.target if is_whole else np.zeros((lanes, size))
    goals = np.zeros((lanes, 2), dtype)
    for lane, block in enumerate(blocks):
        goals[lane] = block.tol, block.floor
        if block.errors is not None:
            errors[lane, : len(block.errors)] = block.errors
    max_steps = np.int32(min(block.max_steps for block in blocks))
    start = None if is_whole else errors.astype(K.dtype)
    arguments = K, batch, start, goals, max_steps
    # A CPU runs the steps of one lane, whose reads are plain slices, several times as fast.
    static = {"in_turn": backend.is_cpu, "may_leap": any(b.may_leap for b in blocks)}
    if backend.is_split and lanes > 1:
        is_split = len(K) > 1, True, True, True, False
        end = backend.run_split(_solve_lanes, is_split, *arguments, **static)
    else:
        end = backend.run(_solve_lanes, *arguments, **static)
    beta, effect, steps = (np.asarray(field) for field in end)
    return batch, Iterate(beta, errors + effect, steps)
