"""The threads on which work runs side by side."""

import contextvars
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import joblib

from jaxsmo._util.jax_settings import standard_settings

# The threads that are doing some `Pool`'s work.
_busy: set[int] = set()
# The cancellation events of the pools within whose work the current code runs, outermost first.
_CANCELLATIONS = contextvars.ContextVar[tuple[threading.Event, ...]]("cancellations", default=())


def raise_if_cancelled() -> None:
    """End work that runs in a `Pool` whose owner has left it, as after an error or Ctrl-C."""
    if any(event.is_set() for event in _CANCELLATIONS.get()):
        raise InterruptedError("The work was cancelled.")


class Pool(ThreadPoolExecutor):
    """Runs work with the caller's context variables, such as NumPy's error state.

    Leaving its `with` block cancels the work and does not wait for it: what has not begun is
    dropped, and what has begun ends at its next call of `raise_if_cancelled`.
    """

    def __init__(self, threads: int) -> None:
        super().__init__(threads, "jaxsmo")
        self._cancellation = threading.Event()

    def __exit__(self, *_: object) -> None:
        self._cancellation.set()
        self.shutdown(wait=False, cancel_futures=True)

    def _work_on[T](self, call: Callable[[], T]) -> T:
        _CANCELLATIONS.set((*_CANCELLATIONS.get(), self._cancellation))
        _busy.add(threading.get_ident())
        try:
            with standard_settings():
                return call()
        finally:
            _busy.discard(threading.get_ident())

    def submit[T](self, work: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        call = functools.partial(work, *arguments, **keywords)
        try:
            return super().submit(contextvars.copy_context().run, self._work_on, call)
        except RuntimeError:
            # Python refuses new work once the main thread has ended, so it is done here instead.
            future: Future[T] = Future()
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)
        return future


@contextmanager
def mapper(threads: int) -> Iterator[Callable[..., Iterator[Any]]]:
    """Yield a function like `map` that works on so many threads, and is cancelled on leaving."""
    if threads == 1:
        yield map
    else:
        with Pool(threads) as pool:
            yield pool.map


@functools.cache
def core_count() -> int:
    """Return the cores that this process may use, within its affinity and a container's quota."""
    return int(joblib.cpu_count())


def free_cores(cores: int) -> int:
    """Return how many of the `cores` are left for this thread's work, which is at least one."""
    return max(cores - len(_busy - {threading.get_ident()}), 1)


@functools.cache
def _helpers(count: int) -> Pool:
    """Return threads that stay: a new one's first calls cost more than most pieces of work."""
    return Pool(count)


if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(after_in_child=_helpers.cache_clear)
    os.register_at_fork(after_in_child=_busy.clear)
    os.register_at_fork(after_in_child=core_count.cache_clear)


def side_by_side[P, T](work: Callable[[P], T], pieces: Sequence[P], threads: int) -> Iterator[T]:
    """Yield `work` of each piece, in order. The work may not call this function itself."""
    if threads == 1:
        return map(work, pieces)
    if len(pieces) > threads:
        return _helpers(threads).map(work, pieces)
    # The caller does the first piece itself, which spares that piece two switches of thread.
    return itertools.chain(map(work, pieces[:1]), _helpers(threads).map(work, pieces[1:]))
