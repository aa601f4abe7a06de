"""Passes over a problem's variables inside a device program: all at once, or window by window.

Windows let one program of a fixed shape serve problems of every size, each at its own cost.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsmo._util.arrays import AnyArray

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


def each[T](function: Callable[..., T]) -> Callable[..., T]:
    """Like `jax.vmap`, but a batch of one runs unbatched, which is much faster on a CPU."""

    def mapped(*batches: Any) -> T:
        if len(jax.tree.leaves(batches)[0]) > 1:
            return jax.vmap(function)(*batches)
        result = function(*jax.tree.map(lambda batch: batch[0], batches))
        batch: T = jax.tree.map(lambda array: jnp.asarray(array)[None], result)
        return batch

    return mapped


def into_one_batch[T](function: Callable[[Any], T], count: int, is_batched: Any, batch: Any) -> T:
    """Serve the `count` elements of a `vmap` by one call of a function that takes a batch."""

    def joined(has_axis: bool, array: Array) -> Array:
        return lax.collapse(array if has_axis else lax.broadcast(array, (count,)), 0, 2)

    results = function(jax.tree.map(joined, is_batched, batch))
    split: T = jax.tree.map(lambda array: array.reshape(count, -1, *array.shape[1:]), results)
    return split


def when[T](is_needed: Array, change: Callable[[T], T], state: T) -> T:
    """Apply `change` or not. Under `vmap`, unlike `lax.cond`, it is skipped if none needs it."""

    def once(carried: tuple[Array, T]) -> tuple[Array, T]:
        return jnp.array(False), change(carried[1])

    return lax.while_loop(lambda carried: carried[0], once, (is_needed, state))[1]


class Window(NamedTuple):
    """`width` variables from `first`, or all. Calling it cuts the last axis of a tree's arrays."""

    first: AnyArray = None
    width: int = WINDOW

    @property
    def number(self) -> Array:
        """Which of the consecutive windows this is."""
        return lax.div(self.first, jnp.int32(self.width))

    def __call__(self, tree: AnyArray, /) -> AnyArray:
        def window(array: Array) -> Array:
            return lax.dynamic_slice_in_dim(
                array, self.first, self.width, array.ndim - 1, allow_negative_indices=False
            )

        return tree if self.first is None else jax.tree.map(window, tree)


Measure = Callable[[Window], Array]

_COMBINATIONS = {"max": lax.max, "min": lax.min, "sum": lax.add}


def _neutral(kind: str, dtype: Any) -> Any:
    """Return the value that a reduction starts from. Integers are never negative here."""
    is_float = jnp.issubdtype(dtype, jnp.floating)
    return dtype.type({"max": -np.inf if is_float else 0, "min": np.inf, "sum": 0}[kind])


class Vectors:
    """Passes over all the variables at once.

    The pair loop touches its vectors only through these methods, so that subclasses can run it
    where vectors are stored differently.
    """

    def index(self, window: Window, like: Array) -> Array:
        """Return the numbers of the variables in `window`, as integers as wide as `like`."""
        index = jnp.arange(like.size, dtype=f"int{8 * like.dtype.itemsize}")
        return index if window.first is None else index + window.first

    def read(self, vector: Array, index: Array) -> Array:
        """Return one variable's entry."""
        return at(vector, index)

    def put(self, vector: Array, index: Array, value: Array) -> Array:
        """Set one variable's entry."""
        # Unlike a scatter, this fuses with its neighbours, under `vmap` too.
        return jnp.where(jnp.arange(vector.size, dtype=index.dtype) == index, value, vector)

    def fill(self, old: Array, compute: Callable[[Window, Array], AnyArray]) -> Array:
        """Replace each window of `old` by `compute` of that window and its old values."""
        return jnp.asarray(compute(Window(), old))

    def reduce(self, kind: str, measure: Measure) -> Array:
        """Return the "max", "min" or "sum" of what `measure` gives for every variable."""
        total: Array = getattr(measure(Window()), kind)()
        return total

    def for_all(self, flag: Array) -> Array:
        """Return a scalar `flag` in the form that can select between whole vectors."""
        return flag

    def once(self, *scalars: Array) -> Sequence[Array]:
        """Return scalars that are computed once, however many vectors depend on them."""
        # XLA would repeat them inside each vector's update, and then have to copy the vectors. It
        # never repeats a reduction, so they are gathered by one.
        slot = jnp.arange(2 * len(scalars)).reshape(2, -1)
        return list(jnp.sum(sum(jnp.where(slot == k, x, 0) for k, x in enumerate(scalars)), 0))

    def repeat[T](
        self, body: Callable[[T], T], state: T, goes_on: Callable[[T], Array], most: int
    ) -> T:
        """Apply `body` while `goes_on`, which is at most `most` times."""
        return lax.while_loop(goes_on, body, state)


class Paired(Vectors):
    """Passes over an even number of variables, with reductions that suit any program on a CPU."""

    def reduce(self, kind: str, measure: Measure) -> Array:
        values, combine = measure(Window()), _COMBINATIONS[kind]
        neutral = _neutral(kind, values.dtype)
        # On a CPU, XLA splits a plain reduction into a tree of loops that is four times as slow,
        # and a caller's `jit` has no option against that. It leaves a pair of reductions alone.
        halves = lax.reduce(
            [values[: values.size // 2], values[values.size // 2 :]],
            [neutral] * 2,
            lambda a, b: list(map(combine, a, b, strict=False)),
            (0,),
        )
        return combine(*halves)


class Windowed(Vectors):
    """Passes over the variables from `first` to `stop`, which are multiples of `WINDOW`."""

    def __init__(self, first: AnyArray, stop: AnyArray) -> None:
        self.first, self.stop = first, stop

    def loop[T](self, body: Callable[[Window, T], T], start: T) -> T:
        """Pass a value through `body` for each window."""
        return lax.while_loop(
            lambda state: state[0] < self.stop,
            lambda state: (state[0] + WINDOW, body(Window(state[0]), state[1])),
            (self.first, start),
        )[1]

    def put(self, vector: Array, index: Array, value: Array) -> Array:
        return write(vector, value, index)

    def fill(self, old: Array, compute: Callable[[Window, Array], AnyArray]) -> Array:
        return self.loop(
            lambda window, array: write(array, compute(window, window(array)), window.first), old
        )

    def reduce(self, kind: str, measure: Measure) -> Array:
        def add_window(window: Window, total: Array) -> Array:
            return _COMBINATIONS[kind](total, getattr(measure(window), kind)())

        dtype = jax.eval_shape(lambda: measure(Window(self.first))).dtype
        total: Array = self.loop(add_window, _neutral(kind, dtype))
        return total


ALL = Vectors()
