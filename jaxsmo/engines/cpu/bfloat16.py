"""Rows of small whole multiples of one step, such as pixels, counts and one-hot columns.

bfloat16 holds those multiples exactly, and their products are summed in float32. So the dot
products are as accurate as float32's, from half the memory and at up to twice the speed.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsmo._util.arrays import AnyArray, Floats
from jaxsmo.kernels import Kernel

CODE = jnp.bfloat16
# Steps and codes stay within this factor of one, so that no square overflows or underflows.
_RANGE = 1e6


class Coded(NamedTuple):
    """The rows `step * codes`."""

    codes: AnyArray  # (r, d)
    step: AnyArray  # () float32


def guess_step(rows: Floats) -> float | None:
    """Return the step of which a sample of rows would be multiples, if of any."""
    step = float(np.abs(rows[rows != 0]).min(initial=np.inf))
    return step if 1 / _RANGE < step < _RANGE else None


def encode(rows: Floats, step: float, out: np.ndarray) -> Floats | None:
    """Write the codes of float64 rows and return their squared norms, unless a code is inexact."""
    multiples = (rows if step == 1 else rows * (1 / step)).astype(np.float32)
    bits = multiples.view(np.uint32)
    squares = np.einsum("nd,nd->n", multiples, multiples)
    # A bfloat16 is the upper half of a float32.
    if np.bitwise_or.reduce(bits, None) & 0xFFFF or not squares.max() < _RANGE**2:
        return None
    out.view(np.uint16)[:] = np.right_shift(bits, 16, out=bits)
    return np.asarray(squares * np.float64(step**2))


def decoded(rows: AnyArray) -> AnyArray:
    """Return an operand, coded or not, as plain rows."""
    return rows.codes.astype(np.float32) * rows.step if isinstance(rows, Coded) else rows


def some_rows(rows: AnyArray, first: Array, count: int) -> AnyArray:
    """Return `count` rows of an operand, coded or not, inside a program."""
    if isinstance(rows, Coded):
        return rows._replace(codes=some_rows(rows.codes, first, count))
    return lax.dynamic_slice_in_dim(rows, first, count, allow_negative_indices=False)


def dense_values(kernel: Kernel, left: AnyArray, right: AnyArray) -> AnyArray:
    """Return the kernel values between two operands, each coded or not."""
    if not (isinstance(left, Coded) and isinstance(right, Coded) and kernel.uses_dots()):
        return kernel(decoded(left), decoded(right))
    axes = ((1,), (1,)), ((), ())
    dots = lax.dot_general(left.codes, right.codes, axes, preferred_element_type=np.float32)
    own, other = ((c.astype(np.float32) ** 2).sum(1) * (step * step) for c, step in (left, right))
    return kernel.from_dots(dots * (left.step * right.step), own[:, None], other)
