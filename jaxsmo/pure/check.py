"""The pure functions' check of a solution, which has no wider dtype to turn to.

Scores are computed afresh with care, beside an estimate of how far rounding may have moved them.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmo._util.arrays import AnyArray
from jaxsmo.engines.device.products import Tile, product
from jaxsmo.engines.device.state import Batch
from jaxsmo.engines.device.values import Times, Values, rows_of, weighted
from jaxsmo.kernels import Kernel
from jaxsmo.pure import products
from jaxsmo.qp.rounding import spread

# The estimate of one score's rounding is multiplied by this, because a gap is the difference of two
# errors. On hard data, a factor of 2 fell short of the true rounding by a third.
_SAFETY = 4.0


class Data(NamedTuple):
    """What all the problems of a batch share."""

    kernel: Kernel
    X: Array  # (n, d)
    lost: Array | None  # (n, d) what the cast to this dtype took from the caller's rows


def _mixed_order(count: int) -> np.ndarray:
    """Return an order in which neighbours lie far apart.

    The partial sums of sorted labels are far larger than their total, and so is their rounding.
    """
    stride = next(k for k in range(int(0.618 * count), 2 * count + 1) if math.gcd(k, count) == 1)
    return (np.arange(count, dtype=np.int64) * stride % count).astype(np.int32)


class Checker:
    """A `Check` of problems that list all the rows of `data` in order."""

    def __init__(self, data: Data, values: Values, tile: Tile) -> None:
        self._data, self._values, self._tile = data, values, tile
        self.diagonal = jnp.abs(products.fixed_diagonal(data.kernel, data.X))
        magnitude = products.formula(data.kernel, data.X).magnitude((data.X * data.X).sum(1))
        # Value (i, j) is rounded by about epsilon · scaleᵢ · scaleⱼ.
        self.scale: Array = jnp.sqrt(self.diagonal) if magnitude is None else magnitude

    def _cast_error(self, rows: Array, columns: Array, weights: Array) -> AnyArray:
        """Return by how much the scores on the caller's rows differ, to the first order."""
        kernel, X, lost = self._data
        assert lost is not None
        with jax.default_matmul_precision("highest"):
            return jax.jvp(
                lambda A, B: weighted(products.formula(kernel, X)(A, B).astype(X.dtype), weights),
                (rows_of(X, rows), rows_of(X, columns)),
                (rows_of(lost, rows), rows_of(lost, columns)),
            )[1]

    def _strip(self, rows: Array) -> Times:
        """Sum the scores, the squares of their terms' rounding scales, and the cast's error."""

        def times(columns: Array, weights: Array) -> Array:
            K, scaled = self._values.between(rows, columns), rows_of(self.scale, columns) * weights
            sums = [weighted(K, weights), weighted(K * K, scaled * scaled)]
            if self._data.lost is not None:
                sums.append(self._cast_error(rows, columns, weights))
            return jnp.stack(sums, -1)

        return times

    def _noise(self, weights: Array, scores: Array, squares: Array) -> Array:
        """Return what the kernel's rounding does to each of the (B, n) scores, in epsilons."""
        scale, diagonal = self.scale, self.diagonal
        terms = spread(scale, weights)[:, None]
        if self._data.kernel.shift_invariant():
            # Such a kernel rounds each value in proportion to its size, so far rows add nothing.
            terms = jnp.fmin(
                terms, jnp.maximum(jnp.sqrt(squares) / diagonal, jnp.abs(scale * weights))
            )
        # Rounding that a whole row shares grows with the sum, not with the spread of its terms.
        shared = jnp.where(diagonal != 0, scale**2 / diagonal, 1)
        return jnp.asarray(scale * terms + shared * jnp.abs(scores))

    def __call__(self, batch: Batch, beta: Array, in_doubt: Array) -> tuple[Array, Array]:
        weights, is_wanted = batch.by_rows(beta).sum(1), in_doubt
        if self._data.lost is not None:
            # A row that the cast has moved far more than any in doubt could be in doubt too.
            lost = jnp.abs(self._data.lost).max(1)
            is_far_moved = lost > 2 * jnp.where(in_doubt, lost, 0).max(1, keepdims=True)
            takes_part = batch.by_rows(batch.problem.lower < batch.problem.upper).any(1)
            is_wanted |= is_far_moved & takes_part & in_doubt.any(1, keepdims=True)
        order = _mixed_order(weights.shape[1])
        columns = batch.rows[:, order], weights[:, order]
        sums = product(self._strip, self._tile, batch.rows, is_wanted, *columns)
        noise = _SAFETY * self._noise(weights, sums[..., 0], sums[..., 1])
        noise += jnp.abs(batch.by_rows(batch.problem.target)).max(1)
        # A row outside the solution may be far larger than any that sets the gap.
        counts = in_doubt & batch.by_rows(beta != 0).any(1)
        counts = jnp.where(counts.any(1, keepdims=True), counts, in_doubt)
        rounding = np.finfo(beta.dtype).eps * jnp.where(counts, noise, 0).max(1)
        if self._data.lost is not None:
            rounding += 2 * jnp.where(is_wanted, jnp.abs(sums[..., 2]), 0).max(1)
        return sums[..., 0], rounding
