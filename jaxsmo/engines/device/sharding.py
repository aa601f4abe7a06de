"""Spreads the engine over several devices: by problem, or by the rows of the kernel matrix."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

from jaxsmo.engines.device.values import Computed, Dense, Times, evaluate, rows_of, times
from jaxsmo.runtime.backend import AXIS, COPIED, SPLIT


class ByRows(NamedTuple):
    """`Values` of which each device holds and computes only its own run of the rows.

    Every device takes the same decisions from the same β and scores. In a round they exchange the
    rows of the working set, and their shares of the update.
    """

    own: Computed

    @property
    def dtype(self) -> Any:
        return self.own.dtype

    @property
    def column_size(self) -> int:
        return len(self.own.table.rows)

    def block_size(self, size: int) -> int:
        return self.own.block_size(size)

    def _fetch(self, index: Array) -> Dense:
        """Give every device the rows `index`, each from the one that holds it."""
        owners, places = jnp.divmod(index, self.column_size)
        rows = self.own.table.take(places).rows
        own = jnp.where((owners == lax.axis_index(AXIS))[:, None], rows, 0)
        return Dense.of(lax.psum(own, AXIS))  # type: ignore[no-untyped-call]

    def between(self, rows: Array, columns: Array) -> Array:
        return evaluate(self.own.kernel, self._fetch(rows), self._fetch(columns))

    def strip(self, rows: Array) -> Times:
        own = self.own.table.take(jnp.arange(self.column_size))

        def product(columns: Array, weights: Array) -> Array:
            share = times(self.own.kernel, own, self._fetch(columns), weights)
            return rows_of(lax.all_gather(share, AXIS, tiled=True), rows)

        return product


def _specs(values: Any) -> Any:
    """Say which arrays of some `ByRows` values are split: those with a row for each data row."""
    specs = jax.tree.map(lambda _: COPIED, values)
    table = specs.own.table._replace(rows=SPLIT)
    if isinstance(values.own.table, Dense):
        table = table._replace(squares=SPLIT)
    return ByRows(specs.own._replace(table=table))


def on_devices[T](function: Callable[..., T], mesh: Mesh | None, values: Any, *batched: Any) -> T:
    """Call `function(values, *batched)`, where `values` is a tuple of `Values`.

    Unless those are `ByRows`, each device takes its share of the first axis of the other arguments,
    and runs its own loops for as long as that share needs.
    """
    if mesh is None:
        return function(values, *batched)
    is_by_rows = any(isinstance(own, ByRows) for own in values)
    shared, each = (tuple(map(_specs, values)), COPIED) if is_by_rows else (COPIED, SPLIT)
    specs = (shared, *[each] * len(batched))
    mapped = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=each, check_vma=False)
    result: T = mapped(values, *batched)
    return result
