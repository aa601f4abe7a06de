"""Runs the engine from the host, which only starts stretches of rounds and reads a few numbers."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmo._util.arrays import Floats, bucket, capacity, rounded_up
from jaxsmo.core.loops import when
from jaxsmo.engines.device.decomposition import descend
from jaxsmo.engines.device.layout import Layout, lay_out, tile_for
from jaxsmo.engines.device.products import product
from jaxsmo.engines.device.sharding import ByRows, on_devices
from jaxsmo.engines.device.state import Batch, State, begin, gap_unit
from jaxsmo.engines.device.supply import Supply
from jaxsmo.engines.device.target import Target
from jaxsmo.engines.device.values import Values
from jaxsmo.engines.device.verification import solution_of, verify
from jaxsmo.qp.problem import DualProblem
from jaxsmo.qp.rounding import gap_rounding
from jaxsmo.qp.solution import AIM, Solution, Status
from jaxsmo.runtime.backend import Backend


class Progress(NamedTuple):
    """What the host reads after a stretch. All are (B,)."""

    status: Any
    gap: Any
    steps: Any
    is_cut_off: Any  # whether the problem would have taken more rounds


def _check(
    exact: Values, layout: Layout, batch: Batch, beta: Array, in_doubt: Array
) -> tuple[Array, Array]:
    """The `Check` in float64."""
    tile = tile_for(layout.target.tuning, batch.rows.shape[1], exact.dtype, exact.column_size)
    weights = batch.by_rows(beta).sum(1)
    scores = product(exact.strip, tile, batch.rows, in_doubt, batch.rows, weights)
    return scores, gap_rounding(batch.problem, batch.for_variables(batch.scale), beta)


def _begin(values: Supply, batch: Batch, *, layout: Layout, mesh: Any) -> State:
    return on_devices(lambda _, batch: begin(layout, batch), mesh, tuple(values), batch)


def _stretch(
    values: Supply, batch: Batch, state: State, rounds: Array, *, layout: Layout, mesh: Any
) -> tuple[State, Progress]:
    def advance(values: Any, batch: Batch, state: State, rounds: Array) -> tuple[State, Progress]:
        fast, exact = values
        state, _ = descend(fast, layout, batch, state, rounds[0])
        verified = partial(verify, fast, partial(_check, exact, layout), layout, batch)
        is_cut_off = state.is_descending
        is_waiting = ~is_cut_off.any() & (state.status == Status.RUNNING).any()
        state = when(is_waiting, verified, state)
        unit = gap_unit(batch, state)
        gap = state.summary.ends.gap / jnp.where(unit > 0, unit, 1)
        return state, Progress(state.status, gap, state.steps, is_cut_off)

    return on_devices(advance, mesh, tuple(values), batch, state, rounds)


class Run:
    """Problems of one formulation on the devices, padded to a few standard shapes."""

    def __init__(
        self,
        backend: Backend,
        target: Target,
        values: Supply,
        problems: Sequence[DualProblem],
        *,
        scale: Floats,
        tol: float,
        max_steps: Sequence[int],
        may_shrink: bool,
    ) -> None:
        self._backend, self._values, self._problems = backend, values, problems
        self._lengths = [problem.row_count for problem in problems]
        self._copies, length = (
            len(problems[0].sample) // self._lengths[0],
            capacity(max(self._lengths)),
        )
        is_split = not isinstance(values.fast, ByRows)
        devices = len(backend.devices) if is_split else 1
        share = -(-len(problems) // devices)
        count = devices * min(bucket(share, 1), rounded_up(share, target.tuning.side_by_side * 16))
        # Problems are dealt to the devices in turn, so that each gets as many.
        self._places = np.arange(count).reshape(devices, -1).T.ravel()[: len(problems)]
        problem = self._stacked(count, length, np.float64 if backend.has_float64 else np.float32)
        rows, ones = problem.sample[:, :length], np.ones(count, problem.start.dtype)
        limits, scale = np.zeros(count, np.int32), scale.astype(ones.dtype)[rows]
        limits[self._places] = max_steps
        self._sharding = backend.sharding(is_split=is_split)
        self._batch = self._put(
            Batch(problem, rows, scale**2, scale, tol * ones, AIM * tol * ones, limits)
        )
        layout = lay_out(
            target,
            values.fast,
            (count // devices, self._copies * length),
            length,
            may_shrink=may_shrink,
        )
        mesh = self._sharding.mesh if backend.is_split else None
        self._static: dict[str, Any] = {"layout": layout, "mesh": mesh}
        self._state = backend.run(_begin, values, self._batch, **self._static)

    def _put(self, tree: Any) -> Any:
        with self._backend.scope():
            return jax.device_put(tree, self._sharding)

    def _stacked(self, count: int, length: int, dtype: type[np.floating]) -> DualProblem:
        """Batch the problems, with each copy of the rows padded to `length`."""
        groups, shape = len(self._problems[0].groups), (count, self._copies, length)
        fields: list[Floats] = [np.zeros(shape, kind) for kind in (*[dtype] * 4, np.int32)]
        fields.insert(4, np.zeros((count, groups, *shape[1:]), bool))
        unit, margin = np.ones(count, dtype), np.zeros((count, groups), dtype)
        for place, problem, used in zip(self._places, self._problems, self._lengths, strict=True):
            for whole, field in zip(fields, problem, strict=False):
                whole[place, ..., :used] = field.reshape(*field.shape[:-1], -1, used)
            unit[place], margin[place] = problem.unit, problem.margin_weights
        return DualProblem._make([*(f.reshape(*f.shape[:-2], -1) for f in fields), unit, margin])

    def _own(self, beta: Floats) -> list[Floats]:
        """Return each problem's β from the padded batch's."""
        places = zip(self._places, self._lengths, strict=True)
        return [beta[place].reshape(self._copies, -1)[:, :used].ravel() for place, used in places]

    def advance(self, rounds: int) -> Progress:
        """Take up to so many rounds, and verify if that is due. Return the progress."""
        allowed = np.full(len(self._batch.tol), rounds, np.int32)
        arguments = self._values, self._batch, self._state, allowed
        self._state, progress = self._backend.run(_stretch, *arguments, **self._static)
        return Progress(*(field[self._places] for field in jax.device_get(progress)))

    def stop(self) -> None:
        """Allow no more steps, so that the next stretch ends every problem."""
        steps, is_descending = self._put(
            [np.zeros(len(self._batch.tol), t) for t in (np.int32, bool)]
        )
        self._batch = self._batch._replace(max_steps=steps)
        self._state = self._state._replace(is_descending=is_descending)

    def points(self) -> list[Floats]:
        """Return each problem's latest β."""
        return self._own(np.asarray(self._state.beta, float))

    def solutions(self) -> list[Solution]:
        """Return each problem's solution, once none is running."""
        ends = jax.device_get(self._backend.run(solution_of, self._batch, self._state))
        rest = [field[self._places] for field in ends[1:]]
        fields = zip(self._own(ends.beta), *rest[:-1], rest[-1].tolist(), strict=True)
        return [Solution(*own) for own in fields]
