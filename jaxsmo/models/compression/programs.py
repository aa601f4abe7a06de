"""The device's part of compression: least squares for the weights, and a step for the vectors.

There are g groups of q places for vectors of c columns. See `examples` for groups and problems.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxsmo._util.arrays import AnyArray, namespace
from jaxsmo.kernels import ChiSquared, Kernel, parts

# The ridge, as a share of the mean of the diagonal. It keeps each system regular, and the weights
# so small that most rows can be predicted in float32.
_RIDGE = 1e-6
# There are few steps, so Adam's average of squares is shorter than usual.
OPTIMIZER = optax.chain(optax.zero_nans(), optax.scale_by_adam(b1=0.9, b2=0.99, eps=1e-12))


class Dots(NamedTuple):
    """Stands in for n sparse rows, whose products SciPy computes several times as fast as XLA."""

    values: AnyArray  # (n, g × q) with the vectors
    squares: AnyArray  # (n,) with themselves


class Batch(NamedTuple):
    rows: AnyArray | Dots  # as many of each group, one group after another
    targets: AnyArray  # (problems, r, outputs)
    weights: AnyArray  # (problems, r, 1)


class Layout(NamedTuple):
    kernel: Kernel
    sides: AnyArray  # (problems, sides) groups
    is_used: AnyArray  # (g, q) whether a place holds a vector


def _design(layout: Layout, vectors: Array, batch: Batch) -> Array:
    """Return each problem's (r, sides × q) kernel values."""
    kernel, sides, is_used = layout
    (groups, places), rows = is_used.shape, batch.rows
    size = batch.targets.shape[1] // sides.shape[1]
    if isinstance(rows, Dots):
        values = kernel.from_dots(rows.values, rows.squares[:, None], (vectors * vectors).sum(1))
    else:
        values = kernel(rows, vectors)
    if groups == 1:
        return jnp.asarray(values[None])
    blocks = (values * is_used.ravel()).reshape(groups, size, groups, places).swapaxes(1, 2)
    blocks = blocks[sides[:, :, None], sides[:, None, :]].swapaxes(2, 3)
    return jnp.asarray(blocks.reshape(len(sides), 2 * size, 2 * places))


def _product(left: Array, right: Array) -> Array:
    return jnp.matmul(left, right, precision=lax.Precision.HIGHEST)


def _normal_equations(design: Array, batch: Batch) -> tuple[Array, Array]:
    weighted = (design * batch.weights).mT
    return _product(weighted, design), _product(weighted, batch.targets)


def normal_equations(layout: Layout, vectors: Array, batch: Batch) -> tuple[Array, Array]:
    """Return both sides of each problem's equations. Those of several batches may be added."""
    return _normal_equations(_design(layout, vectors, batch), batch)


def solve(matrices: AnyArray, right: AnyArray) -> AnyArray:
    """Return each problem's (sides × q, outputs) weights, in NumPy or JAX."""
    xp, size = namespace(matrices), matrices.shape[-1]
    mean = xp.linalg.trace(matrices)[:, None, None] / size
    mean = xp.where(mean > 0, mean, 1)
    return xp.linalg.solve(matrices / mean + _RIDGE * xp.eye(size), right / mean)


def gradients(layout: Layout, vectors: Array, batch: Batch) -> tuple[Array, Array | None]:
    """Return the error's gradient for the (g × q, c) vectors, and for any `Dots`."""

    def loss(vectors: Array, rows: Array | Dots) -> Array:
        design = _design(layout, vectors, batch._replace(rows=rows))
        # At their optimum the weights add nothing to the gradient, but for the small ridge.
        weights = solve(*_normal_equations(lax.stop_gradient(design), batch))
        # The logarithm makes the gradient independent of the scale of the scores.
        return jnp.log((batch.weights * (_product(design, weights) - batch.targets) ** 2).sum())

    for_vectors, for_rows = jax.grad(loss, (0, 1))(vectors, batch.rows)
    return for_vectors, for_rows.values if isinstance(for_rows, Dots) else None


def move(
    kernel: Kernel, vectors: Array, state: Any, terms: list[Array], strides: Array, rate: Array
) -> tuple[Array, Any]:
    """Move the vectors by about `rate` times their `strides`, against the sum of the `terms`."""
    direction, state = OPTIMIZER.update(sum(terms) * strides, state)
    vectors = vectors - rate * strides * direction
    if any(isinstance(part, ChiSquared) for part in parts(kernel)):
        vectors = jnp.maximum(vectors, 0)
    return vectors, state
