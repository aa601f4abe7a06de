"""Stands in for a stored kernel matrix that a card has room for, but this host may not."""

from dataclasses import dataclass, field
from typing import Any

import jax

from jaxsmo.engines.device.values import Stored

# Bytes of the largest matrix that is really stored.
LARGEST = 5 * 10**9


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Recomputed:
    """Has the sizes of a `stored` matrix, and so gets its layout, but computes every value anew."""

    source: Any
    stored: Stored = field(metadata={"static": True})  # of a shape alone

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stored if name.endswith("_size") else self.source, name)


def stand_in(result: Any, arguments: tuple[Any, ...]) -> Recomputed | None:
    """Return a stand-in, if a program's `result` is too large a matrix of its first argument."""
    if not isinstance(result, Stored):
        return None
    stored = jax.tree.map(lambda own: jax.ShapeDtypeStruct(own.shape, own.dtype), result)  # type: ignore[no-untyped-call]
    nbytes = sum(own.size * own.dtype.itemsize for own in jax.tree.leaves(stored))
    return Recomputed(arguments[0], stored) if nbytes > LARGEST else None


def as_stored(arguments: Any) -> Any:
    """Put the shape of the real matrix in the place of each stand-in."""

    def is_stand_in(node: Any) -> bool:
        return isinstance(node, Recomputed)

    return jax.tree.map(
        lambda own: own.stored if is_stand_in(own) else own, arguments, is_leaf=is_stand_in
    )
