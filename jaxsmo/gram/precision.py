"""Decides which dtype and which formula keep enough digits of a kernel's values.

A row's *magnitude* is the scale of its values' rounding errors: see `Kernel.magnitude`. Functions
here take `squares`, the (n,) squared norms of the centred rows.
"""

import jax
import numpy as np

from jaxsmo._util.arrays import Floats
from jaxsmo.kernels import RBF, Cosine, Kernel, Tanimoto, parts

# float32 is tried only while magnitudes are within this factor of one, so it cannot overflow.
FLOAT32_RANGE = 1e6
# A larger hyperparameter could overflow float32 by itself.
_LARGEST_PARAMETER = 1e30
# Past this magnitude, sums of kernel values could overflow float64.
_LARGEST_MAGNITUDE = 1e70
# Past this magnitude, |x|² + |z|² − 2 x · z leaves an RBF value no digits in float32. If most rows
# are past it, too few are left in float64.
_CANCELLING = 100.0


def checked_magnitude(kernel: Kernel, squares: Floats) -> Floats | None:
    """Return the rows' (n,) magnitudes if the kernel knows them. Raise if they are too large."""
    with np.errstate(over="ignore", invalid="ignore"):
        magnitude: Floats | None = kernel.astype(np.float64).magnitude(squares)
    if magnitude is not None and not magnitude.max() < _LARGEST_MAGNITUDE:
        raise ValueError(
            f"The kernel's values on X are too large to compute with ({kernel!r}). "
            "Scale X, or lower gamma or degree."
        )
    return magnitude


def fits_float32(kernel: Kernel, magnitude: Floats, squares: Floats) -> bool:
    """Whether the kernel can be evaluated on these rows in float32 without overflow."""
    leaves = jax.tree.leaves(kernel.astype(np.float64))
    if any(np.abs(leaf).max(initial=0) > _LARGEST_PARAMETER for leaf in leaves):
        return False
    sizes = [magnitude.max(), np.sqrt(squares.max())]
    if any(isinstance(part, Cosine | Tanimoto) for part in parts(kernel)):
        sizes.append(np.sqrt(squares.min()))  # these kernels divide by the norms
    return all(1 / FLOAT32_RANGE < size < FLOAT32_RANGE for size in sizes)


def cancelling_magnitudes(kernel: Kernel, squares: Floats) -> list[Floats]:
    """Return the (n,) magnitudes of each RBF in the kernel that cancels too much for float32."""
    simple = parts(kernel.astype(np.float64))
    with np.errstate(over="ignore", invalid="ignore"):
        sizes = [part.magnitude(squares) for part in simple if isinstance(part, RBF)]
    return [size for size in sizes if not size.max() < _CANCELLING]


def needs_differences(magnitudes: list[Floats]) -> bool:
    """Whether those `cancelling_magnitudes` are too large for float64 as well."""
    # The worst error is one far row's sum over the others, so a few outliers do little harm.
    return not all(
        float(size.max()) * float(np.hypot.reduce(size)) < _CANCELLING**2 * len(size) ** 0.5
        for size in magnitudes
    )
