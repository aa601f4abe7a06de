"""Solves blocks in turn on a CPU, by one program for every size and number of them.

The blocks lie side by side in arrays of a fixed length, and each pass covers only one's windows.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsmo._util.arrays import AnyArray, Floats, add_exactly, aligned, padded, rounded_up
from jaxsmo.core.extrapolation import Position
from jaxsmo.core.inner import Goal, Iterate, Matrix, descend
from jaxsmo.core.loops import WINDOW, Window, Windowed, at, write
from jaxsmo.core.update import Row
from jaxsmo.engines.cpu.store import SIDE, Reader, Square
from jaxsmo.qp.problem import DualProblem
from jaxsmo.runtime.backend import Backend
from jaxsmo.runtime.xla import as_one_routine

_MOST_BLOCKS = SIDE // WINDOW


class _RowCache(NamedTuple):
    """The rows that a reader has put into the store so far."""

    store: Array
    slots: Array  # (SIDE,) the store's row for each, or −1
    used: Array


@dataclass
class _StoredBlock(Matrix):
    """The kernel values of the block whose variables are at `span`."""

    square: Square
    span: Windowed

    def find_diagonal(self, store: Array) -> None:
        (_, reader, is_complete), first, stop = self.square, self.span.first, self.span.stop

        def stored(cut: Window, _: Array) -> AnyArray:
            index = cut.first + jnp.arange(WINDOW, dtype=jnp.int32)
            return store.at[index, index].get(mode="promise_in_bounds")

        self.diagonal = Windowed(first, stop * is_complete).fill(self.diagonal, stored)
        if reader is not None:
            self.diagonal = Windowed(first, stop * (1 - is_complete)).fill(
                self.diagonal, lambda cut, _: reader.diagonal(cut)
            )

    def fetch(self, row_cache: Any, i: Array, is_wanted: Array | bool = True) -> Any:
        reader = self.square.reader
        if reader is None:
            return row_cache

        def read(row_cache: _RowCache) -> _RowCache:
            def read_window(cut: Window, store: Array) -> Array:
                return write(store, reader.values(i, cut), row_cache.used, cut.first)

            store = self.span.loop(read_window, row_cache.store)
            return _RowCache(store, write(row_cache.slots, row_cache.used, i), row_cache.used + 1)

        # It runs once or not at all. Unlike a branch, a loop leaves the row_cache where it is.
        return lax.while_loop(
            lambda row_cache: is_wanted & (at(row_cache.slots, i) < 0), read, row_cache
        )

    def row(self, row_cache: _RowCache | None, i: Array) -> Row:
        store, slot = (
            (self.square.store, i)
            if row_cache is None
            else (row_cache.store, at(row_cache.slots, i))
        )
        return lambda cut: lax.dynamic_slice(
            store, (slot, cut.first), (1, cut.width), allow_negative_indices=False
        )[0]

    def effect(self, row_cache: Any, change: Array, out: Array) -> tuple[Any, Array]:
        """Write −K `change` into the span of `out`, from just the rows that changed."""

        def gather(j: Array, state: tuple[Any, Array, Array]) -> tuple[Any, Array, Array]:
            (row_cache, moved, count), is_moved = state, at(change, j) != 0
            return self.fetch(row_cache, j, is_moved), write(moved, j, count), count + is_moved

        start = row_cache, jnp.zeros(SIDE, jnp.int32), np.int32(0)
        row_cache, moved, count = lax.fori_loop(self.span.first, self.span.stop, gather, start)

        def total(cut: Window, old: Array) -> Array:
            def add(number: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
                j = at(moved, number)
                return add_exactly(*sums, -at(change, j) * self.row(row_cache, j)(cut))

            sums: tuple[Array, Array] = lax.fori_loop(0, count, add, (jnp.zeros_like(old),) * 2)
            return sums[0]

        return row_cache, self.span.fill(out, total)


class _Work(NamedTuple):
    """One call's blocks, in few arrays: each argument adds to the cost of a call."""

    vectors: AnyArray  # (4, SIDE) lower, upper, start and errors
    groups: AnyArray  # (g, SIDE), or `None` for one: XLA aborts if a routine ignores an argument
    scalars: AnyArray  # (_MOST_BLOCKS, 4 + g) tol, floor, length, unit and margin
    counts: AnyArray  # (5,) the number of blocks, their size, max_steps, is_whole and is_complete


@as_one_routine
def _solve_in_turn(store: Array, reader: Reader | None, work: _Work) -> tuple[Any, ...]:
    """Return the store if it was written, β, the change of the errors, and each block's steps."""
    lower, upper, start, errors = work.vectors
    count, size, max_steps, is_whole, is_complete = work.counts
    errors, origin = errors.astype(store.dtype), jnp.where(is_whole, 0, start)
    unread = Windowed(np.int32(0), count * size * (1 - is_complete))
    square = Square(store, reader and reader.prepared(unread), is_complete)
    zeros = jnp.zeros_like(errors)
    groups = [None] if work.groups is None else list(work.groups)
    # A whole problem has a turn without steps first, which gives the errors at its start.
    turns = 1 + is_whole

    def take_turn(turn: Array, state: tuple[Any, ...]) -> tuple[Any, ...]:
        row_cache, beta, effect, steps = state
        number, own_turn = jnp.divmod(turn, turns)
        limit = max_steps * (own_turn == turns - 1)
        scalars = at(work.scalars, number)
        (tol, floor, length, unit), margin = (scalars[k] for k in range(4)), scalars[4:]
        span = Windowed(number * size, number * size + length.astype(jnp.int32))
        block = _StoredBlock(None, zeros, square, span)
        block.find_diagonal(store if row_cache is None else row_cache.store)
        problem = DualProblem(None, lower, upper, start, groups, None, unit, margin)
        goal = Goal(tol, floor, limit)
        end = descend(block, problem, goal, Position(beta, errors + effect), span, row_cache)
        row_cache, effect = block.effect(
            end.row_cache, (end.beta - origin).astype(store.dtype), effect
        )
        return row_cache, end.beta, effect, write(steps, end.steps, number)

    slots = jnp.where(is_complete, jnp.arange(SIDE, dtype=jnp.int32), -1)
    row_cache = reader and _RowCache(store, slots, jnp.int32(0))
    first = row_cache, start, zeros, jnp.zeros(_MOST_BLOCKS, jnp.int32)
    row_cache, *results = lax.fori_loop(np.int32(0), count * turns, take_turn, first)
    return row_cache and row_cache.store, *results


def _solve_reading(spare: Array, reader: Reader, work: _Work) -> tuple[Any, ...]:
    """The same, under the argument name by which `Backend.run` lets it overwrite the store."""
    return _solve_in_turn(spare, reader, work)


def solve(
    backend: Backend,
    square: Square,
    batch: DualProblem,
    errors: Floats | None,
    goals: Floats,
    max_steps: AnyArray,
    *,
    lengths: list[int],
) -> tuple[AnyArray, Iterate]:
    """Return the store, which is free for reuse, and each block's end.

    Its `errors` are the change of the errors, which float32 holds more exactly.
    """
    count, size = batch.start.shape
    vectors, used = aligned((4, SIDE), np.float64, zero=True), slice(count * size)
    fields = batch.lower, batch.upper, batch.start, batch.target if errors is None else errors
    vectors[:, used] = [field.ravel() for field in fields]
    groups = np.zeros((batch.groups.shape[1], SIDE), bool)
    groups[:, used] = np.hstack(batch.groups)
    spans = rounded_up(np.array(lengths), WINDOW)
    scalars = padded(
        np.column_stack([goals, spans, batch.unit, batch.margin_weights]), _MOST_BLOCKS
    )
    counts = np.array([count, size, max_steps, errors is None, square.is_complete], np.int32)
    program = _solve_in_turn if square.reader is None else _solve_reading
    store, beta, effect, steps = backend.run(
        program, *square[:2], _Work(vectors, groups if len(groups) > 1 else None, scalars, counts)
    )
    beta, effect = (np.asarray(vector)[used].reshape(count, size) for vector in (beta, effect))
    return square.store if store is None else store, Iterate(
        beta, effect, np.asarray(steps)[:count]
    )
