"""Solves many small dense problems at once, one to each lane of a vmapped device loop."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmo.arrays import AnyArray, Floats, Indices, bucket
from jaxsmo.backend import Backend
from jaxsmo.gram.base import Gram
from jaxsmo.pairs.update import at
from jaxsmo.qp.problem import DualProblem, stack
from jaxsmo.solvers.device import Goal, Iterate, descend, step
from jaxsmo.solvers.momentum import Position

# Variables across the lanes of one call. A vmapped loop waits for its slowest lane, so a CPU takes
# only enough to spread the cost of the call; an accelerator takes what its memory suits.
_CPU_VARIABLES, _ACCELERATOR_VALUES = 2048, 1 << 26
_MOST_LANES = 1024
# Full calls that repay compiling a vmapped program on a CPU.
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


def _step_lane(
    K: Array, which: Array, diagonal: Array, problem: DualProblem, goal: Array, state: Iterate
) -> Iterate:
    def row(i: Array) -> Array:
        return at(K, which + i)

    return step(row, diagonal, problem, Goal(*goal), state)


def _solve_lanes(
    K: Array,
    problem: DualProblem,
    errors: Array | None,
    goals: Array,
    max_steps: Array,
    *,
    may_leap: bool,
) -> Iterate:
    """Return where each lane ends; in place of its errors, their change computed afresh.

    K is (lanes, q, q), or (1, q, q) for lanes over the same rows.
    """
    lanes, size = problem.start.shape

    def effect(change: Array) -> Array:
        return -(K * change.astype(K.dtype)[:, None, :]).sum(2)

    first_rows = jnp.arange(lanes, dtype=jnp.int32) % len(K) * size
    diagonals = jnp.broadcast_to(K[:, jnp.arange(size), jnp.arange(size)], (lanes, size))
    fixed = (first_rows, diagonals, problem, goals)
    start = Position(
        problem.start, problem.target + effect(problem.start) if errors is None else errors
    )
    advance = partial(_step_lane, K.reshape(-1, size))
    if lanes == 1:  # unbatched reads are plain slices, which fuse better
        fixed, start = jax.tree.map(lambda field: field[0], (fixed, start))
        end = descend(partial(advance, *fixed), fixed[2], start, max_steps, may_leap=may_leap)
        end = Iterate(*(field[None] for field in end))
    else:
        end = descend(
            partial(jax.vmap(advance), *fixed), problem, start, max_steps, may_leap=may_leap
        )
    return end._replace(errors=effect(end.beta if errors is None else end.beta - problem.start))


def kernel_blocks(gram: Gram, blocks: list[Block], lanes: int, size: int) -> AnyArray:
    """Return the blocks' padded kernel matrices: just one, if all have the same rows."""
    samples: list[Indices] = [block.problem.sample for block in blocks]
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
    arguments, may_leap = (K, batch, start, goals, max_steps), any(b.may_leap for b in blocks)
    if backend.is_split and lanes > 1:
        end = backend.run_split(
            _solve_lanes, (len(K) > 1, True, True, True, False), *arguments, may_leap=may_leap
        )
    else:
        end = backend.run(_solve_lanes, *arguments, may_leap=may_leap)
    beta, effect, steps = (np.asarray(field) for field in end)
    return batch, Iterate(beta, errors + effect, steps)
