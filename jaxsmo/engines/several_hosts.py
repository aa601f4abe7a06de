"""Rows spread over the processes of `jax.distributed`.

Every process runs the same solver on the same β and errors, so all make the same requests in the
same order and take the same decisions. Each computes kernel values for its own rows only, and
all take the first one's solution of a block.
"""

import zlib
from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxsmo._util.arrays import AnyArray, Floats, Indices, bucket
from jaxsmo.engines.cpu.store import Square, SquareGram, square_of
from jaxsmo.engines.kinds import tiled_gram
from jaxsmo.engines.placement import Placement
from jaxsmo.engines.rows import DenseRows
from jaxsmo.engines.source import Source
from jaxsmo.engines.tiled import Rows, TiledGram
from jaxsmo.gram.base import Gram, MatVec
from jaxsmo.gram.remote import RemoteMatrix, row_moments
from jaxsmo.gram.sources import AnyKernel
from jaxsmo.kernels import Kernel
from jaxsmo.runtime.backend import Backend


def _all_gather(message: np.ndarray) -> np.ndarray:
    try:
        return np.asarray(multihost_utils.process_allgather(message))
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        raise ConnectionError(f"Another process of this fit has failed or left: {error}") from error


def exchange(own: np.ndarray, counts: Indices) -> np.ndarray:
    """Concatenate the processes' arrays, given how many rows each has. Every bit is kept."""
    row_bytes = own.itemsize * int(np.prod(own.shape[1:]))
    # A message opens with a digest of the request, by which processes out of step are noticed.
    digest = np.uint32(zlib.crc32(np.asarray(counts, np.int64).tobytes())).tobytes()
    message = np.zeros(bucket(4 + int(max(counts)) * row_bytes, 4096), np.uint8)
    message[: 4 + own.nbytes] = np.frombuffer(digest + own.tobytes(), np.uint8)
    messages = _all_gather(message)
    if (messages[:, :4] != message[:4]).any():
        raise ConnectionError("The processes disagree. Give all the same parameters and hardware.")
    parts = [part[4 : 4 + count * row_bytes] for part, count in zip(messages, counts, strict=True)]
    return np.concatenate(parts).view(own.dtype).reshape(-1, *own.shape[1:])


def exchange_any(own: np.ndarray) -> np.ndarray:
    """Concatenate the processes' arrays, whose lengths the others do not know."""
    return exchange(own, exchange(np.array([len(own)]), np.ones(jax.process_count(), int)))


class HostsMatrix(RemoteMatrix):
    """The processes' `own` rows, one after another. Every method is a collective call."""

    def __init__(self, own: Floats) -> None:
        self.own = own
        self.counts = exchange_any(np.array([len(own)]))
        self._ends = self.counts.cumsum()
        self._first = int(self._ends[jax.process_index()]) - len(own)
        self.shape = (int(self._ends[-1]), own.shape[1])

    def collect(self, rows: Indices, work: Callable[[Indices], np.ndarray]) -> np.ndarray:
        """Return a result for each of `rows`, by calling `work` on this process's share of them."""
        owners = np.searchsorted(self._ends, rows, side="right")
        own = work(rows[owners == jax.process_index()] - self._first)
        results = exchange(own, np.bincount(owners, minlength=len(self.counts)))
        return np.asarray(results[np.argsort(np.argsort(owners, kind="stable"))])

    def fetch(self, rows: Indices) -> Floats:
        return self.collect(rows, lambda own: self.own[own])

    def subset(self, rows: Indices) -> HostsMatrix:
        own = rows - self._first
        return HostsMatrix(self.own[own[(own >= 0) & (own < len(self.own))]])

    def moments(self, origin: float) -> tuple[Floats, Floats]:
        both = exchange(np.stack(row_moments(self.own, origin), 1), self.counts)
        return both[:, 0], both[:, 1]

    def min(self) -> float:
        return float(exchange_any(np.array([self.own.min(initial=np.inf)])).min())


class HostsGram(SquareGram):
    """Sends a request's columns to all processes, and gathers the results for their rows."""

    def __init__(self, source: HostsSource, own: Rows) -> None:
        self._source, self._own = source, own
        self.backend, self.dtype, self.cost = own.backend, own.dtype, own.cost

    def _against(self, columns: Indices, left: Rows | None) -> TiledGram:
        source = self._source
        centre = source.centre_for(self.dtype)
        right = DenseRows(source.X[columns], centre, self.dtype, self.backend, source.padded_width)
        assert isinstance(source.formula, Kernel)
        return tiled_gram(source.formula, left or right, right)

    def columns(self, columns: Indices, rows: Indices, out: Floats | None = None) -> Floats:
        gram, numbers = self._against(columns, self._own), np.arange(len(columns))
        values: Floats = self._source.X.collect(rows, lambda own: gram.columns(numbers, own).T).T
        if out is not None:
            out[:] = values
        return values

    def agreed(self, array: np.ndarray) -> np.ndarray:
        # Two cards may pick different kernels, and one ulp would put the processes out of step.
        counts = np.where(np.arange(jax.process_count()) == 0, len(array), 0)
        return exchange(np.ascontiguousarray(array[: counts[jax.process_index()]]), counts)

    def blocks(self, samples: Indices) -> AnyArray:
        rows, places = np.unique(samples, return_inverse=True)
        return self._against(rows, None).blocks(places)

    def square(self, samples: Indices, is_complete: bool) -> Square:
        rows, places = np.unique(samples, return_inverse=True)
        return square_of(self._against(rows, None), places, is_complete)

    def times(self, product: MatVec) -> Floats:
        gram, numbers = self._against(product.columns, self._own), np.arange(len(product.columns))
        result: Floats = self._source.X.collect(
            product.rows, lambda own: gram.times(MatVec(own, numbers, product.weights))
        )
        return result


class HostsSource(Source):
    """A `Source` over a `HostsMatrix`. Only one thread may use it."""

    is_local = False

    def __init__(self, kernel: AnyKernel, X: HostsMatrix, backend: Backend, **options: Any) -> None:
        super().__init__(kernel, X, backend, **options)
        self._placement = Placement(X.own)

    def _convert(self, dtype: type[np.floating]) -> tuple[Rows, Floats]:
        rows = self._rows(self.X.own, dtype)
        return rows, exchange(rows.keep(), self.X.counts)

    def gram(self, dtype: type[np.floating], other: None = None, *, swap: bool = False) -> Gram:
        is_kept = dtype is self.first_dtype
        return HostsGram(self, self.keep(dtype)[0] if is_kept else self._rows(self.X.own, dtype))

    @cached_property
    def diagonal(self) -> Floats:
        if not len(self.X.own):
            return exchange(np.zeros(0), self.X.counts)
        own = Source(self.kernel, self.X.own, self.backend)
        own.centre, own.formula = self.centre, self.formula
        return exchange(own.diagonal, self.X.counts)
