"""The pool on which work runs side by side."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

# Threads of a search beyond the cores, so that none idles while others wait or finish.
SPARE_THREADS = 1


class Pool(ThreadPoolExecutor):
    """Runs work in the caller's thread once Python refuses it, as after the main thread's end."""

    def submit(self, work: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        try:
            return super().submit(work, *arguments, **keywords)
        except RuntimeError:
            future: Future[T] = Future()
        try:
            future.set_result(work(*arguments, **keywords))
        except Exception as error:
            future.set_exception(error)
        return future
