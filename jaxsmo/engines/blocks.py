"""Solves many small dense problems at once, one to each lane of a device call.

An accelerator solves the lanes side by side. A CPU takes them in turn: see `arena`.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmo._util.arrays import Floats, Indices, bucket, fitting, rounded_up
from jaxsmo.core.inner import Goal, Iterate
from jaxsmo.core.loops import WINDOW
from jaxsmo.engines.cpu import workspace
from jaxsmo.engines.cpu.store import SIDE, Square, square_of
from jaxsmo.engines.device.blocks import Blocks, Inner, solve_blocks
from jaxsmo.engines.device.target import target_for
from jaxsmo.gram.base import Gram
from jaxsmo.qp.problem import DualProblem, stack
from jaxsmo.runtime.backend import Backend

# Kernel values and lanes in one call on an accelerator: what its memory suits.
_CALL_VALUES, _MOST_LANES = 1 << 26, 64


class Block(NamedTuple):
    """A request to solve a small problem, whose `start` is the current point."""

    problem: DualProblem
    errors: Floats | None  # at the start; `None` if the block is a whole problem
    tol: float
    floor: float
    max_steps: int
    wants_matrix: bool = False


def padded_size(backend: Backend, count: int, sizes: tuple[int, ...]) -> int:
    """Return a lane's size for `count` variables: one of `sizes`, where each is its own program."""
    return int(rounded_up(count, WINDOW)) if backend.is_cpu else fitting(count, sizes)


def lane_count(backend: Backend, size: int, waiting: int) -> int:
    """Return the lanes of a call: on an accelerator one of very few counts, each a program."""
    if backend.is_cpu:
        return SIDE // size
    return min(bucket(waiting, 1, 4), max(_CALL_VALUES // size**2, 1), _MOST_LANES)


def are_alike(samples: list[Indices]) -> bool:
    """Whether problems are over the same rows."""
    return all(np.array_equal(samples[0], other) for other in samples[1:])


def _solve_lanes(
    K: Array,
    problem: DualProblem,
    errors: Array | None,
    goals: Array,
    max_steps: Array,
    *,
    inner: Inner,
) -> Iterate:
    """Return where each lane ends; in place of its errors, their change computed afresh.

    K is (lanes, q, q), or (1, q, q) for lanes over the same rows.
    """

    def effect(change: Array) -> Array:
        return -(K * change.astype(K.dtype)[:, None, :]).sum(2)

    start = problem.target + effect(problem.start) if errors is None else errors
    goal = Goal(goals[:, 0], goals[:, 1], jnp.broadcast_to(max_steps, len(goals)))
    squares = jnp.broadcast_to(K, (len(goals), *K.shape[1:]))
    beta, steps = solve_blocks(Blocks(squares, problem, start, goal), inner)
    return Iterate(beta, effect(beta if errors is None else beta - problem.start), steps)


class Lanes:
    """The kernel values of up to `count` sets of at most `size` rows; sets that are alike share.

    See `square_of` for `is_complete`.
    """

    def __init__(
        self, gram: Gram, samples: list[Indices], count: int, size: int, *, is_complete: bool
    ) -> None:
        self._backend, self._count, self._size = gram.backend, count, size
        self._dtype, self._is_shared = gram.dtype, are_alike(samples)
        samples = samples[:1] if self._is_shared else samples
        is_fixed = not (self._is_shared or self._backend.is_cpu)
        index = np.full((count if is_fixed else len(samples), size), samples[0][0])
        for lane, sample in enumerate(samples):
            index[lane, : len(sample)] = sample
        self._values = (
            square_of(gram, index, is_complete) if self._backend.is_cpu else gram.blocks(index)
        )
        self._agreed = gram.agreed

    def solve(self, blocks: list[Block]) -> tuple[DualProblem, Iterate]:
        """Run the inner loop; return the blocks as a padded batch, and where each ended."""
        backend, values = self._backend, self._values
        dtype = np.float64 if backend.has_float64 else np.float32
        count = len(blocks) if isinstance(values, Square) else self._count
        batch = stack([block.problem for block in blocks], count, self._size, dtype)
        is_whole = blocks[0].errors is None
        errors = batch.target if is_whole else np.zeros((count, self._size))
        goals = np.zeros((count, 2), dtype)
        for lane, block in enumerate(blocks):
            goals[lane] = block.tol, block.floor
            if block.errors is not None:
                errors[lane, : len(block.errors)] = block.errors
        max_steps = np.int32(min(block.max_steps for block in blocks))
        work = batch, None if is_whole else errors.astype(self._dtype), goals, max_steps
        if isinstance(values, Square):
            lengths = [len(block.problem.sample) for block in blocks]
            self._values, end = workspace.solve(
                backend, values, *work, lengths=lengths, is_shared=self._is_shared
            )
        else:
            inner = target_for(backend.platform, backend.device.device_kind).inner
            end = backend.run(_solve_lanes, values, *work, inner=inner)
        beta, effect, steps = (self._agreed(np.asarray(field)) for field in end[:3])
        return batch, Iterate(beta, errors + effect, steps)

    def matrix(self, lane: int) -> Floats:
        """Return a view of a lane's (size, size) values, which needs `is_complete`."""
        lane *= not self._is_shared
        if not isinstance(self._values, Square):
            return self._agreed(np.asarray(self._values)[lane])
        part = slice(lane * self._size, (lane + 1) * self._size)
        return self._agreed(np.asarray(self._values.store)[part, part])

    def close(self) -> None:
        """Give the values' memory up for the next call."""
        if isinstance(self._values, Square):
            self._backend.recycle(self._values.store)
