"""The threads on which work runs side by side."""

import contextvars
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from jaxsmo._util.jax_settings import standard_settings

P = TypeVar("P")
T = TypeVar("T")

# Threads of a search beyond the cores, so that none idles while others wait or finish.
SPARE_THREADS = 1

# The threads that are doing some `Pool`'s work.
_busy: set[int] = set()


def _while_busy(work: Callable[[], T]) -> T:
    _busy.add(threading.get_ident())
    try:
        with standard_settings():
            return work()
    finally:
        _busy.discard(threading.get_ident())


class Pool(ThreadPoolExecutor):
    """Runs work with the caller's context variables, such as NumPy's error state.

    Once Python refuses new work, as after the main thread's end, it runs in the caller's thread.
    """

    def submit(self, work: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        call = functools.partial(work, *arguments, **keywords)
        try:
            return super().submit(contextvars.copy_context().run, _while_busy, call)
        except RuntimeError:
            future: Future[T] = Future()
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)
        return future


def free_cores(cores: int) -> int:
    """Return how many of the `cores` are left for this thread's work, which is at least one."""
    return max(cores - len(_busy - {threading.get_ident()}), 1)


@functools.cache
def _helpers(count: int) -> Pool:
    """Return threads that stay: a new one's first calls cost more than most pieces of work."""
    return Pool(count, "jaxsmo")


if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(after_in_child=_helpers.cache_clear)
    os.register_at_fork(after_in_child=_busy.clear)


def side_by_side(work: Callable[[P], T], pieces: Sequence[P], threads: int) -> Iterator[T]:
    """Yield `work` of each piece, in order. The work may not call this function itself."""
    if threads == 1:
        return map(work, pieces)
    if len(pieces) > threads:
        return _helpers(threads).map(work, pieces)
    # Doing one piece here spares it two changes of thread.
    return itertools.chain(map(work, pieces[:1]), _helpers(threads).map(work, pieces[1:]))
