"""Sums over the columns for every pair of rows, for kernels that no matrix product gives."""

import itertools
from collections.abc import Callable
from contextvars import ContextVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsmo._util.arrays import AnyArray, Floats
from jaxsmo.kernels.operations import library

Term = Callable[[AnyArray, AnyArray], AnyArray]

# A CPU is fastest when a vector register holds one column of many pairs. XLA compiles the sum that
# way only for groups of up to `_GROUP` columns. From `_WIDE` columns on, a pass over the running
# sums for each group costs more than it gains.
_GROUP, _WIDE = 8, 128
# NumPy holds this many terms at a time, so that they stay in the processor's cache.
_CHUNK_VALUES = 1 << 15
# `runtime.xla` sets this while it traces a program in which XLA fuses sums. In any other, a CPU
# takes up to a thousand times as long over a sum of these terms, so they are added one by one.
SUMS_ARE_FUSED = ContextVar("sums_are_fused", default=False)


def _grouped(array: Array) -> Array:
    """Turn (..., d) columns into (groups, _GROUP, ...), with zeros to fill the last."""
    padding = [(0, -array.shape[-1] % _GROUP)] + [(0, 0)] * (array.ndim - 1)
    return jnp.pad(array.T, padding).reshape(-1, _GROUP, *array.shape[:-1])


def _summed_in_numpy(term: Term, weights: Floats, A: Floats, B: Floats) -> Floats:
    sums = np.empty((len(A), len(B)), np.result_type(A, B, np.float32))
    pairs = max(_CHUNK_VALUES // max(A.shape[1], 1), 1)
    across = max(min(pairs, len(B)), 1)
    down = pairs // across
    for top, left in itertools.product(range(0, len(A), down), range(0, len(B), across)):
        rows, columns = slice(top, top + down), slice(left, left + across)
        sums[rows, columns] = np.einsum("abd,d->ab", term(A[rows, None], B[columns]), weights)
    return sums


def summed(term: Term, weights: AnyArray, A: AnyArray, B: AnyArray) -> AnyArray:
    """Return the (a, b) sums Σₖ weightsₖ term(Aₖ, Bₖ), for one weight or (d,) of them.

    The term of two zeros must be zero.
    """
    if library(A, B, weights) is np:
        return _summed_in_numpy(term, np.full(A.shape[1], weights), A, B)
    dtype = jnp.result_type(A, B, weights, float)
    operands = [jnp.asarray(x, dtype) for x in (A, B, jnp.broadcast_to(weights, A.shape[1:]))]

    def at_once(A: Array, B: Array, weights: Array) -> AnyArray:
        return (weights * term(A[:, None], B)).sum(-1)  # XLA fuses away the 3-D array

    def add_group(total: AnyArray, group: list[Array]) -> tuple[Array, None]:
        left, right, weights = group
        if is_fused:
            terms = weights[:, None, None] * term(left[..., None], right[:, None])
            return total + terms.sum(0), None
        columns = zip(*group, strict=True)
        return sum((weight * term(a[:, None], b) for a, b, weight in columns), total), None

    def in_groups(*operands: Array) -> Array:
        if A.shape[1] <= _GROUP:  # the barrier keeps each column in one piece
            columns = lax.optimization_barrier([x.T for x in operands])  # type: ignore[no-untyped-call]
            return add_group(0, columns)[0]
        zeros = jnp.zeros((len(A), len(B)), dtype)
        return lax.scan(jax.checkpoint(add_group), zeros, list(map(_grouped, operands)))[0]

    is_fused = SUMS_ARE_FUSED.get()
    # A single group is summed at once, as jaxlib 0.10 gets a grouped sum of constant rows wrong.
    on_cpu = at_once if is_fused and not _GROUP < A.shape[1] < _WIDE else in_groups
    sums: Array = lax.platform_dependent(*operands, cpu=on_cpu, default=at_once)
    return sums
