"""Sweeps of dual coordinate descent for the squared hinge loss, on sparse rows and one CPU core.

A sweep visits variables in turn. It scores the row, moves its β to the best value, and adds the
change times the row to w. The p problems of a batch lie along the last axis of each array, so that
one vector instruction serves them all.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsmo._util.arrays import AnyArray, Floats, Indices, Matrix, aligned, bucket, fitting
from jaxsmo.core.loops import at, write
from jaxsmo.runtime.backend import Backend
from jaxsmo.runtime.xla import as_one_routine, with_short_vectors

# A batch is padded to one of these numbers of problems.
BATCH_SIZES = (1, 4, 16, 32)
# Non-zeros that one turn of a row's loop reads. Most rows of text need only a few turns.
_UNROLLED = 4
# A variable's record holds p values of β, p costs with the label's sign, and then these numbers.
# The first two are the bits of integers: where its row starts and stops among the non-zeros.
_START, _STOP, _SQUARE, _CLEARANCE = range(-4, 0)
_TINY = np.finfo(np.float32).tiny


class _State(NamedTuple):
    weights: AnyArray  # (d, p)
    records: AnyArray  # one for each variable


class _Nonzeros(NamedTuple):
    columns: AnyArray
    values: AnyArray


class Pace(NamedTuple):
    """How far the steps of a sweep go. Each field has one value for each problem."""

    intercept_rate: AnyArray  # a step adds this times its change of β to the intercept
    relaxation: AnyArray  # a step goes this many times as far as the best value, at most twice


class Totals(NamedTuple):
    """What a sweep adds up for each problem, from the scores that it meets on its way."""

    intercept: AnyArray  # the one that it was given, plus what its steps added
    beta: AnyArray
    objective: AnyArray
    gap: AnyArray  # the duality gap
    largest_move: AnyArray  # by which a step changed the score of its own row


def _step(record: Array, score: Array, totals: Totals, pace: Pace) -> tuple[Array, Array, Totals]:
    """Return a variable's new β and its clearance, and add it to the totals."""
    old, signed = jnp.split(record[: 2 * len(score)], 2)
    error, square = jnp.where(signed > 0, 1, -1) - score, record[_SQUARE] + pace.intercept_rate
    cost, loss = jnp.abs(signed), jnp.maximum(signed * error, 0) * jnp.abs(error)
    new = old + pace.relaxation * (2 * cost * error - old) / (2 * cost * square + 1)
    new = jnp.where(new * signed > 0, new, 0)
    gap = loss - old * error + old * old / (4 * cost + _TINY)
    room = jnp.where(cost > 0, jnp.where(signed > 0, -error, error), jnp.inf)
    return (
        new,
        jnp.where(new == 0, room, 0).min(),
        Totals(
            totals.intercept + pace.intercept_rate * (new - old),
            totals.beta + new,
            totals.objective + loss + old * score / 2,
            totals.gap + gap,
            jnp.maximum(totals.largest_move, jnp.abs(new - old) * square),
        ),
    )


@as_one_routine
def _visit_in_turn(
    state: _State, nonzeros: _Nonzeros, order: Array, count: Array, intercept: Array, pace: Pace
) -> tuple[_State, Totals]:
    """Visit the first `count` variables in `order`.

    Each use of a large array depends on the one before, or XLA would not keep this in one routine.
    So a turn begins by adding the last turn's row to w, and ends by reading the next record.
    """

    def entries(span: Array, turn: Array) -> list[tuple[Array, Array]]:
        places = [span[0] + turn * _UNROLLED + offset for offset in range(_UNROLLED)]
        columns, values = nonzeros
        return [(at(columns, k), jnp.where(k < span[1], at(values, k), 0)) for k in places]

    def turns(span: Array) -> Array:
        return lax.div(span[1] - span[0] + (_UNROLLED - 1), np.int32(_UNROLLED))

    def with_row(weights: Array, span: Array, change: Array) -> AnyArray:
        def add(turn: Array, weights: Array) -> Array:
            for column, value in entries(span, turn):
                weights = write(weights, at(weights, column) + value * change, column, np.int32(0))
            return weights

        return lax.fori_loop(np.int32(0), turns(span) * (change != 0).any(), add, weights)

    def visit(place: Array, carry: AnyArray) -> AnyArray:
        (weights, records), totals, record, *last = carry
        weights, i = with_row(weights, *last), at(order, place)
        span = lax.bitcast_convert_type(record[_START:_SQUARE], jnp.int32)

        def add(turn: Array, score: Array) -> Array:
            return score + sum(value * at(weights, column) for column, value in entries(span, turn))

        score = lax.fori_loop(np.int32(0), turns(span), add, totals.intercept)
        new, clearance, totals = _step(record, score, totals, pace)
        records = write(records, new, i, np.int32(0))
        records = write(records, clearance, i, np.int32(len(record) + _CLEARANCE))
        following, change = at(records, at(order, place + 1)), new - record[: len(new)]
        return _State(weights, records), totals, following, span, change

    zeros, nothing = jnp.zeros_like(intercept), jnp.zeros(2, jnp.int32)
    first = state, Totals(intercept, *[zeros] * 4), at(state.records, order[0]), nothing, zeros
    state, totals, _, *last = lax.fori_loop(np.int32(0), count, visit, first)
    return _State(with_row(state.weights, *last), state.records), totals


@with_short_vectors
def _sweep(spare: _State, *arguments: AnyArray) -> tuple[_State, Totals]:
    """The same, under the argument name by which `Backend.run` lets it overwrite the state."""
    return _visit_in_turn(spare, *arguments)


def _zeros(length: int, *shape: int, dtype: type = np.float32) -> np.ndarray:
    """Return an array with room to spare, so that programs are reused."""
    return aligned((bucket(length, 4096), *shape), dtype, zero=True)


class SweptRows:
    """Sparse rows with their (n,) `squares`, as the sweeps read them."""

    def __init__(self, X: Matrix, squares: Floats) -> None:
        self.backend, self.width = Backend.named("cpu"), X.shape[1]
        spans = np.column_stack([X.indptr[:-1], X.indptr[1:]]).astype(np.int32).view(np.float32)
        self.numbers = np.column_stack([spans, squares.astype(np.float32)])
        columns, values = (_zeros(X.nnz + _UNROLLED, dtype=kind) for kind in (np.int32, np.float32))
        columns[: X.nnz], values[: X.nnz] = X.indices[: X.nnz], X.data[: X.nnz]
        self.nonzeros = self.backend.put(_Nonzeros(columns, values))


class Sweeps:
    """The float32 state of p problems, which `start` from (p, d) weights and (p, m) β, or zero.

    `signed` is each variable's cost, with the sign of its label.
    """

    def __init__(
        self, rows: SweptRows, signed: Floats, start: tuple[Floats, Floats] | None
    ) -> None:
        self._rows, (self._count, self._variables) = rows, signed.shape
        size = self._size = fitting(self._count, BATCH_SIZES)
        # From 16 problems on, each part of a record then fills whole lines of the cache.
        numbers = 4 if size < 16 else 16
        state = _State(_zeros(rows.width, size), _zeros(self._variables, 2 * size + numbers))
        records = state.records[: self._variables]
        records[:, _START:_CLEARANCE] = rows.numbers
        records[:, size : size + self._count] = signed.T
        for array, values in zip(state, start or (), strict=False):
            array[: values.shape[1], : self._count] = values.T
        with rows.backend.scope():
            self._state = jax.device_put(state, may_alias=False)

    def _padded(self, values: AnyArray) -> Floats:
        return np.resize(np.float32(values), self._size)

    def sweep(self, order: Indices, intercept: Floats, pace: Pace) -> Totals:
        """Visit some variables, starting from the (p,) intercepts."""
        places = _zeros(self._variables, dtype=np.int32)
        places[: len(order)] = order
        arguments = self._state, self._rows.nonzeros, places, np.int32(len(order))
        numbers = self._padded(intercept), Pace(*map(self._padded, pace))
        self._state, totals = self._rows.backend.run(_sweep, *arguments, *numbers, one_core=True)
        return Totals(*(np.asarray(total, float)[: self._count] for total in totals))

    def clearance(self, variables: Indices) -> Floats:
        """Return how far each one's score was from moving its β off zero, in any problem."""
        return np.asarray(np.asarray(self._state.records)[variables, _CLEARANCE])

    def read(self, weights: Floats, beta: Floats) -> None:
        """Copy the state into (p, d) and (p, m) arrays."""
        for out, array in zip((weights, beta), self._state, strict=True):
            out[:] = np.asarray(array)[: out.shape[1], : self._count].T
