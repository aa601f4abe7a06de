"""Judges whether |x|² + |z|² − 2 x · z keeps enough digits of an RBF kernel's distances."""

import numpy as np

from jaxsmo._util.arrays import Floats
from jaxsmo.kernels import RBF, Kernel, parts

# Past this magnitude, the formula leaves a value no digits in float32. If it is usual among the
# rows, too few are left in float64.
_CANCELLING = 100.0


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
