"""The analytic update of one pair, which every driver uses."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsmo._util.arrays import AnyArray
from jaxsmo.core.loops import ALL, Vectors, Window
from jaxsmo.qp.problem import DualProblem

# Gives a window of one variable's kernel values.
Row = Callable[[Window], Array]

# Rooms that are equal in exact arithmetic differ by about this much after many steps.
_BOUND_ULPS = 16


def move_pair(
    beta_i: Array, beta_j: Array, *, upper_i: Array, lower_j: Array, slope: Array, curvature: Array
) -> tuple[Array, Array, Array]:
    """Raise βᵢ and lower βⱼ by the best amount; return both and that amount. All are scalars.

    Moving by t changes the objective by −slope · t + ½ curvature · t².
    """
    room_i, room_j = upper_i - beta_i, beta_j - lower_j
    room = jnp.minimum(room_i, room_j)
    # With no positive curvature the objective falls all the way to the boundary.
    stops_inside = (curvature > 0) & (slope < curvature * room)
    shift = lax.select(stops_inside, slope / curvature, room)
    shift = lax.select(slope > 0, shift, jnp.zeros_like(shift))
    # A bound is assigned, not reached by addition, and also from a few ulps short of it: a variable
    # just inside would count as free, and fix an intercept that the problem leaves open.
    rounding = _BOUND_ULPS * np.finfo(shift.dtype).eps * (jnp.abs(beta_i) + jnp.abs(beta_j))
    reach = shift + jnp.minimum(shift, rounding)
    return (
        lax.select(reach >= room_i, upper_i, beta_i + shift),
        lax.select(reach >= room_j, lower_j, beta_j - shift),
        shift,
    )


def _in_window(values: Array, window: Window) -> AnyArray:
    return window(values)


def as_row(values: AnyArray) -> Row:
    """Return the `Row` of (m,) values. It may be an argument of a jitted function."""
    return jax.tree_util.Partial(_in_window, values)  # type: ignore[no-untyped-call]


def entry(row: Row, index: Array) -> Array:
    """Return one value of a row."""
    return jnp.squeeze(row(Window(index, 1)))


def take_step(
    problem: DualProblem,
    beta: Array,
    errors: Array,
    pair: tuple[Array, Array],
    rows: tuple[Row, Row],
    slope: Array | None = None,
    vectors: Vectors = ALL,
) -> tuple[Array, Array]:
    """Move weight from j to i, given their kernel rows; return the new β and errors.

    `slope` is the error of i less that of j, if the caller knows it; zero makes no move. β may be
    wider than the errors: it then keeps its sums and bounds at its own precision.
    """
    (i, j), (row_i, row_j), read = pair, rows, vectors.read
    slope = read(errors, i) - read(errors, j) if slope is None else slope
    curvature = entry(row_i, i) + entry(row_j, j) - 2 * entry(row_i, j)
    moved = move_pair(
        read(beta, i),
        read(beta, j),
        upper_i=read(problem.upper, i),
        lower_j=read(problem.lower, j),
        slope=slope.astype(beta.dtype),
        curvature=curvature.astype(beta.dtype),
    )
    beta_i, beta_j, shift = vectors.once(*moved)
    shift = shift.astype(errors.dtype)
    return (
        vectors.put(vectors.put(beta, j, beta_j), i, beta_i),
        vectors.fill(errors, lambda window, old: old - shift * (row_i(window) - row_j(window))),
    )
