"""Scores of an expansion with so few vectors that a CPU's cache holds them all.

Converting the rows and calling a program for each tile would then cost more than the kernel's
values do. So one program converts the rows as it reads them, and meets all the vectors at once.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsmo._util.arrays import AnyArray, Floats, aligned, bucket, padded, rounded_up, slices
from jaxsmo._util.threads import free_cores, side_by_side
from jaxsmo.engines.tiled import add_tile
from jaxsmo.kernels import Kernel, is_built_in
from jaxsmo.models.expansion import _SAFETY, _SMALLEST_SQUARE, Expansion
from jaxsmo.runtime.backend import Backend

# The vectors, their weights and a strip's kernel values stay in the cache up to this many values.
_CACHED_VALUES = 1 << 19
# With more one-vs-one scores than this, the zeros of their weights cost more than the calls save.
_MOST_PAIRS = 128
# The program takes rows in strips of this height, and a call has room for about so many values.
_STRIP, _CALL_VALUES = 256, 1 << 16
# A call holds at least so many rows, and a thread gets that many.
_FEWEST_ROWS = 1024
# Vectors are padded to a multiple of a vector register's length.
_LANES = 16


class _Operands(NamedTuple):
    kernel: Kernel
    centre: AnyArray  # (d,) float64
    vectors: AnyArray  # (m, d) less the centre
    weights: AnyArray  # (m,) or (m, p)


def _sums_and_magnitudes(operands: _Operands, X: Array, strips: Array) -> list[Array]:
    """Return the weighted sums of the first `strips` of X, and the scale of each one's rounding."""
    kernel, centre, vectors, weights = operands

    def add_strip(strip: Array, out: list[Array]) -> list[Array]:
        rows = (lax.dynamic_slice_in_dim(X, strip * _STRIP, _STRIP) - centre).astype(vectors.dtype)
        found = add_tile(kernel, rows, vectors, weights, jnp.float32(0)), (rows * rows).sum(1)
        return [
            lax.dynamic_update_slice_in_dim(whole, part, strip * _STRIP, 0)
            for whole, part in zip(out, found, strict=True)
        ]

    zeros = [jnp.zeros(shape, vectors.dtype) for shape in ((len(X), *weights.shape[1:]), len(X))]
    sums, squares = lax.fori_loop(np.int32(0), strips, add_strip, zeros)
    return [sums, jnp.where(squares > _SMALLEST_SQUARE, kernel.magnitude(squares), np.inf)]


class ShortExpansion(Expansion):
    """Takes that shortcut for dense rows on a CPU, and is otherwise like any expansion."""

    @cached_property
    def _is_short(self) -> bool:
        if not (isinstance(self.vectors, np.ndarray) and isinstance(self.kernel, Kernel)):
            return False
        (count, width), outputs = self.vectors.shape, len(self.intercept)
        return (
            is_built_in(self.kernel)
            and self.kernel.uses_dots()
            and count * (width + outputs + _STRIP) <= _CACHED_VALUES
            and (len(self.terms) == 1 or outputs <= _MOST_PAIRS)
        )

    def _suits(self, X: Any, backend: Backend) -> bool:
        is_plain = backend.is_cpu and isinstance(X, np.ndarray) and len(X) >= _STRIP
        return is_plain and self._is_short and self._source_on(backend).first_dtype is np.float32

    @cached_property
    def _placed(self) -> dict[tuple[Backend, type], tuple[_Operands, float]]:
        return {}

    def _operands(self, backend: Backend, dtype: type) -> tuple[_Operands, float]:
        """Return the program's operands, and the largest sum of the sizes of a score's terms."""
        if (backend, dtype) not in self._placed:
            assert isinstance(self.kernel, Kernel)
            source, weights = self._source_on(backend), self.weights.toarray().T
            centre = np.zeros(self.vectors.shape[1]) if source.centre is None else source.centre
            length = rounded_up(len(weights), _LANES)
            operands = _Operands(
                self.kernel.astype(dtype),
                centre,
                padded(self.vectors - centre, length, dtype),
                padded(weights[:, 0] if weights.shape[1] == 1 else weights, length, dtype),
            )
            size = float((source.rounding_scale @ abs(weights)).max())
            self._placed[backend, dtype] = backend.put(operands), size
        return self._placed[backend, dtype]

    def _at_once(self, X: Floats, backend: Backend, dtype: type) -> tuple[Floats, Floats]:
        """Return the (n, p) scores, and (n,) bounds on their rounding errors."""
        (operands, size), (count, width) = self._operands(backend, dtype), X.shape
        height = bucket(_CALL_VALUES // width, _FEWEST_ROWS * 2)
        threads = max(min(free_cores(backend.workers), count // _FEWEST_ROWS), 1)
        sums, magnitudes = np.empty((count, len(self.intercept))), np.empty(count)

        def work(share: slice) -> None:
            rows = aligned((height, width), np.float64)
            for part in slices(share.stop - share.start, height):
                length = part.stop - part.start
                strips = np.int32(-(-length // _STRIP))
                rows[:length], rows[length : strips * _STRIP] = X[share][part], 0
                found = backend.run(_sums_and_magnitudes, operands, rows, strips, one_core=True)
                sums[share][part] = np.asarray(found[0])[:length].reshape(length, -1)
                magnitudes[share][part] = np.asarray(found[1])[:length]

        # Each thread gets whole strips, so that no value depends on the number of threads.
        list(side_by_side(work, slices(count, rounded_up(-(-count // threads), _STRIP)), threads))
        return sums + self.intercept, magnitudes * (_SAFETY * float(np.finfo(dtype).eps) * size)

    def _exact(self, X: Any, backend: Backend) -> Floats:
        if not self._suits(X, backend):
            return super()._exact(X, backend)
        return self._at_once(X, backend, np.float64)[0]

    def _decisive(self, X: Any, backend: Backend, clearance: Callable[[Floats], Floats]) -> Floats:
        if not self._suits(X, backend):
            return super()._decisive(X, backend, clearance)
        scores, bounds = self._at_once(X, backend, np.float32)
        if len(doubtful := np.flatnonzero(~(clearance(scores) > bounds))):
            scores[doubtful] = self._scores(X[doubtful], backend.platform, None)
        return scores
