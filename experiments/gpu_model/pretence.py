"""Makes the library take the CPU for a card, so that its host code is what a GPU would get."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from experiments.gpu_model import cards
from jaxsmo.engines.device import target
from jaxsmo.runtime.backend import Backend

# Takes a backend, a function, its arguments and its static keywords, and returns its result.
Runner = Callable[[Backend, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

run_here = Backend.run


def named_on_cpu(default: str) -> Callable[..., Backend]:
    """Return a `Backend.named` that finds the CPU's devices for any platform, or the `default`."""
    named = Backend.named

    def find(platform: str | None = None, count: int = 1, holder: Any = None) -> Backend:
        return Backend(named("cpu", count).devices, platform or default)

    return find


@contextmanager
def pretending(runner: Runner, *, has_kernel: bool = True) -> Iterator[None]:
    """Answer `device="gpu"` with the CPU's devices, and hand the programs for them to `runner`."""
    find, memory = named_on_cpu("cpu"), Backend.memory

    def run(
        backend: Backend, function: Any, *arguments: Any, one_core: bool = False, **static: Any
    ) -> Any:
        if backend.is_cpu:
            return run_here(backend, function, *arguments, one_core=one_core, **static)
        return runner(backend, function, arguments, static)

    def pool(backend: Backend) -> int:
        return memory(backend) if backend.is_cpu else cards.POOL_BYTES

    with (
        mock.patch.multiple(Backend, named=staticmethod(find), run=run, memory=pool),
        mock.patch.object(target, "_runs_kernel", lambda device: has_kernel),
    ):
        yield
