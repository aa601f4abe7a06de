"""SMO by decomposition for a batch of problems, with every choice made on the device.

A round picks a working set for each open problem, solves them, and updates the active scores. When
no problem gains from more rounds, `verify` undoes the shrinking and gives the verdicts.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsmo._util.arrays import AnyArray
from jaxsmo.core.inner import Goal
from jaxsmo.core.loops import each
from jaxsmo.engines.device import working_set
from jaxsmo.engines.device.blocks import Blocks, solve_blocks
from jaxsmo.engines.device.cache import ColumnCache
from jaxsmo.engines.device.layout import Layout
from jaxsmo.engines.device.newton import newton_step
from jaxsmo.engines.device.products import picked, product
from jaxsmo.engines.device.state import (
    Batch,
    State,
    begin,
    enough_gap,
    shrunk,
    standing_of,
    summarised,
    with_rounding_of,
)
from jaxsmo.engines.device.values import Values, rows_of
from jaxsmo.engines.device.verification import Check, verify
from jaxsmo.qp.problem import DualProblem
from jaxsmo.qp.solution import AIM, Status

# Steps for each variable in a round of a problem that is one working set. Rounds must stay short.
_WHOLE_STEPS = 20
# A Newton step repays its launches once free variables fill this share of a working set.
_WORTH_NEWTON = 0.5

type Cache = ColumnCache | None


class _Solved(NamedTuple):
    part: DualProblem  # the working set, at its start
    places: Array  # (q,) its variables, padded with m
    beta: Array  # (q,)
    steps: Array  # ()
    update: Array  # (r,) the change of the active scores


def _working_set(
    values: Values, layout: Layout, batch: Batch, state: State
) -> tuple[Blocks, Array]:
    """Return one problem's next working set, and the numbers of its variables."""
    problem, size, count = batch.problem, layout.size, state.beta.size
    standing, places = standing_of(batch, state, values.dtype), jnp.arange(size, dtype=jnp.int32)
    if size < count:
        recent = state.is_recent, state.moved, state.steps
        places = working_set.choose(standing, state.summary, *recent, size)
    # Solving a part further would be undone by the next. With nu-SVC the aim moves with the
    # margin, so even the whole problem goes by stages.
    is_whole = ((size >= count) | (places[-1] == count)) & ~problem.margin_weights.any()
    stage = jnp.where(is_whole, 0, layout.pace.progress * state.summary.ends.gap)
    floor = jnp.maximum(AIM * state.slack * enough_gap(batch, state), stage)
    most = _WHOLE_STEPS * size if size >= count else layout.pace.steps
    allowed = jnp.minimum(most, batch.max_steps - state.steps)
    goal = Goal(None, floor.astype(values.dtype), allowed * state.is_descending)
    part = problem._replace(start=state.beta).through(partial(picked, places=places))
    K = values.between(part.sample, part.sample)
    return Blocks(K, part, picked(standing.errors, places), goal), places


def _after_newton(layout: Layout, state: State, blocks: Blocks) -> Blocks:
    iterations = layout.pace.newton_iterations
    if not iterations or layout.size >= state.beta.shape[1]:
        return blocks
    is_wanted = state.is_descending & (state.summary.free_count >= _WORTH_NEWTON * layout.size)

    def step(before: tuple[Array, Array]) -> tuple[Array, Array]:
        beta, errors = each(partial(newton_step, iterations=iterations))(*blocks[:3])
        has = is_wanted[:, None]
        return jnp.where(has, beta, before[0]), jnp.where(has, errors, before[1])

    before = blocks.problem.start, blocks.errors
    beta, errors = lax.cond(is_wanted.any(), step, lambda same: same, before)
    return blocks._replace(problem=blocks.problem._replace(start=beta), errors=errors)


def _record(values: Values, layout: Layout, batch: Batch, state: State, solved: _Solved) -> State:
    """Take one problem's solved working set into its state, and decide whether it goes on."""
    part, places, beta, steps, update = solved
    change, scale = beta - part.start, picked(batch.for_variables(batch.scale), places)
    is_recent = jnp.zeros_like(state.is_recent).at[places]
    state = state._replace(
        beta=state.beta.at[places].set(beta, mode="drop"),
        scores=state.scores + update,
        is_recent=is_recent.set(working_set.recent(part, beta), mode="drop"),
        moved=(change != 0).sum(dtype=jnp.int32),
        # A Newton step counts as one, so that the limit on steps ends every fit.
        steps=state.steps + jnp.maximum(steps, change.any()),
    )
    state = summarised(batch, with_rounding_of(state, scale, change))
    is_far = state.summary.ends.gap > state.slack * enough_gap(batch, state)
    # A round that changed nothing would only be repeated, so a check is due at once.
    pause = jnp.where(state.is_descending & is_far & (state.moved == 0), 0, state.pause)
    has_steps = state.steps < jnp.minimum(pause, batch.max_steps)
    state = state._replace(pause=pause, is_descending=state.is_descending & is_far & has_steps)
    return shrunk(batch, state, values.dtype) if layout.shrinks else state


def _take_round(
    values: Values, layout: Layout, batch: Batch, state: State, cache: Cache
) -> tuple[State, Cache]:
    blocks, places = each(partial(_working_set, values, layout))(batch, state)
    part = blocks.problem
    beta, steps = solve_blocks(_after_newton(layout, state, blocks), layout.target.inner)
    moves = part.sample, (beta - part.start).astype(values.dtype)
    if cache is None:
        update = product(values.strip, layout.tile, batch.rows, state.is_active, *moves)
    else:
        cache = cache.holding(values, *(field.ravel() for field in moves))
        update = each(cache.times)(*moves)
    solved = _Solved(part, places, beta, steps, update)
    return each(partial(_record, values, layout))(batch, state, solved), cache


def descend(
    values: Values,
    layout: Layout,
    batch: Batch,
    state: State,
    rounds: AnyArray,
    cache: Cache = None,
) -> tuple[State, Cache]:
    """Take up to so many rounds, until no problem gains from another."""

    def take_round(carried: tuple[Array, State, Cache]) -> tuple[Array, State, Cache]:
        left, state, cache = carried
        if len(state.beta) <= layout.side_by_side:
            return left - 1, *_take_round(values, layout, batch, state, cache)
        # The first open problems take the round, so that a finished one costs nothing more.
        chosen = lax.top_k(state.is_descending.astype(jnp.float32), layout.side_by_side)[1]
        own, starts = jax.tree.map(lambda field: rows_of(field, chosen), (batch, state))
        ends, cache = _take_round(values, layout, own, starts, cache)
        return left - 1, jax.tree.map(lambda old, new: old.at[chosen].set(new), state, ends), cache

    def goes_on(carried: tuple[Array, State, Cache]) -> Array:
        return (carried[0] > 0) & carried[1].is_descending.any()

    return lax.while_loop(goes_on, take_round, (jnp.int32(rounds), state, cache))[1:]


def solve(values: Values, check: Check, layout: Layout, batch: Batch) -> State:
    """Run every problem to its verdict in one program."""

    def cycle(carried: tuple[State, Cache]) -> tuple[State, Cache]:
        state, cache = carried
        state, cache = descend(values, layout, batch, state, np.iinfo(np.int32).max, cache)
        return verify(values, check, layout, batch, state), cache

    def is_open(carried: tuple[State, Cache]) -> Array:
        return (carried[0].status == Status.RUNNING).any()

    shape = layout.cached, batch.rows.shape[1]
    cache = ColumnCache.empty(*shape, values.dtype) if layout.cached else None
    return lax.while_loop(is_open, cycle, (begin(layout, batch), cache))[0]
