"""What the engine is given, and what it carries from round to round."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmo._util.arrays import AnyArray
from jaxsmo.engines.device import working_set
from jaxsmo.engines.device.layout import Layout
from jaxsmo.engines.device.working_set import Standing, Summary
from jaxsmo.qp import optimality
from jaxsmo.qp.optimality import Extremes
from jaxsmo.qp.problem import DualProblem
from jaxsmo.qp.solution import Status

# Shrinking is first undone at this multiple of the aim, since a row that returns later undoes more.
_EARLY_UNSHRINKING = 150
# A dropped row catches up on everything since the first row was dropped, which wastes its updates
# in between. So the first drop waits until it keeps no more than this share of the rows.
_FIRST_KEPT = 0.5
# Steps cannot resolve a gap below so many epsilons of what one variable adds to a score.
_RESOLUTION = 4


class Batch(NamedTuple):
    """B problems of m variables, which list the same r rows once or twice in the same order."""

    problem: DualProblem
    rows: AnyArray  # (B, r) numbers of data rows
    diagonal: AnyArray  # (B, r) the size of each row's value with itself, or a bound on it
    scale: AnyArray  # (B, r) the steps' value (i, j) is rounded by epsilon · scaleᵢ · scaleⱼ
    tol: AnyArray  # (B,) the gap that counts as converged
    aim: AnyArray  # (B,) the gap to solve to
    max_steps: AnyArray  # (B,)

    def for_variables(self, by_row: Array) -> Array:
        """Repeat (..., r) entries for each of a row's variables."""
        return jnp.tile(by_row, self.problem.target.shape[-1] // self.rows.shape[-1])

    def by_rows(self, by_variable: Array) -> Array:
        """Turn (..., m) entries into (..., 1 or 2, r)."""
        return by_variable.reshape(*by_variable.shape[:-1], -1, self.rows.shape[-1])


class State(NamedTuple):
    """Each field has the batch's first axis. Shapes are given without it."""

    beta: Array  # (m,)
    scores: Array  # (r,) Kβ, which is current for the active rows only
    is_active: Array  # (r,)
    summary: Summary  # of the active variables
    # The point at which all the scores were last current, from which the others catch up.
    last_beta: Array  # (m,)
    last_scores: Array  # (r,)
    is_recent: Array  # (m,) see `working_set.recent`
    moved: Array  # () variables that the last working set changed
    travelled: Array  # () see `with_rounding_of`
    steps: Array  # ()
    pause: Array  # () the step at which the next check is due whatever the gap
    aim: Array  # () the batch's, less the rounding that checks have found
    slack: Array  # () shrinking is undone at this multiple of the aim
    is_descending: Array  # () whether rounds have more to give before they are verified
    rounding: Array  # () the uncertainty of the gap at the last check
    failures: Array  # () checks that found rounding in the way
    status: Array  # () a `Status` code


def begin(layout: Layout, batch: Batch) -> State:
    """Return the state before the first `verify`, which computes the scores of the start."""
    beta, groups = batch.problem.start, batch.problem.margin_weights
    scores, zero = jnp.zeros(batch.rows.shape, beta.dtype), jnp.zeros(len(beta), beta.dtype)
    count = jnp.zeros(len(beta), jnp.int32)
    return State(
        beta=beta,
        scores=scores,
        is_active=scores != 0,
        summary=Summary(0 * groups, Extremes(jnp.inf + groups, 0 * groups), count),
        last_beta=jnp.zeros_like(beta),
        last_scores=scores,
        is_recent=jnp.zeros(beta.shape, bool),
        moved=count,
        travelled=zero,
        steps=count,
        pause=count + 1,
        aim=batch.aim,
        slack=zero + (_EARLY_UNSHRINKING if layout.shrinks else 1),
        is_descending=zero != 0,
        rounding=zero,
        failures=count,
        status=count + int(Status.RUNNING),
    )


# The functions below take one problem of a batch.


def errors_of(batch: Batch, state: State) -> Array:
    return jnp.asarray(batch.problem.target - batch.for_variables(state.scores))


def _active(batch: Batch, state: State) -> tuple[DualProblem, Array, Array]:
    problem = working_set.frozen(batch.problem, state.beta, batch.for_variables(state.is_active))
    return problem, state.beta, errors_of(batch, state)


def standing_of(batch: Batch, state: State, dtype: Any) -> Standing:
    return working_set.stand(*_active(batch, state), state.summary, dtype)


def summarised(batch: Batch, state: State) -> State:
    return state._replace(summary=working_set.summarise(*_active(batch, state)))


def gap_unit(batch: Batch, state: State) -> Array:
    return jnp.maximum(optimality.gap_unit(batch.problem, state.summary.offsets), 0)


def enough_gap(batch: Batch, state: State) -> Array:
    """Return the absolute gap to solve to: the aim, unless the dtype of β cannot resolve it."""
    terms = batch.for_variables(batch.diagonal) * jnp.abs(state.beta)
    sizes = jnp.where(state.beta != 0, terms + jnp.abs(batch.for_variables(state.scores)), 0)
    floor = _RESOLUTION * np.finfo(sizes.dtype).eps * sizes.max()
    return jnp.maximum(state.aim * gap_unit(batch, state), floor)


def with_rounding_of(state: State, scale: Array, change: Array) -> State:
    """Account for one update of the scores, whose rounding is independent of the others'."""
    return state._replace(travelled=jnp.hypot(state.travelled, jnp.abs(scale * change).sum(-1)))


def shrunk(batch: Batch, state: State, dtype: Any) -> State:
    """Drop the rows whose variables are far from violating the optimality conditions."""
    is_kept = working_set.shrink(standing_of(batch, state, dtype), state.summary.ends)
    is_kept, is_current = batch.by_rows(is_kept).any(0), state.is_active.all()
    is_due = state.is_descending & ~(is_current & (is_kept.mean() > _FIRST_KEPT))
    return state._replace(
        is_active=jnp.where(is_due, is_kept, state.is_active),
        last_beta=jnp.where(is_current, state.beta, state.last_beta),
        last_scores=jnp.where(is_current, state.scores, state.last_scores),
    )
