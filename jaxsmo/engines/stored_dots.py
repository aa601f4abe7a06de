"""Dot products of wide rows, computed once for all the kernels that are functions of them."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from jaxsmo._util.arrays import AnyArray, Floats, Matrix, aligned, bucket, is_sparse, slices
from jaxsmo.engines.kinds import numpy_cost
from jaxsmo.engines.source import Source
from jaxsmo.engines.tuning import CPU_COSTS, CPU_TILES
from jaxsmo.gram.base import Gram
from jaxsmo.gram.sources import precomputed
from jaxsmo.kernels import Kernel, Linear, kernel_class

# Problems of up to this many rows are solved in float64, so a lookup competes with that cost.
_FEW_ROWS = 2048
# With its padding, a whole matrix takes a program the time of at least so many calls.
_WORTH_CALLS = 2


@kernel_class
class _Lookup(Kernel):
    """`kernel` on rows that are (number, squared norm), with their dot products in a table."""

    kernel: Kernel
    dots: AnyArray  # flat, so that tables of about the same size share their programs
    stride: AnyArray

    def __call__(self, A: AnyArray, B: AnyArray) -> AnyArray:
        index = (A[:, :1] * self.stride).astype(jnp.int32) + B[:, 0].astype(jnp.int32)
        dots = self.dots.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return self.kernel.from_dots(dots, A[:, 1:], B[:, 1])


def in_place_of(outer: Kernel, kernel: Kernel) -> Kernel:
    """Return what gives `kernel`'s values on the rows of a source whose own kernel is `outer`."""
    return replace(outer, kernel=kernel) if isinstance(outer, _Lookup) else kernel


class _StoredSource(Source):
    def __init__(self, direct: Source, dots: Floats, kernel: Kernel) -> None:
        count, self._direct = direct.count, direct
        rows = np.column_stack([np.arange(count), dots[: count**2 : count + 1]])
        super().__init__(_Lookup(kernel, dots, float(count)), rows, direct.backend)

    def gram(self, dtype: type[np.floating], other: Matrix = None, *, swap: bool = False) -> Gram:
        gram = super().gram(dtype, other, swap=swap)
        gram.cost = CPU_COSTS.lookup
        return gram

    @property
    def rounding_scale(self) -> Floats:
        return self._direct.rounding_scale


def whole_matrix(source: Source) -> Floats:
    """Return all the float64 values, row by row in a flat array of one of a few lengths."""
    count, kernel = source.count, source.formula
    rows, flat = np.arange(count), aligned((bucket(count**2, 1 << 20),), np.float64)
    values = flat[: count**2].reshape(count, count)
    if (
        isinstance(kernel, Kernel)
        and isinstance(source.X, np.ndarray)
        and count * numpy_cost(kernel, source.X) < _WORTH_CALLS * CPU_COSTS.call
    ):
        with np.errstate(all="ignore"):  # The solver reports an overflow.
            values[:] = kernel.astype(np.float64)(table := source.shifted_rows(), table)
        return flat
    for strip in slices(count, CPU_TILES.strip[0]):
        source.exact.columns(rows[strip], rows[strip.start :], values[strip, strip.start :])
        values[strip.stop :, strip] = values[strip, strip.stop :].T
    return flat


def _all_dots(source: Source) -> Floats:
    is_given = source.kernel is precomputed
    return whole_matrix(
        source if is_given else Source(Linear(), source.shifted_rows(), source.backend)
    )


def _is_lookup_cheaper(source: Source) -> bool:
    kernel = source.formula
    if not isinstance(kernel, Kernel) or not kernel.uses_dots():
        return kernel is precomputed and source.count <= _FEW_ROWS
    if source.count <= _FEW_ROWS:
        return is_sparse(source.X) or source.exact.cost > CPU_COSTS.lookup
    return not source.is_linear and source.fast.cost > CPU_COSTS.lookup


class StoredDots:
    """Keeps the float64 dot products of one set of rows, for sources with different kernels."""

    def __init__(self) -> None:
        self._by_centring: dict[bool, Floats] = {}

    def serve(self, source: Source, values: float, budget: int) -> Source:
        """Return a source with the same values: from the table if that costs less, else itself.

        `values` is about how many all its users will need, and `budget` is in bytes.
        """
        size, key = source.count**2, source.centre is None
        # Lookups use 32-bit indices.
        if not source.backend.is_cpu or size >= 2**31 or not _is_lookup_cheaper(source):
            return source
        if key not in self._by_centring:
            if values < 2 * size or 8 * size * (len(self._by_centring) + 1) > budget:
                return source
            self._by_centring[key] = _all_dots(source)
        kernel = source.kernel if isinstance(source.kernel, Kernel) else Linear()
        return _StoredSource(source, self._by_centring[key], kernel)
