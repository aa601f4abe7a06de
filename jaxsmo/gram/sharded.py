"""Dense rows dealt out over several devices, each of which computes its own rows' values."""

from collections.abc import Iterator

import jax
import numpy as np
from jax import Array

from jaxsmo.arrays import AnyArray, Floats, Indices, bucket
from jaxsmo.gram.dense import DenseRows, gather_rows


class ShardedRows(DenseRows):
    """Row i lives on device i mod D, so any active set is spread about evenly.

    A tile holds an equal run of rows from each device. The tile programs are then split by JAX with
    no traffic between devices: only the columns, a block's rows, are sent to all.
    """

    shards: Array | None = None

    def _store(self, table: Floats) -> None:
        devices = len(self.backend.devices)
        self._table, self._is_on_host = table, True  # blocks and columns are cut from this
        depth = bucket(-(-self.count // devices), 1024)

        def shard(index: tuple[slice, ...] | None) -> Floats:
            assert index is not None
            own = table[(index[0].start or 0) // depth : self.count : devices]
            return np.pad(own, ((0, depth - len(own)), (0, 0)))

        with self.backend.scope():
            shape = (devices * depth, self.width)
            self.shards = jax.make_array_from_callback(shape, self.backend.sharding, shard)

    def lay_out(self, rows: Indices) -> Iterator[tuple[Indices, Indices, AnyArray]]:
        """Yield tiles: which of `rows` each holds, where in it they stand, and its operand."""
        devices = len(self.backend.devices)
        owned = [np.flatnonzero(rows % devices == device) for device in range(devices)]
        start, longest = 0, max(map(len, owned))
        while start < longest:
            size = self.row_tiles[longest - start > self.row_tiles[-1] // 2]
            runs = [places[start : start + size] for places in owned]
            picks = np.concatenate([k * size + np.arange(len(run)) for k, run in enumerate(runs)])
            places, index = np.concatenate(runs), np.zeros(devices * size, np.int32)
            index[picks] = rows[places] // devices
            yield (
                places,
                picks,
                self.backend.run_split(gather_rows, (True, True), self.shards, index),
            )
            start += size
