"""Maps a function of small fits over more inputs than fit in memory at once."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import jax
import numpy as np

from jaxsmo._util.threads import Pool
from jaxsmo.pure.arguments import is_traced
from jaxsmo.runtime.backend import Backend


def chunked(function: Callable[..., Any], chunk_size: int | None = None) -> Callable[..., Any]:
    """Like `jax.jit(jax.vmap(function))`, but in bounded memory and on every core of a CPU.

    The result maps over the first axis of each argument, a pytree of arrays, and returns NumPy
    arrays. Only `chunk_size` items for each core are read at a time, so an argument may be a
    `numpy.memmap`. It runs outside any JAX transformation; `function` may use them all.

    >>> chunked(lambda row: row.sum())(np.ones((3, 2))).tolist()
    [2.0, 2.0, 2.0]
    """
    if chunk_size is not None and not (isinstance(chunk_size, Integral) and int(chunk_size) > 0):
        raise ValueError(f"chunk_size must be a positive integer or None; got {chunk_size!r}.")
    programs: dict[Backend, Any] = {}

    def mapped(*batches: Any) -> Any:
        count, backend = _count(batches), Backend.named()
        size = min(chunk_size or backend.chunk_items, count)
        if backend not in programs:
            programs[backend] = backend.mapped(function)

        def take(start: int) -> Any:
            # The last chunk overlaps the one before, so that all have one shape.
            return jax.tree.map(lambda batch: batch[start : start + size], batches)

        program, has_x64 = programs[backend].lower(*take(0)).compile(), jax.enable_x64.value
        results = jax.tree.map(
            lambda out: np.empty((count, *out.shape[1:]), out.dtype), program.out_info
        )

        def work(start: int) -> None:
            with jax.enable_x64(has_x64):  # a new thread does not inherit it
                pieces = jax.tree.leaves(program(*take(start)))
            for result, piece in zip(jax.tree.leaves(results), pieces, strict=True):
                result[start : start + size] = piece

        with Pool(backend.workers) as pool:
            list(pool.map(work, [*range(0, count - size, size), count - size]))
        return results

    return mapped


def _count(batches: tuple[Any, ...]) -> int:
    """Return the length that all the arrays share."""
    if is_traced([batches, jax.numpy.zeros(())]):
        raise ValueError("A chunked function cannot run inside jit, vmap or grad: use lax.map.")
    shapes = [np.shape(batch) for batch in jax.tree.leaves(batches)]
    if len({shape[:1] for shape in shapes}) != 1 or shapes[0][:1] in ((), (0,)):
        raise ValueError(
            "The arguments of a chunked function must be arrays with one first axis, not empty; "
            f"got shapes {shapes[:5]}."
        )
    return int(shapes[0][0])
