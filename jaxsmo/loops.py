"""Passes over a problem's variables inside a device program: all at once, or window by window.

Windows let one program of a fixed shape serve problems of every size, each at its own cost.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsmo.arrays import AnyArray

T = TypeVar("T")

# Variables in a window: enough vector registers to spread the cost of a turn of the loop.
WINDOW = 128
# Rows that are transposed at a time, which stay in the first-level cache.
_STRIP = 32


def at(array: Array, index: Array) -> Array:
    """Read `array[index]` for an index known to be in range, with no wrapping or checks."""
    item: Array = lax.dynamic_index_in_dim(array, index, 0, False, allow_negative_indices=False)
    return item


def write(array: Array, values: Array, *corner: AnyArray) -> Array:
    """Write `values` from a `corner` known to be in range, on the last axes that it names."""
    corner = (jnp.zeros_like(corner[0]),) * (array.ndim - len(corner)) + corner
    values = lax.expand_dims(jnp.asarray(values, array.dtype), range(array.ndim - jnp.ndim(values)))
    return lax.dynamic_update_slice(array, values, corner, allow_negative_indices=False)


def write_transposed(
    array: Array, values: Array, top: AnyArray, left: AnyArray, is_wanted: AnyArray = True
) -> Array:
    """Write the transpose of `values` from a corner. On a CPU, strips make it much faster."""

    def write_strip(number: Array, array: Array) -> Array:
        strip = lax.dynamic_slice_in_dim(values, number * _STRIP, _STRIP)
        return write(array, strip.T, jnp.int32(top), left + number * _STRIP)

    strips = is_wanted * jnp.int32(len(values) // _STRIP)
    done: Array = lax.fori_loop(jnp.int32(0), strips, write_strip, array)
    return done


class Window(NamedTuple):
    """`width` variables from `first`, or all. Calling it cuts the last axis of a tree's arrays."""

    first: AnyArray = None
    width: int = WINDOW

    @property
    def number(self) -> Array:
        """Which of the consecutive windows this is."""
        return lax.div(self.first, jnp.int32(self.width))

    def __call__(self, tree: AnyArray, /) -> AnyArray:
        def cut(array: Array) -> Array:
            return lax.dynamic_slice_in_dim(
                array, self.first, self.width, array.ndim - 1, allow_negative_indices=False
            )

        return tree if self.first is None else jax.tree.map(cut, tree)


class Span(NamedTuple):
    """The variables from `first` to `stop`, which are multiples of `WINDOW`, or else all."""

    first: AnyArray = None
    stop: AnyArray = None

    @property
    def is_windowed(self) -> bool:
        return self.first is not None

    def loop(self, body: Callable[[Window, T], T], start: T) -> T:
        """Pass a value through `body` for each window."""
        if not self.is_windowed:
            return body(Window(), start)
        return lax.while_loop(
            lambda state: state[0] < self.stop,
            lambda state: (state[0] + WINDOW, body(Window(state[0]), state[1])),
            (self.first, start),
        )[1]

    def fold(
        self, combine: Callable[..., Any], measure: Callable[[Window], Any], neutral: Any
    ) -> Any:
        """Combine what `measure` gives for each window."""
        if not self.is_windowed:
            return measure(Window())
        return self.loop(lambda cut, total: jax.tree.map(combine, total, measure(cut)), neutral)

    def fill(self, old: Array, compute: Callable[[Window, Array], AnyArray]) -> Array:
        """Replace each window of `old` by `compute` of that window and its old values."""

        def body(cut: Window, array: Array) -> Array:
            values = compute(cut, cut(array))
            return values if cut.first is None else write(array, values, cut.first)

        return self.loop(body, old)

    def put(self, vector: Array, index: Array, value: Array) -> Array:
        """Set one variable's entry."""
        if self.is_windowed:
            return write(vector, value, index)
        # Unlike a scatter, this fuses with its neighbours, under `vmap` too.
        return jnp.where(jnp.arange(vector.size, dtype=index.dtype) == index, value, vector)


ALL = Span()
