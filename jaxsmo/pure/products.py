"""Kernel values and their products as differentiable functions, in the dtype of the rows."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxsmo.engines.device.products import in_tiles
from jaxsmo.engines.device.values import Dense, evaluate, weighted
from jaxsmo.gram.centres import allows_centring, evenly_spaced, median
from jaxsmo.kernels import RBF, Kernel, Linear, parts
from jaxsmo.pure.kernels import DotsOrDifferences, Precomputed

# A tile of this many values makes an efficient matrix product, and takes only a few megabytes.
_TILE_VALUES, _TILE_WIDTH = 1 << 18, 256
# A derivative passes over all the columns for each strip of rows, so their number is limited.
_MOST_STRIPS = 16
# Distances can be computed from differences, which is accurate, or from dot products. Up to the
# first number of columns, differences are no slower. Up to the second, they are fast enough for
# checking a solution.
_VERY_NARROW, _NARROW = 5, 32
# Past this magnitude, dot products leave the solver's steps too few digits.
_CANCELLING = 10.0
# The centre need only be roughly central, so a program sorts just about this many rows for it.
_CENTRE_ROWS = 9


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


def formula(kernel: Kernel, rows: Array) -> Kernel:
    """Use dot products for distances only on wide rows, and where their rounding is known."""
    may_cancel = rows.shape[1] > _NARROW and _has_magnitude(kernel, rows.dtype)
    return kernel if may_cancel else kernel.without_cancellation()


def _median(X: Array) -> Array:
    return jnp.asarray(median(lax.stop_gradient(evenly_spaced(X, _CENTRE_ROWS))))


def formula_for_steps(kernel: Kernel, X: Array) -> tuple[Kernel, Array | None]:
    """Return a formula that is good enough for the solver's steps, though not for its check.

    If that is not the usual `formula`, its (n,) rounding scale comes with it, or zeros.
    """
    exact = formula(kernel, X)
    gains = (
        X.shape[1] > _VERY_NARROW
        and kernel.shift_invariant()
        and not _has_magnitude(exact, X.dtype)
    )
    if not (gains and _has_magnitude(kernel, X.dtype)):
        return exact, None
    centre = _median(X)
    magnitude = kernel.magnitude(((X - centre) ** 2).sum(1))
    suffice = magnitude.max() < _CANCELLING * jnp.abs(fixed_diagonal(kernel, X)[0]) ** 0.5
    return DotsOrDifferences(kernel, centre, suffice), jnp.where(suffice, magnitude, 0)


def fixed_values(kernel: Kernel, A: Array, B: Array) -> Array:
    """Return the (a, b) kernel values as constants, whatever the kernel closes over."""
    return evaluate(formula(kernel, A), Dense.of(A), Dense.of(B))


def fixed_square(kernel: Kernel, X: Array, index: Array) -> Array:
    """Return the values among some rows, as constants."""
    if isinstance(kernel, Precomputed):
        return lax.stop_gradient(X[index[:, None], index])
    return fixed_values(kernel, X[index], X[index])


def fixed_diagonal(kernel: Kernel, X: Array) -> Array:
    """Return the (n,) values of each row with itself, as constants."""
    if isinstance(kernel, Precomputed):
        return lax.stop_gradient(X.diagonal())
    if kernel.uses_dots() and not kernel.shift_invariant():
        squares = (X * X).sum(1)
        return lax.stop_gradient(kernel.from_dots(squares, squares, squares))
    # A kernel that no shift changes has one value on its whole diagonal.
    rows = X[:1] if kernel.shift_invariant() else X
    values = jax.vmap(lambda row: fixed_values(kernel, row[None], row[None])[0, 0])(rows)
    return jnp.broadcast_to(values, len(X))


def _values(kernel: Kernel, A: Array, B: Array, centre: Any) -> Array:
    """Return the (a, b) values. Their derivative is taken on the rows less `centre`."""
    with jax.default_matmul_precision("highest"):
        proxy = kernel(A - centre, B - centre).astype(A.dtype)
    return with_derivative_of(fixed_values(kernel, A, B), proxy)


@custom_vmap
def _most(count: Array) -> Array:
    """Return the largest count in a batch, because `vmap` runs both sides of a batched branch."""
    return count


@_most.def_vmap
def _(size: int, is_batched: list[bool], count: Array) -> tuple[Array, bool]:
    return _most(count.max(0) if is_batched[0] else count), False


def times(
    kernel: Kernel,
    A: Array,
    B: Array,
    weights: Array,
    is_wanted: Array | None = None,
    is_used: Array | None = None,
) -> Array:
    """Return k(A, B) @ weights, for (b,) or (b, p) weights. Only the wanted rows are meaningful.

    It and its derivatives work in tiles, and skip the rows of B that are not used: by default,
    those whose weights are zero.
    """
    is_used = (weights != 0).any(tuple(range(1, weights.ndim))) if is_used is None else is_used
    weights = jnp.where(is_used.reshape(-1, *[1] * (weights.ndim - 1)), weights, 0)
    if isinstance(kernel, Precomputed):
        return weighted(A, weights)
    if isinstance(kernel, Linear):
        return weighted(A, weighted(B.T, weights))
    values = partial(
        _values, kernel, centre=_median(B) if len(B) and kernel.shift_invariant() else 0
    )
    # The gradient of any other kernel may hold one term for each column of each value.
    is_product = all(isinstance(part, RBF) or part.uses_dots() for part in parts(kernel))
    budget = _TILE_VALUES if is_product else max(16 * _TILE_VALUES // B.shape[1], 1)
    if len(A) * len(B) <= budget:
        return weighted(values(A, B), weights)
    width = min(_TILE_WIDTH, len(B), budget)
    height = min(max(budget // width, -(-len(A) // _MOST_STRIPS) * is_product), len(A))
    is_wanted = jnp.ones(len(A), bool) if is_wanted is None else is_wanted
    (rows,), (strips_used,) = in_tiles(is_wanted[None], height)
    (columns,), (tiles_used,) = in_tiles(is_used[None], width)
    has_rows = jnp.arange(len(rows)) < _most(strips_used)
    has_columns = jnp.arange(len(columns)) < _most(tiles_used)
    # Padding repeats a real row, on which every kernel is finite, with a weight of zero.
    terms = B.at[columns].get(mode="clip"), weights.at[columns].get(mode="fill", fill_value=0)
    zeros = jnp.zeros((height, *weights.shape[1:]), A.dtype)

    def skipping(function: Any) -> Any:
        # A scan over branches has derivatives of every order, which a loop of varying length lacks.
        return jax.checkpoint(
            lambda has_any, *given: lax.cond(has_any, function, lambda *_: zeros, *given)
        )

    def sum_strip(strip: Array) -> Array:
        tile = skipping(lambda right, own: weighted(values(strip, right), own))
        return lax.scan(
            lambda total, given: (total + tile(*given), None), zeros, (has_columns, *terms)
        )[0]

    strips = lax.map(
        lambda given: skipping(sum_strip)(*given), (has_rows, A.at[rows].get(mode="clip"))
    )
    return jnp.zeros((len(A), *zeros.shape[1:]), A.dtype).at[rows].add(strips, mode="drop")


def find_centre(kernel: Kernel, X: Array, *, is_balanced: bool) -> Array:
    """Return a (d,) point to measure the rows from: a central one if the kernel gains, or zero.

    Weights play no part, so that folds under `vmap` share one kernel matrix.
    """
    # A formula by differences gains nothing from a centre, and would inherit its rounding.
    is_allowed = len(X) and allows_centring(kernel, is_balanced=is_balanced)
    if is_allowed and _has_magnitude(formula(kernel, X), X.dtype):
        return _median(X)
    return jnp.zeros(X.shape[1], X.dtype)
