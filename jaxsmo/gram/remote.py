"""Training rows that are not in this process's host memory, and are fetched only as needed."""

from abc import ABC, abstractmethod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmo._util.arrays import AnyArray, Floats, Indices, bucket, namespace, padded
from jaxsmo.runtime.backend import Backend

# JAX's name for the host, and DLPack's codes for its memory, plain or pinned.
_HOST_PLATFORM, _HOST_MEMORY = "cpu", (1, 3, 11)


def row_moments(rows: AnyArray, origin: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Return each row's sum and sum of squares, measured from the scalar `origin`."""
    rows = rows - origin
    return rows.sum(1), namespace(rows).einsum("nd,nd->n", rows, rows)


class RemoteMatrix(ABC):
    """An (n, d) matrix whose rows can be read as float64 by a slice or by their numbers."""

    shape: tuple[int, int]

    def __getitem__(self, index: Indices | slice) -> Floats:
        numbers = np.arange(*index.indices(self.shape[0])) if isinstance(index, slice) else index
        return self.fetch(np.asarray(numbers))

    @abstractmethod
    def fetch(self, rows: Indices) -> Floats: ...

    @abstractmethod
    def subset(self, rows: Indices) -> RemoteMatrix:
        """Return the matrix of some ascending rows, left where they are."""

    @abstractmethod
    def moments(self, origin: float) -> tuple[Floats, Floats]:
        """Return the `row_moments` of all rows."""

    @abstractmethod
    def min(self) -> float: ...


def _read(array: Array, rows: Array) -> Array:
    return array[rows]


def _is_off_host(tensor: Any) -> bool:
    try:
        return tensor.__dlpack_device__()[0] not in _HOST_MEMORY
    except AttributeError, TypeError:  # Arrow has the method, but refuses it for text
        return False


def accelerator_of(array: Any) -> Any:
    """Return the accelerator that holds a JAX array or a DLPack tensor, or else `None`."""
    if isinstance(array, np.ndarray) or not (isinstance(array, Array) or _is_off_host(array)):
        return None
    device = min(as_jax(array).devices(), key=lambda device: device.id)
    return None if device.platform == _HOST_PLATFORM else device


def as_jax(array: Any) -> Array:
    """View a DLPack tensor as a JAX array, with no copy and no loss of digits."""
    with jax.enable_x64(True):
        return array if isinstance(array, Array) else jnp.from_dlpack(array)


def on_host(array: Any) -> Any:
    """Fetch an array from its accelerator, and return anything else as it is."""
    return array if accelerator_of(array) is None else np.asarray(as_jax(array))


class DeviceMatrix(RemoteMatrix):
    """A JAX array that stays on its accelerator."""

    def __init__(self, array: Array, backend: Backend) -> None:
        self.array, self.backend = array, backend
        self.shape = (array.shape[0], array.shape[1])

    def fetch(self, rows: Indices) -> Floats:
        index = padded(rows, bucket(len(rows), 64, 4), np.int32)
        return np.asarray(self.backend.run(_read, self.array, index))[: len(rows)].astype(float)

    def subset(self, rows: Indices) -> DeviceMatrix:
        return DeviceMatrix(
            self.backend.run(_read, self.array, rows.astype(np.int32)), self.backend
        )

    def moments(self, origin: float) -> tuple[Floats, Floats]:
        sums, squares = self.backend.run(row_moments, self.array, np.float64(origin))
        return np.asarray(sums, float), np.asarray(squares, float)

    def min(self) -> float:
        return float(self.backend.run(jnp.min, self.array))
