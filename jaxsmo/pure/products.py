"""Kernel values and their products as traceable functions, in the dtype of the rows."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsmo.kernels import RBF, Kernel, Linear, parts

# Values in one tile of a product: enough for an efficient matrix product, and tens of megabytes.
_TILE_VALUES = 1 << 22
# Up to this many columns, distances by differences cost a fit little more than by dot products.
_NARROW = 32
# Rows whose median is the centre. It need only be roughly central, and unmoved by a wild row.
_CENTRE_ROWS = 15


@jax.custom_jvp
def with_derivative_of(value: Array, proxy: Array) -> Array:
    """Return `value`, differentiated as `proxy`: the same quantity by another formula.

    A compiled program that takes no derivative never computes `proxy`.
    """
    return value


@with_derivative_of.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return with_derivative_of(*primals), tangents[1]


def _has_magnitude(kernel: Kernel, dtype: Any) -> bool:
    return kernel.magnitude(jnp.ones(1, dtype)) is not None


def _formula(kernel: Kernel, rows: Array) -> Kernel:
    """Use dot products for distances only on wide rows, and where their rounding is known."""
    may_cancel = rows.shape[1] > _NARROW and _has_magnitude(kernel, rows.dtype)
    return kernel if may_cancel else kernel.without_cancellation()


def _median(X: Array) -> Array:
    return jnp.median(lax.stop_gradient(X[:: -(-len(X) // _CENTRE_ROWS)]), 0)


def fixed_values(kernel: Kernel, A: Array, B: Array) -> Array:
    """Return the (a, b) kernel values as constants, whatever the kernel closes over."""
    with jax.default_matmul_precision("highest"):
        return lax.stop_gradient(_formula(kernel, A)(A, B).astype(A.dtype))


def _values(kernel: Kernel, A: Array, B: Array) -> Array:
    centre = _median(B) if kernel.shift_invariant() else 0
    with jax.default_matmul_precision("highest"):
        proxy = kernel(A - centre, B - centre).astype(A.dtype)
    return with_derivative_of(fixed_values(kernel, A, B), proxy)


def fixed_diagonal(kernel: Kernel, X: Array) -> Array:
    """Return the (n,) values of each row with itself, as constants."""
    return jax.vmap(lambda row: fixed_values(kernel, row[None], row[None])[0, 0])(X)


def rounding_scale(kernel: Kernel, X: Array, diagonal: Array) -> Array:
    """Return s (n,) such that `fixed_values` rounds value (i, j) by about epsilon · sᵢ · sⱼ."""
    magnitude: Any = _formula(kernel, X).magnitude((X * X).sum(1))
    return lax.stop_gradient(jnp.sqrt(jnp.abs(diagonal)) if magnitude is None else magnitude)


def times(kernel: Kernel, A: Array, B: Array, weights: Array) -> Array:
    """Return k(A, B) @ weights, for (b,) or (b, p) weights. Its gradient too works in tiles."""

    def product(rows: Array) -> Array:
        return jnp.matmul(_values(kernel, rows, B), weights, precision="highest")

    if isinstance(kernel, Linear):
        return jnp.matmul(A, jnp.matmul(B.T, weights, precision="highest"), precision="highest")
    # The gradient of any other kernel may hold one term for each column of each value.
    is_product = all(isinstance(part, RBF) or part.uses_dots() for part in parts(kernel))
    tile = max(_TILE_VALUES // (len(B) * (1 if is_product else B.shape[1])), 1)
    if len(A) <= tile:
        return product(A)
    rowwise = jax.checkpoint(lambda row: product(row[None])[0])
    return jnp.asarray(lax.map(rowwise, A, batch_size=tile))


def find_centre(kernel: Kernel, X: Array, *, is_balanced: bool) -> Array:
    """Return a (d,) point to measure the rows from: a central one if the kernel gains, or zero.

    The linear kernel does if the variables sum to zero; only the intercept then changes. Weights
    play no part, so that folds under `vmap` share one kernel matrix.
    """
    # A formula by differences gains nothing from a centre, and would inherit its rounding.
    gains = kernel.shift_invariant() and _has_magnitude(_formula(kernel, X), X.dtype)
    if gains or (is_balanced and isinstance(kernel, Linear)):
        return _median(X)
    return jnp.zeros(X.shape[1], X.dtype)
