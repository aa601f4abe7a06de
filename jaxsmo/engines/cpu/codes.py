"""Rows of small whole multiples of one step, such as pixels and counts, in one or two bytes each.

The codes hold those multiples exactly, and their products are summed in 32 bits. So the dot
products are as accurate as float32's, from less memory and at up to twice the speed.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsmo._util.arrays import AnyArray, Floats, padded
from jaxsmo.kernels import Kernel
from jaxsmo.runtime.identity import processor

# Without instructions for it, a product in bfloat16 takes twice as long as one in float32.
DTYPE: Any = jnp.bfloat16 if "bf16" in "".join(processor()) else np.int8
# Steps and multiples stay within this factor of one, so that no square overflows or underflows.
_RANGE = 1e6


class Code(NamedTuple):
    """Rows are `step * (codes + offsets)`."""

    step: AnyArray  # ()
    offsets: AnyArray  # (d,) which bring each column's multiples into the range of an int8

    def for_programs(self) -> Code:
        return self._replace(step=np.float32(self.step))


class Coded(NamedTuple):
    """An operand of r rows."""

    codes: AnyArray  # (r, d)
    sums: AnyArray  # (r, 2) the dot products of a row's multiples with themselves and the offsets
    code: Code


def guess(sample: Floats, centre: Floats | None, width: int) -> Code | None:
    """Return the code that would suit centred rows like these, padded to `width` columns."""
    step = float(np.abs(sample[sample != 0]).min(initial=np.inf))
    if not 1 / _RANGE < step < _RANGE:
        return None
    if DTYPE is not np.int8:
        return Code(step, np.zeros(width, np.float32))
    centre = np.zeros(sample.shape[1]) if centre is None else centre
    offsets = np.rint(((sample + centre).min() - centre) / step) + 128
    # The dot products must fit 32 bits.
    is_small = ((np.abs(offsets) + 128) ** 2).sum() < 2**31
    return Code(step, padded(offsets, width, np.int32)) if is_small else None


def encode(rows: Floats, code: Code, out: np.ndarray, sums: np.ndarray) -> bool:
    """Write the codes and the sums of float64 rows. Return whether every code is exact."""
    multiples = (rows if code.step == 1 else rows * (1 / code.step)).astype(np.float32)
    if out.dtype == np.int8:
        whole, offsets = multiples.astype(np.int32), code.offsets[: rows.shape[1]]
        out[:] = whole - offsets
        sums[:, 0], sums[:, 1] = np.einsum("nd,nd->n", whole, whole), whole @ offsets
        return bool((out + offsets.astype(np.float32) == multiples).all())
    # A bfloat16 is the upper half of a float32.
    sums[:, 0], bits = np.einsum("nd,nd->n", multiples, multiples), multiples.view(np.uint32)
    is_exact = not np.bitwise_or.reduce(bits, None) & 0xFFFF and sums.max() < _RANGE**2
    out.view(np.uint16)[:] = np.right_shift(bits, 16, out=bits)
    return bool(is_exact)


def decoded(rows: AnyArray) -> AnyArray:
    """Return an operand, coded or not, as plain rows."""
    if not isinstance(rows, Coded):
        return rows
    return (rows.codes.astype(np.float32) + rows.code.offsets.astype(np.float32)) * rows.code.step


def some_rows(rows: AnyArray, first: Array, count: int) -> AnyArray:
    """Return `count` rows of an operand, coded or not, inside a program."""
    if isinstance(rows, Coded):
        return Coded(
            some_rows(rows.codes, first, count), some_rows(rows.sums, first, count), rows.code
        )
    return lax.dynamic_slice_in_dim(rows, first, count, allow_negative_indices=False)


def dense_values(kernel: Kernel, left: AnyArray, right: AnyArray) -> AnyArray:
    """Return the kernel values between two operands. If both are coded, they share a code."""
    if not (isinstance(left, Coded) and isinstance(right, Coded) and kernel.uses_dots()):
        return kernel(decoded(left), decoded(right))
    axes, (step, offsets) = (((1,), (1,)), ((), ())), left.code
    dots = lax.dot_general(left.codes, right.codes, axes, preferred_element_type=offsets.dtype)
    if left.codes.dtype == np.int8:
        dots += left.sums[:, 1:] + (right.sums[:, 1] - (offsets * offsets).sum(dtype=np.int32))
    parts = dots, left.sums[:, :1], right.sums[:, 0]
    return kernel.from_dots(*(part.astype(np.float32) * step**2 for part in parts))
