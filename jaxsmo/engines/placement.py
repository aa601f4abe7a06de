"""Puts rows into the form that a backend's programs read, and keeps what has gone to a device."""

from collections.abc import Hashable
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxsmo._util.arrays import Floats, Indices, Matrix, capacity, is_sparse, rounded_up
from jaxsmo.engines.cpu.sparse import SparseRows, sparse_cost
from jaxsmo.engines.device.resident import ResidentRows, upload
from jaxsmo.engines.rows import DenseRows
from jaxsmo.engines.tiled import Rows
from jaxsmo.gram.centres import centred
from jaxsmo.gram.remote import DeviceMatrix
from jaxsmo.gram.segments import SegmentRows, Segments
from jaxsmo.gram.sparse import compressed, renumbered
from jaxsmo.runtime.backend import Backend

# The devices' copies of one table. Its centre is either absent or always the same.
type Uploads = dict[Hashable, Any]


def padded_height(count: int, backend: Backend) -> int:
    """Return how many rows so many take on the devices, with padding."""
    return int(rounded_up(capacity(count), len(backend.devices)))


class Placement:
    """Places the table `own`, whose `uploads` stay, and other rows that have its columns."""

    def __init__(self, own: Matrix, uploads: Uploads | None = None) -> None:
        self._own, self._uploads = own, {} if uploads is None else uploads

    def _uploads_of(self, X: Matrix) -> Uploads:
        return self._uploads if X is self._own else {}

    def table(
        self, X: Matrix, centre: Floats | None, width: int, backend: Backend, by_rows: bool = False
    ) -> tuple[Array, Floats | None]:
        """Return dense rows on the devices, and the centre that is yet to be subtracted."""
        # Where the upload is a cast to float32, the subtraction must come first.
        is_early = not (centre is None or backend.has_float64 or isinstance(X, DeviceMatrix))
        shape, uploads = (padded_height(X.shape[0], backend), width), self._uploads_of(X)
        if (key := (shape, is_early, backend, by_rows)) not in uploads:
            rows = centred(X[:], centre) if is_early else X
            uploads[key] = upload(rows, shape, backend, by_rows=by_rows)
        return uploads[key], None if is_early else centre

    @cached_property
    def _vocabulary(self) -> Indices | None:
        # Lookups by column are cheap only while there are fewer columns than non-zeros.
        own = self._own
        return np.unique(own.indices) if own.shape[1] > max(own.nnz, 1 << 16) else None

    def _sparse(self, X: Matrix, centre: Floats | None) -> Matrix:
        X = X if is_sparse(X) else compressed(np.asarray(X))
        return renumbered(centred(X, centre), self._vocabulary)

    def segments(self, X: Matrix, centre: Floats | None, backend: Backend) -> Segments:
        """Return sparse rows, less the centre, on all the devices."""
        uploads = self._uploads_of(X)
        if (key := (centre is None, backend)) not in uploads:
            segments = Segments.of(self._sparse(X, centre))
            with backend.scope():
                uploads[key] = jax.device_put(segments, backend.sharding(is_split=False))
        found: Segments = uploads[key]
        return found

    def rows(
        self,
        X: Matrix,
        centre: Floats | None,
        width: int,
        dtype: type[np.floating],
        backend: Backend,
    ) -> Rows:
        """Return operands for the first device's tiles. Dense ones have `width` columns."""
        backend = backend.precise if dtype is np.float64 else backend
        # Rows that may be too many for one of several devices stay on the host until needed.
        is_resident = not backend.is_cpu and (not backend.is_split or isinstance(X, DeviceMatrix))
        backend = backend.only(backend.device)
        if not is_sparse(self._own):
            if not is_resident:
                return DenseRows(X, centre, dtype, backend, width)
            return ResidentRows(X, *self.table(X, centre, width, backend), dtype, backend)
        if backend.is_cpu:
            return SparseRows(self._sparse(X, centre), dtype, backend)
        cost = sparse_cost(self._own) * np.dtype(dtype).itemsize / 4
        return SegmentRows(self.segments(X, centre, backend), X.shape[0], cost, dtype, backend)
