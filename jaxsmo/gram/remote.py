"""Training rows that are not in this process's host memory, and are fetched only as needed."""

from abc import ABC, abstractmethod
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmo.arrays import AnyArray, Floats, Indices, bucket, namespace, padded
from jaxsmo.backend import Backend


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
    def subset(self, rows: Indices) -> "RemoteMatrix":
        """Return the matrix of some ascending rows, left where they are."""

    @abstractmethod
    def moments(self, origin: float) -> tuple[Floats, Floats]:
        """Return the `row_moments` of all rows."""

    @abstractmethod
    def min(self) -> float: ...


def _read(array: Array, rows: Array) -> Array:
    return array[rows]


def _convert(
    array: Array, centre: Array, *, dtype: Any, shape: tuple[int, int]
) -> tuple[Array, Array]:
    table = (array - centre).astype(dtype)
    padding = [(0, wanted - length) for wanted, length in zip(shape, table.shape, strict=True)]
    return jnp.pad(table, padding), (table * table).sum(1)


class DeviceMatrix(RemoteMatrix):
    """A JAX array that stays on its accelerator."""

    def __init__(self, array: Array, backend: Backend) -> None:
        self.array, self.backend = array, backend
        self.shape = (array.shape[0], array.shape[1])

    def fetch(self, rows: Indices) -> Floats:
        index = padded(rows, bucket(len(rows), 64, 4), np.int32)
        return np.asarray(self.backend.run(_read, self.array, index))[: len(rows)].astype(float)

    def subset(self, rows: Indices) -> "DeviceMatrix":
        return DeviceMatrix(
            self.backend.run(_read, self.array, rows.astype(np.int32)), self.backend
        )

    def moments(self, origin: float) -> tuple[Floats, Floats]:
        sums, squares = self.backend.run(row_moments, self.array, np.float64(origin))
        return np.asarray(sums, float), np.asarray(squares, float)

    def min(self) -> float:
        return float(self.backend.run(jnp.min, self.array))

    def converted(
        self, centre: Floats | None, dtype: Any, shape: tuple[int, int]
    ) -> tuple[Array, Floats]:
        """Return the padded rows less `centre` in `dtype`, and their squared norms."""
        centre = np.zeros(self.shape[1]) if centre is None else centre
        table, squares = self.backend.run(_convert, self.array, centre, dtype=dtype, shape=shape)
        return table, np.asarray(squares, float)
