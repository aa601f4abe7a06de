"""Solves many tiny problems of a search in one call, each with its own kernel parameters.

The program builds each problem's matrix from narrow, dense rows, solves the problem, judges it and
scores its held-out rows. The host, which would otherwise take most of the time, does none of that.
"""

import threading
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsmo._util.arrays import (
    AnyArray,
    Floats,
    Indices,
    aligned,
    bucket,
    is_sparse,
    rounded_up,
    slices,
)
from jaxsmo.core.loops import each
from jaxsmo.engines.blocks import solve_side_by_side
from jaxsmo.engines.device.blocks import Inner
from jaxsmo.engines.device.target import target_for
from jaxsmo.engines.source import Source
from jaxsmo.engines.stored_dots import in_place_of
from jaxsmo.engines.tuning import HOST_DRIVERS
from jaxsmo.kernels import Kernel
from jaxsmo.qp.problem import DualProblem, stack
from jaxsmo.qp.solution import AIM, Solution, conclude_from_fresh_errors, unstacked
from jaxsmo.runtime.backend import Backend
from jaxsmo.runtime.xla import as_one_routine

_DISPATCH = threading.Lock()
# Many scored rows are padded to a multiple of this. Each length is a program of its own.
_SCORED_GRAIN = 192


class Element(NamedTuple):
    """A problem, its kernel and the (h,) rows at which Kβ is wanted; or a batch of those."""

    kernel: Any  # `None` for the source's own
    problem: DualProblem
    scored: AnyArray
    scaling: AnyArray = None  # (2, d) see `scaled`; its kernel must know its `magnitude`


class _Shared(NamedTuple):
    """The arguments that are the same for all the elements."""

    kernel: Kernel  # the source's
    rows: AnyArray  # (n, d)
    scale: AnyArray  # (n,) of their rounding
    tol: AnyArray
    limit: AnyArray  # of the steps


def scaled(rows: AnyArray, scaling: AnyArray) -> AnyArray:
    """Subtract the first row of a (2, d) `scaling` from the rows, and multiply by its second."""
    return rows if scaling is None else (rows - scaling[0]) * scaling[1]


def accepts(source: Source, problems: list[DualProblem], scored: list[Indices], most: int) -> bool:
    """Whether the program can read these rows, and many problems of up to `most` variables."""
    return (
        source.is_tiled
        and not is_sparse(source.X)
        and source.X.shape[1] <= HOST_DRIVERS.tiny_columns
        and source.formula is source.kernel
        and source.backend.has_float64
        and not source.backend.is_split
        and len(problems) >= HOST_DRIVERS.tiny_batch
        and max(len(problem.sample) for problem in problems) <= most
        and max(map(len, scored)) <= 2 * most
    )


def padded_size(backend: Backend, elements: list[Element]) -> int:
    """Return the number of variables to which every problem is padded."""
    tuning = target_for(backend.platform, backend.device.device_kind).tuning
    grain = HOST_DRIVERS.tiny_grain if backend.is_cpu else tuning.grain
    return int(rounded_up(max(len(element.problem.sample) for element in elements), grain))


def solve_and_judge(
    inner: Inner | None, K: Array, batch: DualProblem, scale: Array, tol: Array, limit: Array
) -> Solution:
    """Solve whole problems with (b, q, q) values inside a program. See `solve_side_by_side`."""
    goals = jnp.tile(tol * np.array([AIM, 0]), (len(K), 1))
    beta, change, steps, *_ = solve_side_by_side(K, batch, None, goals, limit, inner=inner)
    errors = batch.target + change
    return conclude_from_fresh_errors(batch, beta, errors, scale=scale, tol=tol, steps=steps)


def _solve_all(shared: _Shared, elements: Element, *, inner: Inner) -> tuple[Solution, Array]:
    outer, rows, scale, tol, limit = shared
    is_in_turn = inner == "tested"
    # These problems take too few steps to repay compiling the extrapolation for a CPU.
    run = partial(solve_and_judge, None if is_in_turn else inner)

    @each
    def values(element: Element, others: Array) -> AnyArray:
        kernel = outer if element.kernel is None else in_place_of(outer, element.kernel)
        return kernel(*(scaled(rows[s], element.scaling) for s in (others, element.problem.sample)))

    @each
    def magnitudes(element: Element) -> AnyArray:
        if element.scaling is None:
            return scale[element.problem.sample]
        own = scaled(rows[element.problem.sample], element.scaling)
        return element.kernel.magnitude((own * own).sum(1))

    def together(some: Element) -> tuple[Solution, Array]:
        arguments = values(some, some.problem.sample), some.problem, magnitudes(some), tol, limit
        ends = (as_one_routine(run) if is_in_turn else run)(*arguments)
        return ends, (values(some, some.scored) * ends.beta[:, None]).sum(2)

    if not is_in_turn:
        return together(elements)
    # On a CPU no problem then waits for a slower one, and its matrix stays in the cache.
    singles = lax.map(together, jax.tree.map(lambda field: field[:, None], elements))
    results: tuple[Solution, Array] = jax.tree.map(lambda field: field[:, 0], singles)
    return results


def _shared(source: Source, tol: float, limit: int) -> _Shared:
    length = bucket(source.count, 256, 4)
    rows = aligned((length, source.padded_width), np.float64, zero=True)
    scale = aligned((length,), np.float64, zero=True)
    rows[: source.count, : source.X.shape[1]] = source.shifted_rows()
    scale[: source.count] = source.rounding_scale
    if not source.backend.is_cpu:
        rows, scale = source.backend.put((rows, scale))
    assert isinstance(source.kernel, Kernel)
    return _Shared(source.kernel.astype(np.float64), rows, scale, np.float64(tol), np.int32(limit))


def solve(
    source: Source, elements: list[Element], size: int, tol: float, limit: int
) -> Iterator[list[tuple[Solution, Floats]]]:
    """Yield, a call at a time, each element's solution and its Kβ at the scored rows.

    Without scalings, the elements' kernels differ from the source's only in their numbers, and
    round no worse. With them, the source gives only the rows.
    """
    backend, shared, count = source.backend, _shared(source, tol, limit), HOST_DRIVERS.tiny_batch
    inner = target_for(backend.platform, backend.device.device_kind).inner
    longest = max(len(element.scored) for element in elements)
    held = min(bucket(longest, 48), rounded_up(longest, _SCORED_GRAIN))

    def call(some: slice) -> list[tuple[Solution, Floats]]:
        kernels, problems, scored, scalings = zip(*elements[some], strict=True)
        kernels += kernels[:1] * (count - len(problems))
        batch = Element(
            jax.tree.map(lambda *leaves: np.array(leaves, float), *kernels),
            stack(list(problems), count, size, np.float64),
            np.zeros((count, held), np.int32),
        )
        lengths = [*map(len, scored)]
        is_used = np.arange(held) < np.array(lengths)[:, None]
        batch.scored[: len(scored)][is_used] = np.concatenate(scored)
        if scalings[0] is not None:
            batch = batch._replace(scaling=np.zeros((count, 2, source.padded_width)))
            batch.scaling[: len(scalings), :, : source.X.shape[1]] = scalings
        # Without the lock, threads that need the same program would each compile it. The call
        # does not wait for its result, so they still solve side by side.
        with _DISPATCH:
            results = backend.run(_solve_all, shared, batch, inner=inner)
        ends, values = jax.tree.map(np.asarray, results)
        solved = zip(unstacked(ends, problems), values, lengths, strict=False)
        return [(end, found[:length]) for end, found, length in solved]

    return map(call, slices(len(elements), count))
