"""Solves a batch of dual problems on the device engine, inside a caller's `jit` or `vmap`."""

import functools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxsmo._util.jax_settings import standard_settings
from jaxsmo.core.loops import into_one_batch
from jaxsmo.engines.device import decomposition
from jaxsmo.engines.device.layout import is_worth_storing, lay_out, tile_for, work_per_value
from jaxsmo.engines.device.state import Batch, errors_of
from jaxsmo.engines.device.target import Target
from jaxsmo.engines.device.values import Computed, Dense, Stored, Values, stored_by_squares
from jaxsmo.engines.tuning import CPU, Tuning
from jaxsmo.kernels import Linear
from jaxsmo.pure import binary, products
from jaxsmo.pure.check import Checker, Data
from jaxsmo.pure.kernels import Precomputed
from jaxsmo.qp.problem import DualProblem

# Past this many data columns, a cache of kernel columns gains more than shrinking does.
_WORTH_CACHING = 128


class Work(NamedTuple):
    """B problems whose variables list the rows in order, once or twice. See `Batch`."""

    problem: DualProblem
    tol: Array
    aim: Array
    max_steps: Array


class Point(NamedTuple):
    """Where a problem has ended."""

    beta: Array  # (m,)
    errors: Array  # (m,) computed afresh wherever they could set the gap
    rounding: Array  # () the uncertainty of the gap
    steps: Array  # ()
    status: Array  # () a `Status` code, never `RUNNING`


def _is_product(data: Data) -> bool:
    """Whether the work of a product is a matrix product of the rows."""
    return products.formula(*data[:2]).uses_dots() and not isinstance(data.kernel, Linear)


def _values(tuning: Tuning, data: Data, problems: int) -> tuple[Values, Values, Array | None]:
    """Return the values for the steps and for the check, and the formers' own rounding scale."""
    kernel, X, _ = data
    if isinstance(kernel, Precomputed):
        return Stored(X.T), Stored(X.T), None
    table = Dense.of(X)
    exact = Computed(products.formula(kernel, X), table)
    if len(X) <= tuning.stored_rows and not isinstance(kernel, Linear):
        work = work_per_value(kernel, X.shape[1])
        if is_worth_storing(tuning, len(X), work, [len(X)] * problems):
            matrix = stored_by_squares(exact, len(X), tuning.stored_tile)
            return matrix, matrix, None
    if tuning == CPU and _is_product(data) and X.shape[1] in binary.WIDTHS:
        either = binary.BitsOrRows.of(exact.kernel, table)
        return either, either, None
    formula, scale = products.formula_for_steps(kernel, X)
    return exact._replace(kernel=formula), exact, scale


def _solve(target: Target, data: Data, work: Work) -> Point:
    (count, variables), length = work.problem.target.shape, len(data.X)
    values, exact, scale = _values(target.tuning, data, count)
    is_wide = data.X.shape[1] > _WORTH_CACHING
    may_cache = is_wide and not isinstance(values, Stored) and _is_product(data)
    layout = lay_out(target, values, (count, variables), length, may_cache=may_cache)
    check = Checker(data, exact, tile_for(target.tuning, length, values.dtype))
    scale = check.scale if scale is None else jnp.maximum(scale, check.scale)
    by_rows = jnp.arange(length, dtype=jnp.int32), check.diagonal, scale
    batch = Batch._make([work.problem, *(lax.broadcast(a, (count,)) for a in by_rows), *work[1:]])
    end = decomposition.solve(values, check, layout, batch)
    return Point(end.beta, errors_of(batch, end), end.rounding, end.steps, end.status)


@functools.cache
def _solver(target: Target) -> Callable[[Data, Work], Point]:
    """Return `_solve` with a rule for `vmap`, which would else copy its state in every step."""
    solver = custom_vmap(lambda data, work: _solve(target, data, work))

    @solver.def_vmap
    def _(count: int, is_batched: list[Any], data: Data, work: Work) -> tuple[Point, Point]:
        arguments, tree = jax.tree.flatten((data, work))
        has_axis = jax.tree.leaves(is_batched)

        def one(solve: Callable[..., Point], own: list[Array]) -> Point:
            remaining = iter(own)
            given = [
                next(remaining) if has else shared
                for has, shared in zip(has_axis, arguments, strict=True)
            ]
            return solve(*jax.tree.unflatten(tree, given))

        batches = [argument for has, argument in zip(has_axis, arguments, strict=True) if has]
        with standard_settings():
            if not any(jax.tree.leaves(is_batched[0])):
                # Problems over the same rows and kernel join one batch, which shares its values.
                ends = into_one_batch(partial(solver, data), count, is_batched[1], work)
            elif target.tuning.side_by_side == 1:
                ends = lax.map(partial(one, solver), batches)
            else:
                # Side by side, each problem would store a kernel matrix of its own, so none does.
                unstored = target._replace(tuning=target.tuning._replace(stored_rows=0))
                ends = jax.vmap(partial(one, partial(_solve, unstored)))(batches)
        return ends, jax.tree.map(lambda _: True, ends)

    return solver


def solve(target: Target, data: Data, work: Work) -> Point:
    """Minimise each problem, and verify it in its own dtype. Nothing is differentiated."""
    return _solver(target)(*lax.stop_gradient((data, work)))
