"""Undoes the shrinking, and checks each problem that seems to be solved."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmo.core.loops import each
from jaxsmo.engines.device.layout import Layout
from jaxsmo.engines.device.products import product
from jaxsmo.engines.device.state import (
    Batch,
    State,
    enough_gap,
    errors_of,
    gap_unit,
    shrunk,
    standing_of,
    summarised,
    with_rounding_of,
)
from jaxsmo.engines.device.values import Values
from jaxsmo.qp import optimality
from jaxsmo.qp.solution import Solution, Status, conclude

# Takes a batch, its (B, m) β and the (B, r) rows in doubt. Returns their (B, r) scores computed
# afresh and as exactly as can be, and the (B,) uncertainty of a gap between those.
Check = Callable[[Batch, Array, Array], tuple[Array, Array]]

# A score is trusted to within this many epsilons of the sum of its terms' sizes.
_SAFETY = 4.0
# Rows within this many times `tol` of an extreme are checked, however small the rounding is.
_NEAR = 10.0
# Steps for each variable after which a check is due anyway, in case rounding is all that is left.
_STEPS_BETWEEN_CHECKS = 20
# Checks that may find rounding in the way before a problem is given up.
_PATIENCE = 6


def _unshrunk(values: Values, layout: Layout, batch: Batch, state: State) -> State:
    """Bring the rows that are not active up to date, with the net change that they have missed."""
    change = batch.by_rows(state.beta - state.last_beta).sum(1).astype(values.dtype)
    missed = product(values.strip, layout.tile, batch.rows, ~state.is_active, batch.rows, change)
    scores = jnp.where(state.is_active, state.scores, state.last_scores + missed)
    state = state._replace(scores=scores, is_active=jnp.ones_like(state.is_active))
    return with_rounding_of(state, batch.scale, change)


def _in_doubt(dtype: Any, batch: Batch, state: State) -> tuple[State, Array, Array]:
    """Return whether a check is due, and the rows whose rounding could then decide the gap."""
    state = summarised(batch, state)
    errors, free = standing_of(batch, state, dtype)
    is_far = state.summary.ends.gap > enough_gap(batch, state)
    has_steps = state.steps < jnp.minimum(state.pause, batch.max_steps)
    is_due = (state.status == Status.RUNNING) & ~(is_far & has_steps)
    bound = _SAFETY * np.finfo(dtype).eps * state.travelled * batch.for_variables(batch.scale)
    # Each group's list of those that can rise, and then of those that can fall, worst highest.
    sides = jnp.concatenate([errors + free.up, -errors - free.low])
    surely = (sides - bound).max(1, keepdims=True) - _NEAR * batch.tol * gap_unit(batch, state)
    is_near = (sides + bound >= surely) & (sides > -jnp.inf)
    # The free variables set the intercept.
    is_near = is_near.any(0) | optimality.is_free(batch.problem, state.beta)
    return state, is_due, is_due & batch.by_rows(is_near).any(0)


def solution_of(batch: Batch, state: State) -> Solution:
    """Judge a verified state, of one problem or of a batch."""
    return conclude(
        batch.problem,
        state.beta,
        errors_of(batch, state),
        tol=batch.tol,
        rounding=state.rounding,
        steps=state.steps,
        otherwise=state.status,
    )


def _judged(dtype: Any, layout: Layout, batch: Batch, state: State, is_due: Array) -> State:
    """Give one problem its verdict if that is due, or else set up its next rounds."""
    was_near = state.summary.ends.gap <= enough_gap(batch, state)
    state = summarised(batch, state)
    gap, unit = state.summary.ends.gap, gap_unit(batch, state)
    failures = state.failures + (is_due & (was_near | (state.pause == 0) | (gap <= state.rounding)))
    limit = jnp.where(failures >= _PATIENCE, int(Status.ROUNDING), int(Status.RUNNING))
    limit = jnp.where(state.steps >= batch.max_steps, int(Status.MAX_STEPS), limit)
    verdict = solution_of(batch, state._replace(status=limit)).status.astype(jnp.int32)
    # Aiming lower after each failure leaves more room for the drift that caused it.
    aim = (batch.aim - state.rounding / jnp.where(unit > 0, unit, jnp.inf)) / (1 + failures)
    is_early = (state.steps == 0) & (gap > state.slack * enough_gap(batch, state))
    status = jnp.where(is_due, verdict, state.status)
    state = state._replace(
        last_beta=state.beta,
        last_scores=state.scores,
        pause=state.steps + min(_STEPS_BETWEEN_CHECKS * state.beta.size, 1 << 29),
        aim=aim,
        slack=jnp.where(is_early, state.slack, 1),
        is_descending=status == Status.RUNNING,
        failures=failures,
        status=status,
    )
    return shrunk(batch, state, dtype) if layout.shrinks else state


def verify(values: Values, check: Check, layout: Layout, batch: Batch, state: State) -> State:
    """Make every score current, and end the problems that pass the check or meet a limit."""
    state = _unshrunk(values, layout, batch, state)
    state, is_due, in_doubt = each(partial(_in_doubt, values.dtype))(batch, state)
    exact, rounding = check(batch, state.beta, in_doubt)
    state = state._replace(
        scores=jnp.where(in_doubt, exact, state.scores),
        rounding=jnp.where(is_due, rounding, state.rounding),
    )
    return each(partial(_judged, values.dtype, layout))(batch, state, is_due)
